"""Random draws as a function of (seed, epoch, row, position), so that no batch size, worker or rank changes them."""

import numpy as np
import xxhash

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def scramble(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function: uint64 in, evenly spread uint64 out."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> 31)


def draw(keys: np.ndarray, counters: np.ndarray) -> np.ndarray:
    """Number `counters` of the stream that each key starts."""
    return scramble(keys + (counters.astype(np.uint64) + 1) * _GOLDEN)


def row_keys(seed: int, epoch: int, rows: np.ndarray, purpose: int = 0) -> np.ndarray:
    return draw(np.array([xxhash.xxh3_64_intdigest(f"{seed} {epoch} {purpose}".encode())], np.uint64), rows)
