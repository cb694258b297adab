"""A classifier's results on labelled rows: the metrics, and the files that explain them."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import logit

from bert_hf.data.classification import Split, text_columns
from bert_hf.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from bert_hf.files.writing import write_table
from bert_hf.inference import metrics
from bert_hf.inference.calibration import calibration_error, coverage_table
from bert_hf.inference.decisions import answers, decide, probabilities, spelled
from bert_hf.inference.plots import plot_confusion
from bert_hf.model import BertHFConfig
from bert_hf.model.losses import label_losses

logger = logging.getLogger(__name__)
_MOST_MISTAKES = 200
_MOST_PAIRS_LOGGED = 5
_MOST_CLASSES_LOGGED = 40


@dataclass
class Scored:
    config: BertHFConfig
    split: Split
    logits: np.ndarray

    def __post_init__(self) -> None:
        self.labels = self.split.labels
        self.decisions = decide(self.logits, self.config.problem_type, self.config.threshold)
        self.scores = probabilities(self.logits, self.config.problem_type).max(1)
        self.losses = label_losses(self.config, torch.from_numpy(self.logits), torch.from_numpy(self.labels)).numpy()

    def metrics(self, known_labels: np.ndarray, prefix: str = "") -> dict[str, float]:
        values = metrics.score(self.logits, self.labels, self.config.problem_type, known_labels, self.config.threshold)
        if self.config.problem_type == SINGLE_LABEL:
            values["calibration_error"] = calibration_error(self.scores, self.decisions == self.labels)
        return {f"{prefix}{name}": value for name, value in {"loss": float(self.losses.mean()), **values}.items()}

    def is_no_better_than_guessing(self) -> bool:
        return metrics.is_no_better_than_guessing(self.decisions, self.labels, self.config.problem_type)

    def explain(self, folder: Path | None) -> None:
        """Logs each class's scores and the most confused pairs; with a folder, also writes them, and the mistakes."""
        decisions = self.decisions
        if self.config.problem_type != REGRESSION:
            self._explain_classes(decisions, folder)
        if folder and self.config.problem_type == SINGLE_LABEL:
            write_table(folder / "coverage.csv", [coverage_table(self.scores, decisions == self.labels)])
        if folder:
            write_table(folder / "mistakes.csv", [self._rows(self._mistakes(decisions)[:_MOST_MISTAKES])])

    def _explain_classes(self, decisions: np.ndarray, folder: Path | None) -> None:
        names = self.config.label_names
        table = metrics.per_class(decisions, self.labels, len(names))
        width = min(48, max(map(len, ["label", *names])))
        logger.info("%-*s precision  recall      f1  support", width, "label")
        # Where there are too many to show, the worst matter most.
        shown = np.sort(table["f1"].argsort(kind="stable")[:_MOST_CLASSES_LOGGED])
        for index in shown:
            logger.info("%-*s %9.3f %7.3f %7.3f %8d", width, names[index], *(part[index] for part in table.values()))
        if len(shown) < len(names):
            logger.info("These are the %d weakest of %d classes. per_class.csv has all.", len(shown), len(names))

        true, predicted, rows = metrics.confusions(decisions, self.labels)
        wrong = np.flatnonzero(true != predicted)
        wrong = wrong[np.argsort(-rows[wrong], kind="stable")]
        for pair in wrong[:_MOST_PAIRS_LOGGED]:
            logger.info("%s was taken for %s in %d row(s)", names[true[pair]], names[predicted[pair]], rows[pair])
        if folder:
            columns = {name: values.round(4).tolist() for name, values in table.items()}
            write_table(folder / "per_class.csv", [{"label": names, **columns, "id": list(range(len(names)))}])
            pairs = {"label": [names[i] for i in true[wrong]], "prediction": [names[i] for i in predicted[wrong]]}
            write_table(folder / "confused_pairs.csv", [pairs | {"rows": rows[wrong].tolist()}])
            plot_confusion(true, predicted, rows, table["support"], names, folder / "confusion_matrix.png")

    def _mistakes(self, decisions: np.ndarray) -> np.ndarray:
        """The rows that are wrong, the surest first; in regression, the furthest off."""
        wrong = (decisions != self.labels).reshape(len(decisions), -1)
        if self.config.problem_type == REGRESSION:
            sureness = np.abs(decisions - self.labels)
        elif self.config.problem_type == MULTI_LABEL:
            sureness = (np.abs(self.logits - logit(self.config.threshold)) * wrong).max(1)
        else:
            sureness = self.scores
        rows = np.flatnonzero(wrong.any(1))
        return rows[np.argsort(-sureness[rows], kind="stable")]

    def _rows(self, indices: np.ndarray) -> dict[str, list[Any]]:
        table = self.split.examples.dataset.with_format("arrow")[self.split.rows[indices].tolist()]
        return {
            "row": table["row"].to_pylist(),
            "label": spelled(self.labels[indices], self.config),
            **answers(self.logits[indices], self.config),
            **dict(zip(("text", "text_pair"), text_columns(table), strict=False)),
        }
