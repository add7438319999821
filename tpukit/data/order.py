"""Seeded orders. They are pure functions of their arguments, so any position can be had again."""

import numpy as np


def permutation(count: int, seed: int, *stream: int) -> np.ndarray:
    # NumPy promises that RandomState, unlike Generator, gives the same numbers in every version.
    return np.random.RandomState([seed % 2**32, seed // 2**32, *stream]).permutation(count)


def scramble(numbers: np.ndarray, seed: int) -> np.ndarray:
    """64 random bits for each number, from it and the seed alone. This is SplitMix64."""
    bits = numbers.astype(np.uint64) + np.uint64((seed + 1) * 0xD1342543DE82EF95 % 2**64)
    bits = bits * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


class EndlessOrder:
    """One seeded permutation of `range(count)` after another."""

    def __init__(self, count: int, seed: int) -> None:
        self._count, self._seed = count, seed
        self._cached: tuple[int, np.ndarray] | None = None

    def between(self, start: int, stop: int) -> np.ndarray:
        pieces = []
        while start < stop:
            epoch, offset = divmod(start, self._count)
            cached = self._cached
            if cached is None or cached[0] != epoch:
                cached = self._cached = epoch, permutation(self._count, self._seed, 0, epoch)
            pieces.append(cached[1][offset : offset + stop - start])
            start += len(pieces[-1])
        return np.concatenate(pieces)
