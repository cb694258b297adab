"""A tagger's loss."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional

from bert_hf.data.ragged import IGNORED
from bert_hf.model.packed import token_owners
from bert_hf.training.objectives.base import Batch, Objective


class TagLoss(Objective):
    """Cross-entropy at the tokens that have a label. Its predictions are their logits, [tokens, labels], in order.

    Args:
        label_smoothing: As `label_smoothing_factor`. It applies to training alone.
    """

    names = ("loss",)

    def __init__(self, label_smoothing: float = 0.0) -> None:
        super().__init__()
        self.label_smoothing = label_smoothing

    def counts(self, batch: dict[str, np.ndarray]) -> dict[str, float]:
        return {"loss": float(np.count_nonzero(batch["labels"] != IGNORED))}

    def forward(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        logits, labels = model.tag_packed(batch).float(), batch["labels"][0]
        return {"loss": functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=self.label_smoothing)}

    def evaluate(self, model: Any, batch: Batch, with_predictions: bool) -> tuple[dict[str, Tensor], Batch]:
        real = batch["labels"][0] != IGNORED
        logits, labels = model.tag_packed(batch)[real].float(), batch["labels"][0, real]
        samples = token_owners(batch)[0][batch["target_positions"][real]]
        predicted = {"predictions": logits, "labels": labels, "indices": batch["indices"][samples]}
        return {"loss": functional.cross_entropy(logits, labels, reduction="sum")}, predicted
