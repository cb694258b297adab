"""The probe: linear models on a frozen encoder, on the words and on the class names, cross-validated.

It costs one pass through each encoder that is compared. Fitted without each fold in turn, it gives every row logits
that owe nothing to that row's label. Those choose the encoder, and the weights of the three. Fitted on all its rows, it
is the head that tuning starts from: with few labels or many classes, a random head is still untrained when a run ends.
"""

import logging
from dataclasses import astuple, dataclass, replace

import numpy as np

from bert_hf.data.splits import deal_folds, out_of_fold, subset_with_every_class, text_ids
from bert_hf.devices import rough_flops
from bert_hf.inference.scores import shown
from bert_hf.model import BertHFConfig
from bert_hf.runs.run import Run
from bert_hf.tasks.classification import metrics
from bert_hf.tasks.classification.calibration import Calibration, Calibrator
from bert_hf.tasks.classification.data import LabelledData
from bert_hf.tasks.classification.defaults import affordable_rows
from bert_hf.tasks.classification.heads import (
    Head,
    cosine_head,
    fit_head_and_likeness,
    uncalibrated_size,
    usual_weights,
)
from bert_hf.tasks.classification.labels import MULTI_LABEL, REGRESSION
from bert_hf.tasks.classification.mixing import Mix, mix
from bert_hf.tasks.classification.replay import replayed_rows
from bert_hf.tasks.classification.reports import Scored
from bert_hf.tasks.classification.rows import ClassifierTokenizer, Split
from bert_hf.tasks.classification.start import Candidate, take_up
from bert_hf.tasks.classification.words import WordCounts, word_logits
from bert_hf.tasks.fine_tuning import seen_earlier
from bert_hf.tasks.word_weights import WordWeights
from bert_hf.training.evaluation import predict_features
from bert_hf.training.fast.costs import flops_per_token
from bert_hf.training.objectives import LabelLoss

logger = logging.getLogger(__name__)

WORD_UNIT = 4.0  # brings an SVM's margin to about the size of a logit
_COMPARED_ROWS = 200  # on which a tuned model's logits are compared with the probe's
_MOST_NOISE = 3.0  # in logits


@dataclass
class Probe:
    """All fields but the first are what `fit_probe` returns."""

    training: Split
    rows: np.ndarray  # of the training file: all that are trained on, or of large data a sample
    folds: np.ndarray  # each row's, or -1 where it cannot be scored: it is alone in its class, or was seen earlier
    logits: np.ndarray  # out of fold, for the rows that have one
    logits_of_each: np.ndarray  # the same for each candidate, [candidates, rows, labels]
    chosen: np.ndarray  # the candidate's number
    weights: np.ndarray  # of its encoder, the words and the class names
    weight: np.ndarray  # of its head, which has the first and the last of those
    bias: np.ndarray
    fitted_logits: np.ndarray  # that head's for all `rows`, with those of a word path that is kept
    size: np.ndarray  # the factor that makes them as large as the encoder's alone would be, if dropout allows
    replayed_features: np.ndarray  # see replay.py; empty unless an earlier classifier is updated
    replayed_labels: np.ndarray

    def __post_init__(self) -> None:
        self.split = replace(self.training, rows=self.rows[self.folds >= 0])  # the rows that `logits` are of
        self.labels, self.head = self.split.labels, Head(self.weight, self.bias)
        self._compared = subset_with_every_class(
            np.arange(len(self.rows)), self.training.targets[self.rows], _COMPARED_ROWS, seed=0
        )
        self.sample = self.rows[self._compared]

    def head_to_tune(self) -> Head:
        """A head that is sure of every row leaves the encoder nothing to learn from, so a classifier's is halved."""
        labels = self.training.labels
        if labels.dtype.kind != "f":  # one class a row: the answers stay what they were
            return Head(self.weight * self.size / 2, self.bias * self.size / 2)
        share = self.size / labels.ndim
        return Head(self.weight * share, self.bias * share + self.fitted_logits.mean(0) * (self.size - share))

    def scored(self, config: BertHFConfig, calibrator: Calibrator) -> Scored:
        calibration, logits = calibrator.cross_fit(self.logits, self.labels)
        return Scored(config, self.split, logits, calibration.threshold)

    def matching(self, logits: np.ndarray) -> Calibration:
        """What brings a tuned model's `logits` for the rows `sample` nearest to those of the probe's head.

        Both have learned those rows, and are surer of them than of new texts. Matched so, the tuned model can take the
        head's place, with the weights and the calibration that the folds found. One that has learned little is shrunk.
        """
        wanted = self.fitted_logits[self._compared]
        axis = 1 if self.labels.dtype.kind != "f" else None  # a softmax ignores each row's mean
        given, aimed = (values - values.mean(axis, keepdims=True) for values in (logits, wanted))
        # Logits that do not vary here may still do so for other texts, as an earlier classifier's do. They keep the
        # encoder's weight.
        scale = max(float(((given * aimed).sum() + self.weights[0]) / (np.square(given).sum() + 1)), 0.01)
        return Calibration(scale, float(wanted.mean() - scale * logits.mean()))


