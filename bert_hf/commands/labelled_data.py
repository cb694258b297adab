"""From fine-tuning's flags to labelled rows, and from labelled rows to a model's samples."""

import logging
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from transformers import PreTrainedTokenizerBase

from bert_hf.arguments import ClassifyArguments
from bert_hf.data.classification import ClassificationSamples, TextEncoder
from bert_hf.data.coverage import sample_of_texts
from bert_hf.data.labels import MULTI_LABEL, REGRESSION, Labels, are_withheld
from bert_hf.data.reading import Examples, read_examples
from bert_hf.data.splits import (
    hold_out_stratified,
    subset,
    subset_with_every_class,
    text_ids,
    with_classes_on_both_sides,
)
from bert_hf.errors import InputError
from bert_hf.model import BertHFConfig
from bert_hf.model.truncation import is_kept
from bert_hf.runs.choices import Choices

logger = logging.getLogger(__name__)

# By default no class weighs less in all than this many times less than the commonest, or it would never be predicted.
_RARE = 10


def encoder_for(config: BertHFConfig, tokenizer: PreTrainedTokenizerBase) -> TextEncoder:
    rule_key = config.max_seq_length, config.truncation, config.pair_separators
    return TextEncoder(tokenizer, config.max_seq_length or 0, partial(is_kept, config=config), rule_key)


@dataclass
class Split:
    examples: Examples
    targets: np.ndarray  # of every example
    rows: np.ndarray  # the examples that belong to this split

    def samples(self, encoder: TextEncoder) -> ClassificationSamples:
        table = encoder.cached(self.examples.dataset, self.examples.fingerprint)
        return ClassificationSamples(table, self.targets, self.rows)


class LabelledData:
    """Reads the files. `split` then numbers the labels, and gives each side its rows."""

    def __init__(self, arguments: ClassifyArguments) -> None:
        examples = read_examples(arguments.training_source(), arguments.text_column_names, arguments.label_column_name)
        self.examples = {"train": examples}
        self.report: dict[str, float] = {f"skipped {reason}": count for reason, count in examples.skipped.items()}
        for name in ("validation", "test"):
            if source := arguments.held_out_source(name):
                found = self.examples[name] = read_examples(source, examples.text_columns, examples.label_column)
                self.report |= {f"skipped {name} {reason}": count for reason, count in found.skipped.items()}

    @property
    def fingerprints(self) -> dict[str, str | None]:
        found = {name: examples.fingerprint for name, examples in self.examples.items()}
        return {"train data": found["train"], "eval data": found.get("validation"), "test data": found.get("test")}

    def split(self, arguments: ClassifyArguments, labels: Labels, seed: int, choices: Choices) -> None:
        self.labels, examples = labels, self.examples["train"]
        targets = {}
        for name, found in self.examples.items():
            if name != "train" and are_withheld(found, labels):
                logger.info("Skipping the %s data: its labels are withheld (all are -1 or empty).", name)
            else:
                targets[name] = labels.encode(found)
        every_class = not choices.splits_as_format_1

        @cache
        def held() -> np.ndarray:
            if "validation" in targets or arguments.validation_split_percentage == 0:
                return np.zeros(len(examples.dataset), bool)
            ids = _text_ids(examples)
            mask = hold_out_stratified(ids, targets["train"], arguments.validation_split_percentage, seed)
            return with_classes_on_both_sides(mask, ids, targets["train"], seed) if every_class else mask

        def split(key: str, name: str, most: int | None) -> Split | None:
            def choose() -> np.ndarray:
                rows = np.flatnonzero(held() == (key == "eval")) if name == "train" else np.arange(len(targets[name]))
                return (
                    subset_with_every_class(rows, targets[name], most, seed)
                    if every_class
                    else subset(rows, most, seed)
                )

            rows = choices.keep_rows(f"{key} rows", len(targets[name]), choose)
            if name != "train":
                copies = np.isin(_text_ids(self.examples[name])[rows], _text_ids(examples))
                self.report[f"{name}_texts_also_in_train"] = int(copies.sum())
            return Split(self.examples[name], targets[name], rows) if len(rows) else None

        splits = {
            "train": split("train", "train", arguments.max_train_samples),
            "eval": split("eval", "validation" if "validation" in targets else "train", arguments.max_eval_samples),
            "test": split("test", "test", None) if "test" in targets else None,
        }
        self.splits = {key: found for key, found in splits.items() if found}
        self.training = self.splits["train"]
        self.training_targets = self.training.targets[self.training.rows]
        self.sample = sample_of_texts(examples.dataset, self.training.rows)
        self.report |= {f"{key}_samples": len(found.rows) for key, found in self.splits.items()}

    def class_weights(self, text: str | None) -> np.ndarray | None:
        """Balanced weights give each class the same total; in a multi-label task, each label's two sides."""
        names, targets = self.labels.names, self.training_targets
        if text == "none" or text is None and self.labels.problem_type == REGRESSION:
            return None
        if text is None:
            counts = targets.sum(0) if targets.ndim == 2 else np.bincount(targets, minlength=len(names))
            weights = np.where(counts > 0, counts.max() / _RARE / counts.clip(min=1), 1).clip(min=1)
            return weights if weights.max() > 1 else None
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
                    f"--class_weights cannot read {item!r}. Write 'balanced', 'none', or label=weight with weights "
                    f"above 0 and labels among {names[:30]}."
                )
        return weights


def _text_ids(examples: Examples) -> np.ndarray:
    return text_ids(examples.dataset, examples.fingerprint)
