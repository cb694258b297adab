"""Next-sentence prediction (NSP)."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional

from bert_hf.training.objectives.base import Batch, StateObjective


class NextSentenceLoss(StateObjective):
    """Whether a pair's second text follows its first, judged from the [CLS] state."""

    names = ("nsp_loss",)

    def counts(self, batch: dict[str, np.ndarray]) -> dict[str, float]:
        return {"nsp_loss": len(batch["starts"])}

    def positions(self, batch: Batch) -> Tensor:
        return batch["starts"]

    def sums(self, model: Any, batch: Batch, states: Tensor) -> dict[str, Tensor]:
        logits = model.nsp(states).float()
        return {"nsp_loss": functional.cross_entropy(logits, batch["next_sentence_label"], reduction="sum")}

    def score(
        self, model: Any, batch: Batch, states: Tensor, with_predictions: bool
    ) -> tuple[dict[str, Tensor], Batch]:
        hits = model.nsp(states).argmax(-1) == batch["next_sentence_label"]
        return self.sums(model, batch, states) | {"nsp_accuracy": hits.sum()}, {}

    def metrics(self, sums: dict[str, float], counts: dict[str, float]) -> dict[str, float]:
        return {name: sums[name] / counts["nsp_loss"] for name in ("nsp_loss", "nsp_accuracy")}
