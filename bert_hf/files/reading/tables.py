"""Any source as one table."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from bert_hf.errors import InputError
from bert_hf.files.reading.cells import cell_text
from bert_hf.files.reading.class_layouts import (
    ClassLayout,
    UnclearLayout,
    fasttext_shard,
    find_class_layout,
    is_fasttext,
)
from bert_hf.files.reading.conll import conll_sentences, is_conll
from bert_hf.files.reading.delimited import delimited_rows, header_delimiter
from bert_hf.files.reading.files import (
    JSON_SUFFIXES,
    PARQUET_SUFFIXES,
    TABLE_SUFFIXES,
    WORKBOOK_SUFFIXES,
    first_line,
    format_suffix,
    read_lines,
    reporting_read_errors,
)
from bert_hf.files.reading.header import MAX_TITLE_ROWS, headed_shard
from bert_hf.files.reading.names import is_usual_name, name_key
from bert_hf.files.reading.records import json_shard
from bert_hf.files.reading.shard import SUGGESTED_LABEL, Row, Shard, column_batches
from bert_hf.files.reading.source import Source
from bert_hf.files.reading.typed_tables import loaded_shard, parquet_shard

logger = logging.getLogger(__name__)
# How the format spells the control characters that XML cannot hold.
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-Fa-f])_")


class Table:
    """The rows of one or more files. Their columns are matched by name, in any order and case."""

    def __init__(self, shards: list[Shard]) -> None:
        self.shards = shards
        self.has_suggestions = any(SUGGESTED_LABEL in shard.columns for shard in shards)
        self.columns = list(shards[0].columns)
        for shard in shards[1:]:
            known = set(map(name_key, self.columns))
            self.columns += [column for column in shard.columns if name_key(column) not in known]

    def batches(self) -> Iterator[dict[str, list[Any]]]:
        """Every row in order, with its cells unchanged. A batch may span files, since each may hold a single text."""
        return column_batches(self.columns, self._rows())

    def _rows(self) -> Iterator[Sequence[Any]]:
        for shard in self.shards:
            positions = [shard.find(column) for column in self.columns]
            for _, cells in shard.rows():
                yield [None if position is None else cells[position] for position in positions]


def open_table(source: Source, expected: Sequence[str] = ()) -> Table:
    """Opens a source for streaming. `expected`, column names that the user gave, help to tell a header from data."""
    origins, layout = source.origins(), None
    with suppress(UnclearLayout):  # no labels are needed here, so each line is then simply a text
        layout = find_class_layout(source)
    if layout:
        shards = [layout.open(path, source.encoding, "text", "label") for path in source.paths()]
    else:
        shards = [open_shard(source, origin, expected) for origin in origins]
    _refuse_earlier_predictions(source, shards)
    for reason, count in source.found.skipped.items():
        logger.info("Passed over in %s: %s (%d).", source, reason, count)
    return Table(shards)


def open_labelled_table(
    source: Source, text_columns: Sequence[str], label_column: str | None, layout: ClassLayout | None
) -> Table:
    """Layouts with no header take the names asked for, so that they can serve as the test data of any table."""
    names = (text_columns[0] if text_columns else "text"), label_column or "label"
    expected = [*text_columns, *([label_column] if label_column else ())]

    def opened(origin: Path | Source) -> Shard:
        if layout and isinstance(origin, Path):
            return layout.open(origin, source.encoding, *names)
        if isinstance(origin, Path) and _is_fasttext(source, origin):
            return fasttext_shard(origin, source.encoding, *names)
        if isinstance(origin, Path) and is_plain_text(source, origin):
            return _table_file(source, origin, expected)  # labels need columns, as a spreadsheet exports them to .txt
        return open_shard(source, origin, expected)

    return Table([opened(origin) for origin in source.origins()])


def open_shard(source: Source, origin: Path | Source, expected: Sequence[str]) -> Shard:
    if isinstance(origin, Source) or origin.is_dir():
        return loaded_shard(str(origin), source.dataset(origin))
    if _is_fasttext(source, origin):
        return fasttext_shard(origin, source.encoding, (source.column_names or ("text",))[0], "label")
    if is_conll(origin, source.encoding):  # its sentences, without their tags
        sentences = partial(conll_sentences, origin, source.encoding, None, None)
        return Shard(str(origin), ["text"], lambda: ((row, [" ".join(words)]) for row, words, _ in sentences()))
    if is_plain_text(source, origin):
        columns = list(source.column_names or ["text"])
        return Shard(
            str(origin), columns, lambda: enumerate(([line] for line in read_lines(origin, source.encoding)), 1)
        )
    return _table_file(source, origin, expected)


def is_plain_text(source: Source, origin: Path | Source) -> bool:
    """Whether this is a file with a text a line, and nothing else."""
    if not isinstance(origin, Path) or not _has_no_columns(source, origin):
        return False
    return not is_fasttext(origin, source.encoding) and not is_conll(origin, source.encoding)


def _is_fasttext(source: Source, path: Path) -> bool:
    return _has_no_columns(source, path) and is_fasttext(path, source.encoding)


def _has_no_columns(source: Source, path: Path) -> bool:
    """A plain header, or naming several columns, makes any file a table."""
    return (
        path.is_file()
        and format_suffix(path) not in TABLE_SUFFIXES
        and len(source.column_names or ()) < 2
        and not header_delimiter(first_line(path, source.encoding).replace(", ", " "))  # a comma and a space is prose
    )


def _table_file(source: Source, path: Path, expected: Sequence[str]) -> Shard:
    suffix = format_suffix(path)
    if suffix in JSON_SUFFIXES:
        return json_shard(path, source.encoding)
    if suffix in PARQUET_SUFFIXES:
        return parquet_shard(path)
    is_sheet = suffix in WORKBOOK_SUFFIXES
    rows = (lambda: workbook_rows(path)) if is_sheet else delimited_rows(path, source.encoding, source.keeps_line_ends)
    return headed_shard(str(path), rows, source.column_names, expected, is_sheet)


def _refuse_earlier_predictions(source: Source, shards: list[Shard]) -> None:
    """Predictions that were written among their inputs would bring every row a second time."""
    outputs = [shard for shard in shards if {"prediction", "score"} <= set(shard.columns)]
    named = {str(Path(name).expanduser()) for name in source.files}
    unasked = [shard.name for shard in outputs if shard.name not in named]
    if unasked and len(outputs) < len(shards):
        raise InputError(
            f"{unasked[0]} holds earlier predictions, and would be read as part of {source}. "
            "Move it elsewhere, and choose an --output_file outside the input."
        )


def workbook_rows(path: Path) -> Iterator[Row]:
    """Every row of the one sheet with data, with the values that formulas last showed."""
    import openpyxl

    with reporting_read_errors(path, BadZipFile, KeyError, ValueError, SyntaxError), path.open("rb") as file:
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        for sheet in sheets:
            sheet.reset_dimensions()  # some programs record a size that would cut rows off
        filled = [sheet for sheet in sheets if sheet.sheet_state == "visible" and any(map(any, sheet.values))]
        filled = [sheet for sheet in filled if _has_plain_header(sheet)] or filled  # notes are no second table
        if len(filled) > 1:
            raise InputError(
                f"{path} has data on several sheets ({', '.join(sheet.title for sheet in filled)}). "
                "Hide the others, or save the one to read as a file of its own."
            )
        for number, cells in enumerate(filled[0].values if filled else (), 1):
            yield number, [_unescaped(cell) if isinstance(cell, str) else cell for cell in cells]


def _has_plain_header(sheet: Any) -> bool:
    top = islice(sheet.values, MAX_TITLE_ROWS + 1)
    return any(sum(is_usual_name(cell_text(cell)) for cell in cells) > 1 for cells in top)


def _unescaped(text: str) -> str:
    return _ESCAPED_CONTROL.sub(lambda match: chr(int(match[1], 16)), text)
