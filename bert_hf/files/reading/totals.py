"""The rows of totals that spreadsheets put among or below the data."""

import re
from collections.abc import Sequence
from typing import Any

from bert_hf.files.reading.cells import NUMBER, cell_text

_TOTAL = re.compile(
    r"((grand |sub[- ]?)?total(s|e|t)?|totaal|sum(me|a)?|gesamt(summe)?|average|mean|count"
    r"|итого|всего|合計|合计|总计) ?:?",
    re.IGNORECASE,
)


def reads_as_totals(cells: Sequence[Any]) -> bool:
    """Whether a row is a word such as `Total`, with nothing but numbers beside it."""
    words = [text for text in map(cell_text, cells) if text and not NUMBER.fullmatch(text)]
    return len(words) == 1 and _TOTAL.fullmatch(words[0]) is not None
