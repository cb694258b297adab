"""Opens our own checkpoints and the Hub's encoders as our models. No repo's model code is ever run."""

import json
import logging
import pickle
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoConfig, AutoModel, AutoTokenizer, BertConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file
from transformers.utils import logging as transformers_logging

import bert_hf.model
from bert_hf.convert.configs import (
    OF_TEXTS,
    OF_TOKENS,
    checked_config,
    complete_config,
    has_stock_class,
    head_of,
    our_config,
    predates_model_types,
    read_config,
)
from bert_hf.convert.families import FAMILIES
from bert_hf.errors import InputError, first_line
from bert_hf.model import BertHFConfig, BertHFForMaskedLM, BertHFModel
from bert_hf.model.configuration_bert_hf import AUTO_CLASSES

logger = logging.getLogger(__name__)

_TOKEN_EMBEDDINGS = "encoder.embeddings.tokens.weight"
_CLASSIFIER = ("head.", "classifier.", "words.", "spelling.")
_HEADS = ("mlm.", "nsp.", *_CLASSIFIER)
_RESHAPED, _SURPLUS = "has other shapes than its config gives for", "has no place in its config for"
_EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states")  # no command reads them, and no export has them
HEAD_FIELDS = {
    "architectures", "id2label", "label2id", "problem_type", "pooling", "classifier_dropout", "max_seq_length",
    "truncation", "text_columns", "label_column", "keep_labels_apart", "target_mean", "target_scale", "threshold",
    "max_windows", "stock_head", "strict_bio", "word_terms", "format_version", "whole_words", "encoder_share",
}  # fmt: skip


def load_config(name: str | Path) -> BertHFConfig:
    """Our config for a folder or a Hub model, without its weights. `max_position_embeddings` is the usable length."""
    return our_config(name, _config_with_type(name))


def load_model[Model: PreTrainedModel](
    model_class: type[Model],
    name: str | Path,
    new_head: bool = True,
    dtype: torch.dtype = torch.float32,
    **config_changes: Any,
) -> Model:
    """Opens one of our checkpoints, or a Hub encoder, as one of our models: on the CPU, in evaluation mode.

    Args:
        model_class: Such as `BertHFForSequenceClassification`.
        name: A folder, or a name on the Hub. Every encoder weight comes from there.
        new_head: A classifier gets a fresh head, and a pretraining model gets the heads that the checkpoint lacks.
            Otherwise a missing head is an error.
        dtype: Of the weights.
        **config_changes: Fields of `BertHFConfig`, such as `num_labels`. A lower `num_hidden_layers` keeps the first
            layers.

    Example:
        >>> model = load_model(BertHFForSequenceClassification, "google-bert/bert-base-uncased", num_labels=3)
    """
    saved = _config_with_type(name)
    source = our_config(name, saved)
    heads = {OF_TEXTS: "classify", OF_TOKENS: "tag"}  # and the command that trains each
    head = next((head for head in heads for kind in model_class.__mro__ if kind.__name__.endswith(head)), None)
    if head and not new_head and head_of(source) != head:
        kind = "classifier" if head == OF_TEXTS else "tagger"
        raise InputError(f"{name} is not a {kind}. Train one from it with `bert-hf {heads[head]}`.")
    if source.backbone is not None and issubclass(model_class, BertHFForMaskedLM):
        raise InputError(
            f"{name} ({source.backbone['model_type']}) serves for classification only, without --adapt_epochs. "
            "Masked-token training takes our own models, BERT, RoBERTa, XLM-RoBERTa, DistilBERT and ModernBERT."
        )
    stale = () if head and not new_head else HEAD_FIELDS
    kept = {key: value for key, value in source.to_diff_dict().items() if key not in (*stale, *_EXTRA_OUTPUTS)}
    config = checked_config(name, kept | config_changes)

    weights = _our_weights(name, saved["model_type"], source)
    if config.num_hidden_layers < source.num_hidden_layers and source.backbone is None:
        dropped = tuple(f"encoder.layers.{n}." for n in range(config.num_hidden_layers, source.num_hidden_layers))
        weights = {key: tensor for key, tensor in weights.items() if not key.startswith(dropped)}
        config.local_layers = config.local_layers and [n for n in config.local_layers if n < config.num_hidden_layers]
    if new_head:
        weights = {key: tensor for key, tensor in weights.items() if not key.startswith(_CLASSIFIER)}
    if issubclass(model_class, BertHFModel):
        weights = {key.removeprefix("encoder."): tensor for key, tensor in weights.items()}
    model, report = from_weights(model_class, config, weights, dtype)

    missing = report["missing_keys"]
    require_none(name, "lacks", [key for key in missing if not (new_head and key.startswith(_HEADS))])
    require_none(name, _RESHAPED, [key for key, *_ in report["mismatched_keys"]])
    require_none(name, _SURPLUS, report["unexpected_keys"])
    for head, key in (("masked-token", "mlm.dense.weight"), ("next-sentence", "nsp.classifier.weight")):
        if key in missing:
            logger.info("%s has no %s head, so that head starts from random weights.", name, head)
    return model