@dataclass
class _Evidence:
    """One candidate's. `heads` are the encoder's and the names', and read the raw `features`."""

    features: np.ndarray
    heads: tuple[Head, Head]
    of_kept_words: np.ndarray  # [rows, labels]: the logits of an earlier classifier's word path
    parts: np.ndarray  # out of fold, [rows, labels, 3]: the logits of the encoder, of the words and of the names
    replayed: tuple[np.ndarray, np.ndarray]


def choose_encoder(
    run: Run, data: LabelledData, candidates: list[Candidate], objective: LabelLoss
) -> tuple[Candidate, dict[str, np.ndarray] | None]:
    """The candidate to go on with; and if it had rivals, what `fit_probe` found."""
    found, chosen = None, candidates[0]
    if len(candidates) > 1:
        logger.info("Comparing %d encoders on your rows", len(candidates))
        found = run.timed(lambda: run.processes.on_main(lambda: fit_probe(run, data, candidates, objective)))
        probe, kind = Probe(data.training, **found), data.labels.problem_type
        chosen, calibrator = candidates[probe.chosen], Calibrator(kind == MULTI_LABEL)
        metric = {REGRESSION: "rmse", MULTI_LABEL: "micro_f1"}.get(kind, "accuracy")
        for candidate, logits in zip(candidates if len(probe.labels) else (), probe.logits_of_each, strict=False):
            calibration, logits = calibrator.cross_fit(logits, probe.labels)
            scores = metrics.score(logits, probe.labels, kind, calibration.threshold)
            logger.info("  %s, frozen: cross-validated %s %s", candidate.name, metric, shown(scores, metric))
        reason = "its loss is clearly the lowest" if probe.chosen else "it comes first, and no other is clearly better"
        logger.info("Going on with %s: %s.", chosen.name, reason)
    elif not run.arguments.named_models:
        logger.info("The encoder is %s.", chosen.name)
    take_up(run, chosen)
    return chosen, found


