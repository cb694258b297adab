"""A classifier's metrics: with their intervals, as an `evaluate` module that needs no download."""

from typing import Any

import datasets
import evaluate
import numpy as np
from scipy.stats import rankdata

from bert_hf.inference.scores import Scores, precision_recall_f1, resampled_sums, with_interval
from bert_hf.tasks.classification.decisions import decide, has_label
from bert_hf.tasks.classification.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL

# Of each list, the first chooses the best epoch where the user asks for that and names no other.
METRICS = {
    SINGLE_LABEL: ["f1", "accuracy", "loss"],
    MULTI_LABEL: ["micro_f1", "f1", "accuracy", "loss"],
    REGRESSION: ["rmse", "mae", "pearson", "spearman", "loss"],
}
_RANGES = 15
_SHUFFLES, _MOST_ROWS_SHUFFLED = 400, 5000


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


def counts(predictions: np.ndarray, references: np.ndarray, classes: int) -> dict[str, np.ndarray]:
    """Each [rows, classes]: where a label is rightly given, where it is given at all, and where it is true."""
    given, true = has_label(predictions, classes), has_label(references, classes)
    return {"right": given & true, "given": given, "true": true}


class TaskMetrics(evaluate.Metric):
    """`config_name` is the problem type. `f1` is the macro mean over all of the model's classes.

    A class with no row counts as 0 there. Where there are such classes, `f1_of_present` is the mean without them.
    """

    def _info(self) -> evaluate.MetricInfo:
        label = datasets.Value("float64" if self.config_name == REGRESSION else "int64")
        column = datasets.List(label) if self.config_name == MULTI_LABEL else label
        features = datasets.Features(predictions=column, references=column)
        return evaluate.MetricInfo(description=self.__doc__, citation="", inputs_description="", features=features)

    def _compute(self, predictions: Any, references: Any, classes: int) -> Scores:
        predictions, references = np.array(predictions[:]), np.array(references[:])
        if self.config_name == REGRESSION:
            return _of_values(predictions, references)
        rows = len(references)
        is_right = (predictions == references).reshape(rows, -1).all(1)
        sums = resampled_sums(is_right=is_right, **counts(predictions, references, classes))
        by_class = sums["right"], sums["given"], sums["true"]
        f1 = precision_recall_f1(*by_class)["f1"]  # [resamples, classes]
        found = with_interval("accuracy", sums["is_right"] / sums["rows"], rows) | with_interval("f1", f1.mean(1), rows)
        if absent := int((sums["true"][0] == 0).sum()):
            found |= with_interval("f1_of_present", f1.sum(1) / max(1, classes - absent), rows)
            found["classes_absent"] = absent
        if self.config_name == MULTI_LABEL:
            found |= with_interval("micro_f1", precision_recall_f1(*(part.sum(1) for part in by_class))["f1"], rows)
        return found


def _of_values(predictions: np.ndarray, references: np.ndarray) -> Scores:
    errors = predictions - references
    sums = resampled_sums(squares=errors**2, sizes=np.abs(errors))
    return {
        **with_interval("pearson", _correlations(predictions, references)),
        **with_interval("spearman", _correlations(rankdata(predictions), rankdata(references))),
        **with_interval("rmse", np.sqrt(sums["squares"] / sums["rows"])),
        **with_interval("mae", sums["sizes"] / sums["rows"]),
    }


def _correlations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """On the rows, and on each resample. It is 0 where either does not vary."""
    if not (np.ptp(first) and np.ptp(second)):
        return np.zeros(1)
    x, y = first - first.mean(), second - second.mean()
    sums = resampled_sums(x=x, y=y, xx=x * x, xy=x * y, yy=y * y)
    xx, xy, yy = (sums[a + b] - sums[a] * sums[b] / sums["rows"] for a, b in ("xx", "xy", "yy"))
    return xy / np.sqrt(xx * yy)


def calibration_error(scores: np.ndarray, is_right: np.ndarray) -> Scores:
    """The mean gap between score and accuracy, over 15 equal ranges of the score (ECE)."""
    ranges = np.minimum((scores * _RANGES).astype(int), _RANGES - 1)
    sums = resampled_sums(gaps=(scores - is_right)[:, None] * (ranges[:, None] == np.arange(_RANGES)))
    return with_interval("calibration_error", np.abs(sums["gaps"]).sum(1) / sums["rows"])


def score(logits: np.ndarray, labels: np.ndarray, problem_type: str, threshold: float = 0.5) -> Scores:
    return _score_answers(decide(logits, problem_type, threshold), labels, problem_type, logits.shape[1])


def score_one_answer(labels: np.ndarray, problem_type: str, classes: int, known_labels: np.ndarray) -> Scores:
    """Of always answering the commonest, or the mean, of `known_labels`."""
    if problem_type == REGRESSION:
        usual = known_labels.mean()
    elif problem_type == MULTI_LABEL:
        usual = np.arange(classes) == known_labels.sum(0).argmax()
    else:
        usual = np.bincount(known_labels).argmax()
    return main_ones(_score_answers(np.broadcast_to(usual, labels.shape), labels, problem_type, classes))


def _score_answers(answers: np.ndarray, labels: np.ndarray, problem_type: str, classes: int) -> Scores:
    dtype = np.float64 if problem_type == REGRESSION else np.int64
    module = TaskMetrics(problem_type, keep_in_memory=True)
    return module.compute(predictions=answers.astype(dtype), references=labels.astype(dtype), classes=classes)


def main_ones(scores: Scores) -> Scores:
    """Those that are given for a rival too."""
    return {name: value for name, value in scores.items() if not name.startswith(("classes_absent", "f1_of_present"))}
