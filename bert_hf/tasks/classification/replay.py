"""Updating a classifier from a file that lacks some of its classes, which training on that file alone would wreck.

The encoder stays frozen, so the features that the classifier remembers still hold. The head learns the new rows, and
goes on giving its earlier answers for those features.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from bert_hf.data.rows import TokenizedRows
from bert_hf.inference.runner import Runner
from bert_hf.model import BertHFForSequenceClassification
from bert_hf.tasks.classification.decisions import decide, has_label
from bert_hf.tasks.classification.labels import MULTI_LABEL, REGRESSION
from bert_hf.training.evaluation import predict_features
from bert_hf.training.objectives import LabelLoss
from bert_hf.training.objectives.base import Batch

_FEWEST_A_CLASS, _REMEMBERED_ROWS, _REPLAYED_ROWS = 5, 200, 2000
_MARGINS = (1.0, 6.0)  # by which a class wins, in logits, in features that are made up for it


def lacks_classes(labels: np.ndarray, known: int, classes: int, memory: dict[str, np.ndarray]) -> bool:
    """Whether one of the first `known` classes has no row now, or fewer than half of those that are remembered."""
    remembered = has_label(memory["labels"], classes).sum(0).clip(max=2 * _FEWEST_A_CLASS) if "labels" in memory else 1
    return bool((2 * has_label(labels, classes).sum(0) < remembered)[:known].any())


def to_remember(
    runner: Runner, rows: TokenizedRows, tokenizer: PreTrainedTokenizerBase, earlier: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The `features` and `labels` of a few rows of each class, from `rows` and from an `earlier` memory."""
    config, targets = runner.model.config, rows.labels
    if config.problem_type == REGRESSION or targets is None:
        return {}
    rows = replace(rows, numbers=rows.numbers[_a_few_of_each(has_label(targets[rows.numbers], config.num_labels))])
    features, labels = predict_features(runner, rows, tokenizer), has_label(targets[rows.numbers], config.num_labels)
    if "features" in earlier:
        features = np.concatenate([earlier["features"], features])
        labels = np.concatenate([has_label(earlier["labels"], config.num_labels), labels])
    kept = _a_few_of_each(labels)
    return {"features": features[kept], "labels": labels[kept]}


def _a_few_of_each(labels: np.ndarray) -> np.ndarray:
    order = np.random.default_rng(0).permutation(len(labels))
    most = max(_FEWEST_A_CLASS, _REMEMBERED_ROWS // labels.shape[1])
    return np.unique(np.concatenate([order[:1], *(order[column[order]][:most] for column in labels.T)]))


def replayed_rows(
    model: BertHFForSequenceClassification, known: int, memory: dict[str, np.ndarray], new_features: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Features, and as their labels the answers of the head's first `known` classes."""
    rng, config = np.random.default_rng(0), model.config
    weight, bias = (values[:known].detach().cpu().numpy() for values in model.classifier.parameters())
    if "features" in memory:
        # Mixes of two rows lie near the borders between classes, and keep those where they are.
        first, second = (rng.choice(memory["features"], _REPLAYED_ROWS) for _ in range(2))
        features = first + rng.uniform(0, 0.5, (_REPLAYED_ROWS, 1)) * (second - first)
    else:  # the new rows' features, each moved as little as makes some known class win
        features = rng.choice(new_features, _REPLAYED_ROWS)
        wanted = rng.normal(size=(_REPLAYED_ROWS, known)) - _MARGINS[1] * (config.problem_type == MULTI_LABEL)
        wanted[np.arange(_REPLAYED_ROWS), np.arange(_REPLAYED_ROWS) % known] += 2 + rng.uniform(*_MARGINS, len(wanted))
        features = features + (wanted - features @ weight.T - bias) @ np.linalg.pinv(weight, 1e-3).T
    logits = np.pad(features @ weight.T + bias, ((0, 0), (0, config.num_labels - known)), constant_values=-np.inf)
    return features.astype(np.float32), decide(logits, config.problem_type, config.threshold)


class ReplayLoss(LabelLoss):
    """The same as `loss`, and as much again for the head's errors on the replayed rows."""

    def __init__(self, loss: LabelLoss, features: np.ndarray, labels: np.ndarray) -> None:
        super().__init__()
        self.loss = loss
        self.features, self.labels = (
            nn.Buffer(torch.from_numpy(rows), persistent=False) for rows in (features, labels)
        )

    def forward(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        replayed = self.training_loss(model, model.classifier(self.features), self.labels) / len(self.labels)
        return {"loss": self.loss(model, batch)["loss"] + len(batch["labels"]) * replayed}
