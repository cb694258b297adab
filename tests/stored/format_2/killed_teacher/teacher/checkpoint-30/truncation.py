"""Which tokens of a long input a classifier reads. Training, `predict` and the model itself share this one rule."""

from typing import Any

import torch
from torch import Tensor, nn

from .configuration_bert_hf import BertHFConfig
from .padding import take_columns


def fit_pair(first: Any, second: Any, room: Any, first_gets_odd_token: Any = True) -> tuple[Any, Any]:
    """The lengths that two texts keep in `room` tokens. The longer gives way first, so both survive.

    Takes NumPy arrays or tensors.
    """
    first_kept = first.clip(max=(room - second).clip(min=(room + first_gets_odd_token) // 2))
    return first_kept, second.clip(max=room - first_kept)


def is_kept(position: Any, length: Any, first_separator: Any, config: BertHFConfig) -> Any:
    """Whether the token at `position` of `[CLS] a [SEP]` or `[CLS] a [SEP] b [SEP]` stays.

    Takes NumPy arrays or tensors that broadcast together. Special tokens always stay.
    """
    assert config.longest_input is not None
    pair_specials = (first_separator < length - 1) * config.pair_separators
    room = config.longest_input - 2 - pair_specials
    first = first_separator - 1
    second = length - 2 - pair_specials - first
    first_kept, second_kept = fit_pair(first, second, room, (first > second) | (config.truncation != "longest_first"))

    def is_cut(start: Any, size: Any, kept: Any) -> Any:
        head = {"head": kept, "longest_first": kept, "tail": 0}.get(config.truncation, (kept + 3) // 4)
        return (position >= start + head) & (position < start + head + size - kept)

    return ~(is_cut(1, first, first_kept) | is_cut(first_separator + pair_specials, second, second_kept))


def truncate(config: BertHFConfig, inputs: dict[str, Tensor], embeddings: nn.Module) -> dict[str, Tensor]:
    """A padded batch, shortened to the config's length and padded on the right. `embeddings` is the token table."""
    tokens = inputs["input_ids"] if "input_ids" in inputs else inputs["inputs_embeds"]
    width = tokens.shape[1]
    mask = inputs.get("attention_mask")
    real = tokens.new_ones(tokens.shape[:2], dtype=torch.long) if mask is None else mask.long()
    length = real.sum(1, keepdim=True)
    if "input_ids" in inputs:
        separators: Any = tokens == config.sep_token_id
    else:
        separators = _embedded_separators(config, inputs, real, embeddings)
    separators_so_far = (separators * real).cumsum(1)
    first_separator = ((separators_so_far == 0) * real).sum(1, keepdim=True).clip(max=length - 1)
    kept = real * is_kept(real.cumsum(1) - 1, length, first_separator, config)

    def to_the_front(chosen: Tensor) -> Tensor:
        return (torch.arange(width, device=real.device) + (1 - chosen) * width).argsort(1)[:, : config.longest_input]

    columns = to_the_front(kept)
    shortened = {name: take_columns(values, columns) for name, values in (inputs | {"attention_mask": kept}).items()}
    if "position_ids" in inputs:  # a cut text closes up: its nth token takes the nth position given
        shortened["position_ids"] = take_columns(inputs["position_ids"], to_the_front(real))
    return shortened


def _embedded_separators(
    config: BertHFConfig, inputs: dict[str, Tensor], real: Tensor, embeddings: nn.Module
) -> Tensor:
    """[rows, width]: true at the first separator of each row that will be cut, and nowhere before it."""
    assert config.longest_input is not None
    if config.sep_token_id is None:
        return torch.zeros_like(real, dtype=torch.bool)
    vectors, length = inputs["inputs_embeds"], real.sum(1, keepdim=True)
    separator = embeddings(torch.tensor([config.sep_token_id], device=real.device)).to(vectors.dtype)
    found = (vectors == separator).all(-1) & (real > 0)
    # Every text ends with a separator. If that one is not found, the vectors were changed, as by noise or scaling.
    known = (found & (real.cumsum(1) == length)).any(1, keepdim=True) | (length <= config.longest_input)
    if known.all():
        return found
    if "token_type_ids" not in inputs or config.type_vocab_size < 2 or config.pair_separators != 1:
        raise ValueError(
            f"This classifier cuts texts to {config.longest_input} tokens around their separators, and cannot find "
            "those in these inputs_embeds. Pass the texts' input_ids as well: they serve only to choose the cut."
        )
    first_length = ((inputs["token_type_ids"] == 0) * real).sum(1, keepdim=True)
    return torch.where(known, found, real.cumsum(1) == first_length)
