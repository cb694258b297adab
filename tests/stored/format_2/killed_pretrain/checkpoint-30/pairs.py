"""How the two texts of a pair differ.

An encoder with no segment embeddings must learn to tell the texts apart and to compare them before [CLS] says anything
of NSP, and neither pays without the other. The gap between the texts' mean states is of use from the first step.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from .packed import group_means, token_owners


def packed_differences(states: Tensor, batch: Mapping[str, Tensor], separator: int | None) -> Tensor:
    """[samples, hidden], from every token's state, [tokens, hidden]."""
    is_separator = torch.as_tensor(batch["input_ids"].flatten() == separator)
    return _differences(states, is_separator, batch["starts"], *token_owners(batch))


def padded_differences(states: Tensor, input_ids: Tensor, mask: Tensor | None, separator: int | None) -> Tensor:
    rows, width = input_ids.shape
    numbers = torch.arange(rows, device=input_ids.device)
    is_real = (torch.ones_like(input_ids) if mask is None else mask).flatten() != 0
    is_separator = (input_ids.flatten() == separator) & is_real
    return _differences(states.flatten(0, 1), is_separator, numbers * width, numbers.repeat_interleave(width), is_real)


def _differences(states: Tensor, is_separator: Tensor, starts: Tensor, owners: Tensor, is_real: Tensor) -> Tensor:
    separators_before = is_separator.cumsum(0) - is_separator.long()
    is_second = separators_before > separators_before[starts][owners]
    means = group_means(states, 2 * owners + is_second, is_real, 2 * len(starts))
    means = functional.layer_norm(means, means.shape[-1:])
    return (means[0::2] - means[1::2]).abs().to(states.dtype)
