"""The rows of an Excel workbook."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from bert_hf.errors import InputError
from bert_hf.files.reading.cells import cell_text
from bert_hf.files.reading.files import reporting_read_errors
from bert_hf.files.reading.header import MAX_TITLE_ROWS
from bert_hf.files.reading.names import is_usual_name
from bert_hf.files.reading.shard import Row

# How the format spells the control characters that XML cannot hold.
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-Fa-f])_")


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
