"""From any encoder's config.json to ours, or to the reason why there is none."""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, AutoConfig, AutoModel, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto import modeling_auto

from bert_hf.convert.families import FAMILIES
from bert_hf.data.tokenizer import tokenizer_fields
from bert_hf.errors import InputError, first_line
from bert_hf.hub.card import looks_like_path
from bert_hf.model import BertHFConfig

OF_TEXTS, OF_TOKENS = "ForSequenceClassification", "ForTokenClassification"  # how the classes' names end
# In an export's config.json. Only a folder that has it may be overwritten.
EXPORT_MARK = {"exported_by": "bert-hf"}
# What `predict` and `evaluate` need, and a stock config has no field for. An export keeps it under this key.
OUR_FIELDS = "bert_hf"
KEPT_IN_EXPORTS = ("text_columns", "label_column", "keep_labels_apart", "threshold", "max_seq_length", "strict_bio")

# These describe a checkpoint's origin or its head. The two `implementation` fields can also name a repo's code.
_NOT_OF_THE_ENCODER = {
    "architectures", "auto_map", "custom_pipelines", "dtype", "torch_dtype", "transformers_version",
    "attn_implementation", "experts_implementation", "return_dict", "id2label", "label2id", "problem_type",
    "num_labels",
}  # fmt: skip
_FIRST_BERT_FIELDS = {
    "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size",
    "max_position_embeddings", "type_vocab_size",
}  # fmt: skip
_PRE_NORM_BACKBONES = {"esm", "eurobert", "megatron-bert", "modernbert", "roberta-prelayernorm", "xlm-roberta-xl"}


def read_config(name: str | Path) -> dict[str, Any]:
    """The config.json of a folder or a Hub repo, as it stands."""
    if Path(name).is_file():
        raise InputError(f"{name} is a file. Give the model's folder, or its name on the Hub.")
    try:
        fields, _ = PreTrainedConfig.get_config_dict(str(name))
    except (OSError, ValueError) as error:
        if Path(name).is_dir():
            raise InputError(f"Cannot read the model in {name}: {error}") from error
        raise InputError(
            f"{name} is neither a folder nor a Hub model within reach. Check the spelling and the connection, and "
            f"for a private model run `hf auth login`. ({first_line(error)})"
        ) from error
    if "model_type" not in fields and not predates_model_types(fields):
        raise InputError(f"{name} has no config.json with a model_type. Give the folder of a saved model.")
    return fields


def predates_model_types(fields: dict[str, Any]) -> bool:
    """Whether this config is in the form of Google's first BERT releases. Only the weights can tell if it is BERT."""
    return "model_type" not in fields and fields.keys() >= _FIRST_BERT_FIELDS


def our_config(name: str | Path, saved: dict[str, Any]) -> BertHFConfig:
    if saved["model_type"] == BertHFConfig.model_type:
        backbone = saved.get("backbone")
        return checked_config(name, saved | {"backbone": backbone and _encoder_fields(backbone)})
    _refuse_unusable(name, saved)
    try:
        stock = AutoConfig.for_model(**_encoder_fields(saved))
    except (ValueError, StrictDataclassError) as error:
        raise InputError(f"The config.json of {name} is not valid: {error}") from error
    _refuse_other_than_encoder(name, stock)
    family = FAMILIES.get(stock.model_type)
    fields = family and family.our_fields(stock)
    if head := _head_in(saved.get("architectures")):
        of_the_head = family.head_fields(stock, of_tokens=head == OF_TOKENS) if family and fields else {}
        return checked_config(name, (fields or _backbone_fields(stock)) | of_the_head | _label_fields(saved))
    return checked_config(name, fields or _backbone_fields(stock))


def _label_fields(saved: dict[str, Any]) -> dict[str, Any]:
    """Of a stock classifier. Its config keeps the stock class's name, by which `has_stock_class` knows it."""
    names = saved.get("id2label") or {number: f"LABEL_{number}" for number in range(saved.get("num_labels", 2))}
    return {
        "architectures": saved["architectures"],
        "id2label": {int(number): str(label) for number, label in names.items()},
        "label2id": {str(label): int(number) for number, label in names.items()},
        "problem_type": saved.get("problem_type"),
        **{key: value for key, value in saved.get(OUR_FIELDS, {}).items() if key in KEPT_IN_EXPORTS},
    }


