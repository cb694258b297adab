"""A word path's weights while they are fitted, for a classifier and a tagger alike."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse

from bert_hf.model import BertHFConfig
from bert_hf.model.configuration_bert_hf import FORMAT_VERSION
from bert_hf.model.word_path import WordPath

FEWEST_SIGHTINGS = 2  # of a term. So a name or a number that stands in one place alone leaves no trace in the model
_MOST_TERMS, MOST_WEIGHTS = 500_000, 4_000_000


def known_terms(sightings: np.ndarray, labels: int) -> np.ndarray:
    """The terms that get weights, in ascending order."""
    terms, counts = np.unique(sightings, return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[: min(_MOST_TERMS, MOST_WEIGHTS // labels)]
    return terms[np.sort(commonest[counts[commonest] >= FEWEST_SIGHTINGS])]


def term_columns(values: sparse.coo_array, terms: np.ndarray) -> sparse.csr_array:
    """From [rows, all terms] to [rows, len(terms)]."""
    places = terms.searchsorted(values.col)
    known = np.pad(terms, (0, 1), constant_values=-1)[places] == values.col
    cells = values.row[known].astype(np.int32), places[known].astype(np.int32)  # liblinear takes no wider indices
    return sparse.csr_array((values.data[known], cells), (values.shape[0], len(terms)))


@dataclass
class WordWeights:
    """The `terms`, in ascending order, and their `weight`, [terms, labels]. The `bias` joins the head's."""

    terms: np.ndarray
    weight: np.ndarray
    bias: np.ndarray | float = 0.0

    @classmethod
    def none(cls, config: BertHFConfig) -> Self:
        return cls(np.zeros(0, np.int32), np.zeros((0, config.num_labels), np.float32))

    @classmethod
    def of(cls, model: Any) -> Self:
        if model.words is None:
            return cls.none(model.config)
        return cls(model.words.terms.cpu().numpy(), model.words.weight.cpu().numpy())

    def plus(self, other: "WordWeights", share: float = 1.0) -> "WordWeights":
        terms = np.union1d(self.terms, other.terms)
        weight = np.zeros((len(terms), self.weight.shape[1]), np.float32)
        weight[terms.searchsorted(self.terms)] = self.weight
        weight[terms.searchsorted(other.terms)] += share * other.weight
        return WordWeights(terms, weight, self.bias + share * other.bias)

    def add_to(self, model: Any, share: float) -> None:
        """Two word paths add up to one, so a model that is updated keeps what it knew."""
        if not share or not self.weight.any():
            return
        both = self.of(model).plus(self, share)
        model.classifier.bias.data += torch.tensor(both.bias, device=model.device)
        model.config.update({"word_terms": len(both.terms), "format_version": FORMAT_VERSION})
        model.words = WordPath(model.config).to(model.device)
        model.words.load_state_dict({"terms": torch.from_numpy(both.terms), "weight": torch.from_numpy(both.weight)})
