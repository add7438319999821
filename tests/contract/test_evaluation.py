import numpy as np
import pytest
from sklearn import metrics

import tpukit as tk
from tests.support import blobs


def untrained(adapter, kernel, data, **kind):
    model, options = adapter.linear(kernel, rate=0.0, **kind)
    return tk.fit(model, data, steps=1, batch_size=8, **options)


def test_1003_examples_give_the_true_loss_at_any_batch_size(adapter):
    x, y = blobs(1003)
    x[-43:] *= -4  # The last batch is unlike the rest, so any wrong weight shows.
    kernel = np.eye(4, 3)
    run = untrained(adapter, kernel, (x, y))

    scores = np.exp(x.astype(float) @ kernel)
    scores /= scores.sum(1, keepdims=True)
    for batch_size in (64, 7, 5000):
        result = run.evaluate((x, y), batch_size=batch_size)
        assert result.count == 1003
        assert result.metrics["loss"] == pytest.approx(metrics.log_loss(y, scores), rel=1e-5)
        assert result.metrics["accuracy"] == pytest.approx(np.mean(scores.argmax(1) == y))
        np.testing.assert_array_equal(
            result.confusion, metrics.confusion_matrix(y, scores.argmax(1))
        )
        np.testing.assert_allclose(result.confidence, scores.max(1), rtol=1e-5)
        np.testing.assert_allclose(run.predict(x, batch_size=batch_size), x @ kernel, atol=1e-6)


def test_ten_rows_with_the_last_two_wrong_score_exactly_eight_tenths(adapter):
    x = np.tile(np.float32([1, 0]), (10, 1)) * np.arange(1, 11, dtype=np.float32)[:, None]
    y = np.array([0] * 8 + [1] * 2)
    result = untrained(adapter, np.eye(2), (x, y)).evaluate((x, y), batch_size=8)
    assert result.metrics["accuracy"] == pytest.approx(0.8)
    assert result.mistakes.tolist() == [9, 8]


def test_fewer_examples_than_devices(adapter):
    x, y = blobs(3)
    run = untrained(adapter, np.eye(4, 3), (x, y))
    assert run.evaluate((x, y)).metrics["accuracy"] == np.mean(x[:, :3].argmax(1) == y)
    assert run.predict(x[:1]).shape == (1, 3)


def test_numbers_are_scored_without_broadcasting(adapter):
    x, _ = blobs(45)
    y = x.sum(1) + np.arange(45, dtype=np.float32)
    result = untrained(adapter, np.ones((4, 1)), (x, y), numbers=True).evaluate((x, y))
    assert result.metrics["loss"] == pytest.approx(np.mean(np.arange(45) ** 2), rel=1e-5)
    assert result.metrics["mae"] == pytest.approx(22, rel=1e-5)
    assert (result.confusion, result.mistakes[0]) == (None, 44)


def test_validation_follows_each_epoch_and_equals_evaluate(adapter):
    held_out = blobs(37, seed=1)
    model, options = adapter.deep()
    run = tk.fit(model, blobs(100), validation=held_out, epochs=3, **options)
    assert [step for step, _ in run.history["val_loss"]] == [4, 7, 10]
    final = {name: run.history[f"val_{name}"][-1][1] for name in ("loss", "accuracy")}
    assert final == run.evaluate(held_out).metrics


def test_labels_are_matched_by_name(adapter):
    x, y = blobs(60)
    names = np.array(["cat", "dog", "fox"])
    run = untrained(adapter, np.eye(4, 3), (x, names[y]))
    result = run.evaluate((x[y > 0], names[y[y > 0]]))  # No cat here.
    assert result.classes == ("cat", "dog", "fox")
    assert result.metrics["accuracy"] == pytest.approx(np.mean(x[y > 0, :3].argmax(1) == y[y > 0]))
    assert run.evaluate((x[:2], ["dog", "Fox"])).labels.tolist() == [1, 2]
    with pytest.raises(tk.Error, match="'foxx' is not one of the classes.*Did you mean 'fox'"):
        run.evaluate((x[:2], ["dog", "foxx"]))
