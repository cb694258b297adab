"""From a classifier's logits to its answers."""

from typing import Any

import numpy as np
from scipy.special import expit, logit, softmax

from bert_hf.model import BertHFConfig
from bert_hf.tasks.classification.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL


def problem_type_of(config: BertHFConfig) -> str:
    """A stock config may leave it open."""
    return config.problem_type or (REGRESSION if config.num_labels == 1 else SINGLE_LABEL)


def in_users_units(outputs: Any, config: BertHFConfig) -> Any:
    """A head's outputs as the model's logits. They differ only in regression, where the head's are standardised."""
    return outputs * config.target_scale + config.target_mean


def in_heads_units(logits: np.ndarray, config: BertHFConfig) -> np.ndarray:
    return (logits - config.target_mean) / config.target_scale


def decide(logits: np.ndarray, problem_type: str, threshold: float = 0.5) -> np.ndarray:
    """Predictions in the form of the labels: values, rows of zeros and ones, or class numbers."""
    if problem_type == REGRESSION:
        return logits[:, 0]
    return (logits > logit(threshold)).astype(np.float32) if problem_type == MULTI_LABEL else logits.argmax(1)


def probabilities(logits: np.ndarray, problem_type: str) -> np.ndarray:
    logits = logits.astype(np.float64)
    return expit(logits) if problem_type == MULTI_LABEL else softmax(logits, axis=1)


def as_targets(logits: np.ndarray, problem_type: str) -> np.ndarray:
    """What another model can be trained to give: probabilities, or in regression the values."""
    return logits if problem_type == REGRESSION else probabilities(logits, problem_type)


def spelled(decisions: np.ndarray, config: BertHFConfig) -> list[Any]:
    """Decisions, or true labels, as the user wrote them."""
    names = config.label_names
    if config.problem_type == REGRESSION:
        return [float(str(value)) for value in decisions]  # the shortest form of each fp32 number
    if config.problem_type == MULTI_LABEL:
        return [[names[index] for index in np.flatnonzero(row)] for row in decisions]
    return [names[index] for index in decisions]


def answers(
    logits: np.ndarray, config: BertHFConfig, top_k: int | None = None, threshold: float | None = None
) -> dict[str, list[Any]]:
    """Each row's `prediction`, and its `score`: the probability of each label predicted; None in regression.

    With one class a row, an answer below `threshold` is None and keeps its score. `top_k` gives lists.
    """
    if config.problem_type == REGRESSION:
        return {"prediction": spelled(logits[:, 0], config), "score": [None] * len(logits)}
    names, by_label = config.label_names, probabilities(logits, config.problem_type)
    if config.problem_type != MULTI_LABEL and top_k is None:
        best, scores = logits.argmax(1), by_label.max(1)
        given = [names[index] if score >= (threshold or 0) else None for index, score in zip(best, scores, strict=True)]
        return {"prediction": given, "score": scores.round(6).tolist()}
    if top_k is None:
        chosen = list(
            map(np.flatnonzero, decide(logits, MULTI_LABEL, config.threshold if threshold is None else threshold))
        )
    else:
        likeliest = np.argsort(-logits, axis=1, kind="stable")[:, :top_k]
        chosen = [indices[row[indices] >= (threshold or 0)] for indices, row in zip(likeliest, by_label, strict=True)]
    return {
        "prediction": [[names[index] for index in indices] for indices in chosen],
        "score": [row[indices].round(6).tolist() for row, indices in zip(by_label, chosen, strict=True)],
    }


def has_label(labels: np.ndarray, classes: int) -> np.ndarray:
    """[rows, classes], from class numbers or from rows of zeros and ones."""
    if labels.ndim == 2:
        return np.pad(labels > 0, ((0, 0), (0, classes - labels.shape[1])))
    return labels[:, None] == np.arange(classes)
