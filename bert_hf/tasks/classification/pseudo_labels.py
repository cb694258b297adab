"""Self-training's pseudo-labels. A student that only copies a classifier's answers learns nothing new.

So those are mixed with the answers of two models that count words and err elsewhere, and drawn towards the neighbours'.
"""

from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import torch
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from torch.nn import functional

from bert_hf.convert.loading import load_model, load_tokenizer
from bert_hf.data.rows import TokenizedRows
from bert_hf.data.splits import out_of_fold, subset
from bert_hf.model import BertHFForSequenceClassification
from bert_hf.runs.run import Run
from bert_hf.tasks.classification.baseline import WordCountModel
from bert_hf.tasks.classification.calibration import Calibration
from bert_hf.tasks.classification.data import LabelledData
from bert_hf.tasks.classification.decisions import as_targets
from bert_hf.tasks.classification.labels import SINGLE_LABEL
from bert_hf.tasks.classification.probe import Probe
from bert_hf.tasks.topics import COUNTED_TOKENS, fit_topics
from bert_hf.training.evaluation import predict_features
from bert_hf.training.objectives import Topics

# Many classes are subjects or intents, and neighbours share those. Two or three, such as moods, cut across the
# neighbourhoods: there smoothing cost up to three points.
_FEWEST_CLASSES_FOR_NEIGHBOURS = 10
_NEIGHBOURS, _OWN_SHARE, _ROUNDS = 8, 0.2, 2
_MOST_COMPARED = 20_000  # texts among which neighbours are sought; the cost grows with their square
_SHARPNESS = 2.0


def pseudo_label(run: Run, folder: Path, texts: TokenizedRows, counted: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """For `with_soft_labels`, from the classifier in `folder`. `counted` is what `count_models` gave."""
    model = load_model(BertHFForSequenceClassification, folder, new_head=False)
    features, config = predict_features(run.runner(model, shared=False), texts, load_tokenizer(folder)), model.config
    with torch.no_grad():
        logits = model.classify_pooled(torch.from_numpy(features).to(model.device)).cpu().numpy()
    targets = as_targets(logits, config.problem_type)
    if config.problem_type != SINGLE_LABEL:
        return {"unlabelled": targets}
    if counted:
        targets = np.tensordot(counted["shares"], [targets, counted["tfidf"], counted["topics"]], 1)
    if config.num_labels >= _FEWEST_CLASSES_FOR_NEIGHBOURS:
        targets = with_neighbours(targets, features)
    sharpened = targets**_SHARPNESS
    return {"unlabelled": sharpened / sharpened.sum(1, keepdims=True)}


def count_models(
    data: LabelledData, rows: dict[str, TokenizedRows], probe: Probe, vocabulary: int
) -> dict[str, np.ndarray]:
    """The unlabelled texts' probabilities by `tfidf` and by `topics`, and the `shares` of the encoder and those two.

    Calibration and shares come from cross-validation on the probe's rows, so no row that is scored has a say.
    """
    if data.labels.problem_type != SINGLE_LABEL or not len(probe.labels):
        return {}
    classes, targets = len(data.labels.names), data.training.targets
    tfidf = WordCountModel(SINGLE_LABEL, classes, data.weights).fit_split(data.training)
    topics = TopicModel(
        replace(rows["unlabelled"], numbers=data.all_unlabelled_rows), vocabulary, data.weights or [1] * classes
    )
    probed, labels = topics.features(replace(rows["train"], numbers=probe.rows)), targets[probe.rows]
    # Each model's logits: out of fold, and for the unlabelled texts.
    logits = {
        "encoder": (probe.logits, probe.logits[:0]),
        "tfidf": (
            tfidf.cross_validate(data.training, probe.rows, probe.folds),
            tfidf.scores_of_split(data.splits["unlabelled"]),
        ),
        "topics": (
            out_of_fold(
                probe.folds, classes, lambda known, held: topics.logits(probed[known], labels[known], probed[held])
            ),
            topics.logits(topics.features(rows["train"]), data.training.labels, topics.features(rows["unlabelled"])),
        ),
    }
    unseen, found = [], {}
    for name, (out_of_its_fold, unlabelled) in logits.items():
        calibration = Calibration.fit(out_of_its_fold, probe.labels)
        unseen.append(softmax(calibration.logits(out_of_its_fold), axis=1))
        found[name] = softmax(calibration.logits(unlabelled), axis=1)
    return found | {"shares": mixing_shares(unseen, probe.labels)}


def mixing_shares(probabilities: list[np.ndarray], labels: np.ndarray) -> np.ndarray:
    """How far to trust each model, from its probabilities for labelled rows that it has not seen. They add up to 1.

    It is the mean of all mixes in tenths, each weighed by how likely it makes the labels. So a few rows leave the
    shares nearly equal, where the best mix for them would be an accident.
    """
    mixes = np.array([mix for mix in product(range(11), repeat=len(probabilities)) if sum(mix) == 10]) / 10
    of_the_truth = np.stack([found[np.arange(len(labels)), labels] for found in probabilities])
    return softmax(np.log(mixes @ of_the_truth + 1e-9).sum(1)) @ mixes


def with_neighbours(probabilities: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Each text's probabilities, [texts, classes], drawn towards those of the texts that the encoder finds alike."""
    vectors = functional.normalize(torch.from_numpy(features - features.mean(0)))
    smoothed, groups = probabilities.copy(), -(-len(probabilities) // _MOST_COMPARED)
    for group in (slice(first, None, groups) for first in range(groups)):
        among = vectors[group]
        # A class must be able to fill a neighbourhood, or small ones would be outvoted.
        count = int(np.clip(len(among) // (10 * probabilities.shape[1]), 1, _NEIGHBOURS))
        nearest = torch.cat([(part @ among.T).topk(count).indices for part in among.split(1024)]).numpy()
        for _ in range(_ROUNDS):
            smoothed[group] = _OWN_SHARE * probabilities[group] + (1 - _OWN_SHARE) * smoothed[group][nearest].mean(1)
    return smoothed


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
