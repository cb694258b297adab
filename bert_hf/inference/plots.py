"""The loss curve and the confusion matrix."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure

_MOST_CLASSES_SHOWN = 100
_LONGEST_NAME = 30


def plot_losses(history: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    logged = dict.fromkeys(key for entry in history for key in entry if key.endswith("loss") and key != "train_loss")
    # Where the loss has named parts, those are shown in its place.
    trained = [key for key in logged if key != "loss" and not key.startswith("eval_")] or ["loss"]
    for name in trained:
        for key, style, label in ((name, "-", name), (f"eval_{name}", "o", f"{name}, held out")):
            if points := [(entry["step"], entry[key]) for entry in history if key in entry]:
                axes.plot(*zip(*points, strict=True), style, label=label)
    # A held-out loss that nothing is trained on is a baseline's.
    for key in logged.keys() - {"loss", "eval_loss", *trained, *(f"eval_{name}" for name in trained)}:
        level = next(entry[key] for entry in reversed(history) if key in entry)
        axes.axhline(level, color="grey", linestyle="--", label=key.removeprefix("eval_"))
    axes.set(xlabel="step", ylabel="loss")
    if axes.lines:
        axes.legend()
    figure.savefig(path, dpi=110)


def plot_confusion(
    true: np.ndarray, predicted: np.ndarray, rows: np.ndarray, support: np.ndarray, names: list[str], path: Path
) -> None:
    """Takes `metrics.confusions`. Beyond the commonest classes, the rest share a last row and column."""
    shown = np.sort(np.argsort(-support, kind="stable")[:_MOST_CLASSES_SHOWN])
    labels = tick_labels(names, shown)
    if len(shown) < len(names):
        labels.append(f"the other {len(names) - len(shown)} classes")
    places = np.full(len(names), len(shown))
    places[shown] = np.arange(len(shown))
    counts = np.zeros((len(labels), len(labels)), int)
    np.add.at(counts, (places[true], places[predicted]), rows)
    shares = counts / np.bincount(places, support).clip(min=1)[:, None]

    side = 5 + min(0.3 * len(labels), 6 + 0.1 * len(labels))
    figure = Figure(figsize=(side, side), layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    size = 10 if len(labels) <= 30 else 7
    axes.set_xticks(range(len(labels)), labels, rotation=90, parse_math=False, fontsize=size)  # "$5" stays text
    axes.set_yticks(range(len(labels)), labels, parse_math=False, fontsize=size)
    axes.set(xlabel="predicted", ylabel="true")
    if labels[: len(shown)] != [names[index] for index in shown]:
        axes.set_title("#N is the class with id N in per_class.csv and in the model card", fontsize=9)
    for row, column in np.argwhere(counts).tolist():
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, fontsize=size - 2)
    figure.savefig(path, dpi=110)


def tick_labels(names: list[str], shown: np.ndarray) -> list[str]:
    """Each class's name; or its number, where the name is too long, or the font cannot write it."""
    glyphs = font_manager.get_font(font_manager.findfont(font_manager.FontProperties())).get_charmap()

    def label(index: int) -> str:
        name = names[index]
        if any(ord(letter) not in glyphs for letter in name):
            return f"#{index}"
        return name if len(name) <= _LONGEST_NAME else f"#{index} {name[:_LONGEST_NAME]}…"

    return [label(index) for index in shown]
