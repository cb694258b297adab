"""Pairs for next-sentence prediction."""

import numpy as np

from bert_hf.data.randomness import draw
from bert_hf.data.segments import Segments

IS_NEXT, IS_RANDOM = 0, 1
_ATTEMPTS = 32


def draw_replies(
    segments: Segments, replies: np.ndarray, pool: np.ndarray, keys: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each true reply, or half of the time one from `pool` that reads differently; and the NSP labels."""
    drawn, labels = replies.copy(), np.full(len(replies), IS_NEXT)
    waiting = np.flatnonzero(keys & 1)
    for attempt in range(_ATTEMPTS):
        if not len(waiting):
            break
        candidates = pool[draw(keys[waiting], np.array([attempt])) % len(pool)]
        usable = segments.contents[candidates] != segments.contents[replies[waiting]]
        if attempt < _ATTEMPTS // 2:  # after that, a corpus of few documents makes do with the same document
            usable &= segments.documents[candidates] != segments.documents[replies[waiting]]
        drawn[waiting[usable]] = candidates[usable]
        labels[waiting[usable]] = IS_RANDOM
        waiting = waiting[~usable]
    return drawn, labels


def fit_pair(first: np.ndarray, second: np.ndarray, room: int) -> tuple[np.ndarray, np.ndarray]:
    """The lengths that two segments keep in `room` tokens. The longer gives way first, so both survive."""
    first = np.minimum(first, np.maximum(room - second, (room + 1) // 2))
    return first, np.minimum(second, room - first)
