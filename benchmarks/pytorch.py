"""`fit` against a hand-written PyTorch loop with the same model, optimizer and batch size.

    python benchmarks/pytorch.py

It counts this process's CPU time on one thread, so other work on the machine matters little.
"""

import os
import statistics
import time

os.environ["TPUKIT_DISPLAY"] = "off"

import numpy as np
import torch
from torch import nn

import tpukit as tk

BATCH_SIZE = 64


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64 * 11 * 11, 10)),
    )


def by_hand(model, x, y, steps):
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    x, y = torch.tensor(x), torch.tensor(y)
    for rows in torch.randint(len(x), (steps, BATCH_SIZE)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()


def by_fit(model, x, y, steps):
    tk.fit(model, {"x": x, "y": y}, steps=steps, batch_size=BATCH_SIZE)


def seconds(train, *arguments):
    started = time.process_time()
    train(*arguments)
    return time.process_time() - started


def main():
    torch.set_num_threads(1)
    tk.connect("cpu", framework="torch")
    random = np.random.default_rng(0)
    data = random.random((2048, 1, 28, 28), np.float32), random.integers(10, size=2048)
    for make, steps in ((mlp, 400), (cnn, 64)):
        by_fit(make(), *data, 1)  # Imports, and oneDNN's first kernels.
        pairs = [
            [seconds(each, make(), *data, steps) for each in (by_hand, by_fit)] for _ in range(3)
        ]
        hand, fit = (1e3 * statistics.median(each) / steps for each in zip(*pairs, strict=True))
        print(f"{make.__name__}: {hand:.2f} ms a step by hand, {fit:.2f} in fit")


if __name__ == "__main__":
    main()
