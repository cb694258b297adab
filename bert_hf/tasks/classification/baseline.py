"""What a user would try in place of a BERT: TF-IDF with a linear model, and NBSVM. They are bounded to seconds."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize

from bert_hf.data.coverage import text_columns
from bert_hf.data.splits import out_of_fold, subset_with_every_class
from bert_hf.tasks.classification.heads import Head
from bert_hf.tasks.classification.labels import REGRESSION
from bert_hf.tasks.classification.rows import Split
from bert_hf.tasks.classification.sparse_models import fit_sparse

_LONGEST_TEXT = 10_000  # characters; a longer one is read at its two ends
_MOST_CHARACTERS, _MOST_ROWS_TIMES_CLASSES = 8_000_000, 1_000_000
_MOST_CHARACTERS_FOR_PIECES = 1_000_000  # runs of letters are some ten times as slow to count as words
_WORD = r"[^\s!-/:-@\[-`{-~]+|[!?]"  # scikit-learn's own pattern ends a word at a vowel sign, and drops emoji


class WordCountModel:
    """Words and pairs of words, and for a small set or an unspaced script also runs of letters.

    They are counted once for both baselines, so scores come by name: `tfidf`, and where there are classes `nbsvm`.
    """

    def __init__(self, problem_type: str, classes: int, class_weights: Sequence[float] = (), c: float = 0.5) -> None:
        self.classes, self.class_weights, self.c = classes, class_weights, c
        self.names = ["tfidf"] if problem_type == REGRESSION else ["tfidf", "nbsvm"]

    def fit_split(self, split: Split) -> "WordCountModel":
        """On as many of the split's rows as the bounds allow. `rows` says how many those were."""
        table = split.examples.dataset.data
        # Without spaces only runs of letters can be counted, so fewer rows are read.
        is_unspaced = _is_unspaced(_texts(split, split.rows[:: max(1, len(split.rows) // 200)])[0])
        budget = _MOST_CHARACTERS_FOR_PIECES if is_unspaced else _MOST_CHARACTERS
        most = min(budget / min(table.nbytes / len(table), _LONGEST_TEXT), _MOST_ROWS_TIMES_CLASSES / self.classes)
        rows = subset_with_every_class(split.rows, split.targets, max(int(most), self.classes), seed=0)
        return self.fit(_texts(split, rows), split.targets[rows])

    def fit(self, columns: list[list[str]], labels: np.ndarray) -> "WordCountModel":
        self.counters, features = self._count(columns)
        self.rows, self.models = len(labels), {name: self._fit(name, features, labels) for name in self.names}
        return self

    def cross_validate(self, split: Split, rows: np.ndarray, folds: np.ndarray) -> dict[str, np.ndarray]:
        """The out-of-fold scores of some `rows`. Words are counted just once, since that reads no label."""
        features, labels = self._count(_texts(split, rows))[1], split.targets[rows]

        def of_a_fold(name: str, known: np.ndarray, held: np.ndarray) -> np.ndarray:
            return self._fit(name, features[known], labels[known])(_as_read_by(name, features[held]))

        return {name: out_of_fold(folds, self.classes, partial(of_a_fold, name)) for name in self.names}

    def _fit(self, name: str, features: sparse.csr_array, labels: np.ndarray) -> Head:
        options = self.classes, self.class_weights, self.c
        return fit_sparse(_as_read_by(name, features), labels, *options, naive_bayes=name == "nbsvm")

    def _count(self, columns: list[list[str]]) -> tuple[list[TfidfVectorizer], sparse.csr_array]:
        texts = [text for column in columns for text in column]
        kinds = [{"token_pattern": _WORD, "ngram_range": (1, 2)}, {"analyzer": "char_wb", "ngram_range": (2, 5)}]
        counts_pieces = sum(map(len, texts)) <= _MOST_CHARACTERS_FOR_PIECES or _is_unspaced(texts)
        counters = [TfidfVectorizer(sublinear_tf=True, **kind) for kind in kinds[: 2 if counts_pieces else 1]]
        # A word is added, since a counter refuses texts that have none at all.
        return counters, self._features([found.fit_transform([*texts, "a"])[:-1] for found in counters], len(columns))

    def _features(self, counted: list, columns: int) -> sparse.csr_array:
        """`counted` has a row for each first text, and then one for each second. A pair also shows what it shares."""
        texts = sparse.csr_array(sparse.hstack(counted))
        if columns == 1:
            return texts
        first, second = texts[: texts.shape[0] // 2], texts[texts.shape[0] // 2 :]
        shared = first.multiply(second)
        return sparse.hstack([abs(first - second), shared, sparse.csr_array(shared.sum(1)[:, None])], format="csr")

    def scores(self, columns: list[list[str]]) -> dict[str, np.ndarray]:
        """Each [rows, classes], to be read as a classifier's logits are."""
        texts = [text for column in columns for text in column]
        features = self._features([counter.transform(texts) for counter in self.counters], len(columns))
        return {name: model(_as_read_by(name, features)).astype(np.float32) for name, model in self.models.items()}

    def scores_of_split(self, split: Split) -> dict[str, np.ndarray]:
        parts = [self.scores(_texts(split, rows)) for rows in np.array_split(split.rows, -(-len(split.rows) // 2000))]
        return {name: np.concatenate([part[name] for part in parts]) for name in self.names}


def _as_read_by(name: str, features: sparse.csr_array) -> sparse.csr_array:
    """NBSVM knows only whether a text has a term."""
    return normalize((features > 0).astype(np.float32)) if name == "nbsvm" else features


def _is_unspaced(texts: list[str]) -> bool:
    return sum(map(len, texts)) > 15 * sum(len(text.split()) for text in texts)


def _texts(split: Split, rows: np.ndarray) -> list[list[str]]:
    half = _LONGEST_TEXT // 2
    columns = text_columns(split.examples.dataset.with_format("arrow")[rows.tolist()])
    return [
        [text if len(text) <= _LONGEST_TEXT else f"{text[:half]} {text[-half:]}" for text in column]
        for column in columns
    ]
