"""A linear model on sparse features, as the word path and the baselines need it."""

import warnings
from collections.abc import Sequence

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge
from sklearn.svm import LinearSVC

from bert_hf.tasks.classification.decisions import has_label
from bert_hf.tasks.classification.heads import Head


def fit_sparse(
    features: sparse.csr_array,
    labels: np.ndarray,
    classes: int,
    class_weights: Sequence[float] = (),
    c: float = 0.5,
    naive_bayes: bool = False,
) -> Head:
    """An SVM for each class against the rest; or for values, a ridge regression.

    With `naive_bayes`, each feature is first scaled by how much likelier it is on one side (Wang and Manning, 2012).
    """
    weight, bias = np.zeros((classes, features.shape[1]), np.float32), np.zeros(classes, np.float32)
    if not features.nnz:
        return Head(weight, bias)
    features = sparse.csr_matrix(features, dtype=np.float64)  # what liblinear takes without a copy
    if labels.ndim == 1 and labels.dtype.kind == "f":
        ridge = Ridge(alpha=1 / (2 * c)).fit(features, labels)
        weight[0], bias[0] = ridge.coef_, ridge.intercept_
        return Head(weight, bias)
    presence, squares = (features > 0).astype(np.float32).T, features.power(2).T @ np.ones(len(labels)) / len(labels)
    are_opposites = labels.ndim == 1 and classes == 2 and not len(class_weights)
    for number, has_it in enumerate(has_label(labels, classes).T):
        if are_opposites and number:
            weight[1], bias[1] = -weight[0], -bias[0]
        elif has_it.all() or not has_it.any():
            bias[number] = 1 if has_it.all() else -1  # where an SVM puts the rows that it is sure of
        else:
            scales, scaled = np.ones(features.shape[1]), features.copy()
            if naive_bayes:
                inside, outside = 1 + presence @ has_it, 1 + presence @ ~has_it
                scales = np.abs(np.log(inside / inside.sum() / (outside / outside.sum())))
                scales /= np.sqrt(squares @ scales**2) or 1  # so that an average row has the length 1
                scaled.data *= scales[scaled.indices]
            sides = {True: class_weights[number] if len(class_weights) else 1, False: 1}
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                svm = LinearSVC(C=c, class_weight=sides, random_state=0, tol=1e-2).fit(scaled, has_it)
            weight[number], bias[number] = svm.coef_[0] * scales, svm.intercept_[0]
    return Head(weight, bias)
