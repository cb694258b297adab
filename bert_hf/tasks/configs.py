"""Making a config and its tokenizer agree with each other and with the user's flags."""

import difflib
import json
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.activations import ACT2FN

from bert_hf.convert.loading import load_config, load_tokenizer
from bert_hf.data.tokenizer import portable_copy
from bert_hf.errors import InputError
from bert_hf.model import BertHFConfig

OVERRIDABLE = [
    "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "max_position_embeddings",
    "position_embedding_type", "rope_base", "pre_norm", "gated_feed_forward", "use_bias", "type_vocab_size",
    "hidden_act", "layer_norm_eps", "initializer_range", "hidden_dropout_prob", "attention_probs_dropout_prob",
    "tie_word_embeddings",
]  # fmt: skip
_FEWEST_TOKENS = 8


def overrides(text: str | None) -> dict[str, Any]:
    """The fields of --config_overrides. A config itself would accept a misspelt one in silence."""
    changes = {}
    for item in filter(None, (text or "").split(",")):
        name, _, value = map(str.strip, item.partition("="))
        if name not in OVERRIDABLE or not value:
            names = difflib.get_close_matches(name, OVERRIDABLE, 1) or OVERRIDABLE
            raise InputError(f"--config_overrides cannot set {item!r}. Write name=value, with {', '.join(names)}.")
        try:
            changes[name] = json.loads(value.lower())
        except ValueError:
            changes[name] = value
        usual = getattr(BertHFConfig, name)
        number = isinstance(usual, float) and type(changes[name]) is int
        if type(changes[name]) is not type(usual) and not number:
            raise InputError(f"--config_overrides: {name} takes a value such as {json.dumps(usual)}, not {value}.")
        if not _is_sensible(name, changes[name]):
            raise InputError(f"--config_overrides: {name} cannot be {value}.")
    return changes


def _is_sensible(name: str, value: Any) -> bool:
    if isinstance(value, (bool, str)):
        return name != "hidden_act" or value in ACT2FN
    if name.endswith("dropout_prob"):
        return 0 <= value < 1
    return value > 0 or value == 0 and name == "type_vocab_size"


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


def tokenizer_for_encoder(config: BertHFConfig, tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """The tokenizer to save beside a pretrained model."""
    return portable_copy(tokenizer, model_input_names=_inputs(config), model_max_length=config.max_position_embeddings)


def tokenizer_for_classifier(config: BertHFConfig, tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """A classifier shortens its input itself, and reads a literal "[SEP]" as text, as it did in training."""
    cut = {"model_max_length": config.max_seq_length} if config.stock_head else {}  # by `truncation=True`, to the same
    return portable_copy(tokenizer, trim=True, model_input_names=_inputs(config), split_special_tokens=True, **cut)


def tokenizer_for_tagger(config: BertHFConfig, tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """`pipeline` drops what lies past `model_max_length`, so that is all the encoder can read."""
    longest = config.max_position_embeddings
    return portable_copy(
        tokenizer, model_input_names=_inputs(config), model_max_length=longest, split_special_tokens=True
    )


def _inputs(config: BertHFConfig) -> list[str]:
    return ["input_ids", *(["token_type_ids"] if config.type_vocab_size > 1 else []), "attention_mask"]
