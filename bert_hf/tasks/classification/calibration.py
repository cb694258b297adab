"""Making a classifier's scores mean what they say. Everything here is fitted on unseen rows, never on test rows."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_expit, log_softmax, logit
from sklearn.metrics import precision_recall_curve

from bert_hf.data.splits import FOLDS, out_of_fold
from bert_hf.model import BertHFConfig, BertHFForSequenceClassification
from bert_hf.tasks.classification.labels import REGRESSION

_SCALES = (0.05, 20.0)


@dataclass
class Calibration:
    """Logits become `scale * logits + shift`. With several labels a row, those above `threshold` are given."""

    scale: float = 1.0
    shift: float = 0.0
    threshold: float = 0.5

    @classmethod
    def fit(cls, logits: np.ndarray, labels: np.ndarray, keeps_answers: bool = False) -> "Calibration":
        """With one class a row, or with `keeps_answers`, only the scale is fitted, which changes no answer."""
        logits = logits.astype(np.float64)
        # As in Platt's method, the targets stop short of 0 and 1: a few rows, all right, prove no certainty.
        doubt = 1 / (labels.size + 2)
        if labels.ndim == 1:
            is_true = labels[:, None] == np.arange(logits.shape[1])
            targets = is_true * (1 - doubt)
            targets[np.arange(len(labels)), np.where(is_true, -np.inf, logits).argmax(1)] = doubt  # the nearest rival
        else:
            targets = np.where(labels > 0, 1 - doubt, doubt)

        def loss(values: np.ndarray) -> float:
            scaled = values[0] * logits + values[1]
            if labels.ndim == 1:
                return -(targets * log_softmax(scaled, axis=1)).sum(1).mean()
            return -(targets * log_expit(scaled) + (1 - targets) * log_expit(-scaled)).sum(1).mean()

        moves_answers = labels.ndim == 2 and not keeps_answers
        scale, shift = minimize(loss, [1.0, 0.0], bounds=[_SCALES, (-20, 20) if moves_answers else (0, 0)]).x.tolist()
        threshold = 1 / (1 + np.exp(-best_cut(scale * logits + shift, labels))) if moves_answers else 0.5
        return cls(scale, shift, float(np.clip(threshold, 0.001, 0.999)))

    def logits(self, logits: np.ndarray) -> np.ndarray:
        return (self.scale * logits + self.shift).astype(np.float32)

    @torch.no_grad()
    def save_in(self, model: BertHFForSequenceClassification) -> None:
        """Folded into the weights, so that `pipeline` and every export give the same scores."""
        model.classifier.weight.mul_(self.scale)
        model.classifier.bias.mul_(self.scale).add_(self.shift)
        if model.words:
            model.words.weight.mul_(self.scale)
        model.config.threshold = self.threshold


@dataclass
class Calibrator:
    """How a run calibrates. `keeps_answers` is that of `Calibration.fit`."""

    is_on: bool = True
    keeps_answers: bool = False
    threshold: float = 0.5  # where it is off

    @classmethod
    def of(cls, calibrate: bool, config: BertHFConfig, class_weights: str | None) -> "Calibrator":
        """A user who weights labels has said which answers they want more of."""
        return cls(
            calibrate and config.problem_type != REGRESSION, class_weights not in (None, "none"), config.threshold
        )

    def fit(self, logits: np.ndarray, labels: np.ndarray) -> Calibration:
        return (
            Calibration.fit(logits, labels, self.keeps_answers) if self.is_on else Calibration(threshold=self.threshold)
        )

    def cross_fit(self, logits: np.ndarray, labels: np.ndarray) -> tuple[Calibration, np.ndarray]:
        """The calibration on all rows; and for scoring, each row's logits as the other rows would calibrate them."""
        whole = self.fit(logits, labels)
        if not self.is_on or len(labels) < 2:
            return whole, logits

        def of_a_fold(known: np.ndarray, held: np.ndarray) -> np.ndarray:
            fitted = self.fit(logits[known], labels[known])
            # So that the one threshold of `whole` gives the answers that this fold's own would.
            return fitted.logits(logits[held]) + logit(whole.threshold) - logit(fitted.threshold)

        return whole, out_of_fold(np.arange(len(labels)) % FOLDS, logits.shape[1], of_a_fold)


def best_cut(scores: np.ndarray, labels: np.ndarray) -> float:
    """The one score above which to give a label, for the best micro F1. A cut for each label would fit noise."""
    if not labels.any() or labels.all():
        return 0.0
    precision, recall, cuts = precision_recall_curve(labels.ravel(), scores.ravel())
    best = int((precision * recall / np.maximum(precision + recall, 1e-12))[:-1].argmax())
    return float(cuts[best] - 1e-3 if best == 0 else (cuts[best - 1] + cuts[best]) / 2)
