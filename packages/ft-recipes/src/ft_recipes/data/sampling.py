"""Seeded choices of rows: those held out, and those repeated in a mix."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest


def choose(hashes: NDArray[np.uint64], count: int, seed: int, purpose: str) -> NDArray[np.bool_]:
    """Choose `count` rows by their content, so that copies of a row stay together and order plays no part."""
    chosen = np.zeros(len(hashes), dtype=bool)
    chosen[ranking(hashes, seed, purpose)[:count]] = True
    return chosen


def ranking(hashes: NDArray[np.uint64], seed: int, purpose: str) -> NDArray[np.intp]:
    """The indices in a seeded order, which is the same for two hashes in any array."""
    keys = hashes ^ np.uint64(xxh3_64_intdigest(f"{purpose} {seed}".encode()))
    # An odd multiplier carries the seed's effect from the low bits into the ranking.
    keys *= np.uint64(0x9E3779B97F4A7C15)
    return np.argsort(keys, kind="stable")


def mixed_sizes(sizes: Sequence[int], weights: Sequence[float]) -> list[float]:
    """The rows of each dataset in the shortest epoch that has these shares and leaves no row out."""
    scale = max(size / weight for size, weight in zip(sizes, weights, strict=True))
    return [max(size, scale * weight) for size, weight in zip(sizes, weights, strict=True)]
