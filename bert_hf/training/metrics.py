"""A classifier's metrics, as an `evaluate` module that needs no download."""

from typing import Any

import datasets
import evaluate
import numpy as np

from bert_hf.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL

# By default, the first of each list chooses the best model.
NAMES = {
    SINGLE_LABEL: ["f1", "accuracy", "loss"],
    MULTI_LABEL: ["micro_f1", "f1", "accuracy", "loss"],
    REGRESSION: ["rmse", "mae", "pearson", "spearman", "loss"],
}
_SHUFFLES, _MOST_ROWS_SHUFFLED = 400, 5000


def decide(logits: np.ndarray, problem_type: str) -> np.ndarray:
    """Predictions in the form of the labels: values, rows of zeros and ones, or class numbers."""
    if problem_type == REGRESSION:
        return logits[:, 0]
    return (logits > 0).astype(np.float32) if problem_type == MULTI_LABEL else logits.argmax(1)


def probabilities(logits: np.ndarray, problem_type: str) -> np.ndarray:
    logits = logits.astype(np.float64)
    total = np.logaddexp(0, logits) if problem_type == MULTI_LABEL else np.logaddexp.reduce(logits, 1, keepdims=True)
    return np.exp(logits - total)


def class_counts(predictions: np.ndarray, references: np.ndarray, classes: int) -> np.ndarray:
    """[3, classes]: how often each class was rightly predicted, predicted, and true."""
    if references.ndim == 2:
        return np.stack([(predictions * references).sum(0), predictions.sum(0), references.sum(0)])
    parts = predictions[predictions == references], predictions, references
    return np.stack([np.bincount(part, minlength=classes) for part in parts])


def confusions(predictions: np.ndarray, references: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The true class, the predicted class and the number of rows, for each pair that occurs.

    With several labels a row, a label that was missed is paired with each that was wrongly given.
    """
    if references.ndim == 1:
        (true, predicted), rows = np.unique(np.stack([references, predictions]), axis=1, return_counts=True)
        return true, predicted, rows
    counts = (references > predictions).T.astype(np.float32) @ (predictions > references)
    counts += np.diag((predictions * references).sum(0))
    true, predicted = counts.nonzero()
    return true, predicted, counts[true, predicted].astype(int)


def is_no_better_than_guessing(logits: np.ndarray, labels: np.ndarray, problem_type: str) -> bool:
    """Whether the same answers, dealt out to the rows at random, do as well more than one time in twenty."""
    rng = np.random.default_rng(0)
    rows = rng.permutation(len(labels))[:_MOST_ROWS_SHUFFLED]
    answers, labels = decide(logits[rows], problem_type), labels[rows]

    def error(answers: np.ndarray) -> float:
        return float(np.square(answers - labels).sum() if problem_type == REGRESSION else (answers != labels).sum())

    actual = error(answers)
    if actual == 0:  # a handful of rows, all right, is no sign of failure
        return False
    return bool(np.mean([error(rng.permutation(answers)) <= actual for _ in range(_SHUFFLES)]) > 0.05)


def per_class(counts: np.ndarray) -> dict[str, np.ndarray]:
    right, predicted, true = counts
    return {
        "precision": right / np.maximum(predicted, 1),
        "recall": right / np.maximum(true, 1),
        "f1": 2 * right / np.maximum(predicted + true, 1),
        "support": true.astype(int),
    }


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0


def _ranks(values: np.ndarray) -> np.ndarray:
    """Tied values share the mean of their ranks."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[inverse]


class TaskMetrics(evaluate.Metric):
    """`config_name` is the problem type. `f1` is the macro mean over all of the model's classes.

    A class with no row counts as 0 there. Where there are such classes, `f1_of_present` is the mean without them.
    """

    def _info(self) -> evaluate.MetricInfo:
        label = datasets.Value("float64" if self.config_name == REGRESSION else "int64")
        column = datasets.List(label) if self.config_name == MULTI_LABEL else label
        features = datasets.Features(predictions=column, references=column)
        return evaluate.MetricInfo(description=self.__doc__, citation="", inputs_description="", features=features)

    def _compute(self, predictions: Any, references: Any, classes: int) -> dict[str, float]:
        predictions, references = np.array(predictions[:]), np.array(references[:])
        if self.config_name == REGRESSION:
            errors = predictions - references
            return {
                "pearson": _correlation(predictions, references),
                "spearman": _correlation(_ranks(predictions), _ranks(references)),
                "rmse": float(np.sqrt(np.mean(errors**2))),
                "mae": float(np.abs(errors).mean()),
            }
        counts = class_counts(predictions, references, classes)
        scores, present = per_class(counts)["f1"], counts[2] > 0
        metrics = {
            "accuracy": float((predictions == references).reshape(len(references), -1).all(1).mean()),
            "f1": float(scores.mean()),
        }
        if not present.all():
            metrics |= {
                "classes_absent": int((~present).sum()),
                "f1_of_present": scores[present].sum() / max(1, present.sum()),
            }
        if self.config_name == MULTI_LABEL:
            metrics["micro_f1"] = float(per_class(counts.sum(1))["f1"])
        return metrics


def score(logits: np.ndarray, labels: np.ndarray, problem_type: str, known_labels: np.ndarray) -> dict[str, float]:
    """The metrics, and as `baseline_*` those of always answering the commonest (or mean) of `known_labels`."""
    if problem_type == REGRESSION:
        usual, shown = known_labels.mean(), ["rmse", "mae"]
    elif problem_type == MULTI_LABEL:
        usual, shown = np.arange(labels.shape[1]) == known_labels.sum(0).argmax(), ["accuracy", "f1", "micro_f1"]
    else:
        usual, shown = np.bincount(known_labels).argmax(), ["accuracy", "f1"]
    module = TaskMetrics(problem_type, keep_in_memory=True)
    dtype = np.float64 if problem_type == REGRESSION else np.int64
    metrics, baseline = (
        module.compute(predictions=answers.astype(dtype), references=labels.astype(dtype), classes=logits.shape[1])
        for answers in (decide(logits, problem_type), np.broadcast_to(usual, labels.shape))
    )
    return metrics | {f"baseline_{name}": baseline[name] for name in shown}
