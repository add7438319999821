import numpy as np
import pytest

import tpukit as tk


@pytest.mark.parametrize("shape", [(8, 8, 1), (5, 7), (96, 64, 3)])
def test_models_are_sized_from_the_data(shape):
    x = np.ones((6, *shape), np.float32)
    assert tk.models.cnn((x, list("abcdea")))(x).shape == (6, 5)
    assert tk.models.mlp((x, np.ones((6, 2))), hidden=())(x).shape == (6, 2)


def test_the_seven_line_example_learns_digits():
    train, test = tk.data.load("digits").split(0.2)
    run = tk.fit(tk.models.cnn(train), train, validation=test, epochs=10)
    assert run.evaluate(test).metrics["accuracy"] >= 0.97


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tk.models.cnn((np.ones((4, 3)), [0, 1, 0, 1])), "use tk.models.mlp"),
        (lambda: tk.models.mlp(np.ones((4, 3))), "Give labels"),
        (lambda: tk.models.mlp((np.ones((2, 3)), [125_000, 310_000])), "look like amounts"),
        (lambda: tk.models.mlp((np.ones((2, 3)), [0, 1]), hidden=[0]), "hidden=0"),
        (lambda: tk.models.mlp((np.ones((2, 3)), [0, 1]), dropout=1), "less than 1"),
    ],
)
def test_unsuitable_data_is_explained(make, message):
    with pytest.raises(tk.Error, match=message):
        make()
