"""Random draws as a function of (seed, epoch, row, position), so that no batch size, worker or rank changes them."""

import numpy as np
import xxhash

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
IS_NEXT, IS_RANDOM = 0, 1
_ATTEMPTS = 32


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


def draw_replies(
    contents: np.ndarray, documents: np.ndarray, replies: np.ndarray, pool: np.ndarray, keys: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each true reply, or half of the time one from `pool` that reads differently; and the NSP labels.

    `contents` and `documents` have a number for every text, equal for equal texts and for those of one document.
    """
    drawn, labels = replies.copy(), np.full(len(replies), IS_NEXT)
    waiting = np.flatnonzero(keys & 1)
    for attempt in range(_ATTEMPTS):
        if not len(waiting):
            break
        candidates = pool[draw(keys[waiting], np.array([attempt])) % len(pool)]
        usable = contents[candidates] != contents[replies[waiting]]
        if attempt < _ATTEMPTS // 2:  # after that, a corpus of few documents makes do with the same document
            usable &= documents[candidates] != documents[replies[waiting]]
        drawn[waiting[usable]] = candidates[usable]
        labels[waiting[usable]] = IS_RANDOM
        waiting = waiting[~usable]
    return drawn, labels
