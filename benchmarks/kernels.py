"""`tk.kernels` against SciPy and NumPy, on float32 noise. `--smoke` only checks that it runs.

Each contender starts with its input in its own memory, and has been called once, so that neither a
transfer nor a compilation is timed. They alternate, and their answers must agree.
"""

import argparse
import statistics
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.signal
import scipy.special

from tpukit import kernels

TURNS, TOP = 7, 20


def reductions(x, on_device):
    ours = partial(kernels.reduce, x=on_device, axis=-1)
    peers = {"scipy.special.logsumexp": partial(scipy.special.logsumexp, x, axis=-1)}
    yield "reduce, logaddexp", partial(ours, jnp.logaddexp), peers
    yield (
        "reduce, hypot",
        partial(ours, jnp.hypot),
        {"np.hypot.reduce": lambda: np.hypot.reduce(x, -1)},
    )
    yield "reduce, maximum", partial(ours, jnp.maximum), {"np.max": partial(x.max, -1)}


def scipy_peaks(x, distance):
    """The same answer as ours: the highest peaks of each row, in order."""
    rows = []
    for row in x:
        heights = row[scipy.signal.find_peaks(row, distance=distance)[0]]
        rows.append(np.sort(np.partition(heights, -TOP)[-TOP:])[::-1])
    return np.stack(rows)


def our_peaks(x, distance):
    return kernels.find_peaks(x, top=TOP, distance=distance or 1).heights


def searches(x):
    for name, signal, distance in [
        ("find_peaks", x, None),
        ("find_peaks, distance 25", x, 25),
        ("find_peaks, plateaus", np.round(100 * x), None),
    ]:
        peers = {"scipy.signal.find_peaks": partial(scipy_peaks, signal, distance)}
        yield name, partial(our_peaks, jnp.asarray(signal), distance), peers


def convolutions(x, on_device):
    for length in (63, 1023):
        taps = np.random.default_rng(1).standard_normal((1, length), np.float32)
        peers = {
            f"scipy.signal.{peer.__name__}": partial(peer, x, taps, axes=-1)
            for peer in (scipy.signal.oaconvolve, scipy.signal.fftconvolve)
        }
        yield (
            f"convolve, {length} taps",
            partial(kernels.convolve, on_device, jnp.asarray(taps)),
            peers,
        )


def timed(call):
    started = time.perf_counter()
    result = jax.block_until_ready(call())
    return result, 1000 * (time.perf_counter() - started)


def compare(name, shape, ours, peers, turns):
    answer, first = timed(ours)
    for peer in peers.values():
        expected = peer()
        # NumPy's own running total is this far off, in float32.
        np.testing.assert_allclose(answer, expected, rtol=0, atol=0.01 * abs(expected).max())
    calls = {"ours": ours} | peers
    times = [[timed(call)[1] for call in calls.values()] for _ in range(turns)]
    medians = dict(zip(calls, map(statistics.median, zip(*times, strict=True)), strict=True))
    peer = min(peers, key=medians.get)
    print(
        f"| {name} | {shape[0]:,} × {shape[1]:,} | {first:,.0f} | {medians['ours']:.2f} "
        f"| {medians[peer]:.2f} | {medians[peer] / medians['ours']:.2f} | `{peer}` |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true")
    smoke = parser.parse_args().smoke
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, SciPy {scipy.__version__}\n")
    print("| Kernel | Input | First call, ms | tpukit, ms | Peer, ms | Speed-up | Fastest peer |")
    print("|---|---|--:|--:|--:|--:|---|")
    for shape in [(2, 2048)] if smoke else [(1, 1_000_003), (128, 8191)]:
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        on_device = jnp.asarray(x)
        for name, ours, peers in (
            *reductions(x, on_device),
            *searches(x),
            *convolutions(x, on_device),
        ):
            compare(name, shape, ours, peers, 1 if smoke else TURNS)


if __name__ == "__main__":
    main()
