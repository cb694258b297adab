"""Writes an encoder, a classifier or a tagger as a stock transformers class, which loads with no code of ours."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, PreTrainedModel

from bert_hf.convert.configs import EXPORT_MARK, KEPT_IN_EXPORTS, OF_TEXTS, OF_TOKENS, OUR_FIELDS, head_of
from bert_hf.convert.exporting import check, copy_card, write_json, write_tokenizer
from bert_hf.convert.families import CLASSIC_LAYOUT, FAMILIES, MODERN_LAYOUT, POSITIONS
from bert_hf.convert.loading import from_weights, load_tokenizer, load_trained, model_file, quiet_transformers
from bert_hf.errors import InputError
from bert_hf.hub.card import MASK_FILLING, classifier_text, pipeline_usage, tagger_text, usage
from bert_hf.model import BertHFConfig, BertHFModel
from bert_hf.model.layers import sinusoids

logger = logging.getLogger(__name__)
_OTHER_WAYS = "Export it with --format onnx, or load its folder with trust_remote_code=True."
_CLASSES = {
    OF_TEXTS: transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    OF_TOKENS: transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    None: transformers.MODEL_FOR_MASKED_LM_MAPPING,
}


def export_stock(name: str, folder: Path) -> tuple[str, float]:
    """Returns the stock class's name, and the largest difference from the source's outputs."""
    model, tokenizer = load_trained(name), load_tokenizer(name)
    if getattr(model, "nsp", None) is not None and stock_type(model.config) != "bert":
        logger.warning("Stock ModernBERT has no next-sentence head, so the export leaves it out.")
        model.nsp = None
    own_score = _without_whole_words(model, name) if model.config.whole_words else ""
    ids = dict.fromkeys(("bos_token_id", "cls_token_id"), tokenizer.cls_token_id)
    ids |= dict.fromkeys(("eos_token_id", "sep_token_id"), tokenizer.sep_token_id)
    stock = to_stock(model, **ids, **EXPORT_MARK)
    with quiet_transformers():
        stock.save_pretrained(folder)
        stock = type(stock).from_pretrained(folder, use_kernels=False)
    write_tokenizer(tokenizer, model.config, folder)
    head = head_of(model.config)
    if head == OF_TEXTS:
        _write_for_servers(model.config, folder)
    if isinstance(model, BertHFModel):
        how = usage("A stock encoder.", "from transformers import AutoModel", "model = AutoModel.from_pretrained(name)")
    else:
        texts = {OF_TEXTS: classifier_text(model.config, ", truncation=True"), OF_TOKENS: tagger_text(model.config)}
        how = pipeline_usage(texts.get(str(head), MASK_FILLING), own_code=False)
    copy_card(name, folder, f"{how}\n\n{own_score}" if own_score else how, keeps_scores=not own_score)
    outputs = 1 if isinstance(model, BertHFModel) else None  # a bare stock encoder also returns its pooler's output
    difference = check(model, tokenizer, folder, lambda batch: stock(**batch).to_tuple()[:outputs], head == OF_TEXTS)
    return type(stock).__name__, difference


def _without_whole_words(model: PreTrainedModel, name: str) -> str:
    """Leaves a tagger its encoder and head. If it had a word path, returns what the export's card must say of that."""
    had_words, model.spelling, model.words = bool(model.words), None, None
    model.config.update({"whole_words": False, "word_terms": 0})
    if not had_words:
        return ""
    said = "A stock class has no word path, so this export leaves it out."
    results = json.loads(Path(file).read_bytes()) if (file := model_file(name, "all_results.json")) else {}
    split = next((split for split in ("test", "eval") if f"{split}_encoder_accuracy" in results), None)
    if split:
        metric = "f1" if f"{split}_f1" in results else "accuracy"
        said += (
            f" Its own {split}_{metric} is {results[f'{split}_encoder_{metric}']:.1%}, where its source has "
            f"{results[f'{split}_{metric}']:.1%}."
        )
    logger.warning("%s", said)
    return said


