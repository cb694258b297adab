"""Which tokens of a long input a classifier reads. Training, `predict` and the model itself share this one rule."""

from typing import Any

import torch
from torch import Tensor

from .configuration_bert_hf import BertHFConfig


def is_kept(position: Any, length: Any, first_separator: Any, config: BertHFConfig) -> Any:
    """Whether the token at `position` of `[CLS] a [SEP]` or `[CLS] a [SEP] b [SEP]` stays.

    Takes NumPy arrays or tensors that broadcast together. Special tokens always stay, and in a pair the longer text
    gives way first.
    """
    assert config.max_seq_length is not None
    pair_specials = (first_separator < length - 1) * config.pair_separators
    room = config.max_seq_length - 2 - pair_specials
    first = first_separator - 1
    second = length - 2 - pair_specials - first
    first_kept = first.clip(max=(room - second).clip(min=(room + 1) // 2))
    second_kept = second.clip(max=room - first_kept)

    def is_cut(start: Any, size: Any, kept: Any) -> Any:
        head = {"head": kept, "tail": 0, "head_tail": (kept + 3) // 4}[config.truncation]
        return (position >= start + head) & (position < start + head + size - kept)

    return ~(is_cut(1, first, first_kept) | is_cut(first_separator + pair_specials, second, second_kept))


def truncate(
    config: BertHFConfig, input_ids: Tensor, attention_mask: Tensor | None, token_type_ids: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """A padded batch, shortened to the config's length and padded on the right."""
    real = torch.ones_like(input_ids) if attention_mask is None else attention_mask.long()
    length = real.sum(1, keepdim=True)
    separators_so_far = ((input_ids == config.sep_token_id) * real).cumsum(1)
    first_separator = ((separators_so_far == 0) * real).sum(1, keepdim=True).clip(max=length - 1)
    kept = real * is_kept(real.cumsum(1) - 1, length, first_separator, config)
    columns = torch.arange(input_ids.shape[1], device=input_ids.device)
    order = (columns + (1 - kept) * input_ids.shape[1]).argsort(1)[:, : config.max_seq_length]
    segments = None if token_type_ids is None else token_type_ids.gather(1, order)
    return input_ids.gather(1, order), kept.gather(1, order), segments
