"""A classifier's metrics: scikit-learn's and SciPy's, as an `evaluate` module that needs no download."""

from typing import Any

import datasets
import evaluate
import numpy as np
from scipy import stats
from sklearn import metrics

from bert_hf.data.labels import MULTI_LABEL, REGRESSION
from bert_hf.inference.decisions import decide

_SHUFFLES, _MOST_ROWS_SHUFFLED = 400, 5000


def per_class(predictions: np.ndarray, references: np.ndarray, classes: int) -> dict[str, np.ndarray]:
    found = metrics.precision_recall_fscore_support(
        references, predictions, labels=range(classes), average=None, zero_division=0
    )
    return dict(zip(("precision", "recall", "f1", "support"), (*found[:3], found[3].astype(int)), strict=True))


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


def is_no_better_than_guessing(answers: np.ndarray, labels: np.ndarray, problem_type: str) -> bool:
    """Whether the same answers, dealt out to the rows at random, do as well more than one time in twenty."""
    rng = np.random.default_rng(0)
    rows = rng.permutation(len(labels))[:_MOST_ROWS_SHUFFLED]
    answers, labels = answers[rows], labels[rows]

    def error(answers: np.ndarray) -> float:
        return float(np.square(answers - labels).sum() if problem_type == REGRESSION else (answers != labels).sum())

    actual = error(answers)
    if actual == 0:  # a handful of rows, all right, is no sign of failure
        return False
    return bool(np.mean([error(rng.permutation(answers)) <= actual for _ in range(_SHUFFLES)]) > 0.05)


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
            both_vary = np.ptp(predictions) and np.ptp(references)
            return {
                "pearson": float(stats.pearsonr(predictions, references).statistic) if both_vary else 0.0,
                "spearman": float(stats.spearmanr(predictions, references).statistic) if both_vary else 0.0,
                "rmse": float(metrics.root_mean_squared_error(references, predictions)),
                "mae": float(metrics.mean_absolute_error(references, predictions)),
            }
        table = per_class(predictions, references, classes)
        found = {"accuracy": float(metrics.accuracy_score(references, predictions)), "f1": float(table["f1"].mean())}
        if absent := int((table["support"] == 0).sum()):
            found |= {"classes_absent": absent, "f1_of_present": float(table["f1"].sum()) / max(1, classes - absent)}
        if self.config_name == MULTI_LABEL:
            found["micro_f1"] = float(metrics.f1_score(references, predictions, average="micro", zero_division=0))
        return found


def score(
    logits: np.ndarray, labels: np.ndarray, problem_type: str, known_labels: np.ndarray, threshold: float = 0.5
) -> dict[str, float]:
    """The metrics, and as `baseline_*` those of always answering the commonest (or mean) of `known_labels`."""
    if problem_type == REGRESSION:
        usual, shown = known_labels.mean(), ["rmse", "mae"]
    elif problem_type == MULTI_LABEL:
        usual, shown = np.arange(labels.shape[1]) == known_labels.sum(0).argmax(), ["accuracy", "f1", "micro_f1"]
    else:
        usual, shown = np.bincount(known_labels).argmax(), ["accuracy", "f1"]
    module = TaskMetrics(problem_type, keep_in_memory=True)
    dtype = np.float64 if problem_type == REGRESSION else np.int64
    found, baseline = (
        module.compute(predictions=answers.astype(dtype), references=labels.astype(dtype), classes=logits.shape[1])
        for answers in (decide(logits, problem_type, threshold), np.broadcast_to(usual, labels.shape))
    )
    return found | {f"baseline_{name}": baseline[name] for name in shown}
