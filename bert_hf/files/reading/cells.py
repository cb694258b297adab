"""What one cell says, as a text or as labels."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any
from unicodedata import normalize

NUMBER = re.compile(r"[+-]?\d[\d.,]*(?:[eE][+-]?\d+)?")
_ITEM = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|-?\d++(?:\.\d*+)?""")
# A list as pandas or NumPy writes it into a cell. NumPy puts no commas, so Python would join its items into one.
_WRITTEN_LIST = re.compile(rf"\[\s*(?:(?:{_ITEM.pattern})[\s,]*+)*+\]")
# A spreadsheet takes whatever starts so for a formula, unless it is a number.
_FORMULA = re.compile(rf"\s*+(?!{NUMBER.pattern}%?\s*$)[-+=@]\s*\S")
_SURROGATE = re.compile("[\ud800-\udfff]")


def _spelling(cell: Any) -> str:
    if isinstance(cell, str):
        return normalize("NFC", cell)
    if cell is None or cell != cell:  # NaN is how pandas leaves a cell empty
        return ""
    return str(cell).lower() if isinstance(cell, bool) else str(cell)


def cell_text(cell: Any) -> str:
    """The text that a model is given for a cell: composed (NFC), without spaces round it, "" for none."""
    return _spelling(cell).strip()


def cell_list(cell: Any) -> list[Any] | None:
    """The items of a cell that holds a list."""
    if isinstance(cell, str) and (text := cell.strip()).startswith("["):
        with suppress(ValueError, RecursionError):  # numbers stay as they were written
            return without_surrogates(json.loads(text, parse_int=str, parse_float=str))
        with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
            if _WRITTEN_LIST.fullmatch(text):
                items = [ast.literal_eval(item) if item[0] in "'\"" else item for item in _ITEM.findall(text)]
                return without_surrogates(items)
    return cell if isinstance(cell, list) else None


def label_spellings(cells: list[Any]) -> list[str]:
    """Labels as they were written, spaces included, less the blank ones."""
    return [spelling for spelling in map(_spelling, cells) if spelling.strip()]


def guarded(text: str) -> str:
    """A formula that has apostrophes already gets one more, so that `unguarded` gives back every text exactly."""
    return f"'{text}" if _FORMULA.match(text.lstrip("'")) else text


def unguarded(cell: Any) -> Any:
    is_guarded = isinstance(cell, str) and cell.startswith("'") and _FORMULA.match(cell.lstrip("'"))
    return cell[1:] if is_guarded else cell


def is_minus_one(cell: Any) -> bool:
    return re.fullmatch(r"-1([.,]0+)?", cell_text(cell)) is not None


def without_surrogates(value: Any) -> Any:
    """Half an emoji, left where a post was cut short, is valid JSON but cannot be stored: it becomes U+FFFD."""
    if isinstance(value, dict):
        return {without_surrogates(key): without_surrogates(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_surrogates(item) for item in value]
    return _SURROGATE.sub("\ufffd", value) if isinstance(value, str) else value


def plain_cell(cell: Any) -> Any:
    """A value from memory as one of Python's own, with None for each of pandas' kinds of missing value."""
    if hasattr(cell, "tolist"):  # NumPy's arrays and scalars
        cell = cell.tolist()
    if isinstance(cell, set | frozenset):
        cell = sorted(cell, key=str)  # a set's own order differs between processes
    if isinstance(cell, list | tuple):
        return list(map(plain_cell, cell))
    is_missing = type(cell).__name__ in ("NAType", "NaTType") or isinstance(cell, float) and cell != cell
    return None if is_missing else without_surrogates(cell)
