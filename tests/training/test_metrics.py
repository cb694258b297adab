import numpy as np
import pytest

from bert_hf.data.splits import FOLDS, deal_folds
from bert_hf.inference.scores import without_intervals
from bert_hf.tasks.classification.calibration import Calibrator
from bert_hf.tasks.classification.metrics import score, score_one_answer

SINGLE, MULTI = "single_label_classification", "multi_label_classification"


def test_classes():
    labels = np.array([0, 0, 0, 1, 1, 2])
    assert without_intervals(score(np.eye(4)[[0, 0, 1, 1, 1, 0]], labels, SINGLE)) == pytest.approx(
        {"accuracy": 4 / 6, "f1": (2 / 3 + 4 / 5 + 0 + 0) / 4}
        | {"classes_absent": 1, "f1_of_present": (2 / 3 + 4 / 5 + 0) / 3}
    )
    baseline = score_one_answer(labels, SINGLE, 4, np.array([1, 1, 0]))
    assert without_intervals(baseline) == pytest.approx({"accuracy": 2 / 6, "f1": 0.5 / 4})


def test_several_labels_a_row():
    labels = np.array([[1, 1], [1, 0], [1, 0]], np.float32)
    found = score(np.array([[1, -1], [1, -1], [1, 1]]), labels, MULTI)
    assert [found[name] for name in ("accuracy", "f1", "micro_f1")] == pytest.approx([1 / 3, 0.5, 0.75])
    assert score_one_answer(labels, MULTI, 2, labels)["micro_f1"] == pytest.approx(6 / 7)


def test_regression():
    labels = np.array([1, 2, 3, 4], np.float32)
    found = score(np.array([[1.0], [2], [2], [7]]), labels, "regression")
    expected = {"rmse": 2.5**0.5, "mae": 1, "pearson": 9 / 110**0.5, "spearman": 0.9**0.5}
    assert without_intervals(found) == pytest.approx(expected)
    baseline = score_one_answer(labels, "regression", 1, labels)
    assert (baseline["rmse"], baseline["mae"]) == pytest.approx((1.25**0.5, 1))


@pytest.mark.parametrize(("rows", "accuracy"), [(12, 0.95), (40, 0.7), (3000, 0.8)])
def test_an_interval_holds_the_true_score_and_is_no_wider_than_it_must_be(rows, accuracy):
    rng, held, widths = np.random.default_rng(0), [], []
    for _ in range(40):
        labels = np.arange(rows) % 2
        found = score(np.eye(2)[np.where(rng.random(rows) < accuracy, labels, 1 - labels)], labels, SINGLE)
        held.append([found[f"{name}_low"] <= accuracy <= found[f"{name}_high"] for name in ("accuracy", "f1")])
        widths.append(found["accuracy_high"] - found["accuracy_low"])
    assert np.mean(held, 0).min() >= 0.9
    assert np.mean(widths) < 4 * (accuracy * (1 - accuracy) / rows) ** 0.5 + 2 / rows


@pytest.mark.parametrize("seed", range(5))
def test_folds_spread_each_class_and_keep_copies_together(seed):
    rng = np.random.default_rng(seed)
    label_of_text = np.append(rng.integers(0, 4, 80), 4)
    texts = np.append(np.arange(81), rng.integers(0, 81, 30))
    folds = deal_folds(texts, label_of_text[texts], seed)
    assert (folds == folds[texts]).all() and set(folds[texts == 80]) == {-1}
    for label in range(4):
        assert np.ptp(np.bincount(folds[:81][label_of_text == label], minlength=FOLDS)) <= 1


def test_no_row_is_scored_by_a_threshold_that_it_chose():
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(40, 3)), (rng.random((40, 3)) < 0.3).astype(np.float32)
    changed = labels.copy()
    changed[0] = 1 - changed[0]
    (first, scored), (second, rescored) = (Calibrator().cross_fit(logits, given) for given in (labels, changed))
    margins = [
        found[0] - np.log(fitted.threshold / (1 - fitted.threshold))
        for fitted, found in ((first, scored), (second, rescored))
    ]
    assert first != second and margins[0] == pytest.approx(margins[1], abs=1e-4)
