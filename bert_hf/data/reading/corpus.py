"""Texts for pretraining, grouped into documents."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, dropwhile
from pathlib import Path
from typing import Any

import pyarrow as pa

from bert_hf.data.reading.cache import cached
from bert_hf.data.reading.cells import cell_text
from bert_hf.data.reading.columns import find_text_columns
from bert_hf.data.reading.cornell import SEPARATOR, cornell_rows
from bert_hf.data.reading.files import first_line, line_blocks, read_lines
from bert_hf.data.reading.finding import CORNELL_FILES, cornell_copies
from bert_hf.data.reading.part import by_column
from bert_hf.data.reading.source import Source
from bert_hf.data.reading.tables import Table, is_plain_text, open_part
from bert_hf.errors import InputError

_FIELDS = ("text", "starts", "follows")  # `starts` marks the first row of a document


@dataclass(frozen=True)
class Corpus:
    """`dataset` has `text`, `document` (counted from 0) and `follows` (this row and the one before are a pair)."""

    dataset: Any
    fingerprint: str
    skipped: dict[str, int]


def read_corpus(source: Source, text_column: str | None = None) -> Corpus:
    return Corpus(**cached(source, ["corpus", text_column], lambda: CorpusReader(source, text_column)))


class CorpusReader:
    """Streams the rows of a corpus, once."""

    schema = pa.schema({"text": pa.string(), "document": pa.int64(), "follows": pa.bool_()})

    def __init__(self, source: Source, text_column: str | None) -> None:
        self.source = source
        self.names = [text_column] if text_column else []
        self.skipped = Counter(source.found.skipped)

    def details(self) -> dict[str, Any]:
        return {"skipped": dict(+self.skipped)}

    def batches(self) -> Iterator[dict[str, list[Any]]]:
        document = -1
        for batch in self._marked_batches():
            if batch["text"]:
                documents = list(accumulate(batch["starts"], initial=document))[1:]
                document = documents[-1]
                yield {"text": batch["text"], "document": documents, "follows": batch["follows"]}
        if document < 0:
            raise InputError(f"{self.source} is empty: no row has any text. Check the path, and that it is whole.")

    def _marked_batches(self) -> Iterator[dict[str, list[Any]]]:
        cornell = dict(cornell_copies(self.source.paths()))
        for origin in self.source.origins():
            if isinstance(origin, Path) and origin in cornell:
                yield from by_column(_FIELDS, cornell_rows(origin, cornell[origin], self.source.encoding, self.skipped))
            elif origin in cornell.values():
                continue
            elif isinstance(origin, Path) and is_plain_text(self.source, origin):
                yield from _text_batches(origin, self.source.encoding)
            else:
                yield from by_column(_FIELDS, self._cell_rows(origin))

    def _cell_rows(self, origin: Path | Source) -> Iterator[tuple[str, bool, bool]]:
        part = open_part(self.source, origin, self.names)
        [column] = find_text_columns(Table([part]), self.names, count=1)
        position = part.columns.index(column)
        for _, cells in part.data_rows(self.skipped):
            if text := cell_text(cells[position]):
                yield text, True, False
            else:
                self.skipped["rows with no text"] += 1


def _text_batches(path: Path, encoding: str | None) -> Iterator[dict[str, list[Any]]]:
    """Works on a block of lines at a time: a corpus may have hundreds of millions."""
    if SEPARATOR in first_line(path, encoding):
        raise InputError(
            f"{path} is one file of the Cornell corpus. Give the folder with {' and '.join(CORNELL_FILES)}."
        )
    has_documents = _has_blank_line_between_texts(path, encoding)
    before = ""
    for lines in filter(None, line_blocks(path, encoding)):
        texts = list(map(cell_text, lines))
        follows = [has_documents and bool(one) for one, text in zip([before, *texts], texts, strict=False) if text]
        before = texts[-1]
        yield {"text": list(filter(None, texts)), "starts": [not one for one in follows], "follows": follows}


def _has_blank_line_between_texts(path: Path, encoding: str | None) -> bool:
    texts = dropwhile(lambda text: not text, map(str.strip, read_lines(path, encoding)))
    return not all(texts) and any(texts)  # `all` stops at the first blank line, and `any` goes on from there
