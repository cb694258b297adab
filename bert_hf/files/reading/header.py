"""Finding the header among the rows of a CSV file or a sheet, and fitting the rows below to it."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from statistics import mode
from typing import Any

from bert_hf.errors import InputError
from bert_hf.files.reading.cells import NUMBER, cell_text, unguarded
from bert_hf.files.reading.names import distinct_names, is_usual_name, name_key, name_words
from bert_hf.files.reading.shard import SUGGESTED_LABEL, EmptyRow, RepeatedHeader, Row, Shard

MAX_TITLE_ROWS = 10
_ROWS_SEARCHED_FOR_REPEATS = 100_000


def headed_shard(
    name: str,
    rows: Callable[[], Iterator[Row]],
    column_names: Sequence[str] | None,
    expected: Sequence[str],
    is_sheet: bool,
) -> Shard:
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
        expected_keys = set(map(name_key, expected))
        header_number, header = _find_header(top, expected_keys)
        below = (cells for number, cells in rows() if number > header_number)
        if not expected_keys.intersection(map(name_key, header)) and _is_data(header, below):
            raise InputError(
                f"{name}, row {header_number}: {[cell[:40] for cell in header]} looks like data, so the file seems to "
                "have no header. Add one, or name the columns in order with --column_names (such as --column_names "
                "text label). If this is the header, name its column of text with --text_column_names."
            )
    widths = [len(texts) for number, texts in top if number > header_number] or [0]
    if is_sheet:  # where no cell can slip into the next column, a column needs no heading
        header += [""] * (max(widths) - len(header))
    width = len(header)
    # Where the last column may be empty, a stray separator pushes out nothing but an empty field.
    most_fields = math.inf
    if min(widths) < width and not is_sheet:
        most_fields = max(width, mode(len(cells) for _, cells in islice(rows(), 100)))

    # Only in our own output is an apostrophe before a formula known to be a guard, and no part of the text.
    is_guarded = not is_sheet and not {"prediction", "likelier_label", SUGGESTED_LABEL}.isdisjoint(header)
    if is_guarded:
        header = list(map(unguarded, header))
    # `predict` answers a repeated header like any row, so in its output the last two cells differ.
    repeated_names = header[:-2] if width > 3 and header[-2:] == ["prediction", "score"] else header

    def body() -> Iterator[Row]:
        empty: list[Row] = []  # these keep their places only if another row follows
        for number, cells in rows():
            if number <= header_number:
                continue
            if len(cells) > width and (_trimmed(cells[width:]) or (len(cells) > most_fields and cells[width - 1])):
                raise InputError(
                    f"{name}, row {number}: too many fields, {len(cells)} for the {width} columns {header}. "
                    "Put quotes round a cell that holds the separator, or give every column a name."
                )
            fitted = cells if len(cells) == width else [*cells, *[None] * width][:width]
            if width == 1 and not cells:
                empty.append((number, fitted))
            elif width > 1 and not any(map(cell_text, cells)):
                empty.append((number, EmptyRow(fitted)))
            else:
                yield from empty
                empty.clear()
                if is_guarded:
                    fitted = list(map(unguarded, fitted))
                yield number, RepeatedHeader(fitted) if width > 1 and _same_names(cells, repeated_names) else fitted

    return Shard(name, distinct_names(header), body)


def _trimmed(cells: Sequence[Any]) -> list[str]:
    """The start of each cell's text, up to the last cell that has any."""
    texts = [cell_text(cell)[:1000] for cell in cells]
    while texts and not texts[-1]:
        texts.pop()
    return texts


def _same_names(cells: Sequence[Any], header: Sequence[str]) -> bool:
    return len(cells) >= len(header) and all(name_key(a) == name_key(b) for a, b in zip(cells, header, strict=False))


def _find_header(top: list[tuple[int, list[str]]], expected: set[str]) -> tuple[int, list[str]]:
    """The first row that is no title."""

    def known_names(cells: list[str]) -> int:
        return sum(name_key(cell) in expected or is_usual_name(cell) for cell in cells)

    # A title fills fewer columns than the rows do. The first column does not count: an index has no heading.
    uses = Counter(position for _, cells in top for position, cell in enumerate(cells) if cell and position)
    usual = {position for position, count in uses.items() if count >= len(top) / 2}

    def is_no_title(cells: list[str]) -> bool:
        spans_table = usual <= {position for position, cell in enumerate(cells) if cell}
        names_columns = known_names(cells) > 0 and (len(cells) > 1 or name_key(cells[0]) in {"text", *expected})
        return spans_table or names_columns

    candidates = top[: MAX_TITLE_ROWS + 1]
    first = next((row for row in candidates if is_no_title(row[1])), top[0])
    if known_names(first[1]) > 1:
        return first
    # The details of an export may be as wide as a narrow table, so a plain header further down wins.
    return next((row for row in candidates if known_names(row[1]) > 1), first)


def _is_data(row: list[str], below: Iterator[Sequence[Any]]) -> bool:
    """Whether a row that stands where the header should may be the first row of data."""
    usual_names = sum(map(is_usual_name, row))
    if usual_names > 1:
        return False
    if not usual_names and _reads_as_data(row):
        return True
    # A label comes again further down its column, and a heading does not. One usual name needs less proof.
    searched = (_trimmed(cells) for cells in islice(below, 100 if usual_names else _ROWS_SEARCHED_FOR_REPEATS))
    others = (cells for cells in searched if cells != row)
    return any(cell and cell == other for cells in others for cell, other in zip(row, cells, strict=False))


def _reads_as_data(cells: list[str]) -> bool:
    names = [cell for cell in cells if cell]
    if len(names) > 1 and names == [str(position) for position in range(len(names))]:  # pandas' default header
        return False
    if len(cells) == 1:  # nothing tells a lone word from a short text, unless it is spelt as a name: `raw_text`
        return not re.fullmatch(r"\w+_\w+", cells[0])
    if any(NUMBER.fullmatch(name) or len(name.split()) > 3 or name[-1] in "!?。！？" for name in names):
        return True
    has_usual_word = any(is_usual_name(word) for name in names for word in name_words(name))
    # A wider row of data would give itself away by a number, or by a cell that repeats.
    return len(names) <= 3 and not has_usual_word and any(map(_is_phrase, names))


def _is_phrase(cell: str) -> bool:
    """`cancel my order` may be a text, while `Customer Feedback` is written as headings are."""
    later_words = cell.split()[1:]
    unspaced_letters = sum("\u3040" <= letter <= "\u9fff" for letter in cell)  # Chinese and Japanese
    return unspaced_letters > 5 or (bool(later_words) and all(word[0].islower() for word in later_words))
