"""From fine-tuning's flags to labelled rows, and from labelled rows to a model's samples."""

import logging
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from transformers import PreTrainedTokenizerBase

from bert_hf.arguments import ClassifyArguments
from bert_hf.data.classification import ClassificationSamples, TextEncoder, text_ids
from bert_hf.data.labels import MULTI_LABEL, REGRESSION, Labels
from bert_hf.data.reading import Examples, read_examples
from bert_hf.data.splits import hold_out_stratified, subset
from bert_hf.errors import InputError
from bert_hf.model import BertHFConfig
from bert_hf.model.truncation import is_kept

logger = logging.getLogger(__name__)


def encoder_for(config: BertHFConfig, tokenizer: PreTrainedTokenizerBase) -> TextEncoder:
    rule_key = config.max_seq_length, config.truncation, config.pair_separators
    return TextEncoder(tokenizer, partial(is_kept, config=config), rule_key)


@dataclass
class Split:
    examples: Examples
    targets: np.ndarray  # of every example
    rows: np.ndarray  # the examples that belong to this split

    def samples(self, encoder: TextEncoder) -> ClassificationSamples:
        table = encoder.cached(self.examples.dataset, self.examples.fingerprint)
        return ClassificationSamples(table, self.targets, self.rows)


class LabelledData:
    def __init__(self, arguments: ClassifyArguments, seed: int) -> None:
        examples = read_examples(arguments.training_source(), arguments.text_column_names, arguments.label_column_name)
        self.labels = Labels.fit(examples, arguments.problem_type, arguments.keep_labels_apart)
        targets, texts = self.labels.encode(examples), text_ids(examples.dataset)
        self.report = {f"skipped {reason}": count for reason, count in examples.skipped.items()}

        def read(name: Literal["validation", "test"], most: int | None) -> Split | None:
            source = arguments.held_out_source(name)
            if source is None:
                return None
            found = read_examples(source, examples.text_columns, examples.label_column)
            rows = subset(np.arange(len(found.dataset)), most, seed)
            self.report |= {f"skipped {name} {reason}": count for reason, count in found.skipped.items()}
            self.report[f"{name}_texts_also_in_train"] = int(np.isin(text_ids(found.dataset)[rows], texts).sum())
            return Split(found, self.labels.encode(found), rows)

        self.validation, self.test = read("validation", arguments.max_eval_samples), read("test", None)
        held = np.zeros(len(targets), bool)
        if self.validation is None:
            held = hold_out_stratified(texts, targets, arguments.validation_split_percentage, seed)
            rows = subset(np.flatnonzero(held), arguments.max_eval_samples, seed)
            self.validation = Split(examples, targets, rows) if len(rows) else None
        self.training = Split(examples, targets, subset(np.flatnonzero(~held), arguments.max_train_samples, seed))
        self.training_targets = targets[self.training.rows]
        self.splits = {"train": self.training, "eval": self.validation, "test": self.test}
        self.report |= {f"{name}_samples": len(split.rows) for name, split in self.splits.items() if split}

    def class_weights(self, text: str | None) -> np.ndarray | None:
        """Balanced weights give each class the same total; in a multi-label task, each label's two sides."""
        if text is None:
            return None
        names, targets = self.labels.names, self.training_targets
        if self.labels.problem_type == REGRESSION:
            raise InputError("Regression has no classes. Leave out --class_weights.")
        if text == "balanced" and self.labels.problem_type == MULTI_LABEL:
            return (len(targets) - targets.sum(0)).clip(min=1) / targets.sum(0).clip(min=1)
        if text == "balanced":
            return len(targets) / len(names) / np.bincount(targets, minlength=len(names)).clip(min=1)
        weights = np.ones(len(names))
        for item in text.split(","):
            name, _, weight = item.rpartition("=")
            try:
                weights[names.index(name.strip())] = float(weight)
            except ValueError:
                weights[:] = np.nan
            if not (weights > 0).all():
                raise InputError(
                    f"--class_weights cannot read {item!r}. Write 'balanced', or label=weight with weights above 0 "
                    f"and labels among {names[:30]}."
                )
        return weights
