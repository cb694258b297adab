"""Masked language modelling (MLM)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bert_hf.data.ragged import IGNORED
from bert_hf.inference.operators import product
from bert_hf.model.kernels import apply_linear, compute_dtype
from bert_hf.model.packed import token_owners
from bert_hf.training.objectives.base import Batch, StateObjective

_CHUNK_LOGITS = {"cuda": 2**27, "cpu": 2**23}


class _DecodedCrossEntropy(torch.autograd.Function):
    """Decoder and summed cross-entropy in one pass, a chunk of targets at a time.

    The gradients are made while a chunk's logits are at hand, so no [targets, vocabulary] tensor is kept, and none is
    ever widened to fp32.
    """

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
        vocabulary = len(weight)
        weight, bias = weight.to(states.dtype), bias.to(states.dtype)
        if states.is_cuda and (spare := -vocabulary % 8):  # tensor cores need aligned sizes
            weight, bias = functional.pad(weight, (0, 0, 0, spare)), functional.pad(bias, (0, spare), value=-torch.inf)
        counted = (targets != IGNORED)[:, None].to(states.dtype)
        # Each chunk makes a whole gradient of the weight, so a few large chunks are cheaper than many small ones.
        rows = max(4 * states.shape[1], _CHUNK_LOGITS[states.device.type] // vocabulary)
        likelihoods, state_gradients = [], []
        sums: list[Tensor] = []  # of the weight's and the bias's gradients
        chunks = zip(states.split(rows), targets.clamp(min=0)[:, None].split(rows), counted.split(rows), strict=True)
        for chunk, target, counts in chunks:
            errors = apply_linear(lambda rows: functional.linear(rows, weight, bias), chunk).softmax(-1)
            likelihoods.append(errors.gather(1, target))
            errors.scatter_(1, target, likelihoods[-1] - 1)
            state_gradients.append(product(errors, weight))
            parts = product(errors.T, chunk * counts), (counts.T @ errors)[0]
            sums = [total.float().add_(part) for total, part in zip(sums, parts, strict=True)] if sums else [*parts]
        ctx.save_for_backward(torch.cat(state_gradients) * counted, *(total[:vocabulary] for total in sums))
        return -(torch.cat(likelihoods).float().clamp(min=1e-37).log() * counted).sum()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient.mul_(upstream[0]) for gradient in ctx.saved_tensors), None


class MaskedTokenLoss(StateObjective):
    """Cross-entropy at the masked tokens.

    Args:
        label_smoothing: As `label_smoothing_factor`. It applies to training alone.
        frequency_losses: [vocabulary], -log of each token's frequency. With it, evaluation also gives `unigram_loss`.
    """

    names = ("mlm_loss",)
    frequency_losses: Tensor | None

    def __init__(self, label_smoothing: float = 0.0, frequency_losses: np.ndarray | None = None) -> None:
        super().__init__()
        self.label_smoothing = label_smoothing
        losses = None if frequency_losses is None else torch.from_numpy(frequency_losses).float()
        self.register_buffer("frequency_losses", losses, persistent=False)

    def counts(self, batch: dict[str, np.ndarray]) -> dict[str, float]:
        return {"mlm_loss": float(np.count_nonzero(batch["labels"] != IGNORED))}

    def positions(self, batch: Batch) -> Tensor:
        return batch["target_positions"]

    def sums(self, model: Any, batch: Batch, states: Tensor) -> dict[str, Tensor]:
        head, targets, dtype = model.mlm, batch["labels"][0], compute_dtype(states)
        if dtype == torch.float16 or self.label_smoothing:  # small probabilities underflow in fp16
            logits = head(states).float()
            loss = functional.cross_entropy(logits, targets, reduction="sum", label_smoothing=self.label_smoothing)
            return {"mlm_loss": loss}
        states = head.transform(states).to(dtype)
        with torch.autocast(states.device.type, enabled=False):
            return {"mlm_loss": _DecodedCrossEntropy.apply(states, head.decoder.weight, head.decoder.bias, targets)}

    def score(
        self, model: Any, batch: Batch, states: Tensor, with_predictions: bool
    ) -> tuple[dict[str, Tensor], Batch]:
        targets = batch["labels"][0]
        real = targets != IGNORED
        loss = hits = states.new_zeros((), dtype=torch.float32)
        for chunk, expected in zip(states.split(1024), targets.split(1024), strict=True):
            logits = model.mlm(chunk)
            loss = loss + functional.cross_entropy(logits.float(), expected, reduction="sum")
            hits = hits + (logits.argmax(-1) == expected).sum()
        sums = {"mlm_loss": loss, "mlm_accuracy": hits}
        if self.frequency_losses is not None:
            sums["unigram_loss"] = (self.frequency_losses[targets.clamp(min=0)] * real).sum()
        if not with_predictions:
            return sums, {}
        samples = token_owners(batch)[0][batch["target_positions"][real]]
        predicted = {"predictions": model.mlm(states[real]), "labels": targets[real]}
        return sums, predicted | {"indices": batch["indices"][samples]}

    def metrics(self, sums: dict[str, float], counts: dict[str, float]) -> dict[str, float]:
        """None if the masks left nothing to predict."""
        if not counts["mlm_loss"]:
            return {}
        names = [name for name in ("mlm_loss", "mlm_accuracy", "unigram_loss") if name in sums]
        means = {name: sums[name] / counts["mlm_loss"] for name in names}
        return means | {
            "perplexity": float(np.exp(min(means["mlm_loss"], 700))),
            "masked_tokens": int(counts["mlm_loss"]),
        }
