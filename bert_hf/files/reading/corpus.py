"""Texts for pretraining, grouped into documents."""

import random
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import pyarrow as pa

from bert_hf.errors import InputError
from bert_hf.files.reading.cache import Reader, cached_rows
from bert_hf.files.reading.cells import cell_text
from bert_hf.files.reading.columns import find_text_columns
from bert_hf.files.reading.files import first_line, line_blocks, read_lines
from bert_hf.files.reading.finding import CORNELL_FILES, cornell_copies
from bert_hf.files.reading.shard import Shard, column_batches
from bert_hf.files.reading.source import Source
from bert_hf.files.reading.tables import Table, is_plain_text, open_shard

_FIELDS = ("text", "starts", "follows")  # `starts` marks the first row of a document
SEPARATOR = " +++$+++"
_PUBLISHED_ENCODING = "iso-8859-1"
_FEWEST_SHARDS = 16  # that are read from, since a shard often holds one site, one year or one language


@dataclass(frozen=True)
class Corpus:
    """`dataset` has `text`, `document` (counted from 0) and `follows` (this row and the one before are a pair)."""

    dataset: Any
    fingerprint: str
    skipped: dict[str, int]


def read_corpus(source: Source, text_column: str | None = None) -> Corpus:
    return Corpus(**cached_rows(source, ["corpus", text_column], lambda: CorpusReader(source, text_column)))


class CorpusReader(Reader):
    """Streams the rows of a corpus, once."""

    schema = pa.schema({"text": pa.string(), "document": pa.int64(), "follows": pa.bool_()})

    def __init__(self, source: Source, text_column: str | None) -> None:
        super().__init__(source)
        self.names = [text_column] if text_column else []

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
                yield from column_batches(
                    _FIELDS, cornell_rows(origin, cornell[origin], self.source.encoding, self.skipped)
                )
            elif origin in cornell.values():
                continue
            elif isinstance(origin, Path) and is_plain_text(self.source, origin):
                yield from _text_batches(origin, self.source.encoding)
            else:
                yield from column_batches(_FIELDS, self._cell_rows(origin))

    def _cell_rows(self, origin: Path | Source) -> Iterator[tuple[str, bool, bool]]:
        shard = open_shard(self.source, origin, self.names)
        return self._rows_of(shard, self._text_column(shard))

    def _text_column(self, shard: Shard) -> str:
        return find_text_columns(Table([shard]), self.names, count=1)[0]

    def _rows_of(self, shard: Shard, column: str) -> Iterator[tuple[str, bool, bool]]:
        position = shard.columns.index(column)
        for _, cells in shard.data_rows(self.skipped):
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
    previous_text = ""
    for lines in line_blocks(path, encoding):
        texts, follows = [], []
        for text in map(cell_text, lines):
            if text:
                texts.append(text)
                follows.append(has_documents and previous_text != "")
            previous_text = text
        yield {"text": texts, "starts": [not is_pair for is_pair in follows], "follows": follows}


def _has_blank_line_between_texts(path: Path, encoding: str | None) -> bool:
    has_text = has_blank_after_text = False
    for line in read_lines(path, encoding):
        if not line.strip():
            has_blank_after_text = has_text
        elif has_blank_after_text:
            return True
        else:
            has_text = True
    return False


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


def stream_corpus(source: Source, text_column: str | None, characters: int, seed: int) -> Corpus:
    """About that many characters, from the starts of shards that the seed chooses. Only they are downloaded."""
    options = ["stream", text_column, characters, seed]
    return Corpus(**cached_rows(source, options, lambda: _StreamReader(source, text_column, characters, seed)))


class _StreamReader(CorpusReader):
    def __init__(self, source: Source, text_column: str | None, characters: int, seed: int) -> None:
        super().__init__(source, text_column)
        self.characters, self.seed = characters, seed

    def _cell_rows(self, origin: Path | Source) -> Iterator[tuple[str, bool, bool]]:
        stream, left = self.source.dataset(origin), self.characters
        order = random.Random(self.seed).sample(range(stream.num_shards), stream.num_shards)
        columns = list(stream.column_names or next(iter(stream), ()))

        def shard_at(index: int) -> Shard:
            part = stream.shard(stream.num_shards, index)
            cells = lambda: ([row.get(column) for column in columns] for row in part)  # noqa: E731
            return Shard(str(self.source), columns, lambda: enumerate(cells(), 1))

        try:
            column = self._text_column(shard_at(order[0]))
            for turn, index in enumerate(order):
                # Each takes an equal part of what is left, so later ones make up for a short one.
                left_after = left - left / max(1, min(_FEWEST_SHARDS, len(order)) - turn)
                for row in self._rows_of(shard_at(index), column):
                    yield row
                    left -= len(row[0])
                    if left <= left_after:
                        break
                if left <= 0:
                    return
        except OSError as error:
            raise InputError(f"Streaming {self.source} broke off: {error}. Check the connection.") from error
