"""Labels given as a column each, with 1 in the rows to which the label applies and 0 in the others."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from bert_hf.errors import InputError
from bert_hf.files.reading.cells import cell_text

_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


def are_flags(cells: Sequence[Any]) -> bool:
    """Among many flags one other cell is let through, such as a total, so that its row can be named later."""
    values = [_value(cell) for cell in cells if cell_text(cell)]
    others = sum(value not in (0, 1, -1) for value in values)
    return (0 in values or 1 in values) and others <= (1 if len(values) >= 10 else 0)


def _value(cell: Any) -> float | None:
    text = cell_text(cell).lower()
    try:
        return _WORDS[text] if text in _WORDS else float(text.replace(",", "."))
    except ValueError:
        return None


def joined_names(columns: list[str]) -> str:
    """Several columns as the one string that --label_column_name takes, and that a model's config keeps."""
    if len(columns) > 1 and any("," in column for column in columns):
        return json.dumps(columns, ensure_ascii=False)
    return ",".join(columns)


def split_names(joined: str) -> list[str]:
    if joined.startswith('["'):
        with suppress(ValueError):
            return list(map(str, json.loads(joined)))
    return list(dict.fromkeys(name.strip() for name in joined.split(",")))


def flagged_labels(columns: list[str], cells: Sequence[Any], place: str) -> list[str] | None:
    """The labels that apply to a row, or None if the row was left empty, or is withheld with -1 in every column."""
    values = list(map(_value, cells))
    if not any(map(cell_text, cells)) or all(value == -1 for value in values):
        return None
    for column, cell, value in zip(columns, cells, values, strict=True):
        if value not in (0, 1):
            found = repr(cell_text(cell)) if cell_text(cell) else "an empty cell"
            raise InputError(
                f"{place}: the label column {column!r} has {found}. Where each label has a column, write 0 or 1 in "
                "every cell, or delete the row. To read one column alone, name it with --label_column_name."
            )
    return [column for column, value in zip(columns, values, strict=True) if value == 1]
