"""A classifier's results on labelled rows: the metrics, and the files that explain them."""

import copy
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import logit

from bert_hf.data.coverage import text_columns
from bert_hf.files.writing import write_table
from bert_hf.inference.plots import plot_confusion
from bert_hf.inference.scores import Scores, per_class, per_class_lines, prefixed, resampled_sums, with_interval
from bert_hf.model import BertHFConfig
from bert_hf.model.losses import label_losses
from bert_hf.tasks.classification import metrics
from bert_hf.tasks.classification.decisions import answers, decide, probabilities, spelled
from bert_hf.tasks.classification.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from bert_hf.tasks.classification.rows import Split

logger = logging.getLogger(__name__)
_MOST_MISTAKES = 200
_MOST_PAIRS_LOGGED = 5


@dataclass
class Scored:
    """A model's `logits` for a split. With several labels a row, those more probable than `threshold` are given."""

    config: BertHFConfig
    split: Split
    logits: np.ndarray
    threshold: float

    def __post_init__(self) -> None:
        self.labels = self.split.labels
        if len(self.split.names) > self.config.num_labels:
            self.config, self.logits = copy.deepcopy(self.config), self.padded(self.logits)
            self.config.id2label = dict(enumerate(self.split.names))
        self.decisions = decide(self.logits, self.config.problem_type, self.threshold)
        self.scores = probabilities(self.logits, self.config.problem_type).max(1)

    def padded(self, logits: np.ndarray) -> np.ndarray:
        """With a column that never wins for each label that only the split has."""
        missing = max(0, len(self.split.names) - logits.shape[1])
        return np.hstack([logits, np.minimum(logits.min(1, keepdims=True) - 1, -20).repeat(missing, 1)])

    def metrics(self, known_labels: np.ndarray | None) -> Scores:
        """With `known_labels`, also as `baseline_*` the scores of always answering the commonest of those."""
        problem_type = self.config.problem_type
        losses = label_losses(self.config, torch.from_numpy(self.logits), torch.from_numpy(self.labels)).numpy()
        sums = resampled_sums(loss=losses)
        found = with_interval("loss", sums["loss"] / sums["rows"])
        found |= metrics.score(self.logits, self.labels, problem_type, self.threshold)
        if problem_type == SINGLE_LABEL:
            found |= metrics.calibration_error(self.scores, self.decisions == self.labels)
        if known_labels is not None:
            of_one_answer = metrics.score_one_answer(self.labels, problem_type, self.config.num_labels, known_labels)
            found |= prefixed("baseline", of_one_answer)
        return found | {"samples": len(self.labels)}

    def explain(self, folder: Path | None) -> None:
        """Logs each class's scores and the most confused pairs; with a folder, also writes them, and the mistakes."""
        decisions = self.decisions
        if self.config.problem_type != REGRESSION:
            self._explain_classes(decisions, folder)
        if folder and self.config.problem_type == SINGLE_LABEL:
            write_table(folder / "coverage.csv", [coverage_table(self.scores, decisions == self.labels)])
        if folder:
            write_table(folder / "mistakes.csv", [self.rows(self._mistakes(decisions)[:_MOST_MISTAKES])])

    def _explain_classes(self, decisions: np.ndarray, folder: Path | None) -> None:
        names = self.config.label_names
        table = per_class(names, **metrics.counts(decisions, self.labels, len(names)))
        logger.info("%s", per_class_lines(table))

        true, predicted, rows = metrics.confusions(decisions, self.labels)
        wrong = np.flatnonzero(true != predicted)
        wrong = wrong[np.argsort(-rows[wrong], kind="stable")]
        for pair in wrong[:_MOST_PAIRS_LOGGED]:
            logger.info("%s was taken for %s in %d row(s)", names[true[pair]], names[predicted[pair]], rows[pair])
        if folder:
            write_table(folder / "per_class.csv", [table | {"id": list(range(len(names)))}])
            pairs = {"label": [names[i] for i in true[wrong]], "prediction": [names[i] for i in predicted[wrong]]}
            write_table(folder / "confused_pairs.csv", [pairs | {"rows": rows[wrong].tolist()}])
            plot_confusion(true, predicted, rows, np.array(table["support"]), names, folder / "confusion_matrix.png")

    def _mistakes(self, decisions: np.ndarray) -> np.ndarray:
        """The rows that are wrong, the surest first; in regression, the furthest off."""
        wrong = (decisions != self.labels).reshape(len(decisions), -1)
        if self.config.problem_type == REGRESSION:
            sureness = np.abs(decisions - self.labels)
        elif self.config.problem_type == MULTI_LABEL:
            sureness = (np.abs(self.logits - logit(self.threshold)) * wrong).max(1)
        else:
            sureness = self.scores
        rows = np.flatnonzero(wrong.any(1))
        return rows[np.argsort(-sureness[rows], kind="stable")]

    def rows(self, indices: np.ndarray) -> dict[str, list[Any]]:
        """As a report lists them. Where the data has several files, each row's is named."""
        examples, rows = self.split.examples, self.split.rows[indices]
        table = examples.dataset.with_format("arrow")[rows.tolist()]
        files = [Path(examples.file_names[at]).name for at in np.searchsorted(examples.file_ends, rows, "right")]
        return {
            **({"file": files} if len(examples.file_names) > 1 else {}),
            "row": table["row"].to_pylist(),
            "label": spelled(self.labels[indices], self.config),
            **answers(self.logits[indices], self.config, threshold=self.threshold if self.labels.ndim == 2 else None),
            **dict(zip(("text", "text_pair"), text_columns(table), strict=False)),
        }


def coverage_table(scores: np.ndarray, is_right: np.ndarray) -> dict[str, list[float]]:
    """For each threshold that some row reaches: the share of rows that would be answered, and their accuracy."""
    thresholds = [cut for cut in (0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99) if (scores >= cut).any()]
    return {
        "threshold": thresholds,
        "coverage": [round(float((scores >= cut).mean()), 4) for cut in thresholds],
        "accuracy": [round(float(is_right[scores >= cut].mean()), 4) for cut in thresholds],
    }
