"""All gradients in one buffer, cut into the stretches that ranks add up one at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


@dataclass
class Bucket:
    values: Tensor  # a stretch of the buffer
    sources: list[Tensor]  # the tensors whose gradients fill it

    def send(self) -> Any:
        """Starts the sum over all ranks. The result has `wait()`."""
        return torch.distributed.all_reduce(self.values, async_op=True)


def buckets_of(weights: list[nn.Parameter], sources: dict[Tensor, Tensor], most: int) -> tuple[Tensor, list[Bucket]]:
    """Makes each weight's `grad` a part of one buffer. The buckets come last first, as the backward pass fills them."""
    # Each part starts on a 64-byte boundary; kernels are vectorised only for aligned tensors.
    sizes = np.array([weight.numel() + -weight.numel() % 16 for weight in weights])
    flat, starts = torch.zeros(sizes.sum(), device=weights[0].device), sizes.cumsum() - sizes
    for weight, start in zip(weights, starts, strict=True):
        weight.grad = flat[start : start + weight.numel()].view_as(weight)

    buckets, numbers = [], starts * most // len(flat)
    for number in np.unique(numbers)[::-1]:
        members = np.flatnonzero(numbers == number)
        held = {weights[member] for member in members}
        values = flat[starts[members[0]] :][: sizes[members].sum()]
        buckets.append(Bucket(values, [source for source, weight in sources.items() if weight in held]))
    return flat, buckets
