"""Rows for a classifier: whole texts or pairs, framed by the tokenizer and shortened by the model's own rule."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from transformers import PreTrainedTokenizerBase

from bert_hf.data.coverage import encode_ends, text_columns
from bert_hf.data.ragged import RaggedColumn, flatten
from bert_hf.data.rows import TokenizedRows, shortened
from bert_hf.data.tokenizer import text_backend
from bert_hf.files.cache import cached_map, digest
from bert_hf.files.reading import Examples
from bert_hf.model import BertHFConfig


@dataclass
class Split:
    examples: Examples
    targets: np.ndarray  # of every example
    rows: np.ndarray  # the examples that belong to this split
    names: Sequence[str] = ()  # of the labels: the model's, and then any that only this split has

    @property
    def labels(self) -> np.ndarray:
        return self.targets[self.rows]


class ClassifierTokenizer:
    """Turns one column of texts, or two for pairs, into the rows that the classifier with `config` reads."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, config: BertHFConfig) -> None:
        self.backend, self.config = text_backend(tokenizer), config
        if config.truncation == "longest_first":  # a stock model's users may write "[SEP]" and mean the token
            self.backend.encode_special_tokens = tokenizer.split_special_tokens

    def texts(self, columns: Sequence[list[str]]) -> TokenizedRows:
        return self._rows(self._table(columns), np.arange(len(columns[0])))

    def split(self, split: Split) -> TokenizedRows:
        """Through the cache, and with the split's labels."""
        config, examples = self.config, split.examples
        rule = config.longest_input, config.truncation, config.pair_separators, self.backend.encode_special_tokens
        key = digest(examples.fingerprint, self.backend.to_str(), rule)
        table = cached_map(examples.dataset, lambda batch: self._table(text_columns(batch)), key, "Tokenizing")
        return self._rows(table, split.rows, split.targets)

    def _table(self, columns: Sequence[list[str]]) -> pa.Table:
        encodings = encode_ends(self.backend, columns, self.config.longest_input or 0)
        ids, lengths = flatten([encoding.ids for encoding in encodings])
        table = shortened(ids, lengths, self.config, len(columns) == 2)
        table = table.append_column("is_cut", pa.array(lengths > (self.config.longest_input or np.inf)))
        return table if len(columns) == 2 else table.drop_columns("first_lengths")

    def _rows(self, table: pa.Table, numbers: np.ndarray, labels: np.ndarray | None = None) -> TokenizedRows:
        first_lengths = table["first_lengths"].to_numpy() if "first_lengths" in table.column_names else None
        ids = RaggedColumn(table["input_ids"])
        cut = int(table["is_cut"].to_numpy()[numbers].sum())
        return TokenizedRows(ids, numbers, None, first_lengths, labels, window=self.config.window, cut=cut)
