"""Where rows come from: files, a data set saved to disk, or one on the Hub."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from bert_hf.data.reading.files import data_files, is_saved_dataset, matching_paths, plain_name, reading
from bert_hf.errors import InputError

CORNELL_FILES = ("movie_lines.txt", "movie_conversations.txt")
_SPLIT_SPELLINGS = {"validation": ("validation", "valid", "val", "dev")}


@dataclass(frozen=True)
class Source:
    """Files, folders and globs, or a Hub data set, and what is needed to read them."""

    files: tuple[str, ...] = ()
    dataset_name: str | None = None
    dataset_config_name: str | None = None
    split: str = "train"
    encoding: str | None = None
    column_names: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if bool(self.files) == bool(self.dataset_name):
            raise InputError("Give the data either as files (--train_file) or as a Hub data set (--dataset_name).")
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"--encoding {self.encoding} is not known. Examples: utf-8, cp1252, utf-16.") from None

    def __str__(self) -> str:
        if self.dataset_name:
            return f"{'/'.join(filter(None, (self.dataset_name, self.dataset_config_name)))} ({self.split} split)"
        return ", ".join(map(str, self.files[:3])) + (f" and {len(self.files) - 3} more" if self.files[3:] else "")

    def paths(self) -> list[Path]:
        """Every file and saved data set, once. Of a folder with the Cornell corpus, only its two files."""
        paths: dict[Path, Path] = {}
        for name in self.files:
            found = [file for path in matching_paths(name) for file in data_files(path)]
            if not found:
                raise InputError(f"{name}: there is no such file, or no data in this folder. Check the path.")
            cornell_folders = {lines.parent for lines, _ in cornell_copies(found)}
            for path in found:
                if not path.is_file() and not path.is_dir():
                    raise InputError(f"{path} is a pipe, a device or a broken link. Save the data to a file first.")
                if path.parent not in cornell_folders or plain_name(path) in CORNELL_FILES:
                    paths.setdefault(path.resolve(), path)
        return list(paths.values())

    def origins(self) -> list["Path | Source"]:
        """What is read, in order: the paths, or this source itself if it is on the Hub."""
        return [self] if self.dataset_name else [*self.paths()]

    def dataset(self, origin: "Path | Source") -> Any:
        """The `datasets.Dataset` that an origin stands for, or None for a plain file."""
        if isinstance(origin, Path) and not is_saved_dataset(origin):
            return None
        splits = self._splits(origin)
        if self.split in splits:
            return splits[self.split]
        if len(splits) == 1:
            return next(iter(splits.values()))
        raise InputError(f"{origin} has no split {self.split!r}, only {', '.join(splits)}. Give one split's files.")

    def with_split(self, name: str) -> "Source | None":
        """The same data set at another split, or None if that is missing or its labels are withheld."""
        origin, *others = self.origins()
        if others or (isinstance(origin, Path) and not is_saved_dataset(origin)):
            return None
        splits = self._splits(origin)
        for split in _SPLIT_SPELLINGS.get(name, (name,)):
            if len(splits) > 1 and split in splits and not _labels_withheld(splits[split]):
                return replace(self, split=split)
        return None

    def _splits(self, origin: "Path | Source") -> dict[str, Any]:
        if isinstance(origin, Source):
            return self._hub_splits
        import datasets

        with reading(origin, ValueError, KeyError, IndexError):
            saved = datasets.load_from_disk(str(origin))
        return saved if isinstance(saved, dict) else {self.split: saved}

    @cached_property
    def _hub_splits(self) -> dict[str, Any]:
        import datasets

        try:
            return datasets.load_dataset(self.dataset_name, self.dataset_config_name)
        except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
            raise InputError(
                f"The data set {self.dataset_name} cannot be loaded: {error}\n"
                "Check --dataset_name, --dataset_config_name and the connection; a private one needs `hf auth login`."
            ) from error


def cornell_copies(paths: list[Path]) -> list[tuple[Path, Path]]:
    """The (lines, conversations) files of each folder that has both among `paths`."""
    lines, conversations = ({path.parent: path for path in paths if plain_name(path) == name} for name in CORNELL_FILES)
    return [(path, conversations[folder]) for folder, path in lines.items() if folder in conversations]


def _labels_withheld(dataset: Any) -> bool:
    columns = [name for name, feature in dataset.features.items() if hasattr(feature, "names")]
    return bool(columns) and all(set(dataset.unique(name)) <= {-1, None} for name in columns)
