"""Pairs for next-sentence prediction."""

import numpy as np

from bert_hf.data.randomness import draw

IS_NEXT, IS_RANDOM = 0, 1
_ATTEMPTS = 32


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
