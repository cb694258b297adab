"""Linear heads on a frozen encoder's features, [rows, layers * hidden]."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bert_hf.data.splits import out_of_fold
from bert_hf.model import BertHFForSequenceClassification
from bert_hf.tasks.classification.decisions import in_users_units
from bert_hf.tasks.classification.labels import REGRESSION
from bert_hf.training.objectives import LabelLoss

# The inverse strength of the penalty, on features whose total variance is 1.
_C_OF_CLASSES, _C_OF_VALUES = 30.0, 1.0
# Of the last layer against each earlier one. A sentence encoder was trained for that layer alone, and tells many fine
# classes apart best there. So the weight rises by one for every twelve classes.
_LAST_LAYERS_WEIGHTS = (2.5, 6.0)
_ROWS_FOR_A_CENTRE = 8  # the centre of so few texts is no surer than that of the names
_LIKENESS_UNIT = 10.0  # brings a cosine to about the size of a logit
_ITERATIONS, _ITERATIONS_OF_A_FOLD = 100, 30


@dataclass
class Head:
    weight: np.ndarray
    bias: np.ndarray

    @classmethod
    def of(cls, model: BertHFForSequenceClassification) -> "Head":
        return cls(*(values.detach().cpu().numpy().copy() for values in model.classifier.parameters()))

    def __call__(self, features: Any) -> np.ndarray:
        return features @ self.weight.T + self.bias

    def set_in(self, model: BertHFForSequenceClassification) -> None:
        model.classifier.load_state_dict({"weight": torch.from_numpy(self.weight), "bias": torch.from_numpy(self.bias)})


class Scaling:
    """Centres the features, and evens out the layers. Single features keep their scales, since some never vary."""

    def __init__(self, features: np.ndarray, layers: int, classes: int) -> None:
        spreads = np.sqrt(features.var(0).reshape(layers, -1).sum(1))
        weights = np.append(np.ones(layers - 1), np.clip(classes / 12, *_LAST_LAYERS_WEIGHTS))
        # All texts may be the same.
        factors = np.where(spreads > 1e-4, weights / np.linalg.norm(weights) / spreads.clip(min=1e-4), 0)
        self.mean, self.factors = features.mean(0), factors.repeat(features.shape[1] // layers).astype(np.float32)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return (features - self.mean) * self.factors

    def of_names(self, features: np.ndarray) -> np.ndarray:
        """Names differ from texts in one common way, being short. So they have their own centre, and a text's size."""
        return functional.normalize(torch.from_numpy((features - features.mean(0)) * self.factors)).numpy()

    def undone(self, head: Head) -> Head:
        """For unscaled features."""
        weight = head.weight * self.factors
        return Head(weight, head.bias - weight @ self.mean)


def usual_weights(classes: int, has_words: bool, has_names: bool) -> np.ndarray:
    """Of the encoder, the words and the names, where no rows can tell.

    With many classes, the names give little that they have not given as training rows.
    """
    return np.array([0.8, 0.2 * has_words, min(0.7, 8 / classes) * has_names], np.float32)


def uncalibrated_size(classes: int) -> float:
    """A factor for logits that no row can calibrate. It was about right for 2, 4 and 77 classes."""
    return max(1, math.log(classes)) / 2


def cosine_head(of_names: np.ndarray, layers: int) -> Head:
    """With no text at all, their centre is unknown. The name with the greatest cosine is then the best guess."""
    classes, factors = len(of_names), Scaling(of_names, layers, len(of_names)).factors
    names = functional.normalize(torch.from_numpy(of_names * factors)).numpy()
    names -= names.mean(0)  # this changes no answer
    size = _LIKENESS_UNIT * uncalibrated_size(classes) / max(np.linalg.norm(names) / classes**0.5, 1e-6)
    return Head((size * names * factors).astype(np.float32), np.zeros(classes, np.float32))


