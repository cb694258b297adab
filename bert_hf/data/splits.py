"""Seeded held-out shares and folds. Whatever belongs together stays on one side."""

from collections.abc import Callable, Sequence

import datasets
import numpy as np
import pyarrow as pa
import xxhash

from bert_hf.data.ragged import positions_in, starts_of
from bert_hf.data.randomness import draw
from bert_hf.files.cache import cached_map, digest

FOLDS = 5
_FEWEST_IN_A_STRETCH = 4
_MOST_HELD_OUT = 5000  # rows that a default share holds out at most: more would only slow evaluation down


def ids_of(columns: Sequence[Sequence[str]]) -> np.ndarray:
    """One number a row, equal for texts (or pairs) that differ at most by case and spacing."""
    texts = map("\0".join, zip(*columns, strict=True))
    return np.fromiter(
        (xxhash.xxh3_64_intdigest(" ".join(text.casefold().split()).encode()) for text in texts), np.uint64
    )


def text_ids(dataset: datasets.Dataset, fingerprint: str) -> np.ndarray:
    """The `ids_of` a data set's texts, through the cache."""
    names = [name for name in ("text", "text_pair") if name in dataset.column_names]

    def numbers(batch: pa.Table) -> pa.Table:
        return pa.table({"id": ids_of([batch[name].to_pylist() for name in names])})

    return cached_map(dataset, numbers, digest(fingerprint, "text ids"), "Finding copies")["id"].to_numpy()


