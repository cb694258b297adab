"""A part of a Hub data set that is too large to download, as a corpus."""

import random
from collections.abc import Iterator
from pathlib import Path

from bert_hf.errors import InputError
from bert_hf.files.reading.cache import cached_rows
from bert_hf.files.reading.corpus import Corpus, CorpusReader
from bert_hf.files.reading.shard import Shard
from bert_hf.files.reading.source import Source

_FEWEST_SHARDS = 16  # that are read from, since a shard often holds one site, one year or one language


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
