"""A run's figures as sentences, for its log and its card."""

from collections.abc import Mapping
from typing import Any

# What each count of a data report says, if it is not 0.
_SPLITS = {
    "train_samples": "{:,} rows to train on",
    "eval_samples": "{:,} held out",
    "selection_samples": "{:,} that choose the epoch",
    "test_samples": "{:,} to test on",
    "unlabelled_samples": "{:,} without labels",
}
_REMARKS = {
    "validation_texts_also_in_train": "{:,} validation text(s) also occur in the training data.",
    "test_texts_also_in_train": "{:,} test text(s) also occur in the training data.",
    "tokens_kept": "They have {:,} tokens.",
    "tokens_dropped": "{:,} tokens were cut off.",
    "unlabelled_left_out": "{:,} more unlabelled texts are left out.",
    "unknown_share": "The tokenizer does not know {:.2%} of the text.",
    "tokens_per_word": "A word is {:.1f} tokens on average.",
}


def listed(parts: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def of_the_data(report: Mapping[str, Any]) -> str:
    splits, remarks = (
        [form.format(report[name]) for name, form in forms.items() if report.get(name)] for forms in (_SPLITS, _REMARKS)
    )
    counts = {name.removeprefix("skipped "): count for name, count in report.items() if name.startswith("skipped ")}
    skipped = [f"{reason} ({count:,})" for reason, count in counts.items() if count]
    forms = {"The data has {}.": splits, "Skipped: {}.": skipped}
    return " ".join([*(form.format(listed(parts)) for form, parts in forms.items() if parts), *remarks])


def of_the_training(settings: Mapping[str, Any]) -> str:
    """Such as "AdamW at the rate 0.0002 and 16 rows a step, for ...", from `Run.settings`."""
    lengths = [f"{settings['epochs']:g} epoch(s) ({settings['steps']:,} steps)"] if "steps" in settings else []
    lengths += [f"at most {settings['max_minutes']:.3g} minutes"] if "max_minutes" in settings else []
    optimizer = {"adamw": "AdamW", "muon": "Muon"}.get(settings["optimizer"], settings["optimizer"])
    where = {"cpu": "the CPU", "cuda": "a GPU"}.get(settings["device"], settings["device"])
    where += f", in each of {settings['processes']} processes" * (settings["processes"] > 1)
    return (
        f"{optimizer} at the rate {settings['learning_rate']:.2g} and {settings['global_batch']:,} rows a step, "
        f"for {listed(lengths)}, in {settings['precision']} on {where}"
    )
