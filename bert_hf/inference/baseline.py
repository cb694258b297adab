"""What a user would try in place of a BERT: TF-IDF and a linear model, bounded to seconds."""

import warnings
from collections.abc import Sequence

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.svm import LinearSVC

from bert_hf.data.classification import Split, text_columns
from bert_hf.data.labels import MULTI_LABEL, REGRESSION
from bert_hf.data.splits import subset_with_every_class

_LONGEST_TEXT = 10_000  # characters; a longer one is read at its two ends
_MOST_CHARACTERS, _MOST_ROWS_TIMES_CLASSES = 8_000_000, 1_000_000
_MOST_CHARACTERS_FOR_PIECES = 1_000_000  # runs of letters are some ten times as slow to count as words
_WORD = r"[^\s!-/:-@\[-`{-~]+|[!?]"  # scikit-learn's own pattern ends a word at a vowel sign, and drops emoji


class WordCountModel:
    """Words and pairs of words, and for a small set or an unspaced script also runs of letters."""

    def __init__(self, problem_type: str, classes: int, class_weights: Sequence[float] = (), c: float = 0.5) -> None:
        self.problem_type, self.classes, self.c = problem_type, classes, c
        self.class_weights = class_weights or [1.0] * classes

    def fit_split(self, split: Split) -> "WordCountModel":
        """On as many of the split's rows as the bounds allow. `rows` says how many those were."""
        table = split.examples.dataset.data
        sample = _texts(split, split.rows[:: max(1, len(split.rows) // 200)])[0]
        # Without spaces only runs of letters can be counted, so fewer rows are read.
        self.unspaced = sum(map(len, sample)) > 15 * sum(len(text.split()) for text in sample)
        budget = _MOST_CHARACTERS_FOR_PIECES if self.unspaced else _MOST_CHARACTERS
        most = min(budget / min(table.nbytes / len(table), _LONGEST_TEXT), _MOST_ROWS_TIMES_CLASSES / self.classes)
        rows = subset_with_every_class(split.rows, split.targets, max(int(most), self.classes), seed=0)
        return self.fit(_texts(split, rows), split.targets[rows])

    def fit(self, columns: list[list[str]], labels: np.ndarray) -> "WordCountModel":
        texts, self.rows = [text for column in columns for text in column], len(labels)
        kinds = [{"token_pattern": _WORD, "ngram_range": (1, 2)}, {"analyzer": "char_wb", "ngram_range": (2, 5)}]
        counts_pieces = getattr(self, "unspaced", False) or sum(map(len, texts)) <= _MOST_CHARACTERS_FOR_PIECES
        self.counters = [TfidfVectorizer(sublinear_tf=True, **kind) for kind in kinds[: 2 if counts_pieces else 1]]
        # A word is added, since a counter refuses texts that have none at all.
        features = self._features(
            [counter.fit_transform([*texts, "a"])[:-1] for counter in self.counters], len(columns)
        )
        if self.problem_type == REGRESSION:
            ridge = Ridge(alpha=1 / (2 * self.c)).fit(features, labels)
            self.weights, self.biases = ridge.coef_[None], np.array([ridge.intercept_])
            return self
        self.weights, self.biases = np.zeros((self.classes, features.shape[1]), np.float32), np.zeros(self.classes)
        for number, weight in enumerate(self.class_weights):
            has_it = labels[:, number] > 0 if self.problem_type == MULTI_LABEL else labels == number
            if has_it.all() or not has_it.any():
                self.biases[number] = 9 if has_it.all() else -9
                continue
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                found = LinearSVC(C=self.c, class_weight={True: weight, False: 1}, random_state=0).fit(features, has_it)
            self.weights[number], self.biases[number] = found.coef_[0], found.intercept_[0]
        return self

    def _features(self, counted: list, columns: int) -> sparse.csr_array:
        """`counted` has a row for each first text, and then one for each second. A pair also shows what it shares."""
        texts = sparse.csr_array(sparse.hstack(counted))
        if columns == 1:
            return texts
        first, second = texts[: texts.shape[0] // 2], texts[texts.shape[0] // 2 :]
        shared = first.multiply(second)
        return sparse.hstack([abs(first - second), shared, sparse.csr_array(shared.sum(1)[:, None])], format="csr")

    def scores(self, columns: list[list[str]]) -> np.ndarray:
        """[rows, classes], to be read as a classifier's logits are."""
        texts = [text for column in columns for text in column]
        features = self._features([counter.transform(texts) for counter in self.counters], len(columns))
        return (features @ self.weights.T + self.biases).astype(np.float32)

    def scores_of_split(self, split: Split) -> np.ndarray:
        parts = np.array_split(split.rows, -(-len(split.rows) // 2000))
        return np.concatenate([self.scores(_texts(split, rows)) for rows in parts])


def _texts(split: Split, rows: np.ndarray) -> list[list[str]]:
    half = _LONGEST_TEXT // 2
    columns = text_columns(split.examples.dataset.with_format("arrow")[rows.tolist()])
    return [
        [text if len(text) <= _LONGEST_TEXT else f"{text[:half]} {text[-half:]}" for text in column]
        for column in columns
    ]
