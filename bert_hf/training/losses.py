"""The training losses, as sums: each is divided by its own count over the whole step, across all ranks."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bert_hf.data.ragged import IGNORED
from bert_hf.model.kernels import compute_dtype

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
        rows = max(256, _CHUNK_LOGITS[states.device.type] // vocabulary)
        likelihoods, state_gradients = [], []
        sums: list[Tensor] = []  # of the weight's and the bias's gradients
        chunks = zip(states.split(rows), targets.clamp(min=0)[:, None].split(rows), counted.split(rows), strict=True)
        for chunk, target, counts in chunks:
            errors = functional.linear(chunk, weight, bias).softmax(-1)
            likelihoods.append(errors.gather(1, target))
            errors.scatter_(1, target, likelihoods[-1] - 1)
            state_gradients.append(errors @ weight)
            parts = errors.T @ (chunk * counts), (counts.T @ errors)[0]
            sums = [total.float().add_(part) for total, part in zip(sums, parts, strict=True)] if sums else [*parts]
        ctx.save_for_backward(torch.cat(state_gradients) * counted, *(total[:vocabulary] for total in sums))
        return -(torch.cat(likelihoods).float().clamp(min=1e-37).log() * counted).sum()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient.mul_(upstream[0]) for gradient in ctx.saved_tensors), None


def read_targets(model: nn.Module, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor | None]:
    """A pretraining model's states at the MLM targets, and its NSP logits if the batch has pairs."""
    pretraining: Any = model
    if "labels" not in batch:
        return pretraining.encoder.read_packed(batch, batch["target_positions"])[0], None
    [states] = pretraining.encoder.read_packed(batch, torch.cat((batch["target_positions"], batch["starts"])))
    at_targets, at_starts = states.split([len(batch["targets"]), len(batch["starts"])])
    return at_targets, pretraining.nsp(at_starts).float()


@dataclass
class PretrainingLoss:
    next_sentence: bool = False
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        self.names: tuple[str, ...] = ("mlm_loss", "nsp_loss")[: 1 + self.next_sentence]

    def counts(self, batch: dict[str, np.ndarray]) -> list[float]:
        return [float(np.count_nonzero(batch["targets"] != IGNORED)), len(batch["starts"])][: len(self.names)]

    def sums(self, model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        states, nsp_logits = read_targets(model, batch)
        head: Any = model.mlm
        dtype = compute_dtype(states)
        if dtype == torch.float16 or self.label_smoothing:  # small probabilities underflow in fp16
            logits = head(states).float()
            mlm = functional.cross_entropy(
                logits, batch["targets"], reduction="sum", label_smoothing=self.label_smoothing
            )
        else:
            states = head.transform(states).to(dtype)
            with torch.autocast(states.device.type, enabled=False):
                mlm = _DecodedCrossEntropy.apply(states, head.decoder.weight, head.decoder.bias, batch["targets"])
        if nsp_logits is None:
            return mlm[None]
        return torch.stack((mlm, functional.cross_entropy(nsp_logits, batch["labels"], reduction="sum")))


@dataclass
class ClassificationLoss:
    class_weights: Tensor | None = None
    label_smoothing: float = 0.0
    names: tuple[str, ...] = ("loss",)

    def counts(self, batch: dict[str, np.ndarray]) -> list[float]:
        return [len(batch["labels"])]

    def sums(self, model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        classifier: Any = model
        logits = classifier.classify_packed(batch)
        return classifier.sample_losses(logits, batch["labels"], self.class_weights, self.label_smoothing).sum()[None]
