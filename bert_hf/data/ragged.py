"""Rows of different lengths, held as one flat array and their lengths."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa

IGNORED = -100


@dataclass
class Samples:
    """A batch before packing. The token arrays are flat, [sum(lengths)]."""

    input_ids: np.ndarray
    lengths: np.ndarray
    first_lengths: np.ndarray | None = None  # for pairs: how many tokens of each sample have segment 0
    targets: np.ndarray | None = None  # for MLM: the token to predict, or IGNORED
    labels: np.ndarray | None = None  # a classifier's, one a sample
    next_sentence_labels: np.ndarray | None = None
    continues: np.ndarray | None = None  # where it is known: whether each token carries on the word before it
    window: int | None = None  # a longer sample is packed as several windows of at most this many tokens
    whole: "Samples | None" = None  # for a word path: the same samples before any cut


def starts_of(lengths: np.ndarray) -> np.ndarray:
    return lengths.cumsum() - lengths


def positions_in(lengths: np.ndarray) -> np.ndarray:
    """Each token's position in its own row: lengths [2, 3] give [0, 1, 0, 1, 2]."""
    return np.arange(lengths.sum()) - starts_of(lengths).repeat(lengths)


def flatten(rows: Sequence[list]) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    return np.fromiter(chain.from_iterable(rows), np.int32, lengths.sum()), lengths


def padded(samples: Samples, width: int) -> np.ndarray:
    """[samples, width]: each sample's first token ids, and then -1."""
    grid = np.full((len(samples.lengths), width), -1)
    grid[np.arange(width) < samples.lengths[:, None]] = samples.input_ids[positions_in(samples.lengths) < width]
    return grid


def to_arrow(values: np.ndarray, lengths: np.ndarray) -> pa.ListArray:
    return pa.ListArray.from_arrays(np.append(0, lengths.cumsum()).astype(np.int32), values.astype(np.int32))


class RaggedColumn:
    """Quick random access to a memory-mapped Arrow list column; `Dataset.__getitem__` could not feed a GPU."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        self.column = column
        chunks = [chunk for chunk in column.chunks if len(chunk)]
        self._values = [chunk.flatten().to_numpy(zero_copy_only=False) for chunk in chunks]
        self._first_rows = starts_of(np.array([len(chunk) for chunk in chunks], np.int64))
        lengths = [chunk.value_lengths().to_numpy() for chunk in chunks] or [np.zeros(0, np.int32)]
        self.lengths = np.concatenate(lengths)
        self._starts = np.concatenate([starts_of(part).astype(np.int32) for part in lengths])

    def __len__(self) -> int:
        return len(self.lengths)

    def rows(self, rows: np.ndarray, lengths: np.ndarray | None = None) -> list[np.ndarray]:
        """Views of the given rows, or of the first `lengths` values of each."""
        chunks = self._first_rows.searchsorted(rows, "right") - 1
        starts = self._starts[rows]
        ends = starts + (self.lengths[rows] if lengths is None else lengths)
        spans = zip(chunks.tolist(), starts.tolist(), ends.tolist(), strict=True)
        return [self._values[chunk][start:end] for chunk, start, end in spans]

    def take(self, rows: np.ndarray) -> np.ndarray:
        return np.concatenate(self.rows(rows))

    def chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The flat values and the lengths of all rows, a chunk at a time."""
        ends = [*self._first_rows[1:], len(self)]
        for values, first, end in zip(self._values, self._first_rows, ends, strict=False):
            yield values, self.lengths[first:end]

    def scan(self, chosen: np.ndarray) -> Iterator[np.ndarray]:
        """The values of the rows where `chosen` is true, a chunk at a time."""
        for first, (values, lengths) in zip(self._first_rows, self.chunks(), strict=True):
            yield values[chosen[first : first + len(lengths)].repeat(lengths)]

    def count(self, value: int) -> np.ndarray:
        """How often `value` occurs in each row."""
        counts = (
            np.append(0, (values == value).cumsum())[np.append(0, sizes.cumsum())] for values, sizes in self.chunks()
        )
        return np.concatenate([np.diff(so_far) for so_far in counts])
