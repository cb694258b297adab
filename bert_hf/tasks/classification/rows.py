"""Rows for a classifier: texts or pairs, framed by the tokenizer. Each batch is shortened by the model's own rule."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from transformers import PreTrainedTokenizerBase

from bert_hf.data.coverage import encode_ends, text_columns
from bert_hf.data.ragged import RaggedColumn, flatten, to_arrow
from bert_hf.data.rows import TokenizedRows
from bert_hf.data.tokenizer import text_backend
from bert_hf.files.cache import cached_map, digest
from bert_hf.files.reading import Examples
from bert_hf.model import BertHFConfig
from bert_hf.model.word_path import MOST_TOKENS
from bert_hf.tasks.configs import tokenizer_to_save


@dataclass
class Split:
    examples: Examples
    targets: np.ndarray  # of every example
    rows: np.ndarray  # the examples that belong to this split
    names: Sequence[str] = ()  # of the labels: the model's, and then any that only this split has

    @property
    def labels(self) -> np.ndarray:
        return self.targets[self.rows]


@dataclass
class OneText:
    inputs: dict[str, np.ndarray]  # each [1, tokens], for a model that shortens its own input
    cut: int  # 1 if it will


def tokenizer_for_classifier(
    config: BertHFConfig, tokenizer: PreTrainedTokenizerBase, prefix: str
) -> PreTrainedTokenizerBase:
    """A classifier shortens its input itself, and reads a literal "[SEP]" as text, as it did in training."""
    cut = {"model_max_length": config.max_seq_length} if config.stock_head else {}  # by `truncation=True`, to the same
    return tokenizer_to_save(config, tokenizer, prefix or None, trim=True, split_special_tokens=True, **cut)


class ClassifierTokenizer:
    """Turns one column of texts, or two for pairs, into the rows that the classifier with `config` reads."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, config: BertHFConfig, for_words: bool = False) -> None:
        self.backend, self.config = text_backend(tokenizer), config
        self.longest = max(config.longest_input or 0, MOST_TOKENS if for_words or config.word_terms else 0)
        if config.truncation == "longest_first":  # a stock model's users may write "[SEP]" and mean the token
            self.backend.encode_special_tokens = tokenizer.split_special_tokens

    def texts(self, columns: Sequence[list[str]]) -> TokenizedRows:
        return self._rows(self._table(columns), np.arange(len(columns[0])))

    def one_text(self, columns: Sequence[list[str]]) -> OneText:
        [found] = encode_ends(self.backend, columns, self.longest)
        ids, segments = np.array([[found.ids], [found.type_ids]], np.int64)
        inputs = {"input_ids": ids, "token_type_ids": segments, "attention_mask": np.ones_like(ids)}
        return OneText(inputs, int(len(found) > (self.config.longest_input or len(found))))

    def split(self, split: Split) -> TokenizedRows:
        """Through the cache, and with the split's labels."""
        examples = split.examples
        key = digest(examples.fingerprint, self.backend.to_str(), self.longest, self.backend.encode_special_tokens)
        table = cached_map(examples.dataset, lambda batch: self._table(text_columns(batch)), key, "Tokenizing")
        return self._rows(table, split.rows, split.targets)

    def _table(self, columns: Sequence[list[str]]) -> pa.Table:
        rows: list[list] = [encoding.ids for encoding in encode_ends(self.backend, columns, self.longest)]
        table = {"input_ids": to_arrow(*flatten(rows))}
        if len(columns) == 2:
            table["first_lengths"] = [ids.index(self.config.sep_token_id) + 1 for ids in rows]
        return pa.table(table)

    def _rows(self, table: pa.Table, numbers: np.ndarray, labels: np.ndarray | None = None) -> TokenizedRows:
        first_lengths = table["first_lengths"].to_numpy() if "first_lengths" in table.column_names else None
        return TokenizedRows(RaggedColumn(table["input_ids"]), numbers, None, first_lengths, labels, reader=self.config)
