"""Seeded held-out shares. Whatever belongs together stays on one side."""

import numpy as np

_FEWEST_IN_A_STRETCH = 4
_MOST_HELD_OUT = 5000  # rows that a default share holds out at most: more would only slow evaluation down


def hold_out_documents(documents: np.ndarray, percentage: float | None, seed: int) -> np.ndarray:
    """A mask of the rows held out, by whole documents; or, if nearly all are in huge documents, the end of one."""
    sizes = np.bincount(documents)
    if percentage is None:
        wanted = np.clip(0.01 * len(documents), min(0.1 * len(documents), 500), _MOST_HELD_OUT)
    else:
        wanted = percentage / 100 * len(documents)
    held, order = np.zeros(len(sizes), bool), np.random.default_rng(seed).permutation(len(sizes))
    small = sizes[order] <= 2 * wanted  # one huge document must not take most of the corpus with it
    if sizes[order[small]].sum() < wanted / 2 and wanted >= _FEWEST_IN_A_STRETCH:
        # A few books, or a list of samples with a stray blank line.
        end = sizes.cumsum()[order[~small][0]]
        return np.isin(np.arange(len(documents)), np.arange(end - round(wanted), end))
    if wanted and len(sizes) > 1:
        order = order[small | (sizes[order] == sizes.min())]
        held[order[: min(sizes[order].cumsum().searchsorted(wanted) + 1, len(sizes) - 1)]] = True
    return held[documents]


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


def subset(rows: np.ndarray, most: int | None, seed: int) -> np.ndarray:
    """A seeded choice, not the first rows: files are often sorted by label or source."""
    if most is None or most >= len(rows):
        return rows
    return np.sort(np.random.default_rng(seed).choice(rows, most, replace=False))
