import numpy as np
import pytest

from bert_hf.inference.metrics import score


def test_classes():
    labels = np.array([0, 0, 0, 1, 1, 2])
    found = score(np.eye(4)[[0, 0, 1, 1, 1, 0]], labels, "single_label_classification", np.array([1, 1, 0]))
    assert found == pytest.approx(
        {"accuracy": 4 / 6, "f1": (2 / 3 + 4 / 5 + 0 + 0) / 4, "baseline_accuracy": 2 / 6, "baseline_f1": 0.5 / 4}
        | {"classes_absent": 1, "f1_of_present": (2 / 3 + 4 / 5 + 0) / 3}
    )


def test_several_labels_a_row():
    labels = np.array([[1, 1], [1, 0], [1, 0]], np.float32)
    found = score(np.array([[1, -1], [1, -1], [1, 1]]), labels, "multi_label_classification", labels)
    assert [found[name] for name in ("accuracy", "f1", "micro_f1")] == pytest.approx([1 / 3, 0.5, 0.75])
    assert found["baseline_micro_f1"] == pytest.approx(6 / 7)


def test_regression():
    labels = np.array([1, 2, 3, 4], np.float32)
    found = score(np.array([[1.0], [2], [2], [7]]), labels, "regression", labels)
    expected = {"rmse": 2.5**0.5, "mae": 1, "pearson": 9 / 110**0.5, "spearman": 0.9**0.5}
    assert found == pytest.approx(expected | {"baseline_rmse": 1.25**0.5, "baseline_mae": 1})
