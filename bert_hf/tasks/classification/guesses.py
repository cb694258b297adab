"""Better guesses for unlabelled texts than a classifier's own. A student that only copies those learns nothing new."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from torch.nn import functional

from bert_hf.data.rows import TokenizedRows
from bert_hf.data.splits import subset
from bert_hf.inference.calibration import Calibration
from bert_hf.tasks.topics import COUNTED_TOKENS, fit_topics
from bert_hf.training.objectives import Topics

# Many classes are subjects or intents, and neighbours share those. Two or three, such as moods, cut across the
# neighbourhoods: there smoothing cost up to three points.
FEWEST_CLASSES_FOR_NEIGHBOURS = 10
_NEIGHBOURS, _OWN_SHARE, _ROUNDS = 8, 0.2, 2
_MOST_COMPARED = 20_000  # texts among which neighbours are sought; the cost grows with their square
_SHARPNESS = 2.0
_FOLDS = 5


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


class TopicModel:
    """A linear classifier on the topics that unlabelled `texts` show. With 64 features, few labels suffice."""

    def __init__(self, texts: TokenizedRows, vocabulary: int) -> None:
        rows = subset(np.arange(len(texts)), max(1, int(COUNTED_TOKENS / texts.lengths.mean())), seed=0)
        samples, self.topics = texts.take(rows), Topics(vocabulary)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # torch.manual_seed would reset a GPU's too
            fit_topics(self.topics, samples.input_ids, np.arange(len(rows)).repeat(samples.lengths))

    def _features(self, rows: TokenizedRows) -> np.ndarray:
        """[rows, topics]. A term counts once a text, as it did when the topics were found."""
        texts = (torch.tensor(ids, dtype=torch.long) for ids in rows.input_ids.rows(rows.numbers))
        sums = [self.topics.vectors[torch.cat((ids, self.topics.pair_terms(ids))).unique()].sum(0) for ids in texts]
        return functional.normalize(torch.stack(sums)).numpy()

    def chances(
        self, labelled: TokenizedRows, class_weights: Sequence[float], asked: Sequence[TokenizedRows]
    ) -> list[np.ndarray]:
        """[rows, classes] for each of `asked`. It is calibrated by cross-validation on the labelled rows."""
        assert labelled.labels is not None
        features, labels = self._features(labelled), labelled.labels[labelled.numbers]

        def logits(known: np.ndarray, others: np.ndarray) -> np.ndarray:
            found = np.full((len(others), len(class_weights)), -20.0)  # a class may have no row
            if len(set(labels[known])) > 1 and len(others):
                weights = np.take(class_weights, labels[known])
                model = LogisticRegression(alpha=1 / 3, max_iter=300).fit(features[known], labels[known], weights)
                found[:, model.classes_] = model.predict_log_proba(others)
            return found

        folds, unseen = np.arange(len(labels)) % _FOLDS, np.zeros((len(labels), len(class_weights)))
        for fold in range(_FOLDS):
            unseen[folds == fold] = logits(folds != fold, features[folds == fold])
        calibration = Calibration.fit(unseen, labels)
        return [softmax(calibration.logits(logits(folds >= 0, self._features(rows))), axis=1) for rows in asked]


def mixing_shares(chances: Sequence[np.ndarray], labels: np.ndarray) -> np.ndarray:
    """How far to trust each model, from its probabilities for labelled rows that none has seen. They add up to 1.

    It is the mean of all mixes in tenths, each weighed by how likely it makes the labels. So a few rows leave the
    shares nearly equal, where the best mix for them would be an accident.
    """
    mixes = np.array([mix for mix in product(range(11), repeat=len(chances)) if sum(mix) == 10]) / 10
    of_the_truth = np.stack([found[np.arange(len(labels)), labels] for found in chances])
    return softmax(np.log(mixes @ of_the_truth + 1e-9).sum(1)) @ mixes


def sharpened(chances: np.ndarray) -> np.ndarray:
    raised = chances**_SHARPNESS
    return raised / raised.sum(1, keepdims=True)
