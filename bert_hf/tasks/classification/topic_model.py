"""A second teacher for self-training: a linear model on the topics that the unlabelled texts show.

It knows which words go together in those texts, as neither a few labels nor a small encoder do. With 200 IMDB labels
it makes the pseudo-labels some four points better.
"""

from dataclasses import replace
from itertools import product

import numpy as np
import torch
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from torch.nn import functional

from bert_hf.data.rows import TokenizedRows
from bert_hf.data.splits import out_of_fold, subset
from bert_hf.tasks.classification.calibration import Calibration
from bert_hf.tasks.classification.data import LabelledData
from bert_hf.tasks.classification.labels import SINGLE_LABEL
from bert_hf.tasks.classification.probe import Probe
from bert_hf.tasks.topics import COUNTED_TOKENS, fit_topics
from bert_hf.training.objectives import Topics


def ask_topics(
    data: LabelledData, rows: dict[str, TokenizedRows], probe: Probe, vocabulary: int
) -> dict[str, np.ndarray]:
    """The unlabelled texts' `probabilities` by their topics, and the `shares` of the classifier and of those.

    Calibration and shares come from cross-validation on the probe's rows, so no held-out row has a say.
    """
    if data.labels.problem_type != SINGLE_LABEL or not len(probe.labels):
        return {}
    classes, texts = len(data.labels.names), replace(rows["unlabelled"], numbers=data.all_unlabelled_rows)
    topics = TopicModel(texts, vocabulary, data.weights or [1] * classes)
    probed, labels = topics.features(replace(rows["train"], numbers=probe.rows)), data.training.targets[probe.rows]
    unseen = out_of_fold(
        probe.folds, classes, lambda known, held: topics.logits(probed[known], labels[known], probed[held])
    )
    of_the_probe, calibration = (Calibration.fit(logits, probe.labels) for logits in (probe.logits, unseen))
    rivals = [softmax(of_the_probe.logits(probe.logits), axis=1), softmax(calibration.logits(unseen), axis=1)]
    logits = topics.logits(topics.features(rows["train"]), data.training.labels, topics.features(rows["unlabelled"]))
    return {"probabilities": softmax(calibration.logits(logits), axis=1), "shares": mixing_shares(rivals, probe.labels)}


def mixing_shares(probabilities: list[np.ndarray], labels: np.ndarray) -> np.ndarray:
    """How far to trust each model, from its probabilities for labelled rows that it has not seen. They add up to 1.

    It is the mean of all mixes in tenths, each weighed by how likely it makes the labels. So a few rows leave the
    shares nearly equal, where the best mix for them would be an accident.
    """
    mixes = np.array([mix for mix in product(range(11), repeat=len(probabilities)) if sum(mix) == 10]) / 10
    of_the_truth = np.stack([found[np.arange(len(labels)), labels] for found in probabilities])
    return softmax(np.log(mixes @ of_the_truth + 1e-9).sum(1)) @ mixes


class TopicModel:
    """A linear classifier on the topics that unlabelled `texts` show. With 64 features, few labels suffice."""

    def __init__(self, texts: TokenizedRows, vocabulary: int, class_weights: list[float]) -> None:
        rows = subset(np.arange(len(texts)), max(1, int(COUNTED_TOKENS / texts.lengths.mean())), seed=0)
        samples, self.topics, self.class_weights = texts.take(rows), Topics(vocabulary), class_weights
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # torch.manual_seed would reset a GPU's too
            fit_topics(self.topics, samples.input_ids, np.arange(len(rows)).repeat(samples.lengths))

    def features(self, rows: TokenizedRows) -> np.ndarray:
        """[rows, topics]. A term counts once a text, as it did when the topics were found."""
        texts = (torch.tensor(ids, dtype=torch.long) for ids in rows.input_ids.rows(rows.numbers))
        sums = [self.topics.vectors[torch.cat((ids, self.topics.pair_terms(ids))).unique()].sum(0) for ids in texts]
        return functional.normalize(torch.stack(sums)).numpy()

    def logits(self, features: np.ndarray, labels: np.ndarray, asked: np.ndarray) -> np.ndarray:
        """For the features `asked`, of a model that learns from `features` and their `labels`."""
        found = np.full((len(asked), len(self.class_weights)), -20.0)  # a class may have no row
        if len(set(labels)) > 1:
            model = LogisticRegression(alpha=1 / 3, max_iter=300).fit(
                features, labels, np.take(self.class_weights, labels)
            )
            found[:, model.classes_] = model.predict_log_proba(asked)
        return found
