"""Any source as one table."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bert_hf.data.reading.arrow import dataset_part, parquet_part
from bert_hf.data.reading.delimited import delimited_rows, header_delimiter
from bert_hf.data.reading.files import first_line, format_suffix, read_lines
from bert_hf.data.reading.header import headed_part
from bert_hf.data.reading.names import name_key
from bert_hf.data.reading.part import Part, by_column
from bert_hf.data.reading.records import json_part
from bert_hf.data.reading.source import Source
from bert_hf.data.reading.workbook import workbook_rows

_JSON = (".json", ".jsonl", ".ndjson")
_PARQUET = (".parquet", ".pq")
_WORKBOOK = (".xlsx", ".xlsm")


class Table:
    """The rows of one or more files. Their columns are matched by name, in any order and case."""

    def __init__(self, parts: list[Part]) -> None:
        self.parts = parts
        self.columns = list(parts[0].columns)
        for part in parts[1:]:
            known = set(map(name_key, self.columns))
            self.columns += [column for column in part.columns if name_key(column) not in known]

    def batches(self) -> Iterator[dict[str, list[Any]]]:
        """Every row in order, with its cells unchanged."""
        for part in self.parts:
            own_names = {name_key(column): column for column in part.columns}
            for batch in by_column(part.columns, (cells for _, cells in part.rows())):
                missing = [None] * len(batch[part.columns[0]])
                yield {
                    column: batch.get(column) or batch.get(own_names.get(name_key(column), column), missing)
                    for column in self.columns
                }


def open_table(source: Source, expected: Sequence[str] = ()) -> Table:
    """Opens a source for streaming. `expected`, column names that the user gave, help to tell a header from data."""
    return Table([open_part(source, origin, expected) for origin in source.origins()])


def is_plain_text(source: Source, origin: Path | Source) -> bool:
    """Whether this is a file with a text a line. A plain header, or naming several columns, makes it a table."""
    return (
        isinstance(origin, Path)
        and origin.is_file()
        and format_suffix(origin) not in (".csv", ".tsv", *_JSON, *_PARQUET, *_WORKBOOK)
        and len(source.column_names or ()) < 2
        and not header_delimiter(first_line(origin).replace(", ", " "))  # a comma and a space is prose
    )


def open_part(source: Source, origin: Path | Source, expected: Sequence[str], labelled: bool = False) -> Part:
    """Labelled rows need columns, so for those a .txt file is read as a spreadsheet exports it."""
    if isinstance(origin, Source) or origin.is_dir():
        return dataset_part(str(origin), source.dataset(origin))
    if is_plain_text(source, origin) and not labelled:
        columns = list(source.column_names or ["text"])
        return Part(str(origin), columns, lambda: enumerate(zip(read_lines(origin, source.encoding), strict=True), 1))
    suffix = format_suffix(origin)
    if suffix in _JSON:
        return json_part(origin, source.encoding)
    if suffix in _PARQUET:
        return parquet_part(origin)
    rows = (lambda: workbook_rows(origin)) if suffix in _WORKBOOK else delimited_rows(origin, source.encoding)
    return headed_part(str(origin), rows, source.column_names, expected, is_sheet=suffix in _WORKBOOK)