def _write_for_servers(config: BertHFConfig, folder: Path) -> None:
    """What text-embeddings-inference reads and transformers does not write.

    It counts a ModernBERT's labels by `num_labels` alone, and takes the length of a text from a file of its own.
    """
    labels = {"num_labels": config.num_labels, "id2label": config.id2label, "label2id": config.label2id}
    write_json(folder / "config.json", json.loads((folder / "config.json").read_bytes()) | labels)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": config.max_seq_length})


def stock_head_fields(config: BertHFConfig, of_tokens: bool) -> dict[str, Any]:
    """The fields that give an encoder the head of its stock family."""
    return FAMILIES[stock_type(config)].head_fields(None, of_tokens)


def stock_type(config: BertHFConfig) -> str:
    """The stock family that computes what this config's encoder does."""
    if config.backbone is not None:
        reason = f"This model wraps a {config.backbone['model_type']} encoder"
    elif not _differences(config, MODERN_LAYOUT):
        return "modernbert"
    elif _differences(config, CLASSIC_LAYOUT) or config.position_embedding_type == "rotary" or config.local_layers:
        reason = (
            f"Stock ModernBERT would need {_differences(config, MODERN_LAYOUT)}, and stock BERT is post-norm, with "
            "biases, a plain feed-forward, a table of positions and no local attention"
        )
    elif config.next_sentence_head:
        return "bert"
    elif not _differences(config, FAMILIES["distilbert"].layout):
        return "distilbert"
    else:
        is_roberta = config.type_vocab_size == 1 and config.hidden_act == "gelu" and config.pad_token_id is not None
        return "roberta" if is_roberta else "bert"
    raise InputError(f"{reason}. {_OTHER_WAYS}")


def to_stock(model: PreTrainedModel, **more_fields: Any) -> PreTrainedModel:
    """The stock model with the same weights: a bare encoder, or one with the same heads."""
    config, model_type = model.config, stock_type(model.config)
    family = FAMILIES[model_type]
    bare = isinstance(model, BertHFModel)
    weights = model.state_dict(prefix="encoder." if bare else "")  # named as in a model with a head
    fields = family.stock_fields(config) | more_fields
    if head := head_of(config):
        if config.word_terms or config.stock_head != stock_head_fields(config, head == OF_TOKENS).get("stock_head"):
            mend = "train it with --pooling stock" if head == OF_TEXTS else "train it with `bert-hf tag`"
            raise InputError(f"No stock class has this classifier's head. For one that has, {mend}. {_OTHER_WAYS}")
        fields |= {name: getattr(config, name) for name in ("id2label", "label2id", "problem_type")}
        fields[OUR_FIELDS] = {name: getattr(config, name) for name in KEPT_IN_EXPORTS}
        # A regression's head gives standardised values, and a stock class knows of no scale.
        weights["classifier.weight"] = weights["classifier.weight"] * config.target_scale
        weights["classifier.bias"] = weights["classifier.bias"] * config.target_scale + config.target_mean
    if config.position_embedding_type == "sinusoidal":
        weights[POSITIONS] = sinusoids(torch.arange(config.max_position_embeddings), config)
    if model_type == "bert" and not config.type_vocab_size:
        fields["type_vocab_size"] = 2
        weights["encoder.embeddings.segments.weight"] = torch.zeros(2, config.hidden_size)
    stock_config = AutoConfig.for_model(model_type, **fields)
    if model_type == "modernbert":
        stock_config.update(_older_modernbert_fields(config))

    if model_type == "bert" and getattr(model, "nsp", None) is not None:
        stock_class = transformers.BertForPreTraining
    else:
        stock_class = (transformers.MODEL_MAPPING if bare else _CLASSES[head])[type(stock_config)]
    return from_weights(stock_class, stock_config, family.stock_weights(weights, config))[0]


def _differences(config: BertHFConfig, layout: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in layout.items() if getattr(config, name) != value)


def _older_modernbert_fields(config: BertHFConfig) -> dict[str, Any]:
    """Serving stacks that predate `layer_types` read these, and would otherwise assume another model's values."""
    local = config.local_layers or ()
    period = next((index for index in range(1, config.num_hidden_layers) if index not in local), None)
    return {
        "global_attn_every_n_layers": (period or config.num_hidden_layers) if local else 1,
        "global_rope_theta": float(config.rope_base),
        "local_rope_theta": float(config.local_rope_base),
    }
