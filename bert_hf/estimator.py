"""`classify` as a scikit-learn estimator."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d

from bert_hf import api
from bert_hf.errors import InputError
from bert_hf.files.reading.cells import label_spellings, plain_cell
from bert_hf.hub.push import model_files


class TextClassifier(ClassifierMixin, BaseEstimator):
    """A classifier of texts for `Pipeline`, `cross_val_score`, `clone`, `pickle` and cleanlab. Each `fit` starts anew.

    `X` is a list, an array, a Series or a DataFrame of texts, with two columns for pairs. `y` has a class for each
    text, or is a matrix of zeros and ones for several labels.

    Args:
        model_name_or_path: The encoder, or several to choose among. By default a few small ones are compared.
        class_names: What classes mean, as in `{0: "negative", 1: "positive"}`.
        freeze_encoder: Train the head alone. By default the encoder is tuned where that helps.
        max_minutes: The most training time of one `fit`.
        random_state: The seed.
        options: Any other keywords of `bert_hf.classify`.

    Attributes:
        classes_: The classes, in the order of the columns of `predict_proba`.
        model_: What `bert_hf.classify` returned.

    Example:
        >>> cross_val_score(TextClassifier(), texts, labels, cv=3)
    """

    def __init__(
        self,
        model_name_or_path: Any = None,
        *,
        class_names: Sequence[str] | Mapping[Any, str] | None = None,
        freeze_encoder: bool | None = None,
        max_minutes: float | None = None,
        random_state: int | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.model_name_or_path, self.class_names, self.freeze_encoder = model_name_or_path, class_names, freeze_encoder
        self.max_minutes, self.random_state, self.options = max_minutes, random_state, options

    def fit(self, X: Any, y: Any) -> Self:
        columns = _columns(X)
        check_consistent_length(columns["text"], y)
        self._is_multi_label = type_of_target(y, raise_unknown=True) == "multilabel-indicator"
        if self._is_multi_label:
            y = y.toarray() if sparse.issparse(y) else np.asarray(y)
            self.classes_, self._shares = np.arange(y.shape[1]), y.mean(0)
            labels: list[Any] = [list(map(str, np.flatnonzero(row))) for row in y]
        else:
            self.classes_, numbers, counts = np.unique(column_or_1d(y), return_inverse=True, return_counts=True)
            labels, self._shares = [_spelling(self.classes_[number]) for number in numbers], counts / len(numbers)
        flags: dict[str, Any] = {
            name: getattr(self, name) for name in ("model_name_or_path", "class_names", "freeze_encoder", "max_minutes")
        }
        flags |= {
            "problem_type": f"{'multi' if self._is_multi_label else 'single'}_label_classification",
            "keep_labels_apart": True,
        }
        flags |= {"seed": self.random_state, **(self.options or {})}
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            flags.setdefault("output_dir", folder)
            self.model_ = api.classify(columns | {"label": labels}, **flags)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """[texts, classes]. An empty text gets each class's share of the training rows."""
        check_is_fitted(self)
        found = self.model_.predict_proba(list(zip(*_columns(X).values(), strict=True)))
        # The model may lack a label that no row had, or have a class that only `class_names` gave.
        by_label = dict(zip(self.model_.labels, found.T, strict=True))
        found = np.stack([by_label.get(_spelling(name), 0 * found[:, 0]) for name in self.classes_], 1)
        found = np.where(np.isnan(found), self._shares, found)
        return found if self._is_multi_label else found / found.sum(1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        found = self.predict_proba(X)
        if self._is_multi_label:
            return (found > self.model_.model.config.threshold).astype(int)
        return self.classes_[found.argmax(1)]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.one_d_array = tags.classifier_tags.multi_label = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """The model travels as the files of its folder, which every later release opens."""
        state = dict(super().__getstate__())
        if model := state.pop("model_", None):
            with tempfile.TemporaryDirectory() as folder:
                model.model.save_pretrained(folder)
                model.tokenizer.save_pretrained(folder)
                state["saved"] = {file.name: file.read_bytes() for file in model_files(Path(folder))}, model.metrics
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        files, metrics = state.pop("saved", ({}, None))
        super().__setstate__(state)
        if files:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                for name, content in files.items():
                    Path(folder, name).write_bytes(content)
                self.model_ = api.load(folder, use_cpu=bool((self.options or {}).get("use_cpu")))
                self.model_.metrics = metrics


def _spelling(label: Any) -> str:
    """As the reader would spell it."""
    return label_spellings([plain_cell(label)])[0]


def _columns(texts: Any) -> dict[str, list[Any]]:
    cells = np.asarray(texts, dtype=object)
    cells = cells[:, None] if cells.ndim == 1 else cells
    if cells.ndim != 2 or cells.shape[1] not in (1, 2):
        raise InputError(f"X must have one column of texts, or two for pairs, and its shape is {cells.shape}.")
    return dict(zip(("text", "text_pair"), cells.T.tolist(), strict=False))
