"""From fine-tuning's flags to labelled rows, and from labelled rows to a model's samples."""

import logging
from collections.abc import Collection
from dataclasses import replace
from functools import cache

import numpy as np
from datasets import Dataset, concatenate_datasets
from transformers import PreTrainedTokenizerBase

from bert_hf.arguments import ClassifyArguments
from bert_hf.data.coverage import Coverage, sample_lengths, sample_of_texts
from bert_hf.data.rows import TokenizedRows
from bert_hf.data.splits import (
    hold_out_stratified,
    random_sample,
    subset,
    subset_with_every_class,
    text_ids,
    with_classes_on_both_sides,
)
from bert_hf.errors import InputError, closing_logger, describe
from bert_hf.files.cache import digest
from bert_hf.files.reading import Examples, read_examples, read_texts
from bert_hf.model import BertHFConfig
from bert_hf.runs.run import NOTHING_HELD_OUT, Run
from bert_hf.tasks import memory
from bert_hf.tasks.classification import defaults
from bert_hf.tasks.classification.class_names import class_texts, given_names, names_as_rows
from bert_hf.tasks.classification.class_weights import class_weights
from bert_hf.tasks.classification.decisions import has_label
from bert_hf.tasks.classification.labels import REGRESSION, Labels, are_withheld
from bert_hf.tasks.classification.replay import lacks_classes
from bert_hf.tasks.classification.rows import ClassifierTokenizer, Split
from bert_hf.tasks.fine_tuning import chooses_an_epoch, fingerprints, sources, split_rows
from bert_hf.wording import of_the_data

logger = logging.getLogger(__name__)

_ABSURD = 50  # times as far from the median as all but a twentieth of the targets
_NO_LABEL, _FEWEST_UNLABELLED = "rows with no label", 10


