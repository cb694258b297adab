"""An objective's metrics over a data set, and the model's predictions for it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from bert_hf.data.batches import Batches, layout_for
from bert_hf.data.collators import PackingCollator
from bert_hf.data.rows import TokenizedRows
from bert_hf.inference.runner import Runner
from bert_hf.training.objectives import Objective, TagLoss

_SUM, _COUNT = "sum of ", "count of "


@dataclass
class Evaluation:
    metrics: dict[str, float]
    predictions: np.ndarray | None  # in the data's order
    labels: np.ndarray | None


def evaluate(
    runner: Runner, data: Batches, objective: Objective, with_predictions: bool, preprocess: Callable | None = None
) -> Evaluation:
    """`loss` is the sum of the objective's means. `preprocess` is Trainer's `preprocess_logits_for_metrics`."""

    def count(batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {_COUNT + name: np.array([value], np.float32) for name, value in objective.counts(batch).items()}

    def read(batch: dict[str, Tensor]) -> dict[str, Tensor]:
        sums, predicted = objective.evaluate(runner.model, batch, with_predictions)
        if with_predictions and predicted and preprocess:
            predicted["predictions"] = preprocess(predicted["predictions"], predicted.get("labels"))
        found = {_SUM + name: total.to(torch.float32)[None] for name, total in sums.items()}
        found |= {name: values for name, values in batch.items() if name.startswith(_COUNT)}
        return found | (predicted if with_predictions else {})

    objective.eval()
    found = runner.collect(data, read, count)

    def totals(prefix: str) -> dict[str, float]:
        named = {name: values for name, values in found.items() if name.startswith(prefix)}
        return {name.removeprefix(prefix): float(values.sum(dtype=np.float64)) for name, values in named.items()}

    metrics = objective.metrics(totals(_SUM), totals(_COUNT))
    if losses := [metrics[name] for name in objective.names if name in metrics]:
        metrics = {"loss": sum(losses)} | metrics
    order = found["indices"].argsort(kind="stable") if "indices" in found else None
    return Evaluation(metrics, *(found[name][order] if name in found else None for name in ("predictions", "labels")))


def predict_logits(runner: Runner, rows: TokenizedRows, tokenizer: PreTrainedTokenizerBase) -> np.ndarray:
    """In the rows' order: a classifier's, [rows, labels], or a tagger's, [tokens that have a target, labels]."""
    rows = rows.cut_for(runner.model.config) if rows.reader else rows  # they may have been made for another model
    data = Batches(rows, PackingCollator(tokenizer), layout_for(runner.model))
    if rows.targets is None:
        return runner.by_sample(data, runner.model.classify_packed)
    logits = evaluate(runner, data, TagLoss(), with_predictions=True).predictions
    assert logits is not None
    return logits


def predict_features(runner: Runner, rows: TokenizedRows, tokenizer: PreTrainedTokenizerBase) -> np.ndarray:
    """What a classifier's head reads, [rows, layers * hidden]."""
    data = Batches(rows, PackingCollator(tokenizer), layout_for(runner.model))
    return runner.by_sample(data, runner.model.pool_packed)
