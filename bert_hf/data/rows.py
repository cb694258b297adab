"""Tokenized rows in the form that the collators read: a whole batch at once, with no Python object for a token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pyarrow as pa
import xxhash

from bert_hf.data.ragged import IGNORED, RaggedColumn, Samples, positions_in, starts_of, to_arrow
from bert_hf.data.randomness import draw_replies
from bert_hf.errors import InputError
from bert_hf.model import BertHFConfig
from bert_hf.model.truncation import fit_pair, is_kept

_LABEL_COLUMNS = ("labels", "label", "label_ids")
_COLUMNS = ("input_ids", "attention_mask", "token_type_ids", "next_sentence_label", *_LABEL_COLUMNS)


@runtime_checkable
class Rows(Protocol):
    lengths: np.ndarray
    longest: int  # that a sample can be, also with another second text
    numbers: np.ndarray  # a row's random draws follow its number, which stays the same in any subset

    def __len__(self) -> int: ...

    def take(self, indices: np.ndarray) -> Samples: ...

    def take_pairs(self, indices: np.ndarray, keys: np.ndarray) -> Samples:
        """For NSP: by each row's random key, half of the pairs get another row's second text."""


@dataclass
class TokenizedRows:
    """Rows that a tokenizer has framed. Each column has an entry for every row; `numbers` says which rows count."""

    input_ids: RaggedColumn
    numbers: np.ndarray
    separator: int | None = None  # the id of [SEP]
    first_lengths: np.ndarray | None = None  # for pairs: the tokens of segment 0
    labels: np.ndarray | None = None
    targets: RaggedColumn | None = None  # a label for each token, or IGNORED
    next_sentence_labels: np.ndarray | None = None
    reader: BertHFConfig | None = None  # of a model that shortens its own input: each batch is cut by its rule

    def __post_init__(self) -> None:
        whole = self.input_ids.lengths[self.numbers]
        self.lengths = whole.clip(max=self.reader.longest_input) if self.reader else whole
        self.longest = int(self.lengths.max(initial=0))
        self.cut = int((whole > self.lengths).sum())  # how many rows are longer than their model reads

    @classmethod
    def of(cls, data: Any, separator: int | None = None) -> "TokenizedRows":
        """From a `datasets.Dataset`, an Arrow table, a dict of columns, or a sequence of rows that are dicts."""
        table = _as_table(data)
        if "attention_mask" in table.column_names:
            table = _without_padding(table)
        input_ids = RaggedColumn(table["input_ids"])
        if not input_ids.lengths.all():
            raise InputError(f"Row {input_ids.lengths.argmin()} has no tokens. Tokenize with the special tokens.")
        rows = cls(input_ids, np.arange(len(table)), separator)
        if "token_type_ids" in table.column_names:
            rows.first_lengths = RaggedColumn(table["token_type_ids"]).count(0)
        if "next_sentence_label" in table.column_names:
            rows.next_sentence_labels = table["next_sentence_label"].to_numpy().astype(np.int64)
        if name := next((name for name in _LABEL_COLUMNS if name in table.column_names), None):
            if _has_a_label_a_token(table[name], input_ids.lengths):
                rows.targets = RaggedColumn(table[name])
            else:
                rows.labels = _labels(table[name], name)
        return rows

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, indices: np.ndarray) -> Samples:
        rows = self.numbers[indices]
        columns = {name: getattr(self, name) for name in ("first_lengths", "labels", "next_sentence_labels")}
        samples = Samples(
            self.input_ids.take(rows),
            self.input_ids.lengths[rows],
            targets=None if self.targets is None else self.targets.take(rows),
            **{name: values[rows] for name, values in columns.items() if values is not None},
        )
        return _as_read_by(self.reader, samples) if self.reader else samples

    def take_pairs(self, indices: np.ndarray, keys: np.ndarray) -> Samples:
        everyone = np.arange(len(self))
        replies, labels = draw_replies(self._second_texts, everyone, indices, everyone, keys)
        firsts = [self._halves(row)[0] for row in self.input_ids.rows(self.numbers[indices])]
        seconds = [self._halves(row)[1] for row in self.input_ids.rows(self.numbers[replies])]
        # Each half ends with a separator, which stays however much of its text is cut.
        first_sizes, second_sizes = (np.array([len(half) - 1 for half in halves]) for halves in (firsts, seconds))
        first_sizes, second_sizes = fit_pair(first_sizes, second_sizes, self.longest - 2)
        parts = [
            part
            for first, second, first_size, second_size in zip(firsts, seconds, first_sizes, second_sizes, strict=True)
            for part in (first[:first_size], first[-1:], second[:second_size], second[-1:])
        ]
        return Samples(
            np.concatenate(parts), first_sizes + second_sizes + 2, first_sizes + 1, next_sentence_labels=labels
        )

    @cached_property
    def _second_texts(self) -> np.ndarray:
        """A number for each row, equal where the second texts are."""
        rows = self.input_ids.rows(self.numbers)
        return np.array([xxhash.xxh3_64_intdigest(self._halves(row)[1].tobytes()) for row in rows], np.uint64)

    def _halves(self, row: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        separators = np.flatnonzero(row == self.separator)
        if len(separators) < 2:
            raise InputError("next_sentence needs pairs. Tokenize each row as tokenizer(text, next_text).")
        return row[: separators[0] + 1], row[separators[0] + 1 :]

    def cut_for(self, config: BertHFConfig) -> "TokenizedRows":
        """Without the tokens that a model which shortens its own input would drop."""
        if config.longest_input is None:
            return self
        if self.targets is not None and self.longest > config.longest_input:
            raise InputError(f"A row has {self.longest} tokens and this model reads {config.longest_input}. Split it.")
        return replace(self, reader=config)


def _as_read_by(config: BertHFConfig, whole: Samples) -> Samples:
    """Framed texts or pairs, after the model's own truncation. A word path gets them whole as well."""
    samples = replace(whole, window=config.window, whole=whole if config.word_terms else None)
    ids, lengths = whole.input_ids, whole.lengths
    if lengths.max() <= config.longest_input:
        return samples
    starts, positions = starts_of(lengths), positions_in(lengths)
    # To a stock tokenizer's cut, a "[SEP]" that is written in a single text does not make it a pair.
    may_be_pairs = whole.first_lengths is not None or config.truncation != "longest_first"
    separators = np.union1d(np.flatnonzero((ids == config.sep_token_id) & may_be_pairs), starts + lengths - 1)
    first_separator = (separators[separators.searchsorted(starts)] - starts).repeat(lengths)
    kept = is_kept(positions, lengths.repeat(lengths), first_separator, config)
    if whole.first_lengths is not None:
        samples.first_lengths = np.add.reduceat(kept & (positions <= first_separator), starts, dtype=np.int64)
    return replace(samples, input_ids=ids[kept], lengths=np.add.reduceat(kept, starts, dtype=np.int64))


