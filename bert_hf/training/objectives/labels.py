"""The losses of fine-tuning: a classifier's and a tagger's."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers.modeling_outputs import SequenceClassifierOutput

from bert_hf.data.ragged import IGNORED
from bert_hf.model.losses import label_losses
from bert_hf.model.packed import token_owners
from bert_hf.training.objectives.base import Batch, Objective


class LabelLoss(Objective):
    """The loss that the classifier's `problem_type` asks for. Weights and smoothing apply to training alone.

    Args:
        class_weights: A weight for each class, or for each label's positive rows.
        label_smoothing: As `label_smoothing_factor`.
        function: Trainer's `compute_loss_func`, in place of all that.
        as_margins: The weights are not multiplied into the loss. Their logarithms are taken off the logits, so a class
            must win by that margin. This aims at the same answers, and still acts once every training row is right.
    """

    names = ("loss",)
    class_weights: Tensor | None

    def __init__(
        self,
        class_weights: Sequence[float] = (),
        label_smoothing: float = 0.0,
        function: Callable | None = None,
        as_margins: bool = False,
    ) -> None:
        super().__init__()
        weights = torch.tensor(class_weights, dtype=torch.float32) if len(class_weights) else None
        self.register_buffer("class_weights", weights, persistent=False)
        self.label_smoothing, self.function, self.as_margins = label_smoothing, function, as_margins

    def counts(self, batch: dict[str, np.ndarray]) -> dict[str, float]:
        return {"loss": len(batch.get("labels", ()))}

    def forward(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        return {"loss": self.training_loss(model, model.classify_packed(batch), batch["labels"])}

    def training_loss(self, model: Any, logits: Tensor, labels: Tensor) -> Tensor:
        if self.as_margins and self.class_weights is not None:
            return self._sum(model, logits - self.class_weights.log(), labels, None, self.label_smoothing)
        return self._sum(model, logits, labels, self.class_weights, self.label_smoothing)

    def evaluate(self, model: Any, batch: Batch, with_predictions: bool) -> tuple[dict[str, Tensor], Batch]:
        logits = model.classify_packed(batch)
        predicted = {"predictions": logits, "indices": batch["indices"]}
        if "labels" not in batch:
            return {}, predicted
        return {"loss": self._sum(model, logits, batch["labels"])}, predicted | {"labels": batch["labels"]}

    def _sum(self, model: Any, logits: Tensor, labels: Tensor, *options: Any) -> Tensor:
        if self.function is None:
            return label_losses(model.config, logits, labels, *options).sum()
        # It returns a mean, whether it divides by the count that it is given or by the batch's own.
        outputs = SequenceClassifierOutput(logits=logits.float())
        return self.function(outputs, labels, num_items_in_batch=len(labels)) * len(labels)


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