def fit_head_and_likeness(
    model: BertHFForSequenceClassification,
    features: np.ndarray,
    labels: np.ndarray,
    folds: np.ndarray,
    objective: LabelLoss,
    class_texts: list[str],
    of_names: np.ndarray,
    offsets: np.ndarray | None = None,
    scaled_by: np.ndarray | None = None,
) -> tuple[Head, Head, np.ndarray]:
    """The head that `fit_head` finds, and one that says how much a text resembles each class's name.

    Both read unscaled features. The last result has their logits out of fold, [rows, labels, 2].

    Args:
        of_names: The features of those `class_texts` that are not empty. Each is one more training row of its class.
        scaled_by: Features whose centre and spread are those of all texts, if the labelled ones' may not be.
    """
    classes, texts = model.config.num_labels, features if scaled_by is None else scaled_by
    scaling, centre = Scaling(texts, model.depth, classes), np.zeros_like(texts[0])
    names, named = np.zeros((classes, features.shape[1]), np.float32), np.flatnonzero(list(map(bool, class_texts)))
    inputs, offsets = scaling(features), np.zeros((len(labels), classes), np.float32) if offsets is None else offsets
    if labels.dtype.kind != "f" and not offsets.any():
        # A class's only row gives its direction. If its length counted too, an odd row would claim too many texts.
        is_alone = np.bincount(labels)[labels] == 1
        inputs[is_alone] = functional.normalize(torch.from_numpy(inputs[is_alone])).numpy()
    if len(named):
        names[named] = scaling.of_names(of_names)
        centre = scaling(of_names.mean(0)) * (_ROWS_FOR_A_CENTRE / (_ROWS_FOR_A_CENTRE + len(texts)))
        inputs, offsets = np.concatenate([inputs, names[named]]), np.pad(offsets, ((0, len(named)), (0, 0)))
        labels = np.concatenate([labels, named if labels.ndim == 1 else np.eye(classes, dtype=np.float32)[named]])
    all_folds = np.pad(folds, (0, len(labels) - len(folds)), constant_values=-1)
    head, logits = fit_head(model, inputs, labels, all_folds, objective, offsets)
    likeness = scaling.undone(Head(_LIKENESS_UNIT * names, -_LIKENESS_UNIT * names @ centre))
    return scaling.undone(head), likeness, np.stack([logits, likeness(features[: len(folds)][folds >= 0])], -1)


def fit_head(
    model: BertHFForSequenceClassification,
    features: np.ndarray,
    labels: np.ndarray,
    folds: np.ndarray,
    objective: LabelLoss,
    offsets: np.ndarray,
) -> tuple[Head, np.ndarray]:
    """A logistic or ridge regression with an L2 penalty, on scaled features; and its logits out of fold.

    It learns what must be added to `offsets`, [rows, labels], which are the logits of a head that is kept.
    """
    config, device = model.config, model.device
    inputs, earlier, targets = (torch.from_numpy(values).to(device) for values in (features, offsets, labels))
    # The loss is a mean over the labels of a row that has several, and the penalty is meant for their sum.
    labels_a_row = config.num_labels if labels.ndim == 2 else 1
    c = _C_OF_VALUES if config.problem_type == REGRESSION else _C_OF_CLASSES

    def fitted(rows: Tensor, known: np.ndarray | slice, iterations: int) -> Head:
        rows, before, wanted = rows[known], earlier[known], targets[known]
        weight = torch.zeros(config.num_labels, rows.shape[1], device=device, requires_grad=True)
        bias = torch.zeros(config.num_labels, device=device, requires_grad=True)
        optimizer = torch.optim.LBFGS(
            [weight, bias], max_iter=iterations, history_size=10, line_search_fn="strong_wolfe"
        )

        def loss() -> Tensor:
            optimizer.zero_grad()
            logits = in_users_units(rows @ weight.T + bias + before, config)
            errors = objective.to(device).training_loss(model, logits, wanted) * labels_a_row
            # The bias is held a little too, or that of a class with no row would run off.
            penalty = (weight.square().sum() + 0.1 * bias.square().sum()) / c
            total = (errors + penalty / 2) / len(rows)
            total.backward()
            return total

        optimizer.step(loss)
        return Head(weight.detach().cpu().numpy(), bias.detach().cpu().numpy())

    # The rows span no more dimensions than there are rows. In a basis of that span, each fold's fit is quicker.
    turned = torch.linalg.qr(inputs.T, "r").R.T if len(inputs) < inputs.shape[1] else inputs

    def of_a_fold(known: np.ndarray, held: np.ndarray) -> np.ndarray:
        return fitted(turned, known, _ITERATIONS_OF_A_FOLD)(turned[held].cpu().numpy()) + offsets[held]

    return fitted(inputs, slice(None), _ITERATIONS), out_of_fold(folds, config.num_labels, of_a_fold)
