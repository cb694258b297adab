"""Labelled texts and pairs, for classification and regression."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from bert_hf.data.reading.cache import cached
from bert_hf.data.reading.cells import cell_list, cell_text, label_spellings
from bert_hf.data.reading.columns import LABEL_FLAG, TEXT_FLAG, find_label_column, find_text_columns
from bert_hf.data.reading.part import by_column
from bert_hf.data.reading.source import Source
from bert_hf.data.reading.tables import Table, open_part
from bert_hf.errors import InputError


@dataclass(frozen=True)
class Examples:
    """`dataset` has `text`, `text_pair` for pairs, `label` (a list, as written) and `row` (its number in its file)."""

    dataset: Any
    text_columns: list[str]
    label_column: str
    fingerprint: str
    skipped: dict[str, int]
    has_label_lists: bool
    file_names: list[str]
    file_ends: list[int]  # the index after each file's last example

    def place(self, index: int) -> str:
        """The file and row of an example, for a message."""
        return f"{self.file_names[bisect_right(self.file_ends, index)]}, row {self.dataset[index]['row']}"


def read_examples(
    source: Source, text_columns: Sequence[str] | None = None, label_column: str | None = None
) -> Examples:
    options = ["examples", list(text_columns or ()), label_column]
    found = cached(source, options, lambda: ExampleReader(source, text_columns, label_column))
    return Examples(**found, file_names=[str(origin) for origin in source.origins()])


class ExampleReader:
    """Streams the rows that have both a text and a label, once."""

    def __init__(self, source: Source, text_columns: Sequence[str] | None, label_column: str | None) -> None:
        expected = [*(text_columns or ()), *([label_column] if label_column else ())]
        self.source = source
        self.table = Table([open_part(source, origin, expected, labelled=True) for origin in source.origins()])
        self.text_columns = find_text_columns(self.table, text_columns, label_column=label_column)
        self.label_column = find_label_column(self.table, label_column, self.text_columns)
        texts = dict.fromkeys(("text", "text_pair")[: len(self.text_columns)], pa.string())
        self.schema = pa.schema({**texts, "label": pa.list_(pa.string()), "row": pa.int64()})
        self.skipped: Counter[str] = Counter()
        self.has_label_lists = False
        self.file_ends: list[int] = []

    def details(self) -> dict[str, Any]:
        return {
            "text_columns": self.text_columns,
            "label_column": self.label_column,
            "skipped": dict(self.skipped),
            "has_label_lists": self.has_label_lists,
            "file_ends": self.file_ends,
        }

    def batches(self) -> Iterator[dict[str, list[Any]]]:
        return by_column(self.schema.names, (cells for _, cells in self.rows()))

    def rows(self) -> Iterator[tuple[str, tuple[Any, ...]]]:
        """The name of the file, and the cells in the order of `schema`."""
        count = 0
        for part in self.table.parts:
            text_positions = [part.position(column, TEXT_FLAG) for column in self.text_columns]
            label_position = part.position(self.label_column, LABEL_FLAG)
            for number, cells in part.rows():
                texts = [cell_text(cells[position]) for position in text_positions]
                listed = cell_list(cells[label_position])
                labels = label_spellings([cells[label_position]] if listed is None else listed)
                if not all(texts):
                    self.skipped["rows with no text"] += 1
                elif not labels and listed is None:  # an empty list says that none of the labels applies
                    self.skipped["rows with no label"] += 1
                else:
                    self.has_label_lists |= listed is not None
                    count += 1
                    yield part.name, (*texts, labels, number)
            self.file_ends.append(count)
        if not count:
            raise InputError(
                f"{self.source}: no row has both a text in {self.text_columns} and a label in {self.label_column!r}. "
                f"Fill them in, or choose other columns with {TEXT_FLAG} and {LABEL_FLAG}."
            )
