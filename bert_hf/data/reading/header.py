"""Finding the header among the rows of a CSV file or a sheet, and fitting the rows below to it."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from statistics import mode
from typing import Any

from bert_hf.data.reading.cells import NUMBER, cell_text
from bert_hf.data.reading.names import distinct_names, is_usual_name, name_key
from bert_hf.data.reading.part import Part, Row
from bert_hf.errors import InputError

MAX_TITLE_ROWS = 10


def headed_part(
    name: str,
    rows: Callable[[], Iterator[Row]],
    column_names: Sequence[str] | None,
    expected: Sequence[str],
    is_sheet: bool,
) -> Part:
    """The table in `rows`. `expected` are names that the user has mentioned, which mark a row as the header."""
    filled = ((number, texts) for number, cells in rows() if (texts := _trimmed(cells)))
    top = list(islice(filled, 100))
    if not top:
        raise InputError(f"{name} is empty. Check that it was saved whole.")
    if column_names:
        header = list(column_names)
        number, first = top[0]
        header_number = number if _same_names(first, header) or sum(map(is_usual_name, first)) > 1 else 0
    else:
        header_number, header = _find_header(name, top, {name_key(name) for name in expected})
    widths = [len(texts) for number, texts in top if number > header_number] or [0]
    if is_sheet:  # where no cell can slip into the next column, a column needs no heading
        header += [""] * (max(widths) - len(header))
    width = len(header)
    # Where the last column may be empty, a stray separator pushes out nothing but an empty field.
    most_fields = math.inf
    if min(widths) < width and not is_sheet:
        most_fields = max(width, mode(len(cells) for _, cells in islice(rows(), 100)))

    def body() -> Iterator[Row]:
        blank: list[Row] = []  # in a table of one column, an empty line between rows is a row with no text
        for number, cells in rows():
            if number <= header_number:
                continue
            if len(cells) > width and (_trimmed(cells[width:]) or (len(cells) > most_fields and cells[width - 1])):
                raise InputError(
                    f"{name}, row {number}: too many fields, {len(cells)} for the {width} columns {header}. "
                    "Put quotes round a cell that holds the separator, or give every column a name."
                )
            if width == 1 and not cells:
                blank.append((number, [None]))
            # Files that were joined with `cat` repeat their header.
            elif width == 1 or (any(map(cell_text, cells)) and not _same_names(cells, header)):
                yield from blank
                blank.clear()
                yield number, cells if len(cells) == width else [*cells, *[None] * width][:width]

    return Part(name, distinct_names(header), body)


def _trimmed(cells: Sequence[Any]) -> list[str]:
    """The start of each cell's text, up to the last cell that has any."""
    texts = [cell_text(cell)[:1000] for cell in cells]
    while texts and not texts[-1]:
        texts.pop()
    return texts


def _same_names(cells: Sequence[Any], header: Sequence[str]) -> bool:
    return len(cells) >= len(header) and all(name_key(a) == name_key(b) for a, b in zip(cells, header, strict=False))


def _find_header(name: str, top: list[tuple[int, list[str]]], expected: set[str]) -> tuple[int, list[str]]:
    def known(cells: list[str]) -> int:
        return sum(name_key(cell) in expected or is_usual_name(cell) for cell in cells)

    # A title fills fewer columns than the rows do. The first column does not count: an index has no heading.
    uses = Counter(position for _, cells in top for position, cell in enumerate(cells) if cell and position)
    usual = {position for position, count in uses.items() if count >= len(top) / 2}

    def spans_table(cells: list[str]) -> bool:
        return usual <= {position for position, cell in enumerate(cells) if cell}

    starts = [cells for _, cells in top[: MAX_TITLE_ROWS + 1]]
    index = next(
        (
            index
            for index, cells in enumerate(starts)
            if spans_table(cells) or (known(cells) and (len(cells) > 1 or name_key(cells[0]) in {"text", *expected}))
        ),
        0,
    )
    if known(starts[index]) < 2:  # details of an export may be as wide as a narrow table
        index = next((index for index, cells in enumerate(starts) if known(cells) > 1), index)
    number, header = top[index]
    below = [cells for _, cells in top[index + 1 :] if cells != header]
    repeats = any(cell and cell == other for cells in below for cell, other in zip(header, cells, strict=False))
    is_certain = known(header) > 1 or expected.intersection(map(name_key, header))
    if not is_certain and (repeats or (not known(header) and _reads_as_data(header))):
        raise InputError(
            f"{name}, row {number}: {[cell[:40] for cell in header]} looks like data, so the file seems to have no "
            "header. Add one, or name the columns in order with --column_names (such as --column_names text label). "
            "If this is the header, name its column of text with --text_column_names."
        )
    return number, header


def _reads_as_data(cells: list[str]) -> bool:
    names = [cell for cell in cells if cell]
    if len(names) > 1 and names == [str(position) for position in range(len(names))]:  # pandas' default header
        return False
    if len(cells) == 1:  # nothing tells a lone word from a short text, unless it is spelt as a name: `raw_text`
        return not re.fullmatch(r"\w+_\w+", cells[0])
    return any(NUMBER.fullmatch(name) or len(name.split()) > 3 or name[-1] in "!?。！？" for name in names)
