"""Where rows come from: files, a data set saved to disk or on the Hub, or data in memory."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from bert_hf.errors import InputError
from bert_hf.files.reading.cells import is_minus_one
from bert_hf.files.reading.files import reporting_read_errors
from bert_hf.files.reading.finding import FoundFiles, find_data, is_saved_dataset
from bert_hf.files.reading.names import SPLIT_SPELLINGS, hints_at_labels, name_key
from bert_hf.files.reading.typed_tables import InMemory

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """Files, folders and globs, a Hub data set, or data in memory, and what is needed to read them."""

    files: tuple[str, ...] = ()
    dataset_name: str | None = None
    dataset_config_name: str | None = None
    split: str = "train"
    encoding: str | None = None
    column_names: tuple[str, ...] | None = None
    split_flag: str = "--train_split_name"  # the flag that chooses `split`, for messages
    split_is_named: bool = False  # the user chose `split`, so no other will do
    output_dir: str | None = None  # not data, even where it stands in a data folder
    in_memory: InMemory | None = None
    streaming: bool = False  # the Hub data set is not downloaded, and only `stream_corpus` can read it
    keeps_line_ends: bool = False  # within a CSV file's cells. Otherwise each is read as \n

    def __post_init__(self) -> None:
        if sum(map(bool, (self.files, self.dataset_name, self.in_memory))) != 1:
            raise InputError("Give the data either as files (--train_file) or as a Hub data set (--dataset_name).")
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"--encoding {self.encoding} is not known. Examples: utf-8, cp1252, utf-16.") from None

    def __str__(self) -> str:
        if self.in_memory:
            return f"{self.in_memory} ({self.split} split)" if self._splits(self) else str(self.in_memory)
        if self.dataset_name:
            return f"{'/'.join(filter(None, (self.dataset_name, self.dataset_config_name)))} ({self.split} split)"
        return ", ".join(map(str, self.files[:3])) + (f" and {len(self.files) - 3} more" if self.files[3:] else "")

    @cached_property
    def found(self) -> FoundFiles:
        """Folders are walked once, so that the files that are hashed are the files that are read."""
        return find_data(self.files, self.output_dir, self.encoding)

    def paths(self) -> list[Path]:
        """Every file and saved data set, once. Of a folder with the Cornell corpus, only its two files."""
        return self.found.paths

    def origins(self) -> list["Path | Source"]:
        """What is read, in order: the paths, or this source itself if it has none."""
        origins: list[Path | Source] = [*self.paths()] or [self]
        if self.split_is_named and not all(map(self._splits, origins)):
            raise InputError(
                f"{self.split_flag} chooses among the splits of a Hub data set or a DatasetDict, and {self} has none. "
                "Leave it out, and give each split its own files."
            )
        return origins

    def dataset(self, origin: "Path | Source") -> Any:
        """The Dataset or DataFrame that an origin stands for, or None for a plain file."""
        splits = self._splits(origin)
        if not splits:
            return self._load(origin)
        if self.split in splits:
            return splits[self.split]
        if len(splits) == 1 and not self.split_is_named:
            return next(iter(splits.values()))
        raise InputError(
            f"{origin} has no split {self.split!r}, only {', '.join(splits)}. Choose one with {self.split_flag}."
        )

    def at_split(self, role: str, name: str | None = None) -> "Source":
        """The same data at the split `name`, or else at the one that is usual for `role`: train, validation or test."""
        if name:
            return replace(self, split=name, split_flag=f"--{role}_split_name", split_is_named=True)
        splits = self._splits(self.origins()[0]) if role == "validation" else {}
        usual = next((spelling for spelling in SPLIT_SPELLINGS[role] if spelling in splits), role)
        return replace(self, split=usual, split_flag=f"--{role}_split_name", split_is_named=False)

    def with_split(self, role: str, name: str | None = None, label_column: str | None = None) -> "Source | None":
        """The split that is held out from this training data, or None if there is none or its labels are withheld."""
        origin, *others = self.origins()
        splits = self._splits(origin)
        if not name and (others or len(splits) < 2):
            return None
        held_out = self.at_split(role, name)
        if not name and (held_out.split not in splits or held_out.split == self.split):
            return None
        split, training = held_out.dataset(held_out.origins()[0]), self.dataset(origin)
        if held_out.split == self.split or len(splits) == 1:
            raise InputError(f"{held_out.split_flag} {name} is also the split to train on. Choose another.")
        if labels_withheld(split, training, label_column):
            logger.info("Skipping the %s split: its labels are withheld (all are -1 or empty).", held_out.split)
            return None
        return held_out

    def _splits(self, origin: "Path | Source") -> dict[str, Any]:
        """Empty for a plain file, or a data set that is not divided."""
        loaded = self._load(origin)
        return loaded if isinstance(loaded, dict) else {}

    def _load(self, origin: "Path | Source") -> Any:
        if isinstance(origin, Source):
            return self.in_memory.data if self.in_memory else self._hub_splits
        if not is_saved_dataset(origin):
            return None
        import datasets

        with reporting_read_errors(origin, ValueError, KeyError, IndexError):
            return datasets.load_from_disk(str(origin))

    @cached_property
    def _hub_splits(self) -> dict[str, Any]:
        import datasets

        try:
            options = {"streaming": True} if self.streaming else {}
            return datasets.load_dataset(self.dataset_name, self.dataset_config_name, **options)
        except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
            raise InputError(
                f"The data set {self.dataset_name} cannot be loaded: {error}\n"
                "Check --dataset_name, --dataset_config_name and the connection; a private one needs `hf auth login`."
            ) from error


def labels_withheld(split: Any, training: Any, label_column: str | None) -> bool:
    """Whether a `datasets.Dataset` has no label but -1, where -1 is no class of the `training` split."""
    named = {name_key(label_column)} if label_column else {"label", "labels"}
    with_class_names = [name for name, feature in split.features.items() if hasattr(feature, "names")]
    columns = (
        [name for name in split.column_names if name_key(name) in named]
        or with_class_names
        or [name for name in split.column_names if hints_at_labels(name)]
    )

    def is_withheld(column: str) -> bool:
        if not all(cell is None or is_minus_one(cell) for cell in _cells(split, column)):
            return False
        may_be_a_class = column not in with_class_names and column in training.column_names
        return not (may_be_a_class and any(map(is_minus_one, _cells(training, column))))

    return bool(columns) and all(map(is_withheld, columns))


def _cells(dataset: Any, column: str) -> Any:
    batches = dataset.select_columns(column).with_format("arrow").iter(10_000)
    return (cell for batch in batches for cell in batch[column].to_pylist())
