"""Weighing several kinds of evidence, and choosing among models, by their logits for rows that they have not seen."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize

from bert_hf.data.splits import out_of_fold
from bert_hf.tasks.classification.decisions import in_users_units
from bert_hf.training.objectives import LabelLoss

_STIFFNESS = 4.0  # in nats, for moving a weight by 1 from where it would be with no rows
_LEAD = 5.0  # in nats, by which another model must beat the first. Less than that is often luck
_LEAST_WEIGHT = 0.02


@dataclass
class Mix:
    chosen: int
    weights: np.ndarray  # of the chosen model's parts
    logits: np.ndarray  # for scoring: each fold's, by the model and the weights that the other folds would choose
    logits_of_each: list[np.ndarray]  # the same, if a model had no rival


def mix(
    models: Sequence[np.ndarray],
    labels: np.ndarray,
    folds: np.ndarray,
    prior: np.ndarray,
    objective: LabelLoss,
    classifier: Any,
) -> Mix:
    """Each model is [rows, labels, parts], and its logits are the sum of those parts, each times a weight of 0 or more.

    Args:
        prior: The weights where the rows cannot tell. The first stays above 0, so that the encoder always has a say.
        classifier: Any with these labels, for its config. The parts are in the units of its head.
    """
    config, prior, objective = classifier.config, prior.astype(np.float32), copy.deepcopy(objective).cpu()
    labels_a_row = config.num_labels if labels.ndim == 2 else 1  # the loss is their mean

    def fitted(parts: np.ndarray, rows: np.ndarray) -> tuple[float, np.ndarray]:
        given, wanted = torch.from_numpy(parts[rows]), torch.from_numpy(labels[rows])

        def cost(values: np.ndarray) -> tuple[float, np.ndarray]:
            weights = torch.tensor(values, dtype=given.dtype, requires_grad=True)
            total = labels_a_row * objective.training_loss(classifier, in_users_units(given @ weights, config), wanted)
            total = total + _STIFFNESS * (weights - torch.from_numpy(prior)).square().sum()
            return total.item(), torch.autograd.grad(total, weights)[0].double().numpy()

        bounds = [(0.1, None), *[(0, None)] * (len(prior) - 1)]
        # Parts that are much alike make a narrow valley, in which a loose tolerance would stop the search early.
        found = minimize(cost, prior, jac=True, bounds=bounds, options={"ftol": 1e-9})
        return found.fun, np.where(found.x < _LEAST_WEIGHT, 0, found.x).astype(np.float32)

    def best(fits: list[tuple[float, np.ndarray]]) -> int:
        return int(np.argmin([cost + _LEAD * (number > 0) for number, (cost, _) in enumerate(fits)]))

    def of_a_fold(known: np.ndarray, held: np.ndarray) -> np.ndarray:
        fits = [fitted(parts, known) for parts in models]
        each = [parts[held] @ weights for parts, (_, weights) in zip(models, fits, strict=True)]
        return in_users_units(np.hstack([each[best(fits)], *each]), config)

    if not len(labels):
        return Mix(0, prior, models[0] @ prior, [parts @ prior for parts in models])
    fits, count = [fitted(parts, np.arange(len(labels))) for parts in models], 1 + len(models)
    logits, *of_each = np.split(out_of_fold(folds, count * models[0].shape[1], of_a_fold), count, axis=1)
    return Mix(best(fits), fits[best(fits)][1], logits, of_each)
