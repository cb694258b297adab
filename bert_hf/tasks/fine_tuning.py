"""What classifying and tagging share: which rows serve for what, and the settings of training."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from transformers import EarlyStoppingCallback

from bert_hf.arguments import FineTuningArguments
from bert_hf.convert.configs import head_of
from bert_hf.convert.loading import load_config
from bert_hf.data.splits import hold_out_stratified, text_ids
from bert_hf.files.reading import Source, Texts
from bert_hf.inference.scores import Scores, scored_split
from bert_hf.model import BertHFConfig
from bert_hf.runs.run import Run
from bert_hf.tasks import memory


def sources(arguments: FineTuningArguments) -> dict[str, Source]:
    """Of `train`, and of `validation` and `test` where there are such data."""
    held_out = {"validation": arguments.held_out_source("validation"), "test": arguments.held_out_source("test")}
    return {"train": arguments.training_source()} | {name: source for name, source in held_out.items() if source}


def fingerprints(files: Mapping[str, Texts]) -> dict[str, Any]:
    """What a resume must not change."""
    return {f"{'eval' if name == 'validation' else name}_data": texts.fingerprint for name, texts in files.items()}


def chooses_an_epoch(run: Run) -> bool:
    """Whether the user has asked that validation choose the weights. By default they are those of the last step."""
    flags = run.training
    if any(isinstance(callback, EarlyStoppingCallback) for callback in run.callbacks):
        return True
    if flags.get("lr_scheduler_type") in ("reduce_lr_on_plateau", "greedy"):  # these follow the validation metric
        return True
    return bool(flags.get("load_best_model_at_end", {"metric_for_best_model", "greater_is_better"} & flags.keys()))


def split_rows(
    run: Run,
    files: Mapping[str, Texts],
    labels: Mapping[str, np.ndarray],
    hold_out: Callable[[], np.ndarray],
    subset: Callable[[np.ndarray, np.ndarray, int | None, int], np.ndarray],
) -> tuple[dict[str, tuple[str, np.ndarray]], dict[str, Any], np.ndarray]:
    """For each split that has rows, its file and its rows there; the counts to report; and the new model's `seen`.

    The splits are `train`, `eval` and `test`. Rows that choose an epoch would flatter it, so where one is chosen, half
    of the validation rows become the split `selection`, which is not scored. Neither are rows that the model to start
    from, or the teacher, has learned.

    Args:
        files: The data of `train`, and perhaps of `validation` and `test`. `labels` has each one's, a row for a text.
        hold_out: Gives a mask of the training file's rows to validate on, where there is no file for that.
        subset: Chooses at most so many of some rows, given the labels and a seed.
    """
    arguments, choices = run.arguments, run.choices
    ids = {name: text_ids(texts.dataset, texts.fingerprint) for name, texts in files.items()}
    file_of = {"train": "train", "eval": "validation" if "validation" in files else "train", "test": "test"}
    most = {"train": arguments.max_train_samples, "eval": arguments.max_eval_samples, "test": None}
    holds_out = "validation" not in files and arguments.validation_split_percentage != 0
    seen, is_known = seen_earlier(run)
    is_seen = {name: np.isin(found, seen) for name, found in ids.items()}

    def choose(split: str) -> np.ndarray:
        name = file_of[split]
        rows = np.arange(len(ids[name]))
        if name == "train":
            held = hold_out() & ~is_seen[name] if holds_out else np.zeros(len(rows), bool)
            rows = rows[held if split == "eval" else ~held]
        else:
            rows = rows[~is_seen[name]]
        return subset(rows, labels[name], most[split], run.data_seed)

    splits = {
        split: (name, choices.keep_rows(f"{split}_rows", len(ids[name]), partial(choose, split)))
        for split, name in file_of.items()
        if name in files
    }
    name, rows = splits["eval"]
    if choices.keep("halves_validation", chooses_an_epoch(run)) and len(rows):
        scored = choices.keep_rows(
            "scored_rows", len(ids[name]), lambda: rows[hold_out_stratified(ids[name][rows], labels[name][rows], 50, 0)]
        )
        splits |= {"eval": (name, scored), "selection": (name, np.setdiff1d(rows, scored))}

    report = {f"{split}_samples": len(rows) for split, (_, rows) in splits.items() if len(rows)}
    for name, texts in files.items():
        kind = "" if name == "train" else f"{name} "
        report |= {f"skipped {kind}{reason}": count for reason, count in texts.skipped.items()}
        if name != "train":
            report[f"{name}_texts_also_in_train"] = int(np.isin(ids[name], ids["train"]).sum())
        if is_seen[name].any():
            report[f"{name}_texts_seen_earlier"] = int(is_seen[name].sum())
    report |= {} if is_known else {"may_have_seen_the_scored_rows": True}
    seen = np.union1d(seen, ids["train"][splits["train"][1]])
    return {split: found for split, found in splits.items() if len(found[1])}, report, seen


def seen_earlier(run: Run) -> tuple[np.ndarray, bool]:
    """The `text_ids` that the model to start from and the teacher have learned, and whether those are all."""
    names = filter(None, (*run.arguments.named_models, getattr(run.arguments, "teacher", None)))
    found = [memory.read(name).get("seen") for name in names if head_of(load_config(name))]
    known = [ids for ids in found if ids is not None]
    return np.concatenate([np.zeros(0, np.uint64), *known]), len(known) == len(found)


def fine_tuning_rate(config: BertHFConfig) -> float:
    if config.from_scratch:
        return min(4e-4 * 256 / config.hidden_size, 1e-3)
    rate = 3e-5 * (768 / config.hidden_size) ** 1.5 * (12 / config.num_hidden_layers) ** 0.5
    # Several labels a text are learned more slowly than one class.
    return min(rate * (2 if config.problem_type == "multi_label_classification" else 1), 3e-4)


def tuning_settings(run: Run, metric: str, **usual: float) -> dict[str, Any]:
    """The `settings` of `fit`. `usual` has the task's rate, batch and epochs."""
    return {
        "warmup_steps": 0.1,
        "weight_decay": 0.01,
        "eval_strategy": "steps" if "eval_steps" in run.training else "epoch",
        "metric_for_best_model": metric,
        "load_best_model_at_end": chooses_an_epoch(run),
        "muon": bool(run.arguments.muon),
        "max_minutes": run.arguments.max_minutes,
        **usual,
        **run.training,
    }


def rows_scored(results: Mapping[str, Any], split: str) -> str:
    """The heading of a summary."""
    rows = f"On {results[f'{split}_samples']:,} {'test' if split == 'test' else 'held-out'} rows"
    return f"{rows}, which chose the epoch" if results.get(f"{split}_chose_the_epoch") else rows


def lines_on_seen_rows(results: Scores) -> list[str]:
    """For a summary."""
    earlier = "The model that this run started from, or its teacher,"
    count = sum(value for name, value in results.items() if name.endswith("_texts_seen_earlier"))
    lines = [f"{earlier} had learned {count:,} of the rows, so those were not scored."] if count else []
    if results.get("may_have_seen_the_scored_rows") and scored_split(results):
        lines.append(f"{earlier} does not say which rows it learned. If these are among them, the scores are too high.")
    return lines


def mark_if_chosen(run: Run) -> dict[str, bool]:
    """A run that an earlier release began goes on choosing its epoch by the rows that are scored."""
    chosen = run.choices.values
    is_chosen = chosen.get("load_best_model_at_end") and not chosen["halves_validation"]
    return {"eval_chose_the_epoch": True} if is_chosen else {}
