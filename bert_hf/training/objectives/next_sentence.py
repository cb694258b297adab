"""Next-sentence prediction (NSP)."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional

from bert_hf.model.pairs import packed_differences
from bert_hf.training.objectives.base import Batch, StateObjective


class NextSentenceLoss(StateObjective):
    """Whether a pair's second text follows its first. `compares` is the config's `next_sentence_compares`."""

    names = ("nsp_loss",)

    def __init__(self, compares: bool = False) -> None:
        super().__init__()
        self.compares = compares

    def counts(self, batch: dict[str, np.ndarray]) -> dict[str, float]:
        return {"nsp_loss": len(batch["starts"])}

    def positions(self, batch: Batch) -> Tensor | None:
        return None if self.compares else batch["starts"]

    def _logits(self, model: Any, batch: Batch, states: Tensor) -> Tensor:
        return model.nsp(packed_differences(states, batch, model.config.sep_token_id) if self.compares else states)

    def sums(self, model: Any, batch: Batch, states: Tensor) -> dict[str, Tensor]:
        logits = self._logits(model, batch, states).float()
        return {"nsp_loss": functional.cross_entropy(logits, batch["next_sentence_label"], reduction="sum")}

    def score(
        self, model: Any, batch: Batch, states: Tensor, with_predictions: bool
    ) -> tuple[dict[str, Tensor], Batch]:
        hits = self._logits(model, batch, states).argmax(-1) == batch["next_sentence_label"]
        return self.sums(model, batch, states) | {"nsp_accuracy": hits.sum()}, {}

    def metrics(self, sums: dict[str, float], counts: dict[str, float]) -> dict[str, float]:
        return {name: sums[name] / counts["nsp_loss"] for name in ("nsp_loss", "nsp_accuracy")}
