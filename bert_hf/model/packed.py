"""Packed batches, as they reach a model's `forward` from a collator."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .configuration_bert_hf import BertHFConfig

_FIELDS = ("position_ids", "sample_ids", "boundaries", "starts", "lengths", "target_positions")


def packed_batch(
    config: BertHFConfig, input_ids: Tensor | None, token_type_ids: Tensor | None, others: dict[str, Any]
) -> dict[str, Tensor] | None:
    """The inputs as `read_packed` takes them, once they are known to be sound. None if they are not packed."""
    if others.get("starts") is None:
        if others.get("sample_ids") is not None:
            raise ValueError("A head needs each packed sample's `starts` and `lengths`. PackingCollator gives them.")
        return None
    if config.backbone is not None:
        raise ValueError("This kind of encoder cannot keep packed samples apart. Pad, or train with PackedTrainer.")
    if input_ids is None or others.get("output_hidden_states") or others.get("output_attentions"):
        raise ValueError("Embeddings as input, hidden states and attentions need a padded batch.")
    given: dict[str, Any] = others | {"input_ids": input_ids, "token_type_ids": token_type_ids}
    batch = {name: given[name] for name in ("input_ids", "token_type_ids", *_FIELDS) if given.get(name) is not None}

    starts, lengths = batch["starts"], batch["lengths"]
    tokens = batch["sample_ids"].count_nonzero() if "sample_ids" in batch else input_ids.numel()
    if lengths.sum() != tokens or (starts + lengths).max() > input_ids.numel():
        raise ValueError(
            "This packed batch has been split by rows, as DataParallel does. Use one GPU, or `accelerate launch`."
        )
    limit = config.max_seq_length
    if limit is None and config.position_embedding_type != "rotary":
        limit = config.max_position_embeddings
    if limit is not None and lengths.max() > limit:
        raise ValueError(
            f"A packed sample has {int(lengths.max())} tokens and this model reads {limit}. "
            f"Tokenize with truncation=True and max_length={limit}."
        )
    return batch


def positions_in_samples(sample_ids: Tensor) -> Tensor:
    """[rows, width]: positions that start again with each sample. [1, 1, 2, 2, 2, 0] gives [0, 1, 0, 1, 2, 0]."""
    columns = torch.arange(sample_ids.shape[1], device=sample_ids.device)
    starts = (columns * (sample_ids != sample_ids.roll(1, 1))).cummax(1).values
    return (columns - starts) * (sample_ids != 0)


def token_owners(batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Each [tokens], for the flattened batch: the index of a token's sample, and whether it is a token at all."""
    starts, order = batch["starts"].sort()
    places = torch.arange(batch["input_ids"].numel(), device=starts.device)
    owners = order[torch.searchsorted(starts, places, right=True) - 1]
    return owners, places < (batch["starts"] + batch["lengths"])[owners]


def whole_texts(batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Each sample's token ids before any cut, and their mask, both [samples, width]."""
    if "whole_ids" in batch:
        return batch["whole_ids"], batch["whole_ids"] >= 0
    ids, places = batch["input_ids"].flatten(), torch.arange(batch["input_ids"].shape[1], device=batch["starts"].device)
    return ids[(batch["starts"][:, None] + places).clamp(max=len(ids) - 1)], places < batch["lengths"][:, None]


def group_means(states: Tensor, groups: Tensor, counts: Tensor, count: int) -> Tensor:
    """[count, hidden], in fp32. `groups` has each token's group, and `counts` whether it counts."""
    weights = counts.float()[:, None]
    sums = weights.new_zeros(count, states.shape[1]).index_add(0, groups, states * weights)
    return sums / weights.new_zeros(count, 1).index_add(0, groups, weights).clamp(min=1)
