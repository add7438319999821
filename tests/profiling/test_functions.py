import itertools
import linecache
import runpy
import tempfile
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import tpukit as tk
from tests.support import python
from tpukit.profiling import calls

double = jax.jit(lambda x: 2 * x)


def test_ops_have_their_layer_line_and_the_compilers_flops(tmp_path):
    @jax.jit
    def step(images, kernel, weights):
        with jax.named_scope("stem"):
            found = jax.lax.conv(images, kernel, (2, 2), "SAME")
        with jax.named_scope("head"):
            return found.reshape(16, -1) @ weights

    args = jnp.ones((16, 8, 15, 15)), jnp.ones((4, 8, 3, 3)), jnp.ones((256, 32))
    profile = tk.profile(step, *args)
    stem, head = (
        next(op for op in profile.ops if (op.kind, op.layer) == ("matrix", name))
        for name in ("stem", "head")
    )
    assert head.source == f"{__file__}:{step.__wrapped__.__code__.co_firstlineno + 5}"
    assert "jax.lax.conv(" in stem.code
    assert (head.shape, head.flops, head.calls) == ("f32[16,32]", 2 * 16 * 256 * 32, 1)
    assert head.bytes_accessed == 4 * (16 * 256 + 256 * 32 + 16 * 32)
    counted = step.lower(*args).cost_analysis()["flops"]
    assert stem.flops + head.flops == pytest.approx(counted)
    assert dict(profile.memory.planned)["arguments"] == sum(each.nbytes for each in args)
    assert sum(each.seconds for each in profile.layers) == pytest.approx(
        sum(op.seconds for op in profile.ops)
    )

    again = tk.profile(profile.save(tmp_path))
    assert [(op.name, op.source) for op in again.ops] == [(o.name, o.source) for o in profile.ops]


def test_a_loops_ops_are_counted_at_each_turn_and_collectives_are_told_apart():
    sharding = NamedSharding(Mesh(jax.devices()[:2], ("data",)), PartitionSpec("data"))

    @jax.jit
    def step(x, weights):
        return jax.lax.fori_loop(0, 3, lambda _, each: x.T @ (x @ each) / 1e4, weights)

    profile = tk.profile(step, jax.device_put(jnp.ones((64, 64)), sharding), np.eye(64, dtype="f"))
    assert (profile.device, profile.collective_seconds > 0) == ("2 × CPU", True)
    assert [op.calls for op in profile.ops if op.kind == "collective"] == [3]
    assert not [op for op in profile.ops if op.name.startswith("while")]


def test_arguments_and_models_are_left_as_they_were():
    given, seen = (nnx.BatchNorm(4, rngs=nnx.Rngs(0)) for _ in range(2))
    donating = jax.jit(lambda x: x + 1, donate_argnums=0)

    def step(model, state, counts):
        counts += 1
        model(state), seen(state)
        return donating(state)

    state, counts = jnp.ones((2, 4)), np.zeros(2)
    tk.profile(step, given, state, counts)
    assert not any(each.any() for each in (given.mean[...], seen.mean[...], counts))
    assert state.sum() == 8

    donating(state)
    with pytest.raises(tk.Error, match="was donated"):
        tk.profile(donating, state)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_capture_closes_when_the_function_fails_in_it(error, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def failing(x):
        if list(tmp_path.iterdir()):  # The capture's folder.
            raise error
        return double(x)

    with pytest.raises(error):
        tk.profile(failing, jnp.ones(2))
    assert tk.profile(double, jnp.ones(2)).ops
    assert not list(tmp_path.iterdir())


def test_a_capture_closes_when_it_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    start = jax.profiler.start_trace
    with monkeypatch.context() as patch:
        blocked = tmp_path / "file" / "folder"
        patch.setattr(jax.profiler, "start_trace", lambda _, **options: start(blocked, **options))
        with pytest.raises(tk.Error, match="Is there room"):
            tk.profile(double, jnp.ones(2))
    assert tk.profile(double, jnp.ones(2)).ops


def test_the_users_own_capture_is_left_running_and_then_read(tmp_path):
    x = double(jnp.ones(2))
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(tmp_path, profiler_options=options):
        with pytest.raises(tk.Error, match="Another trace"):
            tk.profile(double, x)
        for step in range(3):
            with jax.profiler.StepTraceAnnotation("train", step_num=step):
                double(x).block_until_ready()
    profile = tk.profile(tmp_path)
    assert (profile.steps, profile.ops[0].calls) == (3, 1)


def test_data_that_runs_out_says_how_much_is_needed():
    step = lambda batches: double(next(batches))  # noqa: E731
    with pytest.raises(tk.Error, match="up to 10 times"):
        tk.profile(step, iter([1.0] * 3))
    assert tk.profile(step, itertools.repeat(1.0, 10)).input_seconds > 0


def test_an_accelerator_that_the_tracer_cannot_see_is_unknown_and_not_idle(monkeypatch):
    monkeypatch.setattr(calls, "_chip", lambda _: "Tesla T4")
    profile = tk.profile(partial(double, jnp.ones(2)))
    assert profile.bottleneck is profile.compute_seconds is profile.host_seconds is None
    assert (profile.step_seconds > 0, "CUPTI" in profile.notes[0]) == (True, True)


@pytest.mark.slow
def test_a_program_from_the_disks_cache_is_told_from_its_twin(tmp_path):
    code = f"""
        import sys, jax, numpy as np, tpukit as tk
        jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
        step = jax.jit(lambda x: x @ x)
        for _ in range(2):  # The second time, they run under the numbers of the first.
            jax.clear_caches()
            small, large = (np.ones((size, size), "f") for size in (64, 128))
            step(small), step(large)
        print([int(tk.profile(step, x).ops[0].flops) for x in (small, large)])
        print("tensorflow" in sys.modules)
    """
    assert python(code).splitlines() == [str([2 * 64**3, 2 * 128**3]), "False"]


def test_a_line_that_has_moved_since_compiling_is_not_quoted(tmp_path):
    (file := tmp_path / "model.py").write_text("def step(x):\n    return x @ x\n")
    step = jax.jit(runpy.run_path(str(file))["step"])
    profile = tk.profile(step, x := jnp.ones((8, 8)))
    assert (profile.ops[0].code, profile.notes) == ("return x @ x", ())
    file.write_text("import math\nimport os\n" + file.read_text())
    linecache.checkcache()
    profile = tk.profile(step, x)
    assert (profile.ops[0].code, "may be off" in profile.notes[0]) == (None, True)
