import itertools
import time

import numpy as np
import pytest

import tpukit as tk
from tests.support import blobs
from tpukit.profiling.schema import SCHEMA, message

on_tensorflow = pytest.mark.keras("tensorflow")


@pytest.fixture
def tf():
    import tensorflow

    return tensorflow


@pytest.mark.keras("jax", "tensorflow")
def test_a_healthy_keras_run_names_its_layers():
    import keras

    layers = [keras.layers.Dense(2048, name="wide"), keras.layers.Dense(3, name="head")]
    model = keras.Sequential([keras.Input((512,)), *layers])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    profile = tk.fit(model, blobs(512, features=512), steps=24, batch_size=512).profile()
    assert profile.bottleneck == "compute"
    wide = profile.layers[0]
    assert wide.name.rpartition("/")[2] in ("wide", "wide_1")
    products = [op for op in profile.ops if (op.kind, op.layer) == ("matrix", wide.name)]
    assert [op.flops for op in products] == pytest.approx([2 * 512 * 512 * 2048] * 2, rel=0.02)


@on_tensorflow
@pytest.mark.parametrize("mode", ["graph", "xla", "eager"])
def test_a_healthy_function_with_its_variable_put_back(tf, mode):
    weights = tf.Variable(tf.ones((1024, 1024)))

    def step(x):
        with tf.name_scope("dense"):
            product = x @ weights
        weights.assign_add(product * 1e-6)

    function = step if mode == "eager" else tf.function(step, jit_compile=mode == "xla")
    profile = tk.profile(function, tf.ones((1024, 1024)))
    assert (profile.bottleneck, profile.ops[0].kind) == ("compute", "matrix")
    assert (weights.numpy() == 1).all()
    if mode != "eager":
        top = profile.ops[0]
        assert (top.layer, top.code) == ("dense", "product = x @ weights")
        assert top.flops == pytest.approx(2 * 1024**3, rel=0.01)


@on_tensorflow
def test_the_faults_of_a_function(tf):
    tiny = tf.function(lambda x: x + 1, autograph=False)
    assert tk.profile(tiny, tf.ones(3)).bottleneck == "host"
    lengths = itertools.count(4)
    assert tk.profile(lambda: tiny(tf.ones(next(lengths)))).bottleneck == "recompilation"

    def slowly():
        while True:
            time.sleep(0.02)
            yield np.float32(1)

    data = tf.data.Dataset.from_generator(slowly, output_signature=tf.TensorSpec(()))
    reading = tf.function(lambda batches: next(batches) + 1, autograph=False)
    assert tk.profile(reading, iter(data)).bottleneck == "input"
    assert tk.profile(lambda batches: tiny(next(batches)), slowly()).bottleneck == "input"

    with tk.Run() as run:
        for length in range(50, 56):
            run.record({"loss": tiny(x := tf.ones(length))[0]})
    assert run.profile(tiny, x).bottleneck == "recompilation"


@on_tensorflow
def test_a_capture_closes_and_leaves_the_users_own(tf, tmp_path):
    calls = itertools.count()

    def failing():
        return tf.ones(2) * (1 / (next(calls) - 8))  # The eighth call is a traced one.

    with pytest.raises(ZeroDivisionError):
        tk.profile(failing)
    with tf.profiler.experimental.Profile(str(tmp_path)), pytest.raises(tk.Error, match="Another"):
        tk.profile(tf.ones, 2)
    assert tk.profile(tmp_path).ops


@on_tensorflow
def test_the_schema_is_xlas():
    from tensorflow.compiler.xla.service.hlo_pb2 import HloProto
    from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

    checked = set()

    def compare(ours, theirs):
        checked.add(ours.name)
        for field in ours.fields:
            if "end_" in field.name and field.name not in theirs.fields_by_name:
                continue  # Colab's TensorFlow is older than these.
            real = theirs.fields_by_name[field.name]
            assert field.number == real.number, field.full_name
            assert field.type == real.type or real.type == real.TYPE_ENUM, field.full_name
            if field.message_type and field.message_type.name not in checked:
                compare(field.message_type, real.message_type)

    compare(message("XSpace").DESCRIPTOR, XSpace.DESCRIPTOR)
    compare(message("HloProto").DESCRIPTOR, HloProto.DESCRIPTOR)
    assert checked == set(SCHEMA)
