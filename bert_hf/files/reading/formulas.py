"""Cells that a spreadsheet would run when it opens a CSV file, and the apostrophe that keeps it from doing so."""

import re
from typing import Any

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


def guarded(text: str) -> str:
    """A formula that has apostrophes already gets one more, so that `unguarded` gives back every text exactly."""
    return f"'{text}" if _FORMULA.match(text.lstrip("'")) else text


def unguarded(cell: Any) -> Any:
    is_guarded = isinstance(cell, str) and cell.startswith("'") and _FORMULA.match(cell.lstrip("'"))
    return cell[1:] if is_guarded else cell
