"""Texts and pairs that have no labels, in the columns of labelled ones."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from bert_hf.errors import InputError
from bert_hf.files.reading.cache import cached_rows
from bert_hf.files.reading.cells import cell_text
from bert_hf.files.reading.columns import find_text_columns
from bert_hf.files.reading.examples import Examples
from bert_hf.files.reading.shard import column_batches
from bert_hf.files.reading.source import Source
from bert_hf.files.reading.tables import open_table


def read_texts(source: Source, usual_columns: Sequence[str]) -> Examples:
    """Read as `predict` reads them. `usual_columns` are taken if the data has them. Any labels are left unread."""
    found = cached_rows(source, ["texts", list(usual_columns)], lambda: _TextReader(source, usual_columns))
    return Examples(**found, label_column="", has_label_lists=False, file_names=[], file_ends=[])


class _TextReader:
    def __init__(self, source: Source, usual_columns: Sequence[str]) -> None:
        self.source, self.table = source, open_table(source, usual_columns)
        self.columns = find_text_columns(self.table, None, usual_columns, len(usual_columns))
        self.schema = pa.schema(dict.fromkeys(("text", "text_pair")[: len(self.columns)], pa.string()))
        self.skipped = Counter(source.found.skipped)

    def details(self) -> dict[str, Any]:
        return {"text_columns": self.columns, "skipped": dict(+self.skipped)}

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