def _head_in(architectures: list[str] | None) -> str | None:
    return next((head for head in (OF_TEXTS, OF_TOKENS) for name in architectures or () if name.endswith(head)), None)


def head_of(config: BertHFConfig) -> str | None:
    """What the model was saved with a head for: OF_TEXTS or OF_TOKENS."""
    return _head_in(config.architectures)


def has_stock_class(config: BertHFConfig) -> bool:
    """Whether this is the config of a stock class with a head."""
    return bool(head_of(config)) and not config.architectures[0].startswith("BertHF")


def complete_config(config: BertHFConfig, tokenizer: PreTrainedTokenizerBase) -> None:
    """A classifier or tagger that our commands did not train left the length of its texts to its tokenizer."""
    if config.max_seq_length is None or has_stock_class(config):
        length = config.max_seq_length or min(tokenizer.model_max_length, config.max_position_embeddings)
        truncation = "tail" if tokenizer.truncation_side == "left" else "longest_first"
        config.update(tokenizer_fields(tokenizer) | {"max_seq_length": length, "truncation": truncation})


def input_names(config: BertHFConfig) -> list[str]:
    return ["input_ids", "attention_mask", *(["token_type_ids"] if config.type_vocab_size > 1 else [])]


def checked_config(name: str | Path, fields: dict[str, Any]) -> BertHFConfig:
    try:
        return BertHFConfig(**fields)
    except (ValueError, StrictDataclassError) as error:
        raise InputError(f"The config for {name} is not valid: {error}") from error


def _encoder_fields(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in fields.items()
        if key not in _NOT_OF_THE_ENCODER and not key.startswith("_") and not looks_like_path(value)
    }


def _refuse_unusable(name: str | Path, saved: dict[str, Any]) -> None:
    model_type = saved["model_type"]
    # Some repos call themselves "bert" and mean their own variant of it.
    has_own_model = any(auto_class.startswith("AutoModel") for auto_class in saved.get("auto_map") or ())
    if has_own_model and (model_type in FAMILIES or model_type not in CONFIG_MAPPING):
        reason = "needs its repo's own model code, which bert-hf never runs"
    elif model_type not in modeling_auto.MODEL_MAPPING_NAMES:
        reason = f"has the model type {model_type}, which this version of transformers does not know"
    elif saved.get("quantization_config"):
        reason = "is quantised, so it cannot be trained"
    elif str(saved.get("position_embedding_type")).startswith("relative_key") and model_type != "modernbert":
        # Some ModernBERT configs carry that field over from a BERT's, and it was never read.
        reason = "uses relative_key positions, which transformers no longer implements"
    else:
        return
    raise InputError(f"{name} {reason}. Choose another encoder, such as google-bert/bert-base-uncased.")


def _refuse_other_than_encoder(name: str | Path, stock: PreTrainedConfig) -> None:
    only_causal = (
        stock.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        and stock.model_type not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    )
    if getattr(stock, "is_encoder_decoder", False):
        kind = "an encoder-decoder"
    elif only_causal or getattr(stock, "is_decoder", False):
        kind = "a decoder"
    elif not all(getattr(stock, size, None) for size in ("vocab_size", "hidden_size", "num_hidden_layers")):
        kind = "not a text encoder"
    else:
        return
    raise InputError(f"{name} ({stock.model_type}) is {kind}. Choose an encoder such as BERT, RoBERTa or DeBERTa.")


def _backbone_fields(stock: PreTrainedConfig) -> dict[str, Any]:
    with torch.device("meta"):
        embeddings = getattr(AutoModel.from_config(stock), "embeddings", None)
    # RoBERTa's relatives count positions from the row after the padding's, and only the module says so.
    padding_row = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    positions = getattr(stock, "max_position_embeddings", None) or 512
    return {
        "backbone": _encoder_fields(stock.to_diff_dict()),
        "vocab_size": stock.vocab_size,
        "hidden_size": stock.hidden_size,
        "num_hidden_layers": stock.num_hidden_layers,
        "type_vocab_size": getattr(stock, "type_vocab_size", 0),
        "pad_token_id": getattr(stock, "pad_token_id", None),
        "max_position_embeddings": positions if padding_row is None else positions - padding_row - 1,
        "position_embedding_type": "learned",
        "pre_norm": stock.model_type in _PRE_NORM_BACKBONES,
    }
