"""Scores with their 95% intervals, and showing them. A score `name` comes with `name_low` and `name_high`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import betaincinv

Scores = dict[str, Any]
_RESAMPLES = 1000
_MOST_GROUPS = 2000  # more rows than this are resampled in random groups, which gives the same spread sooner
_TAIL = 0.025
TITLES = {"accuracy": "accuracy", "micro_f1": "micro F1", "f1": "macro F1", "rmse": "RMSE", "mae": "MAE"}
_TITLES_OF_ENTITIES = {"precision": "precision", "recall": "recall", "f1": "F1", "accuracy": "accuracy"}


def resampled_sums(**by_row: np.ndarray) -> dict[str, np.ndarray]:
    """Each array, [rows, ...], summed over its rows, as [1 + resamples, ...]: the true sum, then those of a bootstrap.

    The result also has the number of `rows`. It is the Bayesian bootstrap, which weights rows and drops none, so that a
    class with a single row is in every resample.
    """
    count, rng = len(next(iter(by_row.values()))), np.random.default_rng(0)
    order, starts = rng.permutation(count), np.arange(0, count, -(-count // _MOST_GROUPS))
    weights = np.vstack([np.ones(len(starts)), rng.exponential(size=(_RESAMPLES, len(starts)))])
    by_row["rows"] = np.ones(count)
    return {name: weights @ np.add.reduceat(values[order], starts, dtype=np.float64) for name, values in by_row.items()}


def with_interval(name: str, values: np.ndarray, trials: float = 0) -> Scores:
    """`values` is a score on the rows themselves and then on each resample.

    A bootstrap knows no doubt about a few rows that are all right. So for a share of some `trials`, the interval is at
    least Clopper and Pearson's exact one.
    """
    value = float(values[0])
    bounds = [value, *np.quantile(values, [_TAIL, 1 - _TAIL])]
    if trials:
        hits, misses = value * trials, (1 - value) * trials
        bounds.append(betaincinv(hits, misses + 1, _TAIL) if hits > 0 else 0)
        bounds.append(betaincinv(hits + 1, misses, 1 - _TAIL) if misses > 0 else 1)
    return {name: value, f"{name}_low": float(min(bounds)), f"{name}_high": float(max(bounds))}


def precision_recall_f1(right: np.ndarray, given: np.ndarray, true: np.ndarray) -> dict[str, np.ndarray]:
    """From the counts of right answers, of all answers given, and of true labels. With nothing to count, each is 0."""
    shares = {"precision": (right, given), "recall": (right, true), "f1": (2 * right, given + true)}
    return {name: part / np.where(whole > 0, whole, 1) for name, (part, whole) in shares.items()}


def per_class(names: Sequence[str], right: np.ndarray, given: np.ndarray, true: np.ndarray) -> dict[str, list]:
    """The columns of per_class.csv, from counts that are each [rows, classes]."""
    sums = resampled_sums(right=right, given=given, true=true)
    found, support = precision_recall_f1(sums["right"], sums["given"], sums["true"]), sums["true"][0]
    f1 = [with_interval("f1", values, count) for values, count in zip(found["f1"].T, support, strict=True)]
    return {
        "label": list(names),
        **{name: values[0].round(4).tolist() for name, values in found.items()},
        "support": support.astype(int).tolist(),
        **{bound: [round(row[bound], 4) for row in f1] for bound in ("f1_low", "f1_high")},
    }


def per_class_lines(table: Mapping[str, list], most: int = 40) -> str:
    """`per_class`, for a log. Where there are too many classes to show, the weakest matter most."""
    names = table["label"]
    width = min(48, max(map(len, ["label", *names])))
    form = "{label:{width}} {precision:9.3f} {recall:7.3f} {f1:7.3f} ({f1_low:.2f}-{f1_high:.2f}) {support:8d}"
    lines = [f"{'label':{width}} precision  recall      f1 (95% range)  support"]
    for index in np.sort(np.argsort(table["f1"], kind="stable")[:most]):
        lines.append(form.format(width=width, **{name: column[index] for name, column in table.items()}))
    if len(names) > most:
        lines.append(f"These are the {most} weakest of {len(names)} classes. per_class.csv has all.")
    return "\n".join(lines)


def without_intervals(scores: Scores) -> Scores:
    return {name: value for name, value in scores.items() if not name.endswith(("_low", "_high"))}


def prefixed(prefix: str, scores: Scores) -> Scores:
    return {f"{prefix}_{name}": value for name, value in scores.items()}


def shown(scores: Scores, name: str) -> str:
    """Such as "79.2% (68.5-87.6)". The results of an earlier release have no intervals."""
    factor, form, unit = (1, ".4g", "") if name.endswith(("rmse", "mae")) else (100, ".1f", "%")
    value, *bounds = (
        format(factor * scores[key], form) for key in (name, f"{name}_low", f"{name}_high") if key in scores
    )
    return f"{value}{unit} ({'-'.join(bounds)})" if bounds else f"{value}{unit}"


def scored_split(results: Scores) -> str | None:
    """The split that a run's summary and reports are on: the test rows, if there are any."""
    return next((split for split in ("test", "eval") if f"{split}_samples" in results), None)


def score_table(results: Scores, heading: str, models: Mapping[str, str]) -> list[str]:
    """A line for each of the `models` that was scored. They map a result's prefix to what a person reads."""
    first = next(iter(models))
    titles = _TITLES_OF_ENTITIES if f"{first}_precision" in results else TITLES
    metrics = {name: title for name, title in titles.items() if f"{first}_{name}" in results}
    rows = [[heading, *metrics.values()]]
    for prefix, title in models.items():
        if all(f"{prefix}_{name}" in results for name in metrics):
            rows.append([f"  {title}", *(shown(results, f"{prefix}_{name}") for name in metrics)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [row[0].ljust(widths[0]) + "".join(map(str.rjust, row[1:], np.add(widths[1:], 3))) for row in rows]
    return [*lines, "In brackets is each score's 95% interval."] if "(" in lines[1] else lines
