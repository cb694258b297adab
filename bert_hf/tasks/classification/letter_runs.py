"""Runs of letters within tokens, by which a word path carries what it learns of "terrible" over to "terribly".

A run's weight is added to that of each token which has it, so the saved model needs nothing but token ids.
"""

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer
from transformers import PreTrainedTokenizerBase

from bert_hf.data.tokenizer import spellings
from bert_hf.model.word_path import token_terms
from bert_hf.tasks.word_weights import FEWEST_SIGHTINGS, MOST_WEIGHTS, WordWeights, term_columns

_LENGTHS = (2, 5)
_VALUE = 0.6  # of a run, where a whole token has 1


class LetterRuns:
    """`features` is [texts, runs], for some texts with the tokens `ids`, whose `values` are [texts, all terms]."""

    def __init__(self, values: sparse.coo_array, ids: np.ndarray, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer, ids = tokenizer, np.unique(ids)
        self.counter = CountVectorizer(analyzer="char", ngram_range=_LENGTHS, binary=True, dtype=np.float32)
        runs = self.counter.fit_transform(spellings(tokenizer, ids.tolist()))  # [tokens, runs]
        tokens = term_columns(values, token_terms(ids))  # [texts, tokens]
        features = sparse.csr_array(tokens @ runs)
        self.known_ids, self.is_known = ids[_is_common(tokens)], _is_common(features)
        self.features = _VALUE * features[:, self.is_known]

    def as_tokens(self, weight: np.ndarray) -> WordWeights:
        """From the runs' weights, [runs, labels]. Tokens that no text had get theirs too, as far as there is room."""
        ids = np.union1d(self.known_ids, np.arange(min(len(self.tokenizer), MOST_WEIGHTS // weight.shape[1])))
        of_tokens = self.counter.transform(spellings(self.tokenizer, ids.tolist()))[:, self.is_known] @ weight
        has_weight = of_tokens.any(1)
        return WordWeights(token_terms(ids[has_weight]).astype(np.int32), _VALUE * of_tokens[has_weight])


def _is_common(features: sparse.csr_array) -> np.ndarray:
    return (features > 0).sum(0) >= FEWEST_SIGHTINGS
