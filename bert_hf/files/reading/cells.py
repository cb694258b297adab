"""What one cell says, as a text or as labels."""

import re
from typing import Any
from unicodedata import normalize

NUMBER = re.compile(r"[+-]?\d[\d.,]*(?:[eE][+-]?\d+)?")
_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|(-?\d++(?:\.\d++)?)""")
# A list as pandas, NumPy or JSON writes it into a cell of a CSV file.
_WRITTEN_LIST = re.compile(rf"\s*\[\s*(?:(?:{_ITEM.pattern})[\s,]*+)*+\]\s*")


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
    if isinstance(cell, str) and "[" in cell and _WRITTEN_LIST.fullmatch(cell):
        return ["".join(groups) for groups in _ITEM.findall(cell)]
    return cell if isinstance(cell, list) else None


def label_spellings(cells: list[Any]) -> list[str]:
    """Labels as they were written, spaces included, less the blank ones."""
    return [spelling for spelling in map(_spelling, cells) if spelling.strip()]
