"""Suggested rows against random ones, with the true labels standing in for the person; and finding wrong labels."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from benchmarks import inputs, quality
from benchmarks.jobs import Job

# The rows of a round, and after which rounds a classifier is trained: on suggested rows, and on random ones.
CURVES = {
    "banking77-all": (94, (2, 5), (2, 5, 13)),
    "tweet-emotion-all": (32, (1, 2, 4, 6), (1, 2, 4, 6)),
    "sst2-10000": (32, (1, 2, 4, 6), (1, 2, 4, 6)),
}
_SEEDS = 3


def curves(data: str, name: str, seed: int) -> dict[str, float]:
    """Test accuracy by the way of picking and the count of labels, and the seconds of the slowest later round."""
    import bert_hf

    (train, _, test), (count, *rounds) = quality.load(data, name, seed), CURVES[name]
    pool, names, found = train.frame(), quality.ROWS[name].class_names or train.names, {}

    def accuracy(rows: pd.DataFrame) -> float:
        model = bert_hf.classify(rows, class_names=names, output_dir=tempfile.mkdtemp(), seed=seed)
        return model.evaluate(test.frame())["test_accuracy"]

    sheet, seconds = pool[["text"]].assign(label=None), []
    for number in range(1, max(rounds[0]) + 1):
        start = time.perf_counter()
        todo = bert_hf.suggest(sheet, count=count, class_names=names, seed=seed)
        seconds.append(time.perf_counter() - start)
        sheet.loc[todo.index, "label"] = pool["label"]
        if number in rounds[0]:
            found[f"suggested {number * count}"] = accuracy(sheet.dropna())
    found |= {f"random {number * count}": accuracy(pool[: number * count]) for number in rounds[1]}
    return found | {"seconds_a_round": max(seconds[1:])}


def doubts(data: str, seed: int) -> dict[str, float]:
    """A tenth of Banking77's labels are changed. The list is made before tuning, so a single step stands for that."""
    import bert_hf

    rows, rng, folder = quality.load(data, "banking77-all", seed)[0], np.random.default_rng(seed), tempfile.mkdtemp()
    changed = rng.choice(len(rows.labels), len(rows.labels) // 10, replace=False)
    rows.labels[changed] = (rows.labels[changed] + rng.integers(1, len(rows.names), len(changed))) % len(rows.names)
    bert_hf.classify(rows.frame(), output_dir=folder, seed=seed, max_steps=1)
    doubted = pd.read_csv(Path(folder, "doubtful_labels.csv"))["row"][: len(changed)] - 1
    return {"truly_wrong": np.isin(doubted, changed).sum() / len(changed)}


def _means(paths: inputs.Paths, title: str, function: Any, **options: Any) -> dict[str, Any]:
    runs = [
        Job(paths.work, f"{title} {seed}", function, data=paths.data, seed=seed, **options).result()
        for seed in range(_SEEDS)
    ]
    failed = [found for found in runs if "failed" in found]
    return failed[0] if failed else {key: float(np.mean([found[key] for found in runs])) for key in runs[0]}


def plot(results: dict[str, dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(3.3 * len(results), 3), layout="constrained")
    for axes, (name, found) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True):
        for way in ("suggested", "random"):
            points = {int(key.split()[1]): 100 * value for key, value in found.items() if key.startswith(way)}
            axes.plot(list(points), list(points.values()), "o-", label=way)
        axes.set(title=name.rpartition("-")[0], xlabel="labels", ylabel="test accuracy, %")
        axes.legend()
    figure.savefig(path, dpi=100)


def run(paths: inputs.Paths) -> Iterator[tuple[str, dict]]:
    results = {name: _means(paths, f"labelling {name}", curves, name=name) for name in CURVES}
    plot(results, paths.work / "labelling.png")
    yield f"Labelling, means of {_SEEDS} seeds; the picture is in {paths.work}", results
    yield "Doubtful labels", {"banking77": _means(paths, "doubts", doubts)}
