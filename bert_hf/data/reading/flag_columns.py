"""Labels given as a column each, with 1 in the rows to which the label applies and 0 in the others."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from bert_hf.data.reading.cells import cell_text
from bert_hf.data.reading.withheld import is_minus_one
from bert_hf.errors import InputError

_YES, _NO = {"1", "1.0", "1,0", "true", "yes"}, {"0", "0.0", "0,0", "false", "no"}


def are_flags(cells: Sequence[Any]) -> bool:
    """-1 may stand among them, in the rows whose labels are withheld."""
    spellings = {cell_text(cell).lower() for cell in cells} - {"", "-1"}
    return bool(spellings) and spellings <= _YES | _NO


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
    """The labels that apply to a row, or None if the row was left unlabelled."""
    flags = [cell_text(cell).lower() for cell in cells]
    if not any(flags) or all(map(is_minus_one, flags)):
        return None
    for column, flag in zip(columns, flags, strict=True):
        if flag not in _YES and flag not in _NO:
            raise InputError(
                f"{place}: the label column {column!r} has {repr(flag) if flag else 'an empty cell'}. Where each label "
                "has a column, write 0 or 1 in every cell. To read one column alone, name it with --label_column_name."
            )
    return [column for column, flag in zip(columns, flags, strict=True) if flag in _YES]
