"""Preflight's step times against published runs.

python benchmarks/estimates.py [a word of each run's name ...]

The status is 1 if a range misses a run that the method was tuned on. The others are its test.
"""

import math
import os
import sys
import time
from dataclasses import dataclass
from functools import partial

import estimates_models as models
import numpy as np
import optax

import tpukit as tk


@dataclass(frozen=True)
class Examples:
    """Data that is read as it is needed, like that of the published runs."""

    x: np.ndarray
    y: np.ndarray

    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        return self.x, self.y


def tokens(length):
    return Examples(np.zeros(length, np.int32), np.zeros(length, np.int32))


def resnet(target):
    images = Examples(np.zeros((224, 224, 3), np.float32), np.int32(0))
    optimizer = optax.sgd(0.1, momentum=0.9, nesterov=True)
    return partial(
        tk.preflight, models.ResNet50, images, target=target, batch_size=1024, optimizer=optimizer
    )


def transformer(shape, target, batch_size, length, accumulate=1):
    return partial(
        tk.preflight,
        lambda: models.Transformer(shape),
        tokens(length),
        target=target,
        batch_size=batch_size,
        optimizer=optax.adamw(1e-4),
        sharding="fsdp",
        accumulate=accumulate,
    )


RUNS = {  # The check, and the published seconds a step.
    # google/flax, examples/imagenet/README.md
    "ResNet-50, v3-8": (resnet("v3-8"), 0.1266),
    "ResNet-50, v3-32": (resnet("v3-32"), 0.0604),
    # The author of shawwn/ml-notes: about 10 examples a second, with no batch size given.
    "GPT-2 1.5B, v3-8": (transformer(models.GPT2_XL, "v3-8", 32, 1024), 32 / 10),
    # AI-Hypercomputer/tpu-recipes, training/trillium/Llama3.1-8B-MaxText/v6e-8
    # It keeps activations on the host; accumulating makes as much room.
    "Llama 3.1 8B, v6e-8": (transformer(models.LLAMA_8B, "v6e-8", 24, 8192, 3), 3.443),
    # mosaicml/llm-foundry's training benchmarks: 363,645 tokens a second.
    "MPT 1B, 8xH100": (transformer(models.MPT_1B, "8xH100", 112, 2048), 112 * 2048 / 363_645),
}

# That recipe turns collective matmuls off.
FLAGS = {"Llama 3.1 8B, v6e-8": "--xla_jf_spmd_threshold_for_windowed_einsum_mib=1000000"}


def main(words):
    print("| Run | Method | Published | Range | Middle's error | Inside | Memory | Took |")
    print("|---|---|---|---|---|---|---|---|")
    missed = False
    for name, (check, published) in RUNS.items():
        if words and not any(word.lower() in name.lower() for word in words):
            continue
        os.environ["LIBTPU_INIT_ARGS"] = FLAGS.get(name, "")
        for compiled in (True, False) if "H100" not in name else (False,):
            started = time.monotonic()
            report = check(compile=compiled, timeout_seconds=1800)
            took = time.monotonic() - started
            if report.step_seconds_range is None:
                print(f"| {name} | {report.method} | {published:.3g} s | {report.blockers[0]} |")
                missed = True
                continue
            low, high = report.step_seconds_range
            inside = low <= published <= high <= 3 * low
            missed |= not inside and "v3" in name
            print(
                f"| {name} | {report.method} | {published:.3g} s | {low:.3g} to {high:.3g} s "
                f"| {math.sqrt(low * high) / published - 1:+.0%} | {'yes' if inside else 'NO'} "
                f"| {report.peak_bytes / 2**30:.1f} GiB | {took:.0f} s |",
                flush=True,
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
