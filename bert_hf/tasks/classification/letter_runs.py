"""Runs of letters within words, by which a word path carries what it learns of "terrible" over to "terribly".

A run lies within one token, or across a join: two tokens that follow each other in one word. Its weight is added to
that of each token or join which has it, so the saved model needs nothing but token ids.
"""

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer
from transformers import PreTrainedTokenizerBase

from bert_hf.data.tokenizer import is_in_a_word, spellings
from bert_hf.model.word_path import hashed, token_terms
from bert_hf.tasks.word_weights import FEWEST_SIGHTINGS, MOST_WEIGHTS, WordWeights, term_columns

_SHORTEST, _LONGEST = 2, 5
_VALUE = 0.6  # of a run, where a whole token has 1
_JOINS_KEPT = 10  # for each one in the texts. A tokenizer that knows their language leaves few
_MOST_TOKENS_A_SIDE = 2000  # of the joins. In a script without spaces, nearly every token could stand on both
_ALONE = -1  # as the first of two tokens. Such a pair has the term of its second token


class LetterRuns:
    """`features` is [texts, runs], for some texts with the tokens `ids`, whose `values` are [texts, all terms]."""

    def __init__(
        self, values: sparse.coo_array, ids: np.ndarray, tokenizer: PreTrainedTokenizerBase, labels: int
    ) -> None:
        self.tokenizer, self.room = tokenizer, MOST_WEIGHTS // labels
        self.counter = CountVectorizer(analyzer=_runs, binary=True, dtype=np.float32)
        seen = np.unique(ids)
        self.known_ids = seen[_is_common(term_columns(values, token_terms(seen)))]
        self.joins = self._likely_joins(ids)
        terms, letters = self._spelled(seen, self.joins[np.isin(_terms(self.joins), values.col)])
        columns = term_columns(values, terms)  # [texts, tokens and joins]
        features = sparse.csr_array(columns @ self.counter.fit_transform(letters))
        self.is_known = _is_common(features)
        self.features = _VALUE * features[:, self.is_known]

    def as_terms(self, weight: np.ndarray) -> WordWeights:
        """From the runs' weights, [runs, labels]. Tokens that no text had get theirs too, as far as there is room."""
        ids = np.union1d(self.known_ids, np.arange(min(len(self.tokenizer), self.room)))
        terms, letters = self._spelled(ids, self.joins)
        of_terms = self.counter.transform(letters)[:, self.is_known] @ weight
        has_weight = of_terms.any(1)
        return WordWeights(terms[has_weight].astype(np.int32), _VALUE * of_terms[has_weight])

    def _likely_joins(self, ids: np.ndarray) -> np.ndarray:
        """[joins, 2]: tokens that often begin a join beside those that often end one, whether or not they have met."""
        seen, places = np.unique(ids, return_inverse=True)
        ends = np.array([(is_in_a_word(text[:1]), is_in_a_word(text[-1:])) for text in self._spellings(seen)])
        can_start, can_end = (ends.T & np.isin(seen, self.known_ids))[:, places]
        is_join = can_end[:-1] & can_start[1:]
        (firsts, of_firsts), (seconds, of_seconds) = _commonest(ids[:-1][is_join]), _commonest(ids[1:][is_join])
        likeliest = np.argsort(-np.outer(of_firsts, of_seconds), axis=None, kind="stable")
        first, second = np.divmod(likeliest[: min(_JOINS_KEPT * is_join.sum(), self.room // 4)], len(seconds) or 1)
        return np.stack([firsts[first], seconds[second]], 1)

    def _spelled(self, ids: np.ndarray, joins: np.ndarray) -> tuple[np.ndarray, list[tuple[str, str]]]:
        """The terms of those tokens and joins in ascending order, and the letters of each one's two sides."""
        pairs = np.concatenate([np.stack([np.full_like(ids, _ALONE), ids], 1), joins])
        terms, kept = np.unique(_terms(pairs), return_index=True)
        letters = dict(zip(ids.tolist(), self._spellings(ids), strict=True)) | {_ALONE: ""}
        return terms, [(letters[first], letters[second]) for first, second in pairs[kept].tolist()]

    def _spellings(self, ids: np.ndarray) -> list[str]:
        return [text.lower() for text in spellings(self.tokenizer, ids.tolist())]


def _terms(pairs: np.ndarray) -> np.ndarray:
    return 4 * hashed(*pairs.astype(np.int64).T)


def _runs(sides: tuple[str, str]) -> list[str]:
    """Those that cross a join; or where the first side is empty, all of the token's."""
    text, join = "".join(sides), len(sides[0])
    return [
        text[start:end]
        for start in range(max(join - _LONGEST + 1, 0), join or len(text))
        for end in range(max(start + _SHORTEST, join + 1), min(start + _LONGEST, len(text)) + 1)
    ]


def _commonest(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that occur most often, and their counts."""
    tokens, counts = np.unique(ids, return_counts=True)
    kept = np.argsort(-counts, kind="stable")[:_MOST_TOKENS_A_SIDE]
    return tokens[kept], counts[kept]


def _is_common(features: sparse.csr_array) -> np.ndarray:
    return (features > 0).sum(0) >= FEWEST_SIGHTINGS
