from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tpukit as tk
from tpukit.hardware import find_slice
from tpukit.models import attention
from tpukit.planning import libtpu
from tpukit.planning.jax_lowering import imagined_mesh


def query(length=256, size=64, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct((8, length, 2, size), dtype)


@pytest.mark.parametrize(
    ("target", "shape", "kernel"),
    [
        ("v5e-8", query(), "pallas"),
        ("v4-8", query(200), "pallas"),
        ("v6e-8", query(64), "xla"),
        ("v6e-8", query(size=192), "xla"),
        ("v3-8", query(), "xla"),
        ("v2-8", query(), "xla"),
        ("H100", query(), "xla"),  # cuDNN is not here to be asked.
    ],
)
def test_the_kernel_follows_the_mesh_that_is_traced_for(target, shape, kernel):
    target = find_slice(target)
    with jax.sharding.use_abstract_mesh(imagined_mesh(target, {"data": target.devices})):
        assert attention.choose_kernel(shape) == kernel


@pytest.mark.parametrize(
    ("capability", "dtype", "kernel"),
    [
        ("8.0", jnp.bfloat16, "cudnn"),
        ("10.0", jnp.float16, "cudnn"),
        ("8.0", jnp.float32, "xla"),
        ("7.5", jnp.float16, "xla"),
        ("gfx90a", jnp.bfloat16, "xla"),
    ],
)
def test_cudnn_needs_ampere_and_half_precision(monkeypatch, capability, dtype, kernel):
    gpu = SimpleNamespace(device_kind="A GPU", compute_capability=capability)
    monkeypatch.setattr(jax, "devices", lambda: [gpu])
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    assert attention.choose_kernel(query(dtype=dtype)) == kernel


@pytest.mark.slow
def test_the_tpu_kernel_matches_plain_attention_at_a_padded_length():
    from jax.experimental.pallas import tpu

    *inputs, slope = np.random.default_rng(0).normal(size=(4, 1, 130, 1, 32)).astype(np.float32)

    def with_gradients(function):
        result, backward = jax.vjp(function, *inputs)
        return result, *backward(slope)

    with tpu.force_tpu_interpret_mode(True):
        fused = jax.jit(lambda: with_gradients(attention.flash_attention))()
    plain = jax.jit(lambda: with_gradients(lambda *each: attention.attend(*each, start=0)))()
    np.testing.assert_allclose(fused, plain, atol=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(libtpu.find() is None, reason="needs libtpu: tpukit preflight --install")
def test_the_tpu_kernel_compiles_for_eight_chips_and_holds_no_scores():
    def total(*inputs):
        return attention.causal_attention(*inputs, fused=True).sum()

    report = tk.preflight(jax.grad(total, (0, 1, 2)), *[query(4096)] * 3, target="v5e-8")
    assert report.compiles, report.blockers
    assert report.peak_bytes < 2 * 4096 * 4096 * 4  # The scores of one example's two heads.
