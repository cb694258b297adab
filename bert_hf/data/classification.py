"""Samples for a classifier: whole texts or pairs, framed by the tokenizer and shortened by the model's rule."""

from collections.abc import Callable, Sequence

import datasets
import numpy as np
import pyarrow as pa
from tokenizers import Encoding, Tokenizer
from transformers import PreTrainedTokenizerBase

from bert_hf.data.cache import cached_map, digest
from bert_hf.data.long_lines import ends_of
from bert_hf.data.ragged import RaggedColumn, Samples, flatten, positions_in, starts_of, to_arrow
from bert_hf.data.splits import subset
from bert_hf.data.tokenizer import text_backend

# (position, the sample's length, its first separator's position) -> whether the token stays
KeepRule = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def text_columns(table: pa.Table) -> list[list[str]]:
    return [table[name].to_pylist() for name in ("text", "text_pair") if name in table.column_names]


def sample_lengths(
    examples: datasets.Dataset, rows: np.ndarray, tokenizer: PreTrainedTokenizerBase, longest: int
) -> np.ndarray:
    """The token counts of up to 1,000 of the rows. They are exact up to `longest`."""
    columns = text_columns(examples.with_format("arrow")[subset(rows, 1000, seed=0).tolist()])
    return np.array([len(encoding) for encoding in _encode(text_backend(tokenizer), columns, longest)])


def _encode(backend: Tokenizer, columns: Sequence[list[str]], longest: int) -> list[Encoding]:
    columns = [[ends_of(text, longest, backend) for text in column] for column in columns]
    return backend.encode_batch_fast(columns[0] if len(columns) == 1 else list(zip(*columns, strict=True)))


class TextEncoder:
    """Texts to a table of token ids. `rule_key` stands for the rule in the cache's key."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, longest: int, is_kept: KeepRule, rule_key: object) -> None:
        self.backend, self.separator = text_backend(tokenizer), tokenizer.sep_token_id
        self.longest, self.is_kept, self.rule_key = longest, is_kept, rule_key

    def __call__(self, columns: Sequence[list[str]]) -> pa.Table:
        ids, lengths = flatten([encoding.ids for encoding in _encode(self.backend, columns, self.longest)])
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
