"""What a tagger's run starts from: its sentences, its model, and the settings that the user leaves open."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase, set_seed

from bert_hf.arguments import TagArguments
from bert_hf.convert.configs import OF_TOKENS, head_of
from bert_hf.convert.loading import load_config, load_model, load_tokenizer
from bert_hf.convert.stock import stock_head_fields
from bert_hf.convert.vocabulary import change_vocabulary
from bert_hf.data.coverage import sample_lengths, sample_of_texts, with_missing_characters
from bert_hf.data.splits import hold_out_stratified, subset, text_ids, with_classes_on_both_sides
from bert_hf.data.tokenizer import tokenizer_fields
from bert_hf.errors import InputError
from bert_hf.files.reading import Texts, read_tagged
from bert_hf.model import BertHFConfig, BertHFForTokenClassification
from bert_hf.runs.run import Run
from bert_hf.tasks.configs import checked_length, own_tokenizer, tokenizer_to_save, usual_length
from bert_hf.tasks.encoders import candidates, default_tagging_encoders, record_choice
from bert_hf.tasks.fine_tuning import fine_tuning_rate, fingerprints, sources, split_rows, tuning_settings
from bert_hf.tasks.tagging.sentences import Sentences
from bert_hf.tasks.tagging.splitting import give_spelling, splitting_tokenizer
from bert_hf.tasks.tagging.tags import OUTSIDE, Tags, written_tags
from bert_hf.tasks.tagging.words import ANY_LENGTH

logger = logging.getLogger(__name__)
_FEWEST_DOCUMENTS, _RUNS = 5, 40


class TaggedData:
    """Reads the files. `true` has each one's tags, as a model learns them. `split` then gives each side its rows."""

    def __init__(self, arguments: TagArguments) -> None:
        columns = arguments.text_column_names, arguments.label_column_name
        self.files = {name: read_tagged(source, *columns) for name, source in sources(arguments).items()}
        self.fingerprints = fingerprints(self.files)
        self._written = written = {name: written_tags(texts, arguments.tag_names) for name, texts in self.files.items()}
        self.tags = Tags.fit(self.files["train"], written["train"])
        self.true = {name: self.tags.checked(texts, written[name]) for name, texts in self.files.items()}

    def split(self, run: Run) -> None:
        training, has_tag = self.files["train"], {}
        for name, tags in self.true.items():  # so that each tag is on both sides
            has_tag[name] = np.zeros((len(tags), len(self.tags.names)), bool)
            has_tag[name][np.arange(len(tags)).repeat(list(map(len, tags))), self.tags.numbers(tags)] = True

        def hold_out() -> np.ndarray:
            ids, seed = text_ids(training.dataset, training.fingerprint), run.data_seed
            documents, percentage = _documents(training), run.arguments.validation_split_percentage
            held = hold_out_stratified(documents, np.zeros(len(ids), int), percentage, seed)
            held = with_classes_on_both_sides(held, documents, has_tag["train"], seed)
            return held & ~np.isin(ids, ids[~held])

        self.splits, self.report, self.seen = split_rows(
            run, self.files, has_tag, hold_out, lambda rows, _, most, seed: subset(rows, most, seed)
        )
        self.training_rows = self.splits["train"][1]
        self.sample = sample_of_texts(training.dataset, self.training_rows)

    def sentences(self, tags: Tags) -> dict[str, Sentences]:
        """Of each split, for a model with these `tags`."""
        true = {name: tags.checked(texts, self._written[name]) for name, texts in self.files.items()}
        return {
            split: Sentences(self.files[name], rows, [true[name][row] for row in rows], tags)
            for split, (name, rows) in self.splits.items()
        }


def _documents(texts: Texts) -> np.ndarray:
    """Each sentence's. Those of one document share its names, so they would flatter a tagger if they were parted.

    Where the data marks too few, runs of neighbouring sentences serve as documents.
    """
    rows, starts = np.arange(len(texts.dataset)), texts.document_starts
    return np.searchsorted(starts, rows, "right") if len(starts) >= _FEWEST_DOCUMENTS else rows * _RUNS // len(rows)


@dataclass
class Candidate:
    """A tagger before any training."""

    name: str  # of the model that it comes from
    model: BertHFForTokenClassification
    tokenizer: PreTrainedTokenizerBase


