"""Other libraries' datasets go straight into `fit`."""

import json

import numpy as np
import pytest
from PIL import Image

import tpukit as tk
from tests.data.makers import feed
from tests.support import blobs
from tpukit.data.adapt import as_data

X, Y = blobs(96)
PAIRS = [{"x": x, "y": y} for x, y in zip(X, Y, strict=True)]


def assert_learns(train):
    model = tk.models.mlp((X, Y), hidden=())
    run = tk.fit(model, train, steps=40, batch_size=16, learning_rate=0.1)
    assert run.evaluate((X, Y)).metrics["accuracy"] > 0.9


@pytest.mark.slow
def test_tf_data_trains_and_says_that_it_cannot_resume_exactly():
    import tensorflow as tf

    pipeline = tf.data.Dataset.from_tensor_slices((X, Y)).batch(10)
    assert_learns(pipeline)
    list((source := feed(as_data(pipeline))).batches(0, 3))
    assert not source.resumable
    with pytest.warns(tk.Notice, match="cannot resume exactly.*step 4"):
        feed(as_data(pipeline)).restore(source.position(3))


def grain_forms():
    import grain

    source = grain.MapDataset.source(PAIRS).shuffle(seed=1)
    quiet = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    sampler = grain.samplers.IndexSampler(96, shuffle=True, num_epochs=1, seed=1)
    return {
        "indexed": source,
        "batched": source.batch(5).map(dict),
        "repeated": source.repeat(),
        "iterated": source.to_iter_dataset(quiet).batch(20),
        "loader": grain.DataLoader(
            data_source=np.array(PAIRS), sampler=sampler, read_options=quiet
        ),
    }


@pytest.mark.slow
@pytest.mark.parametrize("form", ["indexed", "batched", "repeated", "iterated", "loader"])
def test_grain_trains_and_resumes_exactly(form):
    dataset = grain_forms()[form]
    assert_learns(dataset)
    unbroken = feed(as_data(dataset))
    expected = list(unbroken.batches(0, 20))
    for step in (1, 5, 12, 13):
        resumed = feed(as_data(dataset))
        resumed.restore(json.loads(json.dumps(unbroken.position(step))))
        np.testing.assert_equal(list(resumed.batches(step, 20)), expected[step:])


@pytest.mark.slow
def test_hugging_face(monkeypatch):
    import datasets

    # The variable is read once, at import, so setting it would keep later tests offline too.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    rows = datasets.Dataset.from_dict({"features": X.tolist(), "label": Y.tolist()})
    rows = rows.cast_column("label", datasets.ClassLabel(names=["a", "b", "c"]))
    assert as_data(rows).classes == as_data(rows.to_iterable_dataset()).classes == ("a", "b", "c")
    assert_learns(rows)
    assert_learns(rows.to_iterable_dataset())
    photos = datasets.Dataset.from_dict({"image": [Image.new("L", (3, 2), 255)], "label": [0]})
    assert as_data(photos)[0]["x"].tolist() == [[[1.0]] * 3] * 2
    with pytest.raises(tk.Error, match="Choose one"):
        as_data(datasets.DatasetDict(train=rows))


@pytest.mark.torch
def test_pytorch():
    torch = pytest.importorskip("torch", reason="Needs PyTorch, whose CPU build is not on PyPI.")
    tensors = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    tensors.classes = ["a", "b", "c"]

    class Iterable(torch.utils.data.IterableDataset):
        def __len__(self):
            return 96

        def __iter__(self):
            return (tensors[index] for index in range(96))

    loader = torch.utils.data.DataLoader(tensors, batch_size=10)
    assert as_data(loader).classes == ("a", "b", "c")
    for data in (tensors, loader, Iterable()):
        assert_learns(data)
