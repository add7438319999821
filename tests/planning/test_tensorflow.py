"""TensorFlow's graphs, with a real C++ op."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tpukit as tk
from tests.planning.models import codes, examples

pytestmark = pytest.mark.keras("tensorflow")


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


@pytest.fixture(scope="module")
def blend(tf, tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    library = tmp_path_factory.mktemp("op") / "blend.so"
    flags = [*tf.sysconfig.get_compile_flags(), *tf.sysconfig.get_link_flags()]
    source = Path(__file__).with_name("blend.cc")
    command = ["g++", "-shared", "-fPIC", "-w", "-DNDEBUG", source, "-o", library, *flags]
    subprocess.run(command, check=True)
    op = tf.load_op_library(str(library)).blend

    @tf.RegisterGradient("Blend")
    def gradient(node, upstream):
        left, right = map(tf.transpose, node.inputs)
        return op(upstream, right), op(left, upstream)

    assert op([[1.0, 2.0]], [[3.0], [4.0]]).numpy() == 11
    return op


def model_with(op, *, own, dense):
    import keras

    class Own(keras.layers.Layer):
        def build(self, shape):
            self.kernel = self.add_weight(shape=(shape[-1], own))

        def call(self, x):
            return op(x, self.kernel)

    def make():
        layers = [Own()] if op else []
        return keras.Sequential([keras.Input((512,)), *layers, *map(keras.layers.Dense, dense)])

    return make


@pytest.mark.slow
def test_a_step_that_is_mostly_a_custom_op_wants_a_gpu_kernel_and_no_tpu(blend):
    model = model_with(blend, own=1024, dense=[10])
    advice = tk.advise(model, examples(512), batch_size=256)
    assert advice.verdict == "GPU, once the op has a GPU kernel; not TPU"
    assert (advice.best.accelerator, advice.best.condition) == (
        "gpu",
        "once the op has a GPU kernel",
    )
    assert not any(each.possible for each in advice.options if each.accelerator == "tpu")
    blocker, in_gradient = tk.preflight(model, examples(512), target="v5e-8").blockers
    assert (blocker.code, blocker.op) == ("custom-op", "Blend")
    assert blocker.source.endswith("return op(x, self.kernel)")
    assert "op(left, upstream)" in in_gradient.source


@pytest.mark.slow
def test_a_small_custom_op_can_stay_on_the_cpu_beside_a_gpu(blend):
    model = model_with(blend, own=2, dense=[4096, 4096, 10])
    report = tk.preflight(model, examples(512), target="A100", batch_size=256)
    assert (report.blockers, codes(report.warnings)) == ((), ["no-gpu-kernel"] * 2)


@pytest.mark.slow
def test_the_same_op_in_the_input_pipeline_leaves_a_tpu_open(tf, blend):
    data = tf.data.Dataset.from_tensor_slices(examples(512)).batch(32)
    data = data.map(lambda x, y: (blend(x, tf.eye(512)), y)).prefetch(1)
    advice = tk.advise(model_with(None, own=0, dense=[4096, 4096, 10]), data, batch_size=8192)
    assert advice.best.accelerator == "tpu"
    assert [(each.code, each.op) for each in advice.notes] == [("input-op", "Blend")]


def test_python_strings_and_unsupported_ops_are_blockers(tf):
    @tf.function
    def inner(x):
        return tf.py_function(np.sin, [x], tf.float32)

    cases = {
        "py-function": (lambda x: inner(x), "py_function"),
        "string-op": (lambda x: tf.strings.as_string(x), "as_string"),
        "unsupported-op": (lambda x: tf.linalg.eig(x), "linalg.eig"),
    }
    for code, (function, words) in cases.items():
        given = tf.function(function), np.eye(4, dtype=np.float32)
        blocker = tk.preflight(*given, target="v5e-1", compile=False).blockers[0]
        assert blocker.code == code
        assert words in blocker.source
    on_gpu = tk.preflight(inner, tf.eye(4), target="T4")
    assert (on_gpu.blockers, codes(on_gpu.warnings)) == ((), ["py-function"])
    assert codes(tk.preflight(inner, tf.TensorSpec([None]), target="T4").blockers) == [
        "dynamic-shape"
    ]
    assert "no-tensorflow" in codes(tk.preflight(inner, tf.eye(4), target="7x-8").blockers)


@pytest.mark.slow
def test_a_tf_function_compiles_with_its_loop_counted_and_its_variable_untouched(tf, compiler):
    weights = tf.Variable(tf.ones((128, 128)))

    @tf.function(input_signature=[tf.TensorSpec((None, 128))])
    def step(x):
        for _ in tf.range(5):
            x = tf.einsum("bi,io->bo", x, weights)
        weights.assign_add(tf.transpose(x) @ x)
        return tf.reduce_sum(tf.boolean_mask(x[0], x[0] > 0))

    report = tk.preflight(step, tf.zeros((64, 128)), target="v5e-1")
    assert (report.compiles, report.flops) == (True, 6 * 2 * 64 * 128 * 128)
    assert codes(report.warnings) == ["dynamic-shape"]
    assert (weights.numpy() == 1).all()


def test_convolutions_and_accumulation_are_counted(tf):
    import keras

    def make():
        layers = [keras.layers.Conv2D(size, 3, padding="same") for size in (8, 4)]
        return keras.Sequential([keras.Input((8, 8, 2)), *layers, keras.layers.Flatten()])

    report = tk.preflight(make, examples(8, 8, 2), target="A100", batch_size=32, accumulate=4)
    assert report.flops == 2 * 32 * 64 * 9 * (2 * 2 * 8 + 3 * 8 * 4)
    assert not report.warnings
