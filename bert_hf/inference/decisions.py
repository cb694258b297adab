"""From a classifier's logits to its answers."""

from typing import Any

import numpy as np
from scipy.special import expit, softmax

from bert_hf.data.labels import MULTI_LABEL, REGRESSION
from bert_hf.model import BertHFConfig


def label_names(config: BertHFConfig) -> list[str]:
    return [config.id2label[index] for index in range(config.num_labels)]


def decide(logits: np.ndarray, problem_type: str) -> np.ndarray:
    """Predictions in the form of the labels: values, rows of zeros and ones, or class numbers."""
    if problem_type == REGRESSION:
        return logits[:, 0]
    return (logits > 0).astype(np.float32) if problem_type == MULTI_LABEL else logits.argmax(1)


def probabilities(logits: np.ndarray, problem_type: str) -> np.ndarray:
    logits = logits.astype(np.float64)
    return expit(logits) if problem_type == MULTI_LABEL else softmax(logits, axis=1)


def spelled(decisions: np.ndarray, config: BertHFConfig) -> list[Any]:
    """Decisions, or true labels, as the user wrote them."""
    names = label_names(config)
    if config.problem_type == REGRESSION:
        return [float(str(value)) for value in decisions]  # the shortest form of each fp32 number
    if config.problem_type == MULTI_LABEL:
        return [[names[index] for index in np.flatnonzero(row)] for row in decisions]
    return [names[index] for index in decisions]


def answers(logits: np.ndarray, config: BertHFConfig) -> dict[str, list[Any]]:
    """Each row's `prediction`, and its `score`: the probability of each label predicted; None in regression."""
    decisions = decide(logits, config.problem_type)
    chances = probabilities(logits, config.problem_type).round(6)
    if config.problem_type == REGRESSION:
        scores = [None] * len(logits)
    elif config.problem_type == MULTI_LABEL:
        scores = [row[chosen > 0].tolist() for row, chosen in zip(chances, decisions, strict=True)]
    else:
        scores = chances.max(1).tolist()
    return {"prediction": spelled(decisions, config), "score": scores}
