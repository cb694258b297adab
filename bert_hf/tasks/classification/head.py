"""A head that starts trained. With few labels or many classes, a random one is still untrained when the run ends."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bert_hf.data.batches import Batches, layout_for
from bert_hf.data.collators import PackingCollator
from bert_hf.data.labels import REGRESSION
from bert_hf.data.rows import TokenizedRows
from bert_hf.data.splits import subset_with_every_class
from bert_hf.devices import rough_flops
from bert_hf.inference.runner import Runner
from bert_hf.model import BertHFForSequenceClassification
from bert_hf.tasks import defaults
from bert_hf.tasks.base import Context
from bert_hf.training.fast.costs import flops_per_token
from bert_hf.training.objectives import LabelLoss

# The inverse strength of the penalty, as in scikit-learn, on features whose total variance is 1.
_C_OF_CLASSES, _C_OF_VALUES = 30.0, 1.0
_LAST_LAYERS_WEIGHT = 2.5  # against each earlier one. A sentence encoder was trained for its last layer alone
_MOST_ITERATIONS = 100


def fit_head_on_rows(
    model: BertHFForSequenceClassification,
    rows: TokenizedRows,
    collator: PackingCollator,
    objective: LabelLoss,
    context: Context,
) -> None:
    assert rows.labels is not None
    labels, arguments, device = rows.labels, context.arguments, context.processes.device
    # A tenth of a time budget at most. Reading a token costs a third of training on it.
    flops = 0.3 * 60 * (arguments.max_minutes or np.inf) * rough_flops(device, context.dtype)
    tokens = flops / flops_per_token(model.config)
    most = defaults.rows_to_fit_a_head(rows.lengths.mean(), model.config.num_labels, tokens)
    rows = replace(rows, numbers=subset_with_every_class(rows.numbers, labels, most, context.data_seed))
    model.to(device)
    features = Runner(model, context.dtype).by_sample(Batches(rows, collator, layout_for(model)), model.pool_packed)
    share = 1.0 if arguments.freeze_encoder else defaults.FITTED_HEAD_SHARE
    fit_head(model, features, labels[rows.numbers], objective.to(device), share)


def fit_head(
    model: BertHFForSequenceClassification,
    features: np.ndarray,
    labels: np.ndarray,
    objective: LabelLoss,
    share: float,
) -> None:
    """Sets the head to a penalised linear model on the frozen encoder's `features`, [rows, layers * hidden].

    The weights are then scaled to `share` of their size. A head that is sure of every training row leaves the encoder
    nothing to learn from.
    """
    config, device = model.config, model.device
    inputs, targets = torch.from_numpy(features).to(device), torch.from_numpy(labels).to(device)
    mean, factors = inputs.mean(0), _layer_factors(inputs, model.depth)
    inputs = (inputs - mean) * factors
    weight = torch.zeros(config.num_labels, inputs.shape[1], device=device, requires_grad=True)
    bias = torch.zeros(config.num_labels, device=device, requires_grad=True)
    is_regression = config.problem_type == REGRESSION
    # The loss is a mean over the labels of a row that has several, and the penalty is meant for their sum.
    labels_a_row = config.num_labels if targets.ndim == 2 else 1
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=_MOST_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        logits = (inputs @ weight.T + bias) * config.target_scale + config.target_mean
        errors = objective.training_loss(model, logits, targets) * labels_a_row
        # The bias is held a little too, or that of a class with no row would run off.
        penalty = (weight.square().sum() + 0.1 * bias.square().sum()) / (
            _C_OF_VALUES if is_regression else _C_OF_CLASSES
        )
        total = (errors + penalty / 2) / len(inputs)
        total.backward()
        return total

    optimizer.step(loss)
    with torch.no_grad():
        unscaled = weight * factors * (1 if is_regression else share)
        model.classifier.weight.copy_(unscaled)
        # With one class a row, the biases are shrunk alike, so that the answers stay what they were.
        model.classifier.bias.copy_(bias * (share if not targets.is_floating_point() else 1) - unscaled @ mean)


def _layer_factors(features: Tensor, layers: int) -> Tensor:
    """[layers * hidden]: evens out the layers' scales. Single features keep theirs, since some never vary."""
    spreads = features.var(0, correction=0).view(layers, -1).sum(1).sqrt()
    weights = torch.ones_like(spreads)
    weights[-1] = _LAST_LAYERS_WEIGHT
    factors = torch.where(spreads > 1e-4, weights / weights.norm() / spreads, 0)  # all texts may be the same
    return factors.repeat_interleave(features.shape[1] // layers)
