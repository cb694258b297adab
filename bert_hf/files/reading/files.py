"""Getting at the bytes, text and lines of a file."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa

from bert_hf.errors import InputError

MAX_CHARACTERS = 32_000_000  # in one line, cell or JSON record: ten times War and Peace
BLOCK_SIZE = 1 << 20  # the bytes, or characters, that are read at a time
_START_CHARACTERS = 8192

# Each wraps an open binary file, given "rb" or "wb".
COMPRESSIONS: dict[str, Callable[..., Any]] = {
    ".gz": lambda file, mode: gzip.GzipFile("", mode, fileobj=file),
    ".bz2": bz2.BZ2File,
    ".xz": lzma.LZMAFile,
    ".zst": lambda file, mode: (pa.CompressedInputStream if mode == "rb" else pa.CompressedOutputStream)(file, "zstd"),
}
DELIMITED_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
PARQUET_SUFFIXES = (".parquet", ".pq")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
TABLE_SUFFIXES = DELIMITED_SUFFIXES + JSON_SUFFIXES + PARQUET_SUFFIXES + WORKBOOK_SUFFIXES
TEXT_SUFFIXES = (".txt", ".text", ".md")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1a]")


def plain_name(path: Path) -> str:
    """The name in lower case, less any suffix of compression."""
    return (path.stem if path.suffix.lower() in COMPRESSIONS else path.name).lower()


def format_suffix(path: Path) -> str:
    """`.csv` for `Train.CSV.gz`."""
    return Path(plain_name(path)).suffix


@contextmanager
def reporting_read_errors(path: Path, *faults: type[Exception]) -> Iterator[None]:
    """Reports a file that is locked or damaged as a mistake in the input."""
    faults = (OSError, EOFError, lzma.LZMAError, zlib.error, *faults)
    try:
        yield
    except InputError:
        raise
    except faults as error:
        raise InputError(
            f"{path} cannot be read ({error}). Check that it is whole, readable, and in the format that its name says."
        ) from error


@contextmanager
def _open_text(path: Path, encoding: str | None, newline: str | None = None) -> Iterator[io.TextIOWrapper]:
    """`newline` is that of `open`. A byte that is no text becomes a surrogate, by which its line is found."""
    decompress = COMPRESSIONS.get(path.suffix.lower())
    with reporting_read_errors(path), path.open("rb") as file:
        stream = io.BufferedReader(decompress(file, "rb")) if decompress else file
        declared = json.detect_encoding(stream.peek(3)[:3])  # given three bytes, it reads only a byte-order mark
        with io.TextIOWrapper(stream, encoding or declared, errors="surrogateescape", newline=newline) as text:
            try:
                yield text
            except UnicodeError as error:  # UTF-16 and its like have faults that no surrogate stands for
                raise _wrong_encoding(str(path), encoding) from error


def _start(path: Path, encoding: str | None) -> str:
    with _open_text(path, encoding) as text:
        return text.read(_START_CHARACTERS).removeprefix("\ufeff")


def first_line(path: Path, encoding: str | None) -> str:
    return _start(path, encoding).partition("\n")[0][:1000]


def first_lines(path: Path, encoding: str | None) -> list[str]:
    """A few lines from the top, less the blank ones, from which to tell how the file is laid out."""
    return [line for line in _start(path, encoding).split("\n") if line.strip()][:20]


def is_binary(path: Path, encoding: str | None) -> bool:
    start = _start(path, encoding)
    # A PDF may begin with pages of plain characters.
    return start.startswith("%PDF-") or len(_CONTROL_CHARACTER.findall(start)) > 2 + len(start) / 50


def text_blocks(path: Path, encoding: str | None, newline: str | None = None) -> Iterator[str]:
    """The text of a file in pieces."""
    if is_binary(path, encoding):
        raise InputError(
            f"{path} is a binary file, not {encoding or 'utf-8'} text. Unpack it, or save it as text, CSV, JSON Lines, "
            "Parquet or .xlsx under a name that says so. If it is text, name its encoding with --encoding (such as "
            "utf-16-le)."
        )
    line = 1
    with _open_text(path, encoding, newline) as text:
        while block := text.read(BLOCK_SIZE):
            try:
                block.encode()  # the fastest way to find a surrogate
            except UnicodeEncodeError as error:
                line += block.count("\n", 0, error.start)
                raise _wrong_encoding(f"{path}, line {line}", encoding) from None
            line += block.count("\n")
            yield block


def _wrong_encoding(place: str, encoding: str | None) -> InputError:
    return InputError(
        f"{place}: this is not {encoding or 'utf-8'} text. Save the file as UTF-8, or name its encoding with "
        "--encoding: Excel on Western Windows saves CSV as cp1252."
    )


def line_blocks(path: Path, encoding: str | None, newline: str | None = None) -> Iterator[list[str]]:
    """The lines of a file in lists, without line ends or byte-order marks. U+0085 and U+2028 end no line."""
    count, unfinished = 0, ""
    for text in text_blocks(path, encoding, newline):
        # Files that were joined with `cat` have a byte-order mark each.
        lines = (unfinished + text).removeprefix("\ufeff").replace("\n\ufeff", "\n").split("\n")
        if len(lines[0]) > MAX_CHARACTERS:
            raise too_long(path, count + 1)
        unfinished = lines.pop()
        count += len(lines)
        yield lines
    if unfinished:
        yield [unfinished]


def read_lines(path: Path, encoding: str | None, newline: str | None = None) -> Iterator[str]:
    return chain.from_iterable(line_blocks(path, encoding, newline))


def too_long(path: Path, row: int) -> InputError:
    return InputError(f"{path}, row {row}: one line or cell has over {MAX_CHARACTERS:,} characters. Split it.")
