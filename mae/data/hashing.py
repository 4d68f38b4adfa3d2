"""Randomness as a function of indices. It keeps no state, and no library's upgrade can change it."""

from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Integers = NDArray[np.int64]
_FEISTEL_ROUNDS = 8


class Purpose(IntEnum):
    """Part of every key, so that no two uses share random numbers."""

    SHARDS = 1
    SAMPLES = 2
    CROP = 3
    MASK = 4
    REPLACEMENT = 5
    EVALUATION = 6
    SURVEY = 7
    AUGMENTATION = 8


def hashed(*keys: ArrayLike) -> Integers:
    """63 random bits for each tuple of keys, which broadcast. The mixer is SplitMix64's."""
    state: NDArray[Any] = np.zeros(1, np.uint64)
    for key in keys:
        state = (state ^ np.asarray(key).astype(np.uint64)) + 0x9E3779B97F4A7C15
        state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
        state = (state ^ (state >> 27)) * 0x94D049BB133111EB
        state = state ^ (state >> 31)
    return (state >> 1).astype(np.int64)


def uniform(*keys: ArrayLike) -> NDArray[np.float64]:
    return (hashed(*keys) >> 10) / 2.0**53


def permute(indices: Integers, sizes: Integers, keys: Integers) -> Integers:
    """Where the `keys`-th shuffle of `range(sizes)` puts `indices`, without building the shuffle.

    A Feistel network permutes the smallest near-square grid that covers the range; the few results that fall outside
    it go round again.
    """
    rows = np.ceil(np.sqrt(sizes)).astype(np.int64)
    columns = -(-sizes // rows)
    row, column = np.divmod(indices, columns)
    for round_keys in hashed(keys, np.arange(_FEISTEL_ROUNDS).reshape(-1, 2, 1)):
        row = (row + hashed(round_keys[0] ^ column) % rows) % rows
        column = (column + hashed(round_keys[1] ^ row) % columns) % columns
    shuffled = row * columns + column
    if (outside := shuffled >= sizes).any():
        shuffled[outside] = permute(shuffled[outside], sizes[outside], keys[outside])
    return shuffled
