"""Which files the user's names, globs and folders stand for."""

import glob
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from bert_hf.errors import InputError
from bert_hf.files.reading.files import (
    TABLE_SUFFIXES,
    TEXT_SUFFIXES,
    format_suffix,
    is_binary,
    plain_name,
    reporting_read_errors,
)

CORNELL_FILES = ("movie_lines.txt", "movie_conversations.txt")
_NOT_DATA = re.compile(r"\.|~\$|__MACOSX$|_SUCCESS$|(readme|licen[cs]e)(\.|$)|thumbs\.db$|desktop\.ini$", re.IGNORECASE)
# IMDB is published with lists of addresses and word counts beside its reviews.
_IMDB_INDEX = re.compile(r"urls_(pos|neg|unsup)\.txt|.*\.feat|imdb\.vocab|imdbEr\.txt")


@dataclass
class FoundFiles:
    paths: list[Path] = field(default_factory=list)  # files and saved data sets, each once
    skipped: Counter[str] = field(default_factory=Counter)  # how many files were passed over, by reason


def find_data(names: Iterable[str], output_dir: str | None, encoding: str | None) -> FoundFiles:
    """A file that is named is always read. Of a folder or a glob, only the files that are data."""
    found = FoundFiles()
    seen: set[Path] = set()
    for name in names:
        named = Path(name).expanduser()
        if _is_output_dir(named, output_dir) and not is_saved_dataset(named):
            raise InputError(
                f"--output_dir is the data folder {name}, so the results would be read as data the next time. "
                f"Choose another, such as {named / 'output'}."
            )
        paths = [file for match in matching_paths(name, output_dir) for file in files_below(match, output_dir)]
        cornell_folders = {lines.parent for lines, _ in cornell_copies(paths)}
        has_data = False
        for path in paths:
            if not path.is_file() and not path.is_dir():
                raise InputError(f"{path} is a pipe, a device or a broken link. Save the data to a file first.")
            if path.parent in cornell_folders and plain_name(path) not in CORNELL_FILES:
                continue
            if path != named and (reason := _reason_to_skip(path, encoding)):
                found.skipped[reason] += 1
                continue
            has_data = True
            if (resolved := path.resolve()) not in seen:
                seen.add(resolved)
                found.paths.append(path)
        if not has_data:
            raise InputError(
                f"{name}: there is no such file, or no data in this folder (binary files and the folders of runs "
                "and models are not data). Check the path."
            )
    return found


def matching_paths(name: str, output_dir: str | Path | None) -> list[Path]:
    """What a name or a glob stands for. A name that exists is no glob, whatever brackets it has."""
    path = Path(name).expanduser()
    if path.exists():
        return [path]
    matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207 (Path.glob takes no absolute one)
    # A folder that the user spelt out is meant, whoever wrote it. One that a wildcard reached may hold results.
    spelt_out = len(list(takewhile(lambda step: glob.escape(step) == step, path.parts)))
    reached = {step for match in matches for step in (match, *match.parents) if len(step.parts) > spelt_out}
    results = {step for step in reached if _holds_results(step, output_dir)}
    return [match for match in matches if results.isdisjoint((match, *match.parents))]


def files_below(path: Path, output_dir: str | Path | None, only_data: bool = True) -> Iterator[Path]:
    """The files in a folder, in order of name, less the folders of results inside it. A file stands for itself.

    With `only_data`, hidden files and READMEs are left out too, and a saved data set counts as one file.
    """
    if not path.is_dir() or (only_data and is_saved_dataset(path)):
        yield path
        return
    with reporting_read_errors(path):
        children = sorted(path.iterdir())
    for child in children:
        if not (only_data and _NOT_DATA.match(child.name)) and not _holds_results(child, output_dir):
            yield from files_below(child, output_dir, only_data)


def is_saved_dataset(path: Path) -> bool:
    """Whether `save_to_disk` wrote this folder."""
    return (path / "dataset_dict.json").is_file() or all(
        (path / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def cornell_copies(paths: list[Path]) -> list[tuple[Path, Path]]:
    """The (lines, conversations) files of each folder that has both among `paths`."""
    lines, conversations = ({path.parent: path for path in paths if plain_name(path) == name} for name in CORNELL_FILES)
    return [(path, conversations[folder]) for folder, path in lines.items() if folder in conversations]


def _is_output_dir(path: Path, output_dir: str | Path | None) -> bool:
    return bool(output_dir) and path.is_dir() and path.resolve() == Path(str(output_dir)).expanduser().resolve()


def _holds_results(path: Path, output_dir: str | Path | None) -> bool:
    """Whether this is the command's own output folder, an exported model, or the folder of any run."""
    if not path.is_dir():
        return False
    has_weights = any((path / name).is_file() for name in ("model.safetensors", "model.onnx"))
    if _is_output_dir(path, output_dir) or (has_weights and (path / "config.json").is_file()):
        return True
    try:
        return "format_version" in json.loads((path / "run.json").read_bytes())
    except (OSError, ValueError, TypeError):
        return False


def _reason_to_skip(path: Path, encoding: str | None) -> str | None:
    if _IMDB_INDEX.fullmatch(path.name) and any((path.parent / folder).is_dir() for folder in ("pos", "train/pos")):
        return "index files of IMDB"
    # A file whose name promises data is read even if it looks binary, so that its damage is reported.
    if path.is_file() and format_suffix(path) not in TABLE_SUFFIXES + TEXT_SUFFIXES and is_binary(path, encoding):
        return "binary files"
    return None
