"""Making a config and its tokenizer agree with each other and with the user's flags."""

from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from bert_hf.convert.loading import load_config, load_tokenizer
from bert_hf.convert.sentence_encoders import set_prefix
from bert_hf.data.packing import round_up
from bert_hf.data.tokenizer import portable_copy
from bert_hf.errors import InputError
from bert_hf.model import BertHFConfig

_FEWEST_TOKENS = 8


def checked_length(length: int, config: BertHFConfig) -> int:
    if length < _FEWEST_TOKENS:
        raise InputError(f"--max_seq_length must be at least {_FEWEST_TOKENS}.")
    if length > config.max_position_embeddings and config.position_embedding_type != "rotary":
        raise InputError(f"--max_seq_length {length} is past this model's {config.max_position_embeddings} positions.")
    return length


def own_tokenizer(name: str, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    """The tokenizer that a model was trained with."""
    tokenizer, rows = load_tokenizer(name, trust_remote_code), load_config(name).vocab_size
    if len(tokenizer) > rows:
        raise InputError(f"The tokenizer of {name} has {len(tokenizer)} tokens, and the model only {rows}.")
    return tokenizer


def tokenizer_to_save(
    config: BertHFConfig, tokenizer: PreTrainedTokenizerBase, prefix: str | None = "", **options: Any
) -> PreTrainedTokenizerBase:
    """A `portable_copy` that gives the model just the inputs that it reads. A `prefix` of None keeps its own."""
    inputs = ["input_ids", *(["token_type_ids"] if config.type_vocab_size > 1 else []), "attention_mask"]
    tokenizer = portable_copy(tokenizer, model_input_names=inputs, **options)
    if prefix or prefix is not None and tokenizer.num_special_tokens_to_add() > 2:
        set_prefix(tokenizer, prefix)
    return tokenizer


def usual_length(lengths: np.ndarray, config: BertHFConfig) -> int:
    """Enough for 99 texts in 100. No padding is computed, so room to spare costs nothing."""
    return min(max(64, round_up(int(np.quantile(lengths, 0.99)), 32)), config.max_position_embeddings)
