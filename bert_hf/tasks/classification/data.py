"""From fine-tuning's flags to labelled rows, and from labelled rows to a model's samples."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from bert_hf.arguments import ClassifyArguments
from bert_hf.data.classification import Split
from bert_hf.data.coverage import sample_of_texts
from bert_hf.data.labels import MULTI_LABEL, REGRESSION, Labels, are_withheld
from bert_hf.data.splits import (
    hold_out_stratified,
    subset,
    subset_with_every_class,
    text_ids,
    with_classes_on_both_sides,
)
from bert_hf.errors import InputError
from bert_hf.files.reading import Examples, read_examples, read_texts
from bert_hf.tasks.choices import Choices

logger = logging.getLogger(__name__)

_RARE = 10  # a class that is over this many times rarer than the commonest would never be predicted, and is weighted up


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
        self.unlabelled: Split | None = None
        self._unlabelled_texts = None
        if arguments.unlabelled_file:
            source = replace(arguments.source(arguments.unlabelled_file), column_names=None)
            found = self._unlabelled_texts = read_texts(source, examples.text_columns)
            self.report |= {f"skipped unlabelled {reason}": count for reason, count in found.skipped.items()}

    @property
    def fingerprints(self) -> dict[str, str | None]:
        found = {name: examples.fingerprint for name, examples in self.examples.items()}
        return {
            "train data": found["train"],
            "eval data": found.get("validation"),
            "test data": found.get("test"),
            "unlabelled data": self._unlabelled_texts.fingerprint if self._unlabelled_texts else None,
        }

    def split(self, arguments: ClassifyArguments, labels: Labels, seed: int, choices: Choices) -> None:
        self.labels, examples = labels, self.examples["train"]
        targets = {}
        for name, found in self.examples.items():
            if name != "train" and are_withheld(found, labels):
                logger.info("Skipping the %s data: its labels are withheld (all are -1 or empty).", name)
            else:
                targets[name] = labels.encode(found)
        is_format_1 = choices.splits_as_format_1

        @cache
        def held() -> np.ndarray:
            """A mask of the training file's rows that are held out."""
            if "validation" in targets or arguments.validation_split_percentage == 0:
                return np.zeros(len(examples.dataset), bool)
            ids = _text_ids(examples)
            mask = hold_out_stratified(ids, targets["train"], arguments.validation_split_percentage, seed)
            return mask if is_format_1 else with_classes_on_both_sides(mask, ids, targets["train"], seed)

        def split(key: str, name: str, most: int | None) -> Split | None:
            """The split `key`, from the data `name`."""

            def choose() -> np.ndarray:
                rows = np.arange(len(targets[name]))
                if name == "train":
                    rows = rows[held() if key == "eval" else ~held()]
                if is_format_1:
                    return subset(rows, most, seed)
                return subset_with_every_class(rows, targets[name], most, seed)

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
        self.sample = sample_of_texts(examples.dataset, self.training.rows)
        self.report |= {f"{key}_samples": len(found.rows) for key, found in self.splits.items()}
        self.weights = choices.keep("weights of the classes", self._class_weights(arguments.class_weights))

    def join_held_out_rows(self) -> None:
        """Adds the split "all", for a model that learns from the held-out rows too once a trial has been scored."""
        rows = np.union1d(self.training.rows, self.splits["eval"].rows)
        self.splits["all"] = replace(self.training, rows=rows)
        self.report |= {"train_samples": len(rows), "trial_samples": len(self.training.rows)}

    def choose_unlabelled(self, most: Callable[[Examples], int | None], seed: int, choices: Choices) -> None:
        """Each text once, and none that has a label, so that no held-out text is trained on."""
        if (texts := self._unlabelled_texts) is None:
            return
        ids, labelled = _text_ids(texts), [_text_ids(split.examples)[split.rows] for split in self.splits.values()]
        rows = np.sort(np.unique(ids, return_index=True)[1])
        rows = rows[~np.isin(ids[rows], np.concatenate(labelled))]
        if not len(rows):
            raise InputError("Every text of --unlabelled_file also stands in the labelled data. Give other texts.")
        self.all_unlabelled_rows = rows  # more than a student may have time for, but quick to count
        chosen = choices.keep_rows("unlabelled rows", len(ids), lambda: subset(rows, most(texts), seed))
        self.unlabelled = Split(texts, np.zeros(len(ids)), chosen)
        self.report |= {"unlabelled_samples": len(chosen), "unlabelled_copies": len(ids) - len(rows)}
        self.report |= {"unlabelled_left_out": len(rows) - len(chosen)}

    def _class_weights(self, text: str | None) -> list[float]:
        """Empty if all weigh alike. Balanced weights give each class the same total, or each label's two sides."""
        names, targets = self.labels.names, self.training.labels
        if text == "none" or text is None and self.labels.problem_type == REGRESSION:
            return []
        if text is None:
            counts = targets.sum(0) if targets.ndim == 2 else np.bincount(targets, minlength=len(names))
            weights = np.where(counts > 0, counts.max() / _RARE / counts.clip(min=1), 1).clip(min=1)
            return weights.tolist() if weights.max() > 1 else []
        if self.labels.problem_type == REGRESSION:
            raise InputError("Regression has no classes. Leave out --class_weights.")
        if text == "balanced" and self.labels.problem_type == MULTI_LABEL:
            return ((len(targets) - targets.sum(0)).clip(min=1) / targets.sum(0).clip(min=1)).tolist()
        if text == "balanced":
            return (len(targets) / len(names) / np.bincount(targets, minlength=len(names)).clip(min=1)).tolist()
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
        return weights.tolist()


def _text_ids(examples: Examples) -> np.ndarray:
    return text_ids(examples.dataset, examples.fingerprint)
