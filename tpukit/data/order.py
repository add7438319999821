"""Seeded orders. They are pure functions of their arguments, so any position can be had again."""

import numpy as np


def permutation(count: int, seed: int, *stream: int) -> np.ndarray:
    # NumPy promises that RandomState, unlike Generator, gives the same numbers in every version.
    return np.random.RandomState([seed % 2**32, seed // 2**32, *stream]).permutation(count)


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
