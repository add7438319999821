"""What the live dashboard costs a fast run: the Fashion-MNIST MLP of speed.py, in a real kernel.

    python benchmarks/dashboard.py [--repeats 9]

It takes turns with the dashboard on and off. That difference is noisy, so the time that the loop
spends inside the dashboard's calls is given too, and the size and time of one late update.
"""

import argparse
import statistics

from speed import kernel

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--repeats", type=int, default=9)
with kernel("jax") as evaluate:
    turns = [
        [evaluate(f"contenders.with_display({mode!r})") for mode in ("widgets", "off")]
        for _ in range(parser.parse_args().repeats)
    ]
    seconds, size = evaluate("contenders.late_update(1_000_000)")

on, off = (statistics.median(turn[index][0] for turn in turns) for index in (0, 1))
print(f"Dashboard on: {on:,.0f} examples/s; off: {off:,.0f}; cost {1 - on / off:.1%}")
print(f"Time inside its calls: {statistics.median(turn[0][1] for turn in turns):.2%} (target 2%)")
print(f"One update after a million steps: {seconds * 1e3:.1f} ms, {size / 1e3:.1f} kB")