def _as_table(data: Any) -> pa.Table:
    if not hasattr(data, "__len__"):
        raise InputError("The data must have a length. Save a stream to a `datasets.Dataset` first.")
    if isinstance(data, pa.Table):
        table = data
    elif hasattr(data, "with_format") and data.format["type"] != "custom":  # with_transform gives its rows one by one
        table = data.select_columns([name for name in _COLUMNS if name in data.column_names]).with_format("arrow")[:]
    elif isinstance(data, Mapping):
        table = pa.table({name: _as_lists(data[name]) for name in _COLUMNS if name in data})
    else:
        rows = [data[index] for index in range(len(data))]
        table = pa.table(
            {name: _as_lists([row[name] for row in rows]) for name in _COLUMNS if rows and name in rows[0]}
        )
    if "input_ids" not in table.column_names or not len(table):
        raise InputError("The data has no rows with input_ids. Tokenize it first, for example with Dataset.map.")
    return table


def _as_lists(column: Sequence[Any]) -> list[Any]:
    return [cell.tolist() if hasattr(cell, "tolist") else cell for cell in column]


def _without_padding(table: pa.Table) -> pa.Table:
    mask = RaggedColumn(table["attention_mask"])
    if not mask.count(0).any():
        return table
    real, lengths = mask.take(np.arange(len(table))) != 0, mask.lengths - mask.count(0)
    for name in table.column_names:
        if name in ("input_ids", "token_type_ids") or _has_a_label_a_token(table[name], mask.lengths):
            values = RaggedColumn(table[name]).take(np.arange(len(table)))
            table = table.set_column(table.column_names.index(name), name, to_arrow(values[real], lengths))
    return table


def _is_list(column: pa.ChunkedArray) -> bool:
    return hasattr(column.type, "value_type")


def _has_a_label_a_token(column: pa.ChunkedArray, lengths: np.ndarray) -> bool:
    """A row of flags, one for each class, may by chance be as long as its text, but it never holds IGNORED."""
    if not _is_list(column):
        return False
    ragged = RaggedColumn(column)
    return np.array_equal(ragged.lengths, lengths) and bool(ragged.count(IGNORED).any())


def _labels(column: pa.ChunkedArray, name: str) -> np.ndarray:
    """int64 [rows] classes, float32 [rows] values, or float32 [rows, classes] flags."""
    try:
        if column.null_count:
            raise ValueError
        if _is_list(column):
            return np.array(column.to_pylist(), np.float32)
        return column.to_numpy().astype(
            np.float32 if pa.types.is_floating(column.type) else np.int64, casting="same_kind"
        )
    except (TypeError, ValueError):
        raise InputError(
            f"Each row's {name} must be a class number, a value, a flag for each class, or a label for each token with "
            f"{IGNORED} at the special ones. `Dataset.class_encode_column` turns names into numbers."
        ) from None
