"""Labelled text files that have no columns: a folder for each class, a file for each class, or fastText's lines."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from bert_hf.errors import InputError
from bert_hf.files.reading.delimited import DELIMITERS, header_delimiter
from bert_hf.files.reading.files import (
    COMPRESSIONS,
    MAX_CHARACTERS,
    TABLE_SUFFIXES,
    TEXT_SUFFIXES,
    first_lines,
    format_suffix,
    read_lines,
    too_long,
)
from bert_hf.files.reading.finding import cornell_copies
from bert_hf.files.reading.names import SPLIT_SPELLINGS, name_key
from bert_hf.files.reading.shard import Row, Shard
from bert_hf.files.reading.source import Source

_UNLABELLED = ("unsup", "unlabeled", "unlabelled")
_SPLIT_WORDS = "|".join(word for spellings in SPLIT_SPELLINGS.values() for word in spellings)
_SPLIT_WORD = re.compile(rf"(?:^|[-_. ])({_SPLIT_WORDS})(?:ing)?(?=$|[-_. ])", re.IGNORECASE)
_SAMPLED_FILES = 20
_MEND = (
    "Pass --label_column_name folder if each file is a text and its folder is the label, or --label_column_name file "
    "if each line is a text and its file is the label."
)
_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")


class UnclearLayout(InputError):
    """These are plain texts, and their paths do not plainly name their classes."""


@dataclass
class ClassLayout:
    file_is_one_text: bool  # or else each line is
    labels: dict[Path, str | None]

    def open(self, path: Path, encoding: str | None, text_column: str, label_column: str) -> Shard:
        label = self.labels[path]
        if self.file_is_one_text:
            columns = ["path", text_column, label_column]
            return Shard(str(path), columns, lambda: iter([(1, (str(path), _whole_text(path, encoding), label))]))
        return Shard(
            str(path),
            [text_column, label_column],
            lambda: enumerate(((line, label) for line in read_lines(path, encoding)), 1),
        )


def find_class_layout(source: Source, label_column: str | None = None) -> ClassLayout | None:
    """None for a single file, and for files that have labels or columns of their own."""
    paths = source.paths()
    if len(paths) < 2 or source.column_names or cornell_copies(paths):
        return None
    if any(format_suffix(path) in TABLE_SUFFIXES or path.is_dir() for path in paths):
        return None
    sample = paths[:: 1 + len(paths) // _SAMPLED_FILES]
    starts = [lines for path in sample if (lines := first_lines(path, source.encoding))]
    headings = {name_key(cell) for lines in starts for cell in re.split(f'[{DELIMITERS}"]', lines[0])}
    chosen = label_column if label_column in ("folder", "file") and label_column not in headings else None
    if not chosen and (_are_tables(starts) or any(is_fasttext(path, source.encoding) for path in sample)):
        return None

    whole_paths = [os.path.abspath(path) for path in paths]  # noqa: PTH100 (a link keeps its own name)
    depth = len(Path(os.path.commonpath(whole_paths)).parts)
    steps = [Path(path).parts[depth:] for path in whole_paths]  # from the folder that holds them all
    by_folder = chosen == "folder" or (not chosen and any(len(step) > 1 for step in steps))
    if by_folder:
        names = [step[-2] if len(step) > 1 else None for step in steps]
    else:
        names = [*_class_names([path.name for path in paths])]
    labels = [None if name_key(name) in _UNLABELLED else name for name in names]
    if not chosen and (doubt := _doubt(steps, labels, by_folder)):
        raise UnclearLayout(f"{source}: {doubt}")
    return ClassLayout(by_folder, dict(zip(paths, labels, strict=True)))


def _are_tables(starts: list[list[str]]) -> bool:
    """Judges by the first lines of each file. In prose, unlike in a table, a space follows the punctuation."""

    def is_table(lines: list[str]) -> bool:
        marks = ("\t", ";(?! )", ",(?! )", r"\|")
        most_marked = max(sum(re.search(mark, line) is not None for line in lines) for mark in marks)
        return header_delimiter(lines[0]) is not None or most_marked > max(1, len(lines) / 2)

    first_rows = {lines[0] for lines in starts}
    share_a_header = len(starts) > 1 and len(first_rows) == 1 and any(mark in starts[0][0] for mark in DELIMITERS)
    return share_a_header or 2 * sum(map(is_table, starts)) >= max(len(starts), 1)


def _class_names(file_names: Sequence[str]) -> list[str]:
    """What tells the names apart: `pos` and `neg`, of `reviews.pos` and `reviews.neg`. `train_pos.txt` is `pos` too."""
    endings = {suffix[1:] for suffix in (*TEXT_SUFFIXES, *COMPRESSIONS)}
    pieces = [name.split(".") for name in file_names]
    for name in pieces:
        while len(name) > 1 and name[-1].lower() in endings:
            name.pop()
    for end in (0, -1):
        while all(len(name) > 1 and name[end] == pieces[0][end] for name in pieces):
            for name in pieces:
                name.pop(end)
    names = [".".join(name) for name in pieces]
    without_split = [_SPLIT_WORD.sub("", name, count=1).strip("-_. ") for name in names]
    return without_split if all(without_split) and all(map(_SPLIT_WORD.search, names)) else names


def _doubt(steps: list[tuple[str, ...]], labels: list[str | None], by_folder: bool) -> str | None:
    """Why these labels may not be the ones that the user means, and the mend."""
    splits = sorted({match[1].lower() for step in steps if (match := _SPLIT_WORD.search(step[0]))})
    if len(splits) > 1:
        return f"this holds several splits, {splits}. Give each to its own flag, such as --train_file and --test_file."
    classes = sorted({label for label in labels if label})
    if len(classes) < 2:
        return f"these are plain texts, and their paths name fewer than two classes. {_MEND}"
    if not by_folder:
        if _are_numbered(classes):
            return f"the files, such as {classes[:3]}, may be numbered pieces and not classes. {_MEND}"
        return None
    in_folders = [step for step in steps if len(step) > 1]
    file_names = {step[-1] for step in in_folders}
    folder_count = len({step[0] for step in in_folders})
    files_may_be_classes = len(file_names) * folder_count == len(in_folders) and not _are_numbered(sorted(file_names))
    if any(len(step) > 2 for step in steps):
        return f"the texts stand in folders within folders, so the classes are unclear. {_MEND}"
    if files_may_be_classes or len(in_folders) <= max(folder_count, len(steps) / 2):
        return f"either the folders or the files may be the classes. {_MEND}"
    return None


def _are_numbered(names: list[str]) -> bool:
    """Whether some differ only by a number, or by the letters with which `split` counts."""
    return len({re.sub(r"\d+|(?<=[-_.x])a[a-z]$", "", name) for name in names}) < len(names)


def _whole_text(path: Path, encoding: str | None) -> str:
    lines, characters = [], 0
    for line in read_lines(path, encoding):
        lines.append(line)
        characters += len(line)
        if characters > MAX_CHARACTERS:
            raise too_long(path, 1)
    return "\n".join(lines)


def is_fasttext(path: Path, encoding: str | None) -> bool:
    lines = first_lines(path, encoding)
    is_labelled = [_LABEL.search(line) is not None for line in lines]
    if 2 * sum(is_labelled) <= len(lines):
        return False
    return is_labelled[0] or "\t" not in lines[0]  # a table with such labels has a header above them


def fasttext_shard(path: Path, encoding: str | None, text_column: str, label_column: str) -> Shard:
    def rows() -> Iterator[Row]:
        for number, line in enumerate(read_lines(path, encoding), 1):
            labels = list(dict.fromkeys(_LABEL.findall(line)))
            # A list marks the task as multi-label, so a single label stands alone.
            cell = labels if len(labels) > 1 else next(iter(labels), None)
            yield number, (_LABEL.sub("", line).strip(), cell)

    return Shard(str(path), [text_column, label_column], rows)