def load_trained(name: str | Path, also_stock: bool = False) -> PreTrainedModel:
    """One of our own models, in the class that it was saved from; or a stock classifier or tagger as one of those."""
    [architecture, *_] = read_config(name).get("architectures") or ["model of unknown class"]
    if also_stock and has_stock_class(config := load_config(name)) and config.backbone is None:
        model: Any = load_model(getattr(bert_hf.model, f"BertHF{head_of(config)}"), name, new_head=False)
        complete_config(model.config, load_tokenizer(name))
        return model
    if architecture not in AUTO_CLASSES.values():
        raise InputError(f"{name} holds a {architecture}. Give a model that bert-hf has trained.")
    return load_model(getattr(bert_hf.model, architecture), name, new_head=False)


def from_weights[Model: PreTrainedModel](
    model_class: type[Model], config: Any, weights: dict[str, Tensor], dtype: torch.dtype = torch.float32
) -> tuple[Model, dict[str, Any]]:
    """A model that owns copies of `weights`, and transformers' report on them. Only missing weights are drawn."""
    # A checkpoint's tensors are views of its mapped file, and would change or vanish if that were written again.
    copies = {
        key: tensor.to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True)
        for key, tensor in weights.items()
    }
    with quiet_transformers():
        return model_class.from_pretrained(
            None,
            config=config,
            state_dict=copies,
            use_kernels=False,
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )


def load_tokenizer(name: str | Path, trust_remote_code: bool = False) -> PreTrainedTokenizerBase:
    own_code = f"The tokenizer of {name} needs its repo's own code. Read that code, then pass --trust_remote_code."
    try:
        with quiet_transformers():
            options = _first_bert_options(name)
            tokenizer = AutoTokenizer.from_pretrained(str(name), trust_remote_code=bool(trust_remote_code), **options)
    except Exception as error:  # the tokenizers library raises plain Exception
        if "trust_remote_code" in str(error):
            raise InputError(own_code) from error
        raise InputError(
            f"Cannot load a tokenizer from {name}. Give a folder or a Hub model that has one. ({first_line(error)})"
        ) from error
    # In both cases transformers quietly returns another tokenizer than the one that the model was trained with.
    if tokenizer.init_kwargs.get("auto_map") and not trust_remote_code:
        raise InputError(own_code)
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise InputError(f"{name} has no tokenizer files. Save the model's tokenizer there with save_pretrained.")
    if not tokenizer.is_fast:
        raise InputError(
            f"{name} has a slow tokenizer, {type(tokenizer).__name__}, written in Python. bert-hf needs a fast one, "
            "from the tokenizers library. Choose a model that has a tokenizer.json."
        )
    return tokenizer


def _first_bert_options(name: str | Path) -> dict[str, Any]:
    """What AutoTokenizer cannot find out from a BERT folder that has no model_type and no tokenizer settings."""
    with suppress(InputError):  # a tokenizer's folder need not hold a model
        if predates_model_types(read_config(name)) and (vocabulary := model_file(name, "vocab.txt")):
            if model_file(name, "tokenizer_config.json") or model_file(name, "tokenizer.json"):
                return {"config": BertConfig()}
            # Lowercasing, the default, would put a cased vocabulary's capitals out of reach.
            cased = re.search(r"^(##)?[A-Z][a-z]*$", Path(vocabulary).read_text("utf-8"), re.MULTILINE)
            return {"config": BertConfig(), "do_lower_case": not cased}
    return {}


