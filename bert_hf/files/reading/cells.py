"""What one cell says, as a text or as labels."""

import re
from typing import Any
from unicodedata import normalize

NUMBER = re.compile(r"[+-]?\d[\d.,]*(?:[eE][+-]?\d+)?")
_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|(-?\d++(?:\.\d++)?)""")
# A list as pandas, NumPy or JSON writes it into a cell of a CSV file.
_WRITTEN_LIST = re.compile(rf"\s*\[\s*(?:(?:{_ITEM.pattern})[\s,]*+)*+\]\s*")
_REFERENCE = r"\$?[A-Za-z]{1,3}\$?\d++"
_OPERAND = rf"""[-+(\s]*+(?:\d[\d.,]*+(?:[eE][-+]?\d++)?+%?|{_REFERENCE}|"[^"]*+")[)\s]*+"""
# After +, - or @ a spreadsheet expects a formula, but a number, a mention or a phrase gives it nothing to run.
_FORMULA = re.compile(
    rf"""\s*+(?:
        =\s*\S
      | (?=[-+@])(?:
            .*?\w\(                                     # a call: @SUM(A1)
          | .*?[-+@*/&^=<>(]\s*+[\w.]++\s++\(           # the same, with a space before the bracket
          | [^|]*+\|.*!                                 # another program: -cmd|' /C calc'!A0
          | .*?[\w']!{_REFERENCE}                       # another sheet or file
          | [-+]{_REFERENCE}\s*$                        # another cell
          | {_OPERAND}(?:[-+*/^&:=<>]{_OPERAND})++$     # arithmetic: -2+3
        )
    )""",
    re.VERBOSE | re.DOTALL,
)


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


def guarded(text: str) -> str:
    """A formula that has apostrophes already gets one more, so that `unguarded` gives back every text exactly."""
    return f"'{text}" if _FORMULA.match(text.lstrip("'")) else text


def unguarded(cell: Any) -> Any:
    is_guarded = isinstance(cell, str) and cell.startswith("'") and _FORMULA.match(cell.lstrip("'"))
    return cell[1:] if is_guarded else cell


def is_minus_one(cell: Any) -> bool:
    return re.fullmatch(r"-1([.,]0+)?", cell_text(cell)) is not None
