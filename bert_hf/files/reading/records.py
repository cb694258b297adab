"""The rows of a JSON array or a JSON Lines file."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bert_hf.errors import InputError
from bert_hf.files.reading.cells import without_surrogates
from bert_hf.files.reading.files import MAX_CHARACTERS, text_blocks, too_long
from bert_hf.files.reading.shard import Shard

_GAP = re.compile(r"[\s,\ufeff]*")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


class _WrittenFloat(float):
    """A number that remembers its spelling, so that the labels 1.1 and 1.10 stay two."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling


def json_shard(path: Path, encoding: str | None) -> Shard:
    # Any record may bring a new key, so the columns take a pass of their own.
    columns = list({key: None for _, record in _records(path, encoding) for key in record})
    return Shard(
        str(path),
        columns,
        lambda: ((number, [record.get(key) for key in columns]) for number, record in _records(path, encoding)),
    )


def _records(path: Path, encoding: str | None) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each record with its line, or in an array with its position. Only a block or so is in memory at a time."""
    decoder = json.JSONDecoder(parse_float=_WrittenFloat, strict=False)
    blocks = text_blocks(path, encoding)
    text, start, line, count = "", 0, 1, 0  # `line` is that of text[start]
    in_array = array_closed = False

    def invalid(line: int, cause: str) -> InputError:
        return InputError(f"{path}, line {line}: {cause}. Write one JSON object a line, or one array of objects.")

    while True:
        end = _GAP.match(text, start).end()  # type: ignore[union-attr]
        line += text.count("\n", start, end)
        start = end
        first = text[start : start + 1]
        if first and array_closed:
            raise invalid(line, "there is more after the end of the array")
        if first == "[" and not in_array and not count:
            in_array, start = True, start + 1
            continue
        if first == "]" and in_array:
            in_array, array_closed, start = False, True, start + 1
            continue
        try:
            record, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:  # so far, it may only be cut off by the end of the block
            is_long = len(text) - start > MAX_CHARACTERS
            if not is_long and (block := next(blocks, None)) is not None:
                text, start = text[start:] + block, 0
                continue
            if is_long and (error.msg.startswith("Unterminated") or error.pos > MAX_CHARACTERS - 100):
                raise too_long(path, count + 1 if in_array else line) from error
            if first or in_array:
                raise invalid(line, f"this is not valid JSON ({error.msg if first else 'no closing ]'})") from error
            return
        except (RecursionError, ValueError) as error:
            raise invalid(line, f"this record cannot be read ({error})") from error
        if isinstance(record, str):
            record = {"text": record}
        if not isinstance(record, dict):
            raise invalid(line, "this is not a JSON object")
        if _SURROGATE_ESCAPE.search(text, start, end):
            record = without_surrogates(record)
        count += 1
        yield count if in_array else line, record
        line += text.count("\n", start, end)
        start = end
