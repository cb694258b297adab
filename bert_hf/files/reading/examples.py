"""Texts and pairs, with their labels or without."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from bert_hf.errors import InputError
from bert_hf.files.reading.cache import Reader, cached_rows
from bert_hf.files.reading.cells import NUMBER, cell_list, cell_text, label_spellings
from bert_hf.files.reading.class_layouts import find_class_layout
from bert_hf.files.reading.columns import find_label_columns, find_text_columns, flagged_labels, joined_names
from bert_hf.files.reading.shard import LABEL_FLAG, TEXT_FLAG, Shard, column_batches
from bert_hf.files.reading.source import Source
from bert_hf.files.reading.tables import open_labelled_table, open_table

_LONGEST_WORD_FOR_TOTALS = 20
_TOTAL = re.compile(
    r"((grand |sub[- ]?)?total(s|e|t)?|totaal|sum(me|a)?|gesamt(summe)?|average|mean|count"
    r"|итого|всего|合計|合计|总计) ?:?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Texts:
    """`dataset` has `text`, `text_pair` for pairs, and `row` (its number in its file)."""

    dataset: Any
    fingerprint: str
    skipped: dict[str, int]
    file_names: list[str]
    file_ends: list[int]  # the index after each file's last row
    # Of tagged sentences: the index of the first of each document, where the files mark those.
    document_starts: Sequence[int] = field(default=(), kw_only=True)

    def place(self, index: int) -> str:
        """The file and row of a text, for a message."""
        return f"{self.file_names[bisect_right(self.file_ends, index)]}, row {self.dataset[int(index)]['row']}"


@dataclass(frozen=True)
class Examples(Texts):
    """`dataset` also has `label`: a list, as written."""

    text_columns: list[str]
    label_column: str  # where each label has a column, their names joined by commas
    has_label_lists: bool
    class_names: list[str] | None = None  # in the order of their ids, where the data declares its classes


class NoLabelledRows(InputError):
    pass


def read_examples(
    source: Source, text_columns: Sequence[str] | None = None, label_column: str | None = None, unlabelled: bool = False
) -> Examples:
    """The rows that have labels; or with `unlabelled`, those whose label is empty."""
    layout = find_class_layout(source, label_column)
    # The cache knows files by their content alone, so labels that come from their paths must join its key.
    from_paths = [layout.file_is_one_text, *layout.labels.values()] if layout else None
    options = ["examples", list(text_columns or ()), label_column, from_paths, unlabelled]
    found = cached_rows(source, options, lambda: ExampleReader(source, text_columns, label_column, unlabelled))
    return Examples(**found, file_names=[str(origin) for origin in source.origins()])


class ExampleReader(Reader):
    """Streams the rows that have both a text and a label, once."""

    def __init__(
        self, source: Source, text_columns: Sequence[str] | None, label_column: str | None, unlabelled: bool = False
    ) -> None:
        super().__init__(source)
        self.unlabelled = unlabelled
        self.layout = find_class_layout(source, label_column)
        self.table = open_labelled_table(source, text_columns or (), label_column, self.layout)
        if self.layout:  # its columns are known, and its first file may be empty
            *_, text_column, own_label_column = self.table.columns
            self.text_columns, self.label_columns = list(text_columns or [text_column]), [own_label_column]
        else:
            self.text_columns = find_text_columns(self.table, text_columns, label_column=label_column)
            self.label_columns = find_label_columns(self.table, label_column, self.text_columns)
        self.label_column = joined_names(self.label_columns)
        self.class_names = self._declared_classes()
        texts = dict.fromkeys(("text", "text_pair")[: len(self.text_columns)], pa.string())
        self.schema = pa.schema({**texts, "label": pa.list_(pa.string()), "row": pa.int64()})
        self.learnt = {name: getattr(self, name) for name in ("text_columns", "label_column", "class_names")}
        self.learnt |= {"has_label_lists": False, "file_ends": []}

    def batches(self) -> Iterator[dict[str, list[Any]]]:
        return column_batches(self.schema.names, (cells for _, cells in self.rows()))

    def rows(self) -> Iterator[tuple[str, tuple[Any, ...]]]:
        """The name of the file, and the cells in the order of `schema`."""
        count = 0
        for shard in self.table.shards:
            for example in self._examples(shard):
                count += 1
                yield shard.name, example
            self.learnt["file_ends"].append(count)
        # A ClassLabel column of nothing but -1 is no mistake: its labels are withheld, and the caller may skip it.
        if not count and not self.unlabelled and not (self.class_names and self.skipped["rows with no label"]):
            raise NoLabelledRows(
                f"{self.source}: no row has both a text in {self.text_columns} and a label in {self.label_column!r}. "
                f"Fill them in, or choose other columns with {TEXT_FLAG} and {LABEL_FLAG}."
            )

    def _examples(self, shard: Shard) -> Iterator[tuple[Any, ...]]:
        text_positions = [shard.position(column, TEXT_FLAG) for column in self.text_columns]
        label_positions = [shard.position(column, LABEL_FLAG) for column in self._label_columns_of(shard)]
        seen_labels: set[str] = set()
        possible_totals = None  # the number of the latest row, if that may be a row of totals
        for number, cells in shard.accepted_rows(self.skipped, label_positions):
            texts = [cell_text(cells[position]) for position in text_positions]
            if not all(texts):
                self.skipped["rows with no text"] += 1
                continue
            may_be_totals = len(texts[0]) <= _LONGEST_WORD_FOR_TOTALS and not self.layout and reads_as_totals(cells)
            label_cell = cells[label_positions[0]] if label_positions else None
            if len(label_positions) > 1:
                flags = [cells[position] for position in label_positions]
                label_cell = flagged_labels(self.label_columns, flags, f"{shard.name}, row {number}")
            listed = cell_list(label_cell)
            labels = label_spellings([label_cell] if listed is None else listed)
            if not labels and listed is None:  # an empty list says that none of the labels applies
                self.skipped["rows with no label"] += 1
                if self.unlabelled and not may_be_totals:
                    yield *texts, labels, number
                continue
            if self.unlabelled:
                continue
            may_be_totals = may_be_totals and len(seen_labels) > 1 and _is_new_number(labels, seen_labels)
            if may_be_totals and not any(NUMBER.fullmatch(label.strip()) for label in seen_labels):
                self.skipped["rows of totals"] += 1
                continue
            possible_totals = number if may_be_totals else None
            seen_labels.update(labels)
            self.learnt["has_label_lists"] |= listed is not None
            yield *texts, labels, number
        if possible_totals:  # where the labels are numbers, only the user can tell it from data
            raise InputError(
                f"{shard.name}, row {possible_totals}: this last row looks like a row of totals. "
                "Delete it, or move it up if it is data."
            )

    def _label_columns_of(self, shard: Shard) -> list[str]:
        is_bare_sheet = self.table.has_suggestions and shard.find(self.label_columns[0]) is None
        return [] if is_bare_sheet else self.label_columns

    def _declared_classes(self) -> list[str] | None:
        """The columns of flags, or the names of a ClassLabel on which all the files agree."""
        if len(self.label_columns) > 1:
            return self.label_columns
        shards = filter(self._label_columns_of, self.table.shards)
        columns = ((shard, shard.columns[shard.position(self.label_column, LABEL_FLAG)]) for shard in shards)
        first, *others = (shard.class_names.get(column) for shard, column in columns)
        return label_spellings(first) if first and all(names == first for names in others) else None


def _is_new_number(labels: list[str], seen_labels: set[str]) -> bool:
    return len(labels) == 1 and labels[0] not in seen_labels and NUMBER.fullmatch(labels[0].strip()) is not None


def reads_as_totals(cells: Sequence[Any]) -> bool:
    """Whether a row is a word such as `Total`, with nothing but numbers beside it."""
    words = [text for text in map(cell_text, cells) if text and not NUMBER.fullmatch(text)]
    return len(words) == 1 and _TOTAL.fullmatch(words[0]) is not None


def read_texts(source: Source, usual_columns: Sequence[str]) -> Examples:
    """Read as `predict` reads them. `usual_columns` are taken if the data has them. Any labels are left unread."""
    found = cached_rows(source, ["texts", list(usual_columns)], lambda: _TextReader(source, usual_columns))
    return Examples(**found, label_column="", has_label_lists=False, file_names=[], file_ends=[])


class _TextReader(Reader):
    def __init__(self, source: Source, usual_columns: Sequence[str]) -> None:
        super().__init__(source)
        self.table = open_table(source, usual_columns)
        self.columns = find_text_columns(self.table, None, usual_columns, len(usual_columns))
        self.schema = pa.schema(dict.fromkeys(("text", "text_pair")[: len(self.columns)], pa.string()))
        self.learnt = {"text_columns": self.columns}

    def batches(self) -> Iterator[dict[str, list[Any]]]:
        return column_batches(self.schema.names, self._rows())

    def _rows(self) -> Iterator[tuple[str, ...]]:
        count = 0
        for batch in self.table.batches():
            for texts in zip(*(map(cell_text, batch[column]) for column in self.columns), strict=True):
                self.skipped["rows with no text"] += not all(texts)
                if all(texts):
                    count += 1
                    yield texts
        if not count:
            raise InputError(f"{self.source}: no row has a text in {self.columns}.")
