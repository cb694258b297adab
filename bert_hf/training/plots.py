"""The loss curve and the confusion matrix."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

_MOST_CLASSES_SHOWN = 30


def plot_losses(history: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    curves = {"loss": "training", "eval_loss": "validation"}
    if any("mlm_loss" in entry for entry in history):
        curves = {"mlm_loss": "MLM", "eval_mlm_loss": "MLM, held out"}
        curves |= {"nsp_loss": "NSP", "eval_nsp_loss": "NSP, held out"}
    for key, label in curves.items():
        if points := [(entry["step"], entry[key]) for entry in history if key in entry]:
            axes.plot(*zip(*points, strict=True), "o" if key.startswith("eval") else "-", label=label)
    if baselines := [entry["eval_unigram_loss"] for entry in history if "eval_unigram_loss" in entry]:
        axes.axhline(baselines[-1], color="grey", linestyle="--", label="word frequencies alone")
    axes.set(xlabel="step", ylabel="loss")
    if axes.lines:
        axes.legend()
    figure.savefig(path, dpi=110)


def plot_confusion(predictions: np.ndarray, references: np.ndarray, names: list[str], path: Path) -> None:
    """For the commonest classes. In a multi-label task, a cell counts rows with that true and that predicted label."""
    support = references.sum(0) if references.ndim == 2 else np.bincount(references, minlength=len(names))
    shown = np.sort(np.argsort(-support, kind="stable")[:_MOST_CLASSES_SHOWN])
    true, predicted = (
        part[:, shown] > 0 if part.ndim == 2 else part[:, None] == shown for part in (references, predictions)
    )
    counts = true.T.astype(np.int64) @ predicted
    shares = counts / np.maximum(support[shown, None], 1)

    side = 3.5 + 0.3 * len(shown)
    figure = Figure(figsize=(side, side), layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    labels = [names[index][:30] for index in shown]
    axes.set_xticks(range(len(shown)), labels, rotation=45, ha="right", parse_math=False)  # "$5" stays text
    axes.set_yticks(range(len(shown)), labels, parse_math=False)
    axes.set(xlabel="predicted", ylabel="true")
    for row, column in zip(*counts.nonzero(), strict=True):
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, fontsize=8)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(path, dpi=110)
