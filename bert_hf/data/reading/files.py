"""Getting at the bytes, text and lines of a file."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa

from bert_hf.errors import InputError

MAX_CHARACTERS = 32_000_000  # in one line, cell or JSON record: ten times War and Peace
BLOCK_BYTES = 1 << 20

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


class EncodingError(InputError):
    """The bytes of a file are not text in the encoding that it was read with."""


def plain_name(path: Path) -> str:
    """The name in lower case, less any suffix of compression."""
    return (path.stem if path.suffix.lower() in COMPRESSIONS else path.name).lower()


def format_suffix(path: Path) -> str:
    """`.csv` for `Train.CSV.gz`."""
    return Path(plain_name(path)).suffix


@contextmanager
def reading(path: Path, *faults: type[Exception]) -> Iterator[None]:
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


def _byte_blocks(path: Path) -> Iterator[bytes]:
    decompress = COMPRESSIONS.get(path.suffix.lower())
    with reading(path), path.open("rb") as file:
        yield from iter(partial((decompress(file, "rb") if decompress else file).read, BLOCK_BYTES), b"")


def _start(path: Path, encoding: str | None) -> str:
    start = next(_byte_blocks(path), b"")[:8192]
    return start.decode(encoding or ("utf-16" if start[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8"), "replace")


def first_lines(path: Path, encoding: str | None) -> list[str]:
    """A few lines from the top, less the blank ones, from which to tell how the file is laid out."""
    return [line for line in re.split("[\r\n]", _start(path, encoding).removeprefix("\ufeff")) if line.strip()][:20]


def first_line(path: Path, encoding: str | None) -> str:
    return re.split("[\r\n]", _start(path, encoding).removeprefix("\ufeff")[:1000])[0]


def is_binary(path: Path, encoding: str | None) -> bool:
    return _is_binary(_start(path, encoding))


def _is_binary(start: str) -> bool:
    # A PDF may begin with pages of plain characters.
    return start.startswith("%PDF-") or len(_CONTROL_CHARACTER.findall(start)) > 2 + len(start) / 50


def text_blocks(path: Path, encoding: str | None) -> Iterator[str]:
    """The text of a file in pieces, with every line end as `\\n`."""
    blocks = _byte_blocks(path)
    first = next(blocks, b"")
    encoding = encoding or ("utf-16" if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8")
    if _is_binary(first[:8192].decode(encoding, "replace")):
        raise InputError(
            f"{path} is a binary file, not {encoding} text. Unpack it, or save it as text, CSV, JSON Lines, Parquet "
            "or .xlsx under a name that says so. If it is text, name its encoding with --encoding (such as utf-16-le)."
        )
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line = 1
    try:
        for block in chain([first], blocks, [b""]):
            text = decoder.decode(block, final=not block)
            line += text.count("\n")
            yield text
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].count(b"\n")
        raise EncodingError(
            f"{path}, line {line}: this is not {encoding} text. Name the file's encoding with --encoding "
            "(Excel on Western Windows saves cp1252), or save it as UTF-8."
        ) from error


def line_blocks(path: Path, encoding: str | None) -> Iterator[list[str]]:
    """The lines of a file in lists, without line ends or byte-order marks. U+0085 and U+2028 end no line."""
    count, unfinished = 0, ""
    for text in text_blocks(path, encoding):
        # Files that were joined with `cat` have a byte-order mark each.
        lines = (unfinished + text).removeprefix("\ufeff").replace("\n\ufeff", "\n").split("\n")
        if len(lines[0]) > MAX_CHARACTERS:
            raise too_long(path, count + 1)
        unfinished = lines.pop()
        count += len(lines)
        yield lines
    if unfinished:
        yield [unfinished]


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    return chain.from_iterable(line_blocks(path, encoding))


def too_long(path: Path, row: int) -> InputError:
    return InputError(f"{path}, row {row}: one line or cell has over {MAX_CHARACTERS:,} characters. Split it.")
