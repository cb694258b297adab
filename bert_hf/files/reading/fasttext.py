"""fastText's format: a text a line, with each of its labels as a word that begins with `__label__`."""

import re
from collections.abc import Iterator
from pathlib import Path

from bert_hf.files.reading.files import first_lines, read_lines
from bert_hf.files.reading.shard import Row, Shard

_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")


def is_fasttext(path: Path, encoding: str | None) -> bool:
    lines = first_lines(path, encoding)
    is_labelled = [_LABEL.search(line) is not None for line in lines]
    if 2 * sum(is_labelled) <= len(lines):
        return False
    return is_labelled[0] or "\t" not in lines[0]  # a table with such labels has a header above them


def fasttext_shard(path: Path, encoding: str | None, text_column: str, label_column: str) -> Shard:
    def rows() -> Iterator[Row]:
        for number, line in enumerate(read_lines(path, encoding), 1):
            labels = list(dict.fromkeys(_LABEL.findall(line)))
            # A list marks the task as multi-label, so a single label stands alone.
            cell = labels if len(labels) > 1 else next(iter(labels), None)
            yield number, (_LABEL.sub("", line).strip(), cell)

    return Shard(str(path), [text_column, label_column], rows)
