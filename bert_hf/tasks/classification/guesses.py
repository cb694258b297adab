"""Better guesses for unlabelled texts than a classifier's own. A student that only copies those learns nothing new."""

import numpy as np
import torch
from torch.nn import functional

_NEIGHBOURS, _OWN_SHARE, _ROUNDS = 8, 0.2, 2
_MOST_COMPARED = 20_000  # texts among which neighbours are sought; the cost grows with their square
_SHARPNESS = 2.0


def with_neighbours(chances: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Each text's probabilities, [texts, classes], drawn towards those of the texts that the encoder finds alike."""
    vectors = functional.normalize(torch.from_numpy(features - features.mean(0)))
    smoothed, groups = chances.copy(), -(-len(chances) // _MOST_COMPARED)
    for group in (slice(first, None, groups) for first in range(groups)):
        among = vectors[group]
        # A class must be able to fill a neighbourhood, or small ones would be outvoted.
        count = int(np.clip(len(among) // (10 * chances.shape[1]), 1, _NEIGHBOURS))
        nearest = torch.cat([(part @ among.T).topk(count).indices for part in among.split(1024)]).numpy()
        for _ in range(_ROUNDS):
            smoothed[group] = _OWN_SHARE * chances[group] + (1 - _OWN_SHARE) * smoothed[group][nearest].mean(1)
    return smoothed


def best_share(ours: np.ndarray, theirs: np.ndarray, labels: np.ndarray) -> float:
    """How much of another model's probabilities to mix into ours, judged on labelled rows that neither has seen."""
    ours, theirs = (chances[np.arange(len(labels)), labels] for chances in (ours, theirs))
    return max((0.15, 0.3, 0.5, 0.7), key=lambda share: np.log((1 - share) * ours + share * theirs + 1e-9).sum())


def sharpened(chances: np.ndarray) -> np.ndarray:
    raised = chances**_SHARPNESS
    return raised / raised.sum(1, keepdims=True)
