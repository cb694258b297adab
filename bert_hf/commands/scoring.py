"""A classifier's results on labelled rows: the metrics, and the files that explain them."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bert_hf.commands.labelled_data import Split
from bert_hf.data.classification import text_columns
from bert_hf.data.labels import MULTI_LABEL, REGRESSION
from bert_hf.data.writing import write_table
from bert_hf.model import BertHFConfig, BertHFForSequenceClassification
from bert_hf.training import metrics
from bert_hf.training.plots import plot_confusion

logger = logging.getLogger(__name__)
_MOST_MISTAKES = 200
_MOST_CLASSES_LOGGED = 40


def label_names(config: BertHFConfig) -> list[str]:
    return [config.id2label[index] for index in range(config.num_labels)]


def spelled(decisions: np.ndarray, config: BertHFConfig) -> list[Any]:
    """Decisions, or true labels, as the user wrote them."""
    names = label_names(config)
    if config.problem_type == REGRESSION:
        return [float(str(value)) for value in decisions]  # the shortest form of each fp32 number
    if config.problem_type == MULTI_LABEL:
        return [[names[index] for index in np.flatnonzero(row)] for row in decisions]
    return [names[index] for index in decisions]


def answers(logits: np.ndarray, config: BertHFConfig) -> dict[str, list[Any]]:
    """Each row's `prediction`, and its `score`: the probability of each label predicted; None in regression."""
    decisions = metrics.decide(logits, config.problem_type)
    chances = metrics.probabilities(logits, config.problem_type).round(6)
    if config.problem_type == REGRESSION:
        scores = [None] * len(logits)
    elif config.problem_type == MULTI_LABEL:
        scores = [row[chosen > 0].tolist() for row, chosen in zip(chances, decisions, strict=True)]
    else:
        scores = chances.max(1).tolist()
    return {"prediction": spelled(decisions, config), "score": scores}


@dataclass
class Scored:
    model: BertHFForSequenceClassification
    split: Split
    logits: np.ndarray

    def __post_init__(self) -> None:
        self.config = self.model.config
        self.labels = self.split.targets[self.split.rows]
        self.losses = self.model.sample_losses(torch.from_numpy(self.logits), torch.from_numpy(self.labels)).numpy()

    def metrics(self, known_labels: np.ndarray, prefix: str = "") -> dict[str, float]:
        values = metrics.score(self.logits, self.labels, self.config.problem_type, known_labels)
        return {f"{prefix}{name}": value for name, value in {"loss": float(self.losses.mean()), **values}.items()}

    def explain(self, folder: Path | None) -> None:
        """Logs the per-class table; with a folder, also writes it, the confusion matrix and the worst mistakes."""
        decisions, names = metrics.decide(self.logits, self.config.problem_type), label_names(self.config)
        if self.config.problem_type != REGRESSION:
            table = metrics.per_class(metrics.class_counts(decisions, self.labels, len(names)))
            logger.info("%-24s precision  recall      f1  support", "label")
            for index, name in enumerate(names[:_MOST_CLASSES_LOGGED]):
                logger.info("%-24s %9.3f %7.3f %7.3f %8d", name, *(column[index] for column in table.values()))
            if folder:
                columns = {name: values.round(4).tolist() for name, values in table.items()}
                write_table(folder / "per_class.csv", [{"label": names, **columns}])
                plot_confusion(decisions, self.labels, names, folder / "confusion_matrix.png")
        if folder:
            wrong = np.flatnonzero((decisions != self.labels).reshape(len(decisions), -1).any(1))
            write_table(folder / "mistakes.csv", [self._rows(wrong[np.argsort(-self.losses[wrong])][:_MOST_MISTAKES])])

    def _rows(self, indices: np.ndarray) -> dict[str, list[Any]]:
        table = self.split.examples.dataset.with_format("arrow")[self.split.rows[indices].tolist()]
        return {
            "row": table["row"].to_pylist(),
            "label": spelled(self.labels[indices], self.config),
            **answers(self.logits[indices], self.config),
            **dict(zip(("text", "text_pair"), text_columns(table), strict=False)),
        }