def random_sample(ids: np.ndarray, is_labelled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of a sheet's distinct texts: those that were labelled as a random sample, and those that it would draw next.

    The sample is drawn in the order of the ids, which are hashes. So it is known again from the sheet alone, however
    the labels came back into that: it is the start of that order, as far as nearly all of it has labels.
    """
    order = ids.argsort()
    has_label = is_labelled[order]
    is_an_end = has_label & (has_label.cumsum() >= 0.8 * np.arange(1, len(ids) + 1))
    size = np.flatnonzero(is_an_end).max(initial=-1) + 1
    return order[:size][has_label[:size]], order[size:][~has_label[size:]]


def hold_out_documents(documents: np.ndarray, line_ids: np.ndarray, percentage: float | None, seed: int) -> np.ndarray:
    """A mask of the lines held out. None of them also occurs in training.

    Documents are held out whole, with their copies; or, if nearly all text is in huge documents, the end of one.
    """
    if percentage is None:
        wanted = np.clip(0.01 * len(documents), min(0.1 * len(documents), 500), _MOST_HELD_OUT)
    else:
        wanted = percentage / 100 * len(documents)
    lengths = np.bincount(documents)
    places = positions_in(lengths)
    groups = _numbered_in_order(np.add.reduceat(draw(line_ids, places), starts_of(lengths)))  # equal for copies
    sizes = np.bincount(groups[documents])
    order = np.random.default_rng(seed).permutation(len(sizes))
    small = sizes[order] <= 2 * wanted  # one huge document must not take most of the corpus with it
    held = np.zeros(len(documents), bool)
    if sizes[order[small]].sum() < wanted / 2 and wanted >= _FEWEST_IN_A_STRETCH and lengths.max() > 1:
        # A few books, or a list of samples with a stray blank line.
        copies = groups == order[~small][0]
        held = copies[documents] & (lengths[documents] - places <= round(wanted / copies.sum()))
    elif wanted and len(sizes) > 1:
        order = order[small | (sizes[order] == sizes.min())]
        count = min(sizes[order].cumsum().searchsorted(wanted) + 1, len(sizes) - 1)
        held = np.isin(groups, order[:count])[documents]
    # A line that other documents have too, such as "Yes." or a footer, is trained on with them.
    also_trained_on = line_ids[np.isin(line_ids, line_ids[held]) & ~held]
    return held & ~np.isin(line_ids, also_trained_on)


def _numbered_in_order(values: np.ndarray) -> np.ndarray:
    """[7, 3, 7, 5] gives [0, 1, 0, 2]."""
    _, first_places, numbers = np.unique(values, return_index=True, return_inverse=True)
    return first_places.argsort().argsort()[numbers]


def hold_out_stratified(text_ids: np.ndarray, labels: np.ndarray, percentage: float | None, seed: int) -> np.ndarray:
    """A mask of the rows held out: the same share of each class, with all copies of a text on one side."""
    share = min(0.1, _MOST_HELD_OUT / len(labels)) if percentage is None else percentage / 100
    _, first_rows, groups = np.unique(text_ids, return_index=True, return_inverse=True)
    strata = _strata(labels)[first_rows]
    sizes = np.bincount(groups)
    held = np.zeros(len(first_rows), bool)
    order = np.random.default_rng(seed).permutation(len(first_rows))
    owed = 0.0  # carried from class to class, or many small classes would each round their share down to nothing
    for stratum in np.unique(strata):
        members = order[strata[order] == stratum]
        midpoints = sizes[members].cumsum() - sizes[members] / 2
        owed += share * sizes[members].sum()
        taken = members[: min(midpoints.searchsorted(owed), len(members) - 1)]  # every class keeps a text to train on
        held[taken] = True
        owed = min(owed - sizes[taken].sum(), 1.0)
    return held[groups]


def _strata(labels: np.ndarray) -> np.ndarray:
    if labels.ndim == 2:  # multi-label: a row counts under its rarest label
        return np.where(labels > 0, labels.sum(0), np.inf).argmin(1)
    if labels.dtype.kind == "f":  # regression: up to ten bands of equal size
        bands = np.clip(len(labels) // 20, 1, 10)
        return np.quantile(labels, np.arange(1, bands) / bands).searchsorted(labels)
    return labels


def with_classes_on_both_sides(held: np.ndarray, text_ids: np.ndarray, labels: np.ndarray, seed: int) -> np.ndarray:
    """`held`, after moving a text across for each class that one side lacks. Training comes first."""
    held, rng = held.copy(), np.random.default_rng(seed)
    classes = _rows_of_each_class(labels)
    for rows in classes:
        if held[rows].all():
            held[text_ids == text_ids[rng.choice(rows)]] = False
    for rows in classes:
        for row in () if held[rows].any() else rng.permutation(rows):
            moved = held | (text_ids == text_ids[row])
            if not any(moved[others].all() for others in classes):
                held = moved
                break
    return held


def _rows_of_each_class(labels: np.ndarray) -> list[np.ndarray]:
    """Of the classes that occur. Regression has none."""
    if labels.ndim == 2:
        return [np.flatnonzero(column) for column in labels.T if column.any()]
    if labels.dtype.kind == "f":
        return []
    order = labels.argsort(kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


def subset(rows: np.ndarray, most: int | None, seed: int) -> np.ndarray:
    """A seeded choice, not the first rows: files are often sorted by label or source."""
    if most is None or most >= len(rows):
        return rows
    return np.sort(np.random.default_rng(seed).choice(rows, most, replace=False))


def subset_with_every_class(rows: np.ndarray, labels: np.ndarray, most: int | None, seed: int) -> np.ndarray:
    """A `subset` that has a row of each class, as far as `most` allows. `labels` is indexed by `rows`."""
    if most is None or most >= len(rows):
        return rows
    rng = np.random.default_rng(seed)
    one_of_each = subset(np.unique([rng.choice(places) for places in _rows_of_each_class(labels[rows])]), most, seed)
    sure = rows[one_of_each.astype(int)]
    return np.union1d(sure, subset(np.setdiff1d(rows, sure), most - len(sure), seed))


def deal_folds(text_ids: np.ndarray, labels: np.ndarray, seed: int) -> np.ndarray:
    """Each row's fold: classes spread evenly, and copies of a text together.

    A text that is alone in its class gets -1, and is always trained on: without it, the class could not be learned.
    """
    _, first_rows, groups = np.unique(text_ids, return_index=True, return_inverse=True)
    strata = _strata(labels)[first_rows]
    order = np.lexsort((np.random.default_rng(seed).random(len(strata)), strata))
    folds = order.argsort() % FOLDS
    if labels.ndim == 1 and labels.dtype.kind != "f" or len(strata) == 1:
        folds[np.bincount(strata)[strata] == 1] = -1
    return folds[groups]


def out_of_fold(folds: np.ndarray, width: int, predict: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
    """[rows that have a fold, width]. `predict` gets two masks: the rows to learn from, and those to answer."""
    found = np.zeros((len(folds), width), np.float32)
    for fold in np.unique(folds[folds >= 0]):
        found[folds == fold] = predict(folds != fold, folds == fold)
    return found[folds >= 0]