def _config_with_type(name: str | Path) -> dict[str, Any]:
    """A config with no model_type counts as BERT's only if nothing else could have written the folder."""
    saved = read_config(name)
    if "model_type" in saved:
        return saved
    with reading_weights(name):
        names = {key.rpartition(".")[0] for key in _read_weights(name)}
    norm = "encoder.layer.0.attention.output.LayerNorm"
    # Bare, RoBERTa and ELECTRA have BERT's weight names too. The first pads with id 1, and the second has no pooler.
    bare_bert = {norm, "pooler.dense"} <= names and not saved.get("pad_token_id") and model_file(name, "vocab.txt")
    other_classes = [kind for kind in saved.get("architectures") or () if not re.match("Bert(For|Model)", kind)]
    if other_classes or not (f"bert.{norm}" in names or bare_bert):
        raise InputError(
            f"The config.json of {name} has no model_type, and the folder is not clearly BERT's. "
            'Add the type to that file, such as "model_type": "roberta".'
        )
    return saved | {"model_type": "bert"}


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Without its load reports and progress bars: the callers check what those would say."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    hook = transformers_logging.set_tqdm_hook(hidden_bar)
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(hook)
        transformers_logging.set_verbosity(verbosity)


def require_none(name: str | Path, fault: str, keys: Collection[str]) -> None:
    if keys:
        raise InputError(
            f"{name} {fault} {len(keys)} weight(s), such as {min(keys)}. "
            "Use a whole checkpoint of this kind of model, with its own config."
        )


def _our_weights(name: str | Path, model_type: str, config: BertHFConfig) -> dict[str, Tensor]:
    """The checkpoint's tensors under the names that they have in our models with a head."""
    with reading_weights(name):
        if model_type == BertHFConfig.model_type:
            weights = _read_weights(name)
            bare = not any(key.startswith("encoder.") for key in weights)
            weights = {f"encoder.{key}": tensor for key, tensor in weights.items()} if bare else weights
        elif config.backbone is None:
            weights = FAMILIES[model_type].our_weights(_read_weights(name), config)
        else:
            weights = _backbone_weights(name, config.backbone)
    if config.tie_word_embeddings and "mlm.decoder.weight" in weights:
        weights.setdefault(_TOKEN_EMBEDDINGS, weights.pop("mlm.decoder.weight"))
    return weights


@contextmanager
def reading_weights(name: str | Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
        raise InputError(f"Cannot read the weights of {name}. Copy or download them again. ({error})") from error


def model_file(name: str | Path, filename: str) -> str | None:
    return cached_file(str(name), filename, _raise_exceptions_for_missing_entries=False)


def _read_weights(name: str | Path) -> dict[str, Tensor]:
    for filename in ("model.safetensors", "pytorch_model.bin"):
        if path := model_file(name, filename):
            return load_state_dict(path)
        if path := model_file(name, f"{filename}.index.json"):
            shards = set(json.loads(Path(path).read_bytes())["weight_map"].values())
            return {k: v for shard in shards for k, v in load_state_dict(cached_file(str(name), shard)).items()}
    raise InputError(f"{name} has neither model.safetensors nor pytorch_model.bin. Give a trained PyTorch model.")


def _backbone_weights(name: str | Path, fields: dict[str, Any]) -> dict[str, Tensor]:
    """Read by the stock class, which knows the older names of its own weights."""
    with quiet_transformers(), torch.random.fork_rng(devices=[]):
        backbone, report = AutoModel.from_pretrained(
            str(name),
            config=AutoConfig.for_model(**fields),
            trust_remote_code=False,
            use_kernels=False,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    unused = (key.removeprefix(f"{backbone.base_model_prefix}.") for key in report["unexpected_keys"])
    require_none(name, _SURPLUS, [key for key in unused if re.match(r"(encoder\.)?layers?\.\d.*\.weight$", key)])
    require_none(name, _RESHAPED, [key for key, *_ in report["mismatched_keys"]])
    return {
        f"encoder.backbone.{key}": tensor
        for key, tensor in backbone.state_dict().items()
        if key not in report["missing_keys"] and not key.startswith("pooler.")
    }


def hidden_bar(bar: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    return bar(*args, **kwargs | {"disable": True})
