"""Fitting the word path, which model/word_path.py describes."""

from dataclasses import replace

import numpy as np
import torch
from scipy import sparse
from transformers import PreTrainedTokenizerBase

from bert_hf.data.ragged import Samples, padded
from bert_hf.data.rows import TokenizedRows
from bert_hf.data.splits import subset
from bert_hf.model import BertHFConfig
from bert_hf.model.word_path import MOST_TOKENS, text_terms
from bert_hf.tasks.classification.decisions import in_heads_units
from bert_hf.tasks.classification.heads import Head
from bert_hf.tasks.classification.labels import REGRESSION, SINGLE_LABEL
from bert_hf.tasks.classification.letter_runs import LetterRuns
from bert_hf.tasks.classification.sparse_models import fit_sparse
from bert_hf.tasks.word_weights import WordWeights, known_terms, term_columns

_ALL_TERMS = 2**31
_MOST_TOKENS, _MOST_TOKENS_TIMES_LABELS = 6_000_000, 40_000_000  # to learn from, so that a fit takes seconds
_MOST_TOKENS_TIMES_LABELS_FOR_RUNS = 2_000_000  # they make a fit some five times as slow


def term_values(rows: TokenizedRows, config: BertHFConfig) -> sparse.coo_array:
    """[rows, all terms], as the model itself finds them."""
    lengths, parts = rows.input_ids.lengths[rows.numbers], []
    order = np.argsort(lengths, kind="stable")  # texts of like length need little padding
    for group in np.split(order, np.flatnonzero(np.diff(lengths[order].cumsum() // 30_000)) + 1):
        texts = Samples(rows.input_ids.take(rows.numbers[group]), lengths[group])
        ids = torch.from_numpy(padded(texts, min(texts.lengths.max(), MOST_TOKENS)))
        terms, values = (found.numpy() for found in text_terms(ids, ids >= 0, config))
        parts.append((values[values > 0], group[values.nonzero()[0]], terms[values > 0]))
    values, *places = map(np.concatenate, zip(*parts, strict=True))
    return sparse.coo_array((values, places), shape=(len(rows), _ALL_TERMS))


def word_logits(words: WordWeights, rows: TokenizedRows, config: BertHFConfig) -> np.ndarray:
    if not len(words.terms):
        return np.zeros((len(rows), config.num_labels), np.float32)
    return term_columns(term_values(rows, config), words.terms) @ words.weight + words.bias


class WordCounts:
    """Some rows' terms, and runs of letters where those help. Counting reads no label, so it serves for all folds."""

    def __init__(
        self, rows: TokenizedRows, tokenizer: PreTrainedTokenizerBase, config: BertHFConfig, class_weights: list[float]
    ) -> None:
        assert rows.labels is not None
        values, labels = term_values(rows, config), rows.labels[rows.numbers]
        self.terms, self.runs = known_terms(values.col, config.num_labels), None
        self.features, self.options = term_columns(values, self.terms), (config.num_labels, class_weights)
        is_small = rows.input_ids.lengths[rows.numbers].sum() * config.num_labels <= _MOST_TOKENS_TIMES_LABELS_FOR_RUNS
        if is_small and rows.first_lengths is None and config.problem_type != REGRESSION:
            self.runs = LetterRuns(values, rows.input_ids.take(rows.numbers), tokenizer, config.num_labels)
            self.features = sparse.hstack([self.features, self.runs.features], format="csr")
        if config.problem_type == REGRESSION:
            self.labels = in_heads_units(labels.ravel(), config)
        elif config.problem_type == SINGLE_LABEL:  # a student's labels are probabilities: the SVM takes the likeliest
            self.labels = labels.argmax(1) if labels.ndim == 2 else labels
        else:
            self.labels = labels > 0.5

    def _fit(self, known: np.ndarray | slice) -> Head:
        return fit_sparse(self.features[known], self.labels[known], *self.options, naive_bayes=True)

    def fit(self) -> WordWeights:
        found = self._fit(slice(None))
        of_terms, of_runs = np.split(found.weight.T, [len(self.terms)])
        words = WordWeights(self.terms, of_terms, found.bias)
        return words.plus(self.runs.as_terms(of_runs)) if self.runs else words

    def of_a_fold(self, known: np.ndarray, held: np.ndarray) -> np.ndarray:
        """For `out_of_fold`."""
        return self._fit(known)(self.features[held])


def fit_words(
    rows: TokenizedRows, tokenizer: PreTrainedTokenizerBase, config: BertHFConfig, class_weights: list[float]
) -> WordWeights:
    tokens = min(_MOST_TOKENS, _MOST_TOKENS_TIMES_LABELS / config.num_labels)
    numbers = np.unique(rows.numbers)  # a student's labelled rows are repeated
    numbers = subset(numbers, int(tokens / rows.input_ids.lengths[numbers].mean()) + 1, seed=0)
    return WordCounts(replace(rows, numbers=numbers), tokenizer, config, class_weights).fit()