def fit_probe(run: Run, data: LabelledData, candidates: list[Candidate], objective: LabelLoss) -> dict[str, np.ndarray]:
    """The fields of a `Probe`."""
    examples, rows = data.training.examples, _rows_to_probe(run, data, candidates)
    labels, ids = data.training.targets[rows], text_ids(examples.dataset, examples.fingerprint)[rows]
    folds = np.where(np.isin(ids, seen_earlier(run)[0]), -1, deal_folds(ids, labels, run.data_seed))
    found = [_evidence(run, data, candidate, rows, folds, objective) for candidate in candidates]
    model, parts = candidates[0].model, [evidence.parts for evidence in found]
    if data.replays:  # rows of a few classes cannot weigh anything for the others
        mixed = Mix(0, np.array([1, 0, 0], np.float32), parts[0][..., 0], [parts[0][..., 0]])
    else:
        prior = usual_weights(model.config.num_labels, data.uses_words and folds.max() >= 0, any(data.class_texts))
        if folds.max() < 0 and labels.dtype.kind != "f":
            prior *= uncalibrated_size(model.config.num_labels)
        mixed = mix(parts, labels[folds >= 0], folds[folds >= 0], prior, objective, model)
    best, (of_the_encoder, _, of_the_names) = found[mixed.chosen], mixed.weights
    encoder, names = best.heads
    head = Head(*(of_the_encoder * a + of_the_names * b for a, b in zip(astuple(encoder), astuple(names), strict=True)))
    if data.has_only_names:
        head = cosine_head(best.features[labels.argsort()], candidates[mixed.chosen].model.depth)
    alone, fitted = encoder(best.features), head(best.features)
    size = np.sqrt((alone.var(0).sum() + 1e-9) / (fitted.var(0).sum() + 1e-9))
    # Where all texts have nearly the same features, the head's weights are huge, and dropout would drown its answers.
    dropout = candidates[mixed.chosen].model.config.classifier_dropout
    noise = np.sqrt(np.mean(np.square(head.weight) @ np.square(best.features).mean(0)) * dropout / (1 - dropout))
    return {
        **{"rows": rows, "folds": folds, "logits": mixed.logits, "logits_of_each": np.stack(mixed.logits_of_each)},
        **{"chosen": np.array(mixed.chosen), "weights": mixed.weights, "weight": head.weight, "bias": head.bias},
        "fitted_logits": fitted + of_the_encoder * best.of_kept_words,
        "size": np.array(min(size, _MOST_NOISE / (noise + 1e-9)), np.float32),
        "replayed_features": best.replayed[0],
        "replayed_labels": best.replayed[1],
    }


def _rows_to_probe(run: Run, data: LabelledData, candidates: list[Candidate]) -> np.ndarray:
    """Beyond a few thousand rows, tuning trains the head anyway."""
    classes, tokens = len(data.labels.names), candidates[0].training.lengths.mean()
    # This takes a tenth of a time budget at most, where reading a token costs a third of training on it.
    flops = 0.3 * 60 * (run.arguments.max_minutes or np.inf) * rough_flops(run.processes.device, run.dtype)
    affordable = min(200_000, flops / sum(flops_per_token(found.model.config) for found in candidates)) / tokens
    if run.arguments.fit_head is False and len(candidates) == 1 and not data.has_few_labels and not data.replays:
        # Such a probe chooses little, so it must cost little.
        affordable = min(affordable, affordable_rows(run, candidates[0].model.config, candidates[0].training))
    most = int(max(min(max(2000, 20 * classes), affordable), 2 * classes))
    return subset_with_every_class(data.training.rows, data.training.targets, most, run.data_seed)


def _evidence(
    run: Run, data: LabelledData, candidate: Candidate, numbers: np.ndarray, folds: np.ndarray, objective: LabelLoss
) -> _Evidence:
    """Of a model that keeps an earlier head, the folds learn corrections to that head."""
    model, tokenizer, config = candidate.model, candidate.tokenizer, candidate.model.config
    runner, rows = run.runner(model, shared=False), replace(candidate.training, numbers=numbers)
    features, labels = predict_features(runner, rows, tokenizer), data.training.targets[numbers]
    replayed = replayed_rows(model, data.known, data.memory, features) if data.replays else (features[:0], labels[:0])
    inputs, labels = np.concatenate([features, replayed[0]]), np.concatenate([labels, replayed[1]])
    kept = Head(*(values * candidate.keeps_head for values in astuple(Head.of(model))))
    offsets, of_kept_words = kept(inputs), word_logits(WordWeights.of(model), rows, config)
    offsets[: len(rows)] += of_kept_words
    of_names = features[:0]
    if any(data.class_texts):
        texts = ClassifierTokenizer(tokenizer, config).texts([list(filter(None, data.class_texts))])
        of_names = predict_features(runner, texts, tokenizer)
    head, likeness, parts = fit_head_and_likeness(
        model, inputs, labels, folds, objective, data.class_texts, of_names, offsets
    )
    of_the_words = np.zeros_like(parts[..., 0])
    if data.uses_words and not data.replays:
        counts = WordCounts(rows, tokenizer, config, data.weights)
        of_the_words = WORD_UNIT * out_of_fold(folds, config.num_labels, counts.of_a_fold)
    heads = Head(kept.weight + head.weight, kept.bias + head.bias), likeness
    return _Evidence(features, heads, of_kept_words, np.insert(parts, 1, of_the_words, axis=2), replayed)
