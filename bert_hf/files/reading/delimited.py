"""The rows of a CSV or TSV file."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

from bert_hf.errors import InputError
from bert_hf.files.reading.files import MAX_CHARACTERS, format_suffix, read_lines
from bert_hf.files.reading.header import MAX_TITLE_ROWS
from bert_hf.files.reading.names import is_usual_name
from bert_hf.files.reading.shard import Row, batched

DELIMITERS = "\t;,|"


def delimited_rows(path: Path, encoding: str | None, keeps_line_ends: bool = False) -> Callable[[], Iterator[Row]]:
    """Every row, those above the header too, numbered by the line on which it starts."""
    csv.field_size_limit(MAX_CHARACTERS)
    first_batch = next(batched([line] for line in read_lines(path, encoding)), [])
    start = [line for [line] in first_batch]
    delimiter = _find_delimiter(start, "\t" if format_suffix(path) == ".tsv" else ",")
    plain_quotes = delimiter == "\t" and _quotes_are_text(read_lines(path, encoding))
    spaced = delimiter != "\t" and f"{delimiter} " in next((line for line in start if delimiter in line), "")

    def rows() -> Iterator[Row]:
        lines: Iterable[str] = (line + "\n" for line in read_lines(path, encoding, "" if keeps_line_ends else None))
        if keeps_line_ends:  # a lone \r ends a line too
            lines = chain.from_iterable(io.StringIO(line, newline="") for line in lines)
        reader = csv.reader(
            lines,
            delimiter=delimiter,
            quoting=csv.QUOTE_NONE if plain_quotes else csv.QUOTE_MINIMAL,
            skipinitialspace=spaced,
            strict=True,
        )
        number = 1
        try:
            for cells in reader:
                yield number, cells
                number = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{path}, row {number}: a quote is stray or never closed, or a cell has over {MAX_CHARACTERS:,} "
                f'characters ({error}). Put the whole cell in quotes, and write each quote inside it as "".'
            ) from error

    return rows


def _find_delimiter(lines: list[str], default: str) -> str:
    """The one that gives the most rows one width. Sniffers favour wide rows, and so fall for the commas of prose."""

    def agreement(delimiter: str) -> float:
        rows = csv.reader(
            lines,
            delimiter=delimiter,
            quoting=csv.QUOTE_NONE if delimiter == "\t" and _quotes_are_text(lines) else csv.QUOTE_MINIMAL,
            skipinitialspace=delimiter != "\t",
        )
        widths = Counter(len(cells) for cells in rows if cells)
        return max((count / widths.total() for width, count in widths.items() if width > 1), default=0)

    for line in lines[:MAX_TITLE_ROWS]:
        if declared := re.fullmatch(r'"?sep=([^"])"?', line):  # Excel's convention
            return declared[1]
        if delimiter := header_delimiter(line):
            return delimiter
    best = max(DELIMITERS, key=agreement)
    return best if agreement(best) >= 0.5 else default


def header_delimiter(line: str) -> str | None:
    """The delimiter of a line that is plainly a header, such as `id;text;label`."""
    return next((mark for mark in DELIMITERS if sum(map(is_usual_name, line[:1000].split(mark))) > 1), None)


def _quotes_are_text(lines: Iterable[str]) -> bool:
    """Whether a tab-separated file was written with no quoting, as GLUE's are, or as a spreadsheet quotes.

    The first line that tells the two apart may be anywhere, so this is not judged from a sample.
    """
    written: list[str] = []  # the lines of the row that was just parsed

    def remembered() -> Iterator[str]:
        for line in lines:
            written.append(line)
            yield line + "\n"

    tabs, has_bare_quote, has_escaped_quote = 0, False, False
    needlessly_quoted: set[int] = set()  # the columns with a cell in quotes that would do without them
    bare_prose: set[int] = set()  # the columns with a cell of several words and no quotes
    try:
        for cells in csv.reader(remembered(), delimiter="\t", strict=True):
            if len(written) > 1 or written[0].count("\t") > max(len(cells) - 1, 0):
                # Quotes enclose a tab or a line end. If each line is a whole row by itself, two strays have met.
                return tabs > 0 and all(line.count("\t") == tabs for line in written if line.strip())
            is_below_header = 0 < tabs == len(cells) - 1
            for column, (cell, spelling) in enumerate(zip(cells, written[0].split("\t"), strict=False)):
                if '"' in cell:
                    has_bare_quote |= cell.replace('"', '""') not in written[0]
                    has_escaped_quote |= cell != spelling
                elif cell != spelling and re.fullmatch(r"\w[^,;]*(?<! )", cell):  # Excel also quotes commas
                    needlessly_quoted.add(column)
                elif is_below_header and column not in bare_prose and " " in cell and cell == spelling:
                    bare_prose.add(column)
            tabs = max(tabs, len(cells) - 1)
            written.clear()
    except csv.Error:
        return True
    # A program that quotes does so for every text or only where it must. Any other quotes are the author's.
    return has_bare_quote or (bool(needlessly_quoted & bare_prose) and not has_escaped_quote)
