"""The tokenizer and the encoder that a pretraining run starts from."""

import difflib
import json
from typing import Any

from transformers import PreTrainedTokenizerBase, set_seed
from transformers.activations import ACT2FN

from bert_hf.arguments import PretrainArguments
from bert_hf.convert.configs import checked_config
from bert_hf.convert.loading import load_config, load_model, load_tokenizer
from bert_hf.convert.vocabulary import change_vocabulary
from bert_hf.data.coverage import with_missing_characters
from bert_hf.data.tokenizer import tokenizer_fields
from bert_hf.errors import InputError
from bert_hf.model import BertHFConfig, BertHFForPreTraining
from bert_hf.runs.run import Run
from bert_hf.tasks.configs import checked_length, own_tokenizer, tokenizer_to_save
from bert_hf.tasks.pretraining import defaults
from bert_hf.tasks.pretraining.data import Corpora
from bert_hf.tasks.pretraining.tokenizer_training import TokenizerSettings, train_tokenizer

OVERRIDABLE = [
    "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "max_position_embeddings",
    "position_embedding_type", "rope_base", "pre_norm", "gated_feed_forward", "use_bias", "type_vocab_size",
    "hidden_act", "layer_norm_eps", "initializer_range", "hidden_dropout_prob", "attention_probs_dropout_prob",
    "tie_word_embeddings",
]  # fmt: skip


def refuse_contradictions(arguments: PretrainArguments) -> None:
    """Among the user's own flags, without a recipe's."""
    of_a_new_tokenizer = ["tokenizer_type", "vocab_size", "lowercase", "min_frequency", "limit_alphabet"]
    of_a_new_model = [*of_a_new_tokenizer, "model_size", "initialization"]
    if arguments.vocab_size:  # which gives a continued model a new tokenizer
        of_a_new_model = ["model_size", "initialization"]
    settled_by = {"tokenizer_name": of_a_new_tokenizer, "model_name_or_path": of_a_new_model}
    for source, names in settled_by.items():
        for name in names:
            if getattr(arguments, source) and getattr(arguments, name) is not None:
                raise InputError(f"--{name} is settled by --{source}. Leave one of them out.")
    if arguments.join_lines and arguments.objective == "mlm+nsp":
        raise InputError("NSP pairs the lines of a document, so it cannot join them. Leave out --join_lines.")
    if arguments.streaming and not arguments.dataset_name:
        raise InputError("--streaming reads a Hub data set. Name it with --dataset_name.")


def config_asked_for(arguments: PretrainArguments) -> dict[str, Any]:
    """The fields of the config that the flags set, which a resume must not change."""
    asked = overrides(arguments.config_overrides)
    if arguments.model_size:
        layers, width, _ = defaults.SIZES[arguments.model_size]
        asked = {"num_hidden_layers": layers, "hidden_size": width} | asked
    return {f"config.{name}": value for name, value in asked.items()}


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


def starting_point(run: Run, texts: Corpora) -> tuple[BertHFForPreTraining, PreTrainedTokenizerBase]:
    """A new run also chooses its `max_seq_length` here."""
    if checkpoint := run.start.checkpoint:
        return load_model(BertHFForPreTraining, checkpoint, new_head=False), load_tokenizer(checkpoint)
    arguments, in_turn = run.arguments, run.processes.in_turn
    size = arguments.model_size or defaults.model_size(texts.size, run.processes.device)
    size = run.choose_for_device("model_size", size)
    tokenizer = in_turn(lambda: choose_tokenizer(arguments, texts, size, run.data_seed))
    set_seed(run.seed)
    model, length = in_turn(lambda: _new_model(arguments, tokenizer, size))
    run.choices.keep("max_seq_length", length)
    run.choices.values |= {f"config.{name}": getattr(model.config, name) for name in OVERRIDABLE}
    return model, tokenizer_to_save(model.config, tokenizer, model_max_length=model.config.max_position_embeddings)


def choose_tokenizer(arguments: PretrainArguments, texts: Corpora, size: str, seed: int) -> PreTrainedTokenizerBase:
    if existing := arguments.tokenizer_name or (None if arguments.vocab_size else arguments.model_name_or_path):
        return with_missing_characters(load_tokenizer(existing, arguments.trust_remote_code), texts.sample)
    settings = TokenizerSettings(
        kind=arguments.tokenizer_type or "lossless",
        vocab_size=arguments.vocab_size or defaults.SIZES[size][2],
        lowercase=arguments.tokenizer_type != "bpe" if arguments.lowercase is None else arguments.lowercase,
        min_frequency=2 if arguments.min_frequency is None else arguments.min_frequency,
        limit_alphabet=arguments.limit_alphabet,
    )
    return train_tokenizer(texts.training.dataset, texts.training.fingerprint, texts.training_lines, settings, seed)


def _new_model(
    arguments: PretrainArguments, tokenizer: PreTrainedTokenizerBase, size: str
) -> tuple[BertHFForPreTraining, int]:
    """The model, and the most tokens in a sample."""
    changes = overrides(arguments.config_overrides)
    pairs = arguments.objective == "mlm+nsp"
    if name := arguments.model_name_or_path:
        config = load_config(name)
        length = checked_length(defaults.sample_length(arguments, config), config)
        changes.setdefault("max_position_embeddings", max(length, config.max_position_embeddings))
        changes["next_sentence_head"] = pairs or config.next_sentence_head
        model = load_model(BertHFForPreTraining, name, **changes)
        change_vocabulary(model, own_tokenizer(name, arguments.trust_remote_code), tokenizer)
        model.config.update(tokenizer_fields(tokenizer))
        return model, length

    length = defaults.sample_length(arguments)
    fields = {
        **defaults.shape(size, changes),
        "max_position_embeddings": length,
        **changes,
        **tokenizer_fields(tokenizer),
        "vocab_size": len(tokenizer),
        "next_sentence_head": pairs,
        "from_scratch": True,
    }
    config = checked_config("--config_overrides", fields)
    config.next_sentence_compares = pairs and config.pre_norm  # BERT's layout keeps BERT's head, and exports with it
    return BertHFForPreTraining(config), checked_length(length, config)
