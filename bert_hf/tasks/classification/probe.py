"""The probe: a linear model on the frozen encoder's features, cross-validated.

It costs one pass through the encoder. Fitted on all its rows, it is the head that tuning starts from: with few labels
or many classes, a random head is still untrained when the run ends. Fitted without each fold in turn, it gives every
row logits that owe nothing to that row's label.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from bert_hf.data.rows import TokenizedRows
from bert_hf.data.splits import deal_folds, out_of_fold, subset_with_every_class, text_ids
from bert_hf.devices import rough_flops
from bert_hf.model import BertHFConfig, BertHFForSequenceClassification
from bert_hf.runs.run import Run
from bert_hf.tasks.classification.calibration import Calibration, Calibrator
from bert_hf.tasks.classification.data import LabelledData
from bert_hf.tasks.classification.defaults import freezes_encoder
from bert_hf.tasks.classification.labels import REGRESSION
from bert_hf.tasks.classification.replay import replayed_rows
from bert_hf.tasks.classification.reports import Scored
from bert_hf.tasks.classification.rows import Split
from bert_hf.tasks.fine_tuning import seen_earlier
from bert_hf.training.evaluation import predict_features
from bert_hf.training.fast.costs import flops_per_token
from bert_hf.training.objectives import LabelLoss

# The inverse strength of the penalty, on features whose total variance is 1.
_C_OF_CLASSES, _C_OF_VALUES = 30.0, 1.0
_LAST_LAYERS_WEIGHT = 2.5  # against each earlier one. A sentence encoder was trained for its last layer alone
_ITERATIONS, _ITERATIONS_OF_A_FOLD = 100, 30
_SHARE_WHEN_TUNED = 0.5  # of the head's size: one that is sure of every row leaves the encoder nothing to learn from
_COMPARED_ROWS = 200  # on which a tuned model's logits are compared with the probe's


@dataclass
class Probe:
    """All fields but the first are what `fit_probe` returns."""

    training: Split
    rows: np.ndarray  # of the training file: all that are trained on, or of large data a sample
    folds: (
        np.ndarray
    )  # each row's, or -1 for a row that cannot be scored: it is alone in its class, or was seen earlier
    logits: np.ndarray  # out of fold, for the rows that have one
    fitted_logits: np.ndarray  # for all `rows`, of the model that was fitted on them all
    weight: np.ndarray  # of the head to start from
    bias: np.ndarray
    replayed_features: np.ndarray  # see replay.py; empty unless an earlier classifier is updated
    replayed_labels: np.ndarray

    def __post_init__(self) -> None:
        self.split = replace(self.training, rows=self.rows[self.folds >= 0])  # the rows that `logits` are of
        self.labels = self.split.labels
        self._compared = subset_with_every_class(
            np.arange(len(self.rows)), self.training.targets[self.rows], _COMPARED_ROWS, seed=0
        )
        self.sample = self.rows[self._compared]

    def set_head(self, model: BertHFForSequenceClassification) -> None:
        model.classifier.load_state_dict({"weight": torch.from_numpy(self.weight), "bias": torch.from_numpy(self.bias)})

    def scored(self, config: BertHFConfig, calibrator: Calibrator) -> Scored:
        calibration, logits = calibrator.cross_fit(self.logits, self.labels)
        return Scored(config, self.split, logits, calibration.threshold)

    def calibration_for(self, logits: np.ndarray, calibrator: Calibrator) -> Calibration:
        """For a tuned model that has learned from every row, given its `logits` for the rows `sample`.

        Both it and the probe are surer of their training rows than of new texts. So its logits are brought to the size
        that the probe's have on the same rows, and then calibrated as the probe's out-of-fold logits would be.
        """
        if not calibrator.is_on or not len(self.labels):
            return Calibration(threshold=calibrator.threshold)
        scale, shift = _matching(logits, self.fitted_logits[self._compared], self.labels.ndim == 2)
        of_the_probe = calibrator.fit(self.logits, self.labels)
        if self.labels.ndim == 1 or calibrator.keeps_answers:
            return replace(of_the_probe, scale=of_the_probe.scale * scale)
        return replace(
            of_the_probe, scale=of_the_probe.scale * scale, shift=of_the_probe.logits(np.array(shift)).item()
        )


def _matching(logits: np.ndarray, wanted: np.ndarray, is_multi_label: bool) -> tuple[float, float]:
    """The scale and the shift that bring `logits` nearest to `wanted`. A model that has learned little is shrunk."""
    axis = None if is_multi_label else 1  # a softmax ignores each row's mean
    given, aimed = (values - values.mean(axis, keepdims=True) for values in (logits, wanted))
    scale = max(float((given * aimed).sum() / max(np.square(given).sum(), 1e-12)), 0.01)
    return scale, float(wanted.mean() - scale * logits.mean())


def fit_probe(
    run: Run,
    model: BertHFForSequenceClassification,
    tokenizer: PreTrainedTokenizerBase,
    data: LabelledData,
    rows: TokenizedRows,
    objective: LabelLoss,
    has_new_head: bool,
) -> dict[str, np.ndarray]:
    """The fields of a `Probe`. Of a model that keeps an earlier head, the folds learn corrections to that head."""
    examples, targets, config = data.training.examples, data.training.targets, model.config
    # Beyond a few thousand rows, tuning trains the head anyway. And this takes a tenth of a time budget at most, where
    # reading a token costs a third of training on it.
    flops = 0.3 * 60 * (run.arguments.max_minutes or np.inf) * rough_flops(run.processes.device, run.dtype)
    affordable = min(200_000, flops / flops_per_token(config)) / rows.lengths.mean()
    most = int(max(min(max(2000, 20 * config.num_labels), affordable), 2 * config.num_labels))
    rows = replace(rows, numbers=subset_with_every_class(rows.numbers, targets, most, run.data_seed))

    features = predict_features(run.runner(model, shared=False), rows, tokenizer)
    labels = targets[rows.numbers]
    ids = text_ids(examples.dataset, examples.fingerprint)[rows.numbers]
    folds = np.where(np.isin(ids, seen_earlier(run)[0]), -1, deal_folds(ids, labels, run.data_seed))
    keeps_head = not has_new_head and not run.arguments.fit_head
    is_whole = keeps_head or freezes_encoder(run) or config.problem_type == REGRESSION
    replayed = replayed_rows(model, data.known, data.memory, features) if data.replays else (features[:0], labels[:0])
    found = probe_features(
        model,
        np.concatenate([features, replayed[0]]),
        np.concatenate([labels, replayed[1]]),
        np.append(folds, np.full(len(replayed[1]), -1)),
        objective.to(model.device),
        1.0 if is_whole else _SHARE_WHEN_TUNED,
        keeps_head,
    )
    found |= {"replayed_features": replayed[0], "replayed_labels": replayed[1]}
    return found | {"rows": rows.numbers, "folds": folds}


def probe_features(
    model: BertHFForSequenceClassification,
    features: np.ndarray,
    labels: np.ndarray,
    folds: np.ndarray,
    objective: LabelLoss,
    share: float,
    keeps_head: bool = False,
) -> dict[str, np.ndarray]:
    """`features` is [rows, layers * hidden]. The head's weights are scaled to `share` of their size."""
    config, device = model.config, model.device
    inputs, targets = torch.from_numpy(features).to(device), torch.from_numpy(labels).to(device)
    with torch.no_grad():
        kept_weight, kept_bias = (values * keeps_head for values in model.classifier.parameters())
        offsets = inputs @ kept_weight.T + kept_bias
    mean, factors = inputs.mean(0), _layer_factors(inputs, model.depth)
    inputs = (inputs - mean) * factors

    def logits(rows: Tensor, earlier: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return (rows @ weight.T + bias + earlier) * config.target_scale + config.target_mean

    def fitted(rows: Tensor, earlier: Tensor, wanted: Tensor, iterations: int) -> tuple[Tensor, Tensor]:
        """A logistic or ridge regression with an L2 penalty."""
        weight = torch.zeros(config.num_labels, rows.shape[1], device=device, requires_grad=True)
        bias = torch.zeros(config.num_labels, device=device, requires_grad=True)
        # The loss is a mean over the labels of a row that has several, and the penalty is meant for their sum.
        labels_a_row = config.num_labels if wanted.ndim == 2 else 1
        c = _C_OF_VALUES if config.problem_type == REGRESSION else _C_OF_CLASSES
        optimizer = torch.optim.LBFGS(
            [weight, bias], max_iter=iterations, history_size=10, line_search_fn="strong_wolfe"
        )

        def loss() -> Tensor:
            optimizer.zero_grad()
            errors = objective.training_loss(model, logits(rows, earlier, weight, bias), wanted) * labels_a_row
            # The bias is held a little too, or that of a class with no row would run off.
            penalty = (weight.square().sum() + 0.1 * bias.square().sum()) / c
            total = (errors + penalty / 2) / len(rows)
            total.backward()
            return total

        optimizer.step(loss)
        return weight.detach(), bias.detach()

    # The rows span no more dimensions than there are rows. In a basis of that span, each fold's fit is quicker.
    turned = torch.linalg.qr(inputs.T, "r").R.T if len(inputs) < inputs.shape[1] else inputs

    def of_a_fold(known: np.ndarray, held: np.ndarray) -> np.ndarray:
        head = fitted(turned[known], offsets[known], targets[known], _ITERATIONS_OF_A_FOLD)
        return logits(turned[held], offsets[held], *head).cpu().numpy()

    weight, bias = fitted(inputs, offsets, targets, _ITERATIONS)
    unscaled = weight * factors * share
    found = {
        "fitted_logits": logits(inputs, offsets, weight, bias),
        "weight": kept_weight + unscaled,
        # With one class a row, the biases are shrunk alike, so that the answers stay what they were.
        "bias": kept_bias + bias * (1 if targets.is_floating_point() else share) - unscaled @ mean,
    }
    unseen = out_of_fold(folds, config.num_labels, of_a_fold)
    return {name: values.cpu().numpy() for name, values in found.items()} | {"logits": unseen}


def _layer_factors(features: Tensor, layers: int) -> Tensor:
    """[layers * hidden]: evens out the layers' scales. Single features keep theirs, since some never vary."""
    spreads = features.var(0, correction=0).view(layers, -1).sum(1).sqrt()
    weights = torch.ones_like(spreads)
    weights[-1] = _LAST_LAYERS_WEIGHT
    factors = torch.where(spreads > 1e-4, weights / weights.norm() / spreads, 0)  # all texts may be the same
    return factors.repeat_interleave(features.shape[1] // layers)
