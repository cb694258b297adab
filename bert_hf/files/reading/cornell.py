"""The Cornell Movie-Dialogs corpus: one file of utterances, and one of the conversations that they make up."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from bert_hf.errors import InputError
from bert_hf.files.reading.cells import cell_text
from bert_hf.files.reading.files import read_lines

SEPARATOR = " +++$+++"
_PUBLISHED_ENCODING = "iso-8859-1"


def cornell_rows(
    lines: Path, conversations: Path, encoding: str | None, skipped: Counter[str]
) -> Iterator[tuple[str, bool, bool]]:
    """(text, starts a conversation, answers the row before) for each utterance that has text."""
    utterances = {fields[0]: cell_text(fields[4]) for _, fields in _records(lines, encoding, 5)}
    for number, fields in _records(conversations, encoding, 4):
        cited = re.findall(r"\w+", fields[3])
        if missing := [line for line in cited if line not in utterances]:
            raise InputError(
                f"{conversations}, line {number}: the conversation cites {missing[0]}, which is not in {lines}. "
                "Use both files whole, from the same copy of the corpus."
            )
        texts = [utterances[line] for line in cited]
        skipped["empty utterances"] += texts.count("")
        skipped["pairs with an empty utterance"] += sum(not (first and second) for first, second in pairwise(texts))
        spoken = [(text, bool(before)) for before, text in pairwise(["", *texts]) if text]
        for position, (text, follows) in enumerate(spoken):
            yield text, position == 0, follows


def _records(path: Path, encoding: str | None, width: int) -> Iterator[tuple[int, list[str]]]:
    try:
        lines = list(read_lines(path, encoding))
    except InputError:
        # The published encoding comes second, since it would also accept a copy saved as UTF-8, and garble it.
        lines = list(read_lines(path, encoding or _PUBLISHED_ENCODING))
    for number, line in enumerate(lines, 1):
        fields = [field.strip() for field in line.split(SEPARATOR, width - 1)]
        if len(fields) == width:
            yield number, fields
        elif line.strip():
            raise InputError(
                f"{path}, line {number}: expected {width} fields separated by{SEPARATOR}, found {len(fields)}. "
                "Mend the line, or fetch the corpus again."
            )