def starting_taggers(run: Run, data: TaggedData) -> list[Candidate]:
    """One for each encoder that is compared, or the one that a resumed run has saved."""

    def build(name: str, source: str) -> Candidate:
        if checkpoint := run.start.checkpoint:
            model = load_model(BertHFForTokenClassification, checkpoint, new_head=False)
            return Candidate(name, model, load_tokenizer(checkpoint))
        return Candidate(name, *_new_tagger(run, data, source))

    return candidates(run, lambda: default_tagging_encoders(data.sample), build)


def take_up(run: Run, candidate: Candidate) -> None:
    """Records the run's choice of this candidate, and settles which of its weights are trained."""
    model = candidate.model
    record_choice(run, candidate.name)
    run.choices.keep("max_seq_length", model.config.max_seq_length)
    # A Hub encoder's table is much of each step, and tuning it moves only the words that training happens to show.
    is_frozen = run.choices.keep("freeze_embeddings", not model.config.from_scratch)
    model.get_input_embeddings().requires_grad_(not is_frozen)


def _new_tagger(run: Run, data: TaggedData, name: str) -> tuple[BertHFForTokenClassification, PreTrainedTokenizerBase]:
    """A tagger that already has all the data's tags keeps its head."""
    tags, rows = data.tags, data.training_rows
    base, own = load_config(name), own_tokenizer(name, run.arguments.trust_remote_code)
    training = Sentences(data.files["train"], rows, [data.true["train"][row] for row in rows], tags)
    words, true = list(chain(*training.words)), list(chain(*training.true))
    of_entities = [word for word, tag in zip(words, true, strict=True) if tag != OUTSIDE]
    tokenizer = splitting_tokenizer(own, words, of_entities if tags.mark_entities else None)
    tokenizer = with_missing_characters(tokenizer, data.sample)
    lengths = sample_lengths(data.files["train"].dataset, rows, tokenizer, base.max_position_embeddings)
    length = run.choices.values.get("max_seq_length") or usual_length(lengths, base)
    fields: dict[str, Any] = tokenizer_fields(tokenizer) | {"max_seq_length": checked_length(length, base)}
    fields |= {"classifier_dropout": base.hidden_dropout_prob, "strict_bio": tags.mark_entities}
    if run.training.get("num_train_epochs", _epochs(len(rows))) <= 2:  # so short a run needs only the cheaper dropout
        fields["attention_probs_dropout_prob"] = 0.0

    keeps_head = head_of(base) == OF_TOKENS and not base.backbone and set(tags.names) <= set(base.label_names)
    if not keeps_head:
        fields["id2label"] = dict(enumerate(tags.names))
        fields["label2id"] = {tag: number for number, tag in enumerate(tags.names)}
        with suppress(InputError):  # no stock class has this encoder, so there is no head to match
            fields |= stock_head_fields(base, of_tokens=True)
    elif run.arguments.word_path is False:
        fields |= {"word_terms": 0, "encoder_share": 1.0}
    if head_of(base) == OF_TOKENS:
        logger.info("The head of %s is %s.", name, "kept" if keeps_head else "replaced by one for these tags")
    set_seed(run.seed)
    model = load_model(BertHFForTokenClassification, name, new_head=not keeps_head, **fields)
    if not keeps_head:  # or the first steps would bend the encoder to say how common each tag is
        counts = np.bincount(tags.numbers(training.true), minlength=len(tags.names))
        model.classifier.bias.data = torch.from_numpy(np.log((counts + 1) / counts.max())).float()
    change_vocabulary(model, own, tokenizer)
    give_spelling(model, tokenizer)
    # `pipeline` drops what lies past `model_max_length`, and the model makes its own windows.
    return model, tokenizer_to_save(model.config, tokenizer, model_max_length=ANY_LENGTH, split_special_tokens=True)


def tagging_settings(run: Run, config: BertHFConfig, samples: int, metric: str) -> dict[str, Any]:
    # A label at every token steadies the gradient, so it bears a higher rate than a classifier's. A Hub encoder gets
    # less of that: together with dropout, the lower rate did better on unseen entities.
    rate = min((2.5 if config.from_scratch else 5 / 3) * fine_tuning_rate(config), 2e-3)
    usual = {"learning_rate": rate, "global_batch": _batch(samples), "num_train_epochs": _epochs(samples)}
    return tuning_settings(run, metric, **usual)


def _batch(samples: int) -> int:
    return 16 if samples < 10_000 else 32


def _epochs(samples: int) -> float:
    """Two, or more for a small set."""
    return float(np.clip(round(400 * _batch(samples) / samples), 2, 20))
