"""Fitting the word path, which model/word_path.py describes."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import sparse

from bert_hf.data.ragged import Samples, padded
from bert_hf.data.rows import TokenizedRows
from bert_hf.data.splits import subset
from bert_hf.model import BertHFConfig, BertHFForSequenceClassification
from bert_hf.model.configuration_bert_hf import FORMAT_VERSION
from bert_hf.model.word_path import MOST_TOKENS, WordPath, text_terms
from bert_hf.tasks.classification.decisions import in_heads_units
from bert_hf.tasks.classification.labels import REGRESSION, SINGLE_LABEL
from bert_hf.tasks.classification.sparse_models import fit_sparse

_ALL_TERMS = 2**31
_FEWEST_TEXTS = 2  # that have a term. So a name or a number that stands in one text alone leaves no trace in the model
_MOST_TERMS, _MOST_WEIGHTS = 500_000, 4_000_000
_MOST_TOKENS, _MOST_TOKENS_TIMES_LABELS = 6_000_000, 40_000_000  # to learn from, so that a fit takes seconds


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


@dataclass
class Words:
    """A word path's `terms`, in ascending order, and their `weight`, [terms, labels]. The `bias` joins the head's."""

    terms: np.ndarray
    weight: np.ndarray
    bias: np.ndarray | float = 0.0

    @classmethod
    def none(cls, config: BertHFConfig) -> "Words":
        return cls(np.zeros(0, np.int32), np.zeros((0, config.num_labels), np.float32))

    @classmethod
    def of(cls, model: BertHFForSequenceClassification) -> "Words":
        if model.words is None:
            return cls.none(model.config)
        return cls(model.words.terms.cpu().numpy(), model.words.weight.cpu().numpy())

    def logits(self, rows: TokenizedRows, config: BertHFConfig) -> np.ndarray:
        if not len(self.terms):
            return np.zeros((len(rows), config.num_labels), np.float32)
        return _columns(term_values(rows, config), self.terms) @ self.weight + self.bias

    def add_to(self, model: BertHFForSequenceClassification, share: float) -> None:
        """Two word paths add up to one, so a model that is updated keeps what it knew."""
        if not share or not self.weight.any():
            return
        earlier = Words.of(model)
        terms = np.union1d(earlier.terms, self.terms)
        weight = np.zeros((len(terms), model.config.num_labels), np.float32)
        weight[terms.searchsorted(earlier.terms)] = earlier.weight
        weight[terms.searchsorted(self.terms)] += share * self.weight
        model.classifier.bias.data += share * torch.tensor(self.bias, device=model.device)
        model.config.update({"word_terms": len(terms), "format_version": FORMAT_VERSION})
        model.words = WordPath(model.config).to(model.device)
        model.words.load_state_dict({"terms": torch.from_numpy(terms), "weight": torch.from_numpy(weight)})


def _columns(values: sparse.coo_array, terms: np.ndarray) -> sparse.csr_array:
    """[rows, len(terms)]."""
    places = terms.searchsorted(values.col)
    known = np.pad(terms, (0, 1), constant_values=-1)[places] == values.col
    cells = values.row[known].astype(np.int32), places[known].astype(np.int32)  # liblinear takes no wider indices
    return sparse.csr_array((values.data[known], cells), (values.shape[0], len(terms)))


class WordCounts:
    """Some rows' terms. Counting reads no label, so it is done once for all folds."""

    def __init__(self, rows: TokenizedRows, config: BertHFConfig, class_weights: list[float]) -> None:
        assert rows.labels is not None
        values, labels = term_values(rows, config), rows.labels[rows.numbers]
        terms, texts = np.unique(values.col, return_counts=True)
        commonest = np.argsort(-texts, kind="stable")[: min(_MOST_TERMS, _MOST_WEIGHTS // config.num_labels)]
        self.terms = terms[np.sort(commonest[texts[commonest] >= _FEWEST_TEXTS])]
        self.features, self.options = _columns(values, self.terms), (config.num_labels, class_weights)
        if config.problem_type == REGRESSION:
            self.labels = in_heads_units(labels.ravel(), config)
        elif (
            config.problem_type == SINGLE_LABEL
        ):  # a student's labels are probabilities, and an SVM takes the likeliest
            self.labels = labels.argmax(1) if labels.ndim == 2 else labels
        else:
            self.labels = labels > 0.5

    def fit(self, known: np.ndarray | slice = slice(None)) -> Words:
        found = fit_sparse(self.features[known], self.labels[known], *self.options, naive_bayes=True)
        return Words(self.terms, found.weight.T, found.bias)

    def of_a_fold(self, known: np.ndarray, held: np.ndarray) -> np.ndarray:
        """For `out_of_fold`."""
        words = self.fit(known)
        return self.features[held] @ words.weight + words.bias


def fit_words(rows: TokenizedRows, config: BertHFConfig, class_weights: list[float]) -> Words:
    tokens = min(_MOST_TOKENS, _MOST_TOKENS_TIMES_LABELS / config.num_labels)
    numbers = np.unique(rows.numbers)  # a student's labelled rows are repeated
    numbers = subset(numbers, int(tokens / rows.input_ids.lengths[numbers].mean()) + 1, seed=0)
    return WordCounts(replace(rows, numbers=numbers), config, class_weights).fit()
