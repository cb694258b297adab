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
    """`config_name` is the problem type. `f1` is the macro mean over the classes that occur or are predicted."""

    def _info(self) -> evaluate.MetricInfo:
        label = datasets.Value("float64" if self.config_name == REGRESSION else "int64")
        column = datasets.List(label) if self.config_name == MULTI_LABEL else label
        features = datasets.Features(predictions=column, references=column)
        return evaluate.MetricInfo(description=self.__doc__, citation="", inputs_description="", features=features)

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        predictions, references = np.array(predictions[:]), np.array(references[:])
        if self.config_name == REGRESSION:
            errors = predictions - references
            return {
                "pearson": _correlation(predictions, references),
                "spearman": _correlation(_ranks(predictions), _ranks(references)),
                "rmse": float(np.sqrt(np.mean(errors**2))),
                "mae": float(np.abs(errors).mean()),
            }
        counts = class_counts(predictions, references, int(max(predictions.max(), references.max())) + 1)
        occurring = counts[:, counts.any(0)]
        metrics = {
            "accuracy": float((predictions == references).reshape(len(references), -1).all(1).mean()),
            "f1": float(per_class(occurring)["f1"].mean()) if occurring.size else 0.0,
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
        module.compute(predictions=answers.astype(dtype), references=labels.astype(dtype))
        for answers in (decide(logits, problem_type), np.broadcast_to(usual, labels.shape))
    )
    return metrics | {f"baseline_{name}": baseline[name] for name in shown}
