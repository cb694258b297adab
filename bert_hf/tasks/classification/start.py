"""The classifier that a run starts from: its labels, its tokenizer, its config and its head."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase, set_seed

from bert_hf.arguments import ClassifyArguments
from bert_hf.convert.configs import OF_TEXTS, has_stock_class, head_of
from bert_hf.convert.loading import HEAD_FIELDS, load_config, load_model, load_tokenizer
from bert_hf.convert.stock import stock_head_fields
from bert_hf.convert.vocabulary import change_vocabulary
from bert_hf.data.coverage import sample_lengths, with_missing_characters
from bert_hf.data.tokenizer import tokenizer_fields
from bert_hf.errors import InputError
from bert_hf.model import BertHFConfig, BertHFForSequenceClassification
from bert_hf.runs.run import Run
from bert_hf.tasks.classification import defaults
from bert_hf.tasks.classification.data import LabelledData
from bert_hf.tasks.classification.decisions import problem_type_of
from bert_hf.tasks.classification.labels import REGRESSION, Labels
from bert_hf.tasks.configs import checked_length, own_tokenizer, tokenizer_to_save, usual_length

logger = logging.getLogger(__name__)

_READING = ("max_seq_length", "pooling", "truncation", "max_windows")  # each is both a flag and a field of the config


def starting_classifier(
    run: Run, data: LabelledData
) -> tuple[BertHFForSequenceClassification, PreTrainedTokenizerBase, bool]:
    """The model before any training, its tokenizer, and whether its head is new. This also splits `data`.

    A resumed run takes its tokenizer and its config from what it has saved. Its weights come back in `fit`.
    """
    arguments: ClassifyArguments = run.arguments
    name, saved = str(arguments.model_name_or_path), run.start.checkpoint and load_config(run.start.checkpoint)
    base = load_config(name)

    fit_labels = partial(Labels.fit, data.files["train"], arguments.problem_type, arguments.keep_labels_apart)
    found = fit_labels(fewest=1 if head_of(base) == OF_TEXTS else 2)
    known = _known_labels(base, found, arguments.pooling)
    found = found if known or len(found.names) > 1 else fit_labels()  # one class serves only beside known ones
    names = saved.label_names if saved else [*known, *_new_names(found, known)]
    data.split(run, replace(found, names=names), len(known))
    keeps_head = bool(known) and (found.problem_type != REGRESSION or _has_like_targets(base, data.training.labels))

    own = own_tokenizer(name, arguments.trust_remote_code)
    earlier = run.start.earlier_model
    tokenizer = load_tokenizer(earlier) if earlier else with_missing_characters(own, data.sample)

    if saved:
        fields = {key: getattr(saved, key) for key in HEAD_FIELDS - {"architectures"}} | tokenizer_fields(tokenizer)
    else:
        fields = _config_fields(arguments, data, tokenizer, base, keeps_head)
        fields |= {key: run.choices.keep(key, fields[key]) for key in _READING if key in fields}
    if fields["pooling"] == "stock":  # a flag's word for two fields
        kept = {"stock_head": base.stock_head, "pooling": base.pooling}
        fields |= (kept if keeps_head else _stock_head(name, base)) | {"truncation": "longest_first"}

    set_seed(run.seed)
    model = load_model(BertHFForSequenceClassification, name, **fields)
    change_vocabulary(model, own, tokenizer)
    model.encoder.requires_grad_(not defaults.freezes_encoder(run))
    if keeps_head:
        _copy_head(load_model(BertHFForSequenceClassification, name, new_head=False), model)
        logger.info("The head of %s is kept, with %d new label(s).", name, len(names) - len(known))
    elif head_of(base) == OF_TEXTS:
        logger.info("The head of %s was for other labels or another pooling, so a new one is trained.", name)
    return model, tokenizer if saved else tokenizer_for_classifier(model.config, tokenizer), not keeps_head


def tokenizer_for_classifier(config: BertHFConfig, tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """A classifier shortens its input itself, and reads a literal "[SEP]" as text, as it did in training."""
    cut = {"model_max_length": config.max_seq_length} if config.stock_head else {}  # by `truncation=True`, to the same
    return tokenizer_to_save(config, tokenizer, trim=True, split_special_tokens=True, **cut)


def _has_like_targets(base: BertHFConfig, targets: np.ndarray) -> bool:
    """Whether a regression goes on in the units that the earlier one had."""
    standardised = (targets - base.target_mean) / base.target_scale
    return bool(abs(standardised.mean()) < 2 and 0.25 < standardised.std() < 4)


def _config_fields(
    arguments: ClassifyArguments,
    data: LabelledData,
    tokenizer: PreTrainedTokenizerBase,
    base: BertHFConfig,
    keeps_head: bool,
) -> dict[str, Any]:
    examples, labels, targets = data.training.examples, data.labels, data.training.labels
    lengths = sample_lengths(examples.dataset, data.training.rows, tokenizer, defaults.LONGEST_DOCUMENT)
    is_pair = len(examples.text_columns) == 2
    length = arguments.max_seq_length or usual_length(lengths, base)
    # Whoever sets the length alone wants texts cut to it.
    needs_windows = not is_pair and not arguments.max_seq_length and defaults.loses_much(lengths, length)
    fields = {
        **tokenizer_fields(tokenizer),
        "id2label": dict(enumerate(labels.names)),
        "label2id": {name: index for index, name in enumerate(labels.names)},
        "problem_type": labels.problem_type,
        "keep_labels_apart": labels.keep_apart,
        "text_columns": examples.text_columns,
        "label_column": examples.label_column,
        "max_seq_length": length,
        "truncation": "windows" if needs_windows or arguments.max_windows else "head_tail",
        # A pair's answer lies in how its texts relate, which the mean of their tokens does not show.
        "pooling": "last4" if is_pair else "last4_mean",
        "classifier_dropout": base.hidden_dropout_prob,
    }
    if labels.problem_type == REGRESSION:
        fields |= {
            "target_mean": float(targets.mean()),
            "target_scale": float(targets.std(dtype=np.float64)) or 1.0,
        }
    if keeps_head:
        fields |= {key: getattr(base, key) for key in ("truncation", "target_mean", "target_scale", "threshold")}
        fields["pooling"] = _pooling_flag(base)
        fields["max_seq_length"] = max(fields["max_seq_length"], base.max_seq_length or 0)
    given = {key: getattr(arguments, key) for key in _READING}
    fields |= {key: value for key, value in given.items() if value}
    if fields["pooling"] == "stock":
        if arguments.truncation not in (None, "head") or arguments.max_windows:
            raise InputError(
                "With --pooling stock, a text is cut at its end. Leave out --truncation and --max_windows."
            )
        fields["truncation"] = "head"
    checked_length(fields["max_seq_length"], base)
    if fields["truncation"] == "windows" and is_pair:
        raise InputError("The two texts of a pair must see each other, so windows cannot read them. Cut them.")
    if arguments.max_windows and fields["truncation"] != "windows":
        raise InputError(f"--max_windows needs --truncation windows, and here it is {fields['truncation']}.")
    if fields["truncation"] == "windows":
        fields.setdefault("max_windows", max(2, defaults.LONGEST_DOCUMENT // fields["max_seq_length"]))
    return fields


def _stock_head(name: str, base: BertHFConfig) -> dict[str, Any]:
    try:
        return stock_head_fields(base, of_tokens=False)
    except InputError:
        raise InputError(
            f"--pooling stock needs the layout of BERT, RoBERTa, DistilBERT or ModernBERT, and {name} has another."
        ) from None


def _pooling_flag(config: BertHFConfig) -> str:
    return "stock" if config.stock_head else config.pooling


def _known_labels(base: BertHFConfig, found: Labels, pooling: str | None) -> list[str]:
    """All labels of the model to start from, if it is a classifier whose head can serve for these.

    It cannot if they are several and all new: those are another task's.
    """
    is_wanted = pooling == _pooling_flag(base) or pooling is None and not has_stock_class(base)
    if head_of(base) != OF_TEXTS or problem_type_of(base) != found.problem_type or not is_wanted:
        return []
    if has_stock_class(base) and not base.stock_head:  # of a family whose head we cannot express
        return []
    known = base.label_names
    return known if len(found.names) == 1 or len(_new_names(found, known)) < len(found.names) else []


def _new_names(found: Labels, known: list[str]) -> list[str]:
    known_keys = set(map(found.key, known))
    return [name for name in found.names if found.key(name) not in known_keys]


@torch.no_grad()
def _copy_head(source: BertHFForSequenceClassification, model: BertHFForSequenceClassification) -> None:
    """The known labels come first, in their earlier order."""
    model.head.load_state_dict(source.head.state_dict())
    for old, new in zip(source.classifier.parameters(), model.classifier.parameters(), strict=True):
        new[: len(old)] = old
