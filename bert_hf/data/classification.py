"""Samples for a classifier: whole texts or pairs, framed by the tokenizer and shortened by the model's rule."""

from collections.abc import Callable, Sequence

import datasets
import numpy as np
import pyarrow as pa
import xxhash
from transformers import PreTrainedTokenizerBase

from bert_hf.data.cache import cached_map, digest, rows_per_batch
from bert_hf.data.ragged import RaggedColumn, Samples, flatten, positions_in, starts_of, to_arrow
from bert_hf.data.splits import subset
from bert_hf.data.tokenizer import text_encoder

# (position, the sample's length, its first separator's position) -> whether the token stays
KeepRule = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def text_columns(table: pa.Table) -> list[list[str]]:
    return [table[name].to_pylist() for name in ("text", "text_pair") if name in table.column_names]


def text_ids(examples: datasets.Dataset) -> np.ndarray:
    """One number a row, equal for texts that differ at most by case and spacing."""
    batches = examples.with_format("arrow").iter(rows_per_batch(examples))
    texts = ("\0".join(row) for batch in batches for row in zip(*text_columns(batch), strict=True))
    hashes = (xxhash.xxh3_64_intdigest(" ".join(text.casefold().split()).encode()) for text in texts)
    return np.fromiter(hashes, np.uint64, len(examples))


def sample_lengths(examples: datasets.Dataset, rows: np.ndarray, tokenizer: PreTrainedTokenizerBase) -> np.ndarray:
    """The untruncated token counts of up to 1,000 of the rows."""
    columns = text_columns(examples.with_format("arrow")[subset(rows, 1000, seed=0).tolist()])
    return np.array([len(encoding) for encoding in text_encoder(tokenizer).encode_batch_fast(_inputs(columns))])


def _inputs(columns: Sequence[list[str]]) -> list:
    return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))


class TextEncoder:
    """Texts to a table of token ids. `rule_key` stands for the rule in the cache's key."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, is_kept: KeepRule, rule_key: object) -> None:
        self.backend, self.separator = text_encoder(tokenizer), tokenizer.sep_token_id
        self.is_kept, self.rule_key = is_kept, rule_key

    def __call__(self, columns: Sequence[list[str]]) -> pa.Table:
        ids, lengths = flatten([encoding.ids for encoding in self.backend.encode_batch_fast(_inputs(columns))])
        starts, positions = starts_of(lengths), positions_in(lengths)
        separators = np.flatnonzero(ids == self.separator)
        first_separator = (separators[separators.searchsorted(starts)] - starts).repeat(lengths)
        kept = self.is_kept(positions, lengths.repeat(lengths), first_separator)
        table = {"input_ids": to_arrow(ids[kept], np.add.reduceat(kept, starts, dtype=np.int64))}
        if len(columns) == 2:
            table["first_lengths"] = np.add.reduceat(kept & (positions <= first_separator), starts, dtype=np.int64)
        return pa.table(table)

    def cached(self, examples: datasets.Dataset, fingerprint: str) -> pa.Table:
        key = digest(fingerprint, self.backend.to_str(), self.rule_key)
        return cached_map(examples, lambda batch: self(text_columns(batch)), key, "Tokenizing")


class ClassificationSamples:
    """The given rows of a `TextEncoder`'s table. `labels` has an entry for every row of the table."""

    def __init__(self, table: pa.Table, labels: np.ndarray | None = None, rows: np.ndarray | None = None) -> None:
        self.input_ids = RaggedColumn(table["input_ids"])
        self.rows = np.arange(len(table)) if rows is None else rows
        self.first_lengths = table["first_lengths"].to_numpy()[self.rows] if table.num_columns > 1 else None
        self.labels = None if labels is None else labels[self.rows]
        self.lengths = self.input_ids.lengths[self.rows]
        self.longest = int(self.lengths.max(initial=0))

    def __len__(self) -> int:
        return len(self.rows)

    def draw(self, indices: np.ndarray, epoch: int) -> Samples:
        return Samples(
            self.input_ids.take(self.rows[indices]),
            self.lengths[indices],
            first_lengths=None if self.first_lengths is None else self.first_lengths[indices],
            labels=None if self.labels is None else self.labels[indices],
        )