class LabelledData:
    """Reads the files. `split` then numbers the labels, and gives each side its rows."""

    def __init__(self, arguments: ClassifyArguments) -> None:
        self.given_names = given_names(arguments.class_names)
        self.has_only_names = bool(self.given_names) and not (arguments.train_file or arguments.dataset_name)
        if self.has_only_names:
            arguments = replace(arguments, train_file=names_as_rows(self.given_names))
        (_, source), *held_out = sources(arguments).items()
        columns = arguments.text_column_names, arguments.label_column_name
        if self.has_only_names:  # the flags about columns are for the other files
            examples = read_examples(replace(source, column_names=None), ["text"], "label")
        else:
            examples = read_examples(source, *columns)
            columns = examples.text_columns, examples.label_column
        self.files = {"train": examples} | {name: read_examples(other, *columns) for name, other in held_out}
        self.fingerprints, self._unlabelled, self._sheet = fingerprints(self.files), None, None
        if arguments.unlabelled_file:
            others = replace(arguments.source(arguments.unlabelled_file), column_names=None)
            self._unlabelled = read_texts(others, columns[0] or ["text"])
            self.fingerprints["unlabelled_data"] = self._unlabelled.fingerprint
        if examples.skipped.get(_NO_LABEL):
            self._sheet = read_examples(source, *columns, unlabelled=True)
            self.fingerprints["rows_with_no_label"] = self._sheet.fingerprint

    def split(self, run: Run, labels: Labels, known: int = 0, has_stock_head: bool = False) -> None:
        """The first `known` labels are those of a head that is kept."""
        arguments, examples, self.labels, targets = run.arguments, self.files["train"], labels, {}
        names = {}
        for name, found in self.files.items():
            if name != "train" and are_withheld(found, labels):
                logger.info("Skipping the %s data: its labels are withheld (all are -1 or empty).", name)
            else:  # a test row of a class that training lacks is simply wrong
                own = labels.with_new_ones(found) if name == "test" else labels
                targets[name], names[name] = own.encode(found), own.names
        # Few labels are all trained on, unless the user has asked for something that needs held-out rows.
        is_few = self.has_only_names or defaults.are_few_labels(len(examples.dataset), len(labels.names))
        self.has_few_labels = run.choices.keep("few_labels", is_few and not _asks_to_validate(run, targets))
        is_format_1 = run.choices.keep("splits_as_format_1", False)

        @cache
        def hold_out() -> np.ndarray:
            if self.has_few_labels:
                return np.zeros(len(examples.dataset), bool)
            ids, seed = _text_ids(examples), run.data_seed
            mask = hold_out_stratified(ids, targets["train"], arguments.validation_split_percentage, seed)
            return mask if is_format_1 else with_classes_on_both_sides(mask, ids, targets["train"], seed)

        choose = (lambda rows, _, most, seed: subset(rows, most, seed)) if is_format_1 else subset_with_every_class
        splits, self.report, self.seen = split_rows(
            run, {name: self.files[name] for name in targets}, targets, hold_out, choose
        )
        self.splits = {
            key: Split(self.files[name], targets[name], rows, names[name]) for key, (name, rows) in splits.items()
        }
        self.training = self.splits["train"]
        self.sample = sample_of_texts(examples.dataset, self.training.rows)
        self.known, self.memory = known, memory.read(run.base_model) if known else {}
        has_classes = known and labels.problem_type != REGRESSION
        lacks = bool(has_classes) and lacks_classes(self.training.labels, known, len(labels.names), self.memory)
        self.replays = run.choices.keep("replays", lacks)
        usual = "none" if self.replays else None  # the file's shares say nothing of how rare a class is
        weights = class_weights(arguments.class_weights or usual, labels, self.training.labels)
        self.weights = run.choices.keep("loss_weights", weights)
        if labels.problem_type == REGRESSION:
            self._name_absurd_targets()
        self._favours_rare_classes = bool(self.weights) and not arguments.class_weights
        self._choose_evidence(run, has_stock_head)
        self._take_rows_with_no_label(run)

    def _choose_evidence(self, run: Run, has_stock_head: bool) -> None:
        """What has a say beside the encoder: `uses_words`, and the `class_texts` of the classes that have any."""
        arguments, is_pair = run.arguments, len(self.training.examples.text_columns) == 2
        if arguments.word_path and has_stock_head:
            raise InputError(
                "A stock class cannot hold a word path. Leave out --word_path, or choose another --pooling."
            )
        self.uses_words = run.choices.keep("word_path", not has_stock_head and not self.has_only_names)
        can_read = not (is_pair or self.known or arguments.fit_head is False or self.labels.problem_type == REGRESSION)
        if self.given_names and not can_read:
            raise InputError(
                "--class_names is for a new, fitted head on single texts. Leave it out for pairs, for a regression, "
                "with --fit_head false, and when going on from a classifier."
            )
        reads = run.choices.keep("reads_class_names", can_read)
        self.class_texts = class_texts(self.labels, self.given_names) if reads else []
        rows = has_label(self.training.labels, len(self.labels.names)).sum(0)
        named = [self.labels.key(name) in map(self.labels.key, self.given_names) for name in self.labels.names]
        self.lacks_rows = self.has_only_names or bool((named & (rows == 0)).any())  # of a class that the user has named
        for name, text, count, is_named in zip(self.labels.names, self.class_texts, rows, named, strict=False):
            if is_named and not text and (self.has_only_names or not count):
                raise InputError(
                    f"The class {name!r} has no rows, and its name says nothing. Write it as {name}=DESCRIPTION."
                )
        self.report |= {"from_names_alone": True} if self.has_only_names else {}

    def _take_rows_with_no_label(self, run: Run) -> None:
        """They are unlabelled text. A few stray ones are not worth a round of self-training."""
        labelled, self.drawn_at_random = np.unique(_text_ids(self.training.examples)), None
        if self._sheet and len(others := np.setdiff1d(_text_ids(self._sheet), labelled)):
            ids = np.append(labelled, others)
            drawn = ids[random_sample(ids, np.arange(len(ids)) < len(labelled))[0]]
            if _FEWEST_UNLABELLED <= len(drawn) < len(labelled) / 2:  # so `suggest` has chosen the others
                self.drawn_at_random = np.flatnonzero(np.isin(_text_ids(self.training.examples), drawn))
            is_worth_it = len(others) >= max(_FEWEST_UNLABELLED, len(labelled) / 5) and not self.replays
            if run.choices.keep("learns_from_rows_with_no_label", is_worth_it or bool(self._unlabelled)):
                self.report["rows_with_no_label"] = self.report.pop(f"skipped {_NO_LABEL}")
                self._unlabelled = _joined(self._unlabelled, self._sheet) if self._unlabelled else self._sheet
        if run.arguments.max_unlabelled_samples and not self._unlabelled and not self._sheet:
            raise InputError("--max_unlabelled_samples needs --unlabelled_file, or rows with an empty label.")
        self._unlabelled = None if run.arguments.max_unlabelled_samples == 0 else self._unlabelled

    def tokenize(self, run: Run, tokenizer: PreTrainedTokenizerBase, config: BertHFConfig) -> dict[str, TokenizedRows]:
        """The rows of each split. This adds the split `unlabelled`, whose size depends on its tokens."""
        if self._unlabelled:
            self._choose_unlabelled(run, self._unlabelled, tokenizer, config.longest_input or 0)
        self.report |= Coverage.measure(tokenizer, self.sample).report()
        to_rows = ClassifierTokenizer(tokenizer, config, self.uses_words)
        return {key: to_rows.split(split) for key, split in self.splits.items()}

    def _choose_unlabelled(self, run: Run, texts: Examples, tokenizer: PreTrainedTokenizerBase, longest: int) -> None:
        """Each text once, and none that has a label, so that no held-out text is trained on."""
        ids, labelled = _text_ids(texts), [_text_ids(split.examples)[split.rows] for split in self.splits.values()]
        rows = np.sort(np.unique(ids, return_index=True)[1])
        rows = rows[~np.isin(ids[rows], np.concatenate(labelled))]
        if not len(rows):
            raise InputError("Every text of --unlabelled_file also occurs in the labelled data. Give other texts.")
        most = run.arguments.max_unlabelled_samples
        if not most and not run.arguments.teacher:
            lengths = sample_lengths(texts.dataset, np.arange(len(ids)), tokenizer, longest).clip(max=longest)
            most = int(min(defaults.SELF_TRAINING_ROWS, defaults.SELF_TRAINING_TOKENS / lengths.mean()))
        self.all_unlabelled_rows = rows  # more than a student may have time for, but quick to count
        chosen = run.choices.keep_rows("unlabelled_rows", len(ids), lambda: subset(rows, most, run.data_seed))
        self.splits["unlabelled"] = Split(texts, np.zeros(len(ids)), chosen)
        self.report |= {
            f"skipped unlabelled {reason}": count for reason, count in texts.skipped.items() if texts is not self._sheet
        }
        self.report |= {"unlabelled_samples": len(chosen), "unlabelled_copies": len(ids) - len(rows)}
        self.report |= {"unlabelled_left_out": len(rows) - len(chosen)}

    def are_too_few_to_tune(self) -> bool:
        """Tuning would also lose a class that is known by its name alone."""
        return self.lacks_rows or len(self.training.rows) <= defaults.MOST_ROWS_LEFT_FROZEN

    def announce(self, config: BertHFConfig) -> None:
        for merge in self.labels.merges:
            logger.info("%s", merge)
        logger.info("%s", of_the_data(self.report))
        how = f"read in up to {config.max_windows} windows" if config.window else f"cut ({config.truncation})"
        logger.info("A text of over %d tokens is %s.", config.max_seq_length, how)
        if "unlabelled" in self.splits and (count := self.report.get("rows_with_no_label")):
            message = "%s rows have no label, and serve as unlabelled text. It is quicker with %s."
            logger.info(message, f"{count:,}", "--max_unlabelled_samples 0")
        if self._favours_rare_classes:
            rare = {name: weight for name, weight in zip(self.labels.names, self.weights, strict=True) if weight > 1}
            logger.info(
                "Rare classes are favoured by these factors, unless you pass --class_weights none:  %s", describe(rare)
            )
        if "eval" not in self.splits and not self.has_few_labels:
            logger.info(NOTHING_HELD_OUT)

    def _name_absurd_targets(self) -> None:
        """One target that is far beyond all others, such as a code for "missing", swamps the squared error."""
        targets = self.training.labels.astype(np.float64)
        distances = np.abs(targets - np.median(targets))
        if distances.max() > _ABSURD * np.quantile(distances, 0.95, method="lower") > 0:
            place = self.training.examples.place(self.training.rows[distances.argmax()])
            message = "%s: the target %g is far beyond the others, and outweighs them. Correct it, and train again."
            closing_logger.warning(message, place, targets[distances.argmax()])


def _asks_to_validate(run: Run, files: Collection[str]) -> bool:
    """A --teacher's student does too: the probe would say little of what it learns."""
    arguments, flags = run.arguments, run.training
    if "validation" in files or arguments.validation_split_percentage is not None or arguments.max_eval_samples:
        return True
    during_training = flags.get("eval_steps") or flags.get("eval_on_start") or flags.get("eval_strategy", "no") != "no"
    return bool(during_training or chooses_an_epoch(run) or arguments.teacher)


def _text_ids(examples: Examples) -> np.ndarray:
    return text_ids(examples.dataset, examples.fingerprint)


def _joined(first: Examples, second: Examples) -> Examples:
    """Their texts alone."""
    fingerprint = digest(first.fingerprint, second.fingerprint)
    table = concatenate_datasets([first.dataset, second.dataset.select_columns(first.dataset.column_names)]).data
    return replace(first, dataset=Dataset(table, fingerprint=fingerprint), fingerprint=fingerprint)
