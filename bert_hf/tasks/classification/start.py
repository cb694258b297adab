"""The classifiers that a run may start from: their labels, tokenizers, configs and heads."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase, set_seed

from bert_hf.arguments import ClassifyArguments
from bert_hf.convert.configs import OF_TEXTS, has_stock_class, head_of
from bert_hf.convert.loading import HEAD_FIELDS, load_config, load_model, load_tokenizer
from bert_hf.convert.sentence_encoders import text_prefix, trained_length
from bert_hf.convert.stock import stock_head_fields
from bert_hf.convert.vocabulary import change_vocabulary
from bert_hf.data.coverage import sample_lengths, with_missing_characters
from bert_hf.data.rows import TokenizedRows
from bert_hf.data.tokenizer import tokenizer_fields
from bert_hf.errors import InputError
from bert_hf.model import BertHFConfig, BertHFForSequenceClassification
from bert_hf.runs.run import Run
from bert_hf.tasks.classification import defaults
from bert_hf.tasks.classification.class_names import with_given_names
from bert_hf.tasks.classification.data import LabelledData
from bert_hf.tasks.classification.decisions import problem_type_of
from bert_hf.tasks.classification.labels import REGRESSION, SINGLE_LABEL, Labels
from bert_hf.tasks.classification.rows import ClassifierTokenizer, tokenizer_for_classifier
from bert_hf.tasks.configs import checked_length, own_tokenizer, usual_length
from bert_hf.tasks.encoders import candidates, default_encoders, record_choice

logger = logging.getLogger(__name__)

_READING = ("max_seq_length", "pooling", "truncation", "max_windows")  # each is both a flag and a field of the config


@dataclass
class Candidate:
    """A classifier before any training."""

    name: str  # of the model that it comes from
    model: BertHFForSequenceClassification
    tokenizer: PreTrainedTokenizerBase
    training: TokenizedRows
    has_new_head: bool
    keeps_head: bool  # the probe corrects the earlier head, and does not replace it
    is_shortened: bool  # by --keep_layers
    reading: dict[str, Any]  # those of the config's fields that are also flags, and the texts' prefix


def starting_classifiers(run: Run, data: LabelledData) -> list[Candidate]:
    """One for each encoder that is compared, or for the one that a resumed run has chosen. This also splits `data`."""
    arguments: ClassifyArguments = run.arguments
    names = arguments.named_models
    saved = load_config(run.start.checkpoint) if run.start.checkpoint else None

    # A head is kept only from a model that has no rivals.
    base = load_config(names[0]) if len(names) == 1 else None
    base = base if base and _layers(arguments, base) == base.num_hidden_layers else None  # it read the last layers
    kind = arguments.problem_type or (SINGLE_LABEL if data.has_only_names else None)
    if data.has_only_names and kind != SINGLE_LABEL:
        raise InputError("From --class_names alone, a classifier gives one class a text. Leave out --problem_type.")
    fit_labels = partial(Labels.fit, data.files["train"], kind, arguments.keep_labels_apart)
    found = with_given_names(fit_labels(fewest=1), data.given_names)
    known = _known_labels(base, found, arguments.pooling) if base else []
    found = found if known or len(found.names) > 1 else fit_labels()  # one class serves only beside known ones
    labels = saved.label_names if saved else [*known, *_new_names(found, known)]
    has_stock_head = arguments.pooling == "stock" or bool(base and known and base.stock_head)
    data.split(run, replace(found, names=labels), len(known), has_stock_head)

    usual = partial(default_encoders, data.sample, len(labels), compares=not data.has_only_names)
    return candidates(run, usual, partial(_candidate, run, data, saved))


def _candidate(run: Run, data: LabelledData, saved: BertHFConfig | None, name: str, source: str) -> Candidate:
    """A resumed run takes its tokenizer and its config from what it has saved. Its weights come back in `fit`."""
    arguments: ClassifyArguments = run.arguments
    base, is_regression = load_config(source), data.labels.problem_type == REGRESSION
    has_new_head = not data.known or is_regression and not _has_like_targets(base, data.training.labels)
    keeps_head = not has_new_head and not arguments.fit_head

    own = own_tokenizer(source, arguments.trust_remote_code)
    earlier = run.start.earlier_model
    tokenizer = load_tokenizer(earlier) if earlier else with_missing_characters(own, data.sample)
    # A prefix is meant for a text that is read alone.
    prefix = run.choices.values.get(
        "prefix", text_prefix(source) if len(data.training.examples.text_columns) == 1 else ""
    )

    if saved:
        fields = {key: getattr(saved, key) for key in HEAD_FIELDS - {"architectures"}} | tokenizer_fields(tokenizer)
    else:
        fields = _config_fields(arguments, data, tokenizer, base, not has_new_head, trained_length(source))
        fields |= {
            key: getattr(base, key) for key in ("word_terms", "format_version") if keeps_head and data.uses_words
        }
    reading = {key: fields[key] for key in _READING if key in fields and not saved} | {"prefix": prefix}
    if fields["pooling"] == "stock":  # a flag's word for two fields
        kept = {"stock_head": base.stock_head, "pooling": base.pooling}
        fields |= (_stock_head(name, base) if has_new_head else kept) | {"truncation": "longest_first"}

    set_seed(run.seed)
    model = load_model(BertHFForSequenceClassification, source, num_hidden_layers=_layers(arguments, base), **fields)
    change_vocabulary(model, own, tokenizer)
    if not has_new_head:
        _copy_head(load_model(BertHFForSequenceClassification, name, new_head=False), model)
        logger.info("The head of %s is kept, with %d new label(s).", name, len(data.labels.names) - data.known)
    elif head_of(base) == OF_TEXTS:
        logger.info("The head of %s was for other labels, layers or pooling, so a new one is trained.", name)
    if not saved:
        tokenizer = tokenizer_for_classifier(model.config, tokenizer, prefix)
    training = ClassifierTokenizer(tokenizer, model.config, data.uses_words).split(data.training)
    is_shortened = model.config.num_hidden_layers < base.num_hidden_layers
    return Candidate(name, model, tokenizer, training, has_new_head, keeps_head, is_shortened, reading)


def _layers(arguments: ClassifyArguments, base: BertHFConfig) -> int:
    kept = arguments.keep_layers
    if kept is None or kept == base.num_hidden_layers:
        return base.num_hidden_layers
    if base.backbone is not None:
        raise InputError(f"--keep_layers cannot shorten a {base.backbone['model_type']} encoder. Choose another one.")
    if kept > base.num_hidden_layers:
        raise InputError(f"--keep_layers is {kept}, and this encoder has only {base.num_hidden_layers} layers.")
    return kept


def take_up(run: Run, candidate: Candidate) -> None:
    """Records the run's choice of this candidate, and settles which of its weights are trained."""
    model = candidate.model
    record_choice(run, candidate.name)
    for key, value in candidate.reading.items():
        run.choices.keep(key, value)
    model.encoder.requires_grad_(not defaults.freezes_encoder(run))
    # A Hub encoder's table is much of each step, and tuning it moves only the words that training happens to show.
    # With few layers left, though, most of what a model learns has to go there.
    if run.choices.keep("freezes_embeddings", not model.config.from_scratch and not candidate.is_shortened):
        model.get_input_embeddings().requires_grad_(False)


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
    trained_length: int | None,
) -> dict[str, Any]:
    examples, labels, targets = data.training.examples, data.labels, data.training.labels
    lengths = sample_lengths(examples.dataset, data.training.rows, tokenizer, defaults.LONGEST_DOCUMENT)
    is_pair = len(examples.text_columns) == 2
    length = arguments.max_seq_length or min(
        usual_length(lengths, base), trained_length or base.max_position_embeddings
    )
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
    if model.words and source.words:
        model.words.terms.copy_(source.words.terms)
        model.words.weight.zero_()[:, : source.config.num_labels] = source.words.weight
