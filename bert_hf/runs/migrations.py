"""Reading the run.json of an earlier release. Each function takes a record one format further."""

import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from bert_hf.files.own_files import OwnFiles
from bert_hf.runs.identity import vocabulary_digest
from bert_hf.training.checkpoints import Checkpoints

_CONTENTS = ["corpus", "validation data", "train data", "eval data", "test data", "starting weights"]
_UNKNOWN_TO_FORMAT_2 = [
    "replays", "word_path", "reads_class_names", "may_stay_frozen", "freezes_embeddings",
    "learns_from_rows_with_no_label",
]  # fmt: skip
_MODEL_FILES = [
    "model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json", "attention.py",
    "configuration_bert_hf.py", "kernels.py", "layers.py", "modeling_bert_hf.py", "truncation.py",
]  # fmt: skip


def from_format_1(record: dict[str, Any], folder: Path, inputs: dict[str, Any]) -> dict[str, Any]:
    """It recorded every setting after defaults, and no rows. `inputs` are those of the command that has met it."""
    settings = record["identity"]
    choices = {"splits_as_format_1": True, **record["choices"]}
    choices |= {name: value for name, value in settings.items() if name not in _CONTENTS and value is not None}
    for stage in ("", "adaptation's ") if settings.get("adapt_epochs") else ("",):
        optimizer, best = choices.pop(f"{stage}optimizer"), choices.pop(f"{stage}best model by", None)
        choices |= {f"{stage}muon": optimizer == "muon", f"{stage}load_best_model_at_end": best is not None}
        if optimizer not in ("muon", "adamw"):
            choices[f"{stage}optim"] = optimizer
        if best:
            direction, metric = best.split()
            choices[f"{stage}metric_for_best_model"] = metric.removeprefix("eval_")
            choices[f"{stage}greater_is_better"] = direction == "highest"
    if "corpus" in settings:
        length = min(512, settings["config.max_position_embeddings"]) if settings["starting weights"] else 128
        choices = {"max_seq_length": length, "join_lines": False, "tokenizer_type": "wordpiece"} | choices
        choices["sample_losses"] = False
    else:
        choices = {"class_weights": "none", "fit_head": False, "calibrate": False, "has a trial": False} | choices

    saved = folder if record["finished"] else Checkpoints(folder).latest()
    if saved and all((saved / name).exists() for name in ("config.json", "tokenizer.json", "trainer_state.json")):
        config, state = (json.loads((saved / name).read_bytes()) for name in ("config.json", "trainer_state.json"))
        choices = {name: config.get(name) for name in ("max_seq_length", "pooling", "truncation")} | choices
        vocabulary = Tokenizer.from_file(str(saved / "tokenizer.json")).get_vocab()
        choices["starting vocabulary"] = vocabulary_digest(vocabulary)
        # Only the steps were recorded. Epochs given now are this run's if they come to as many.
        steps_an_epoch, epochs = round(state["global_step"] / state["epoch"]), inputs.get("num_train_epochs", 0)
        if math.ceil(epochs * steps_an_epoch) == settings["max_steps"] or "max_steps" in inputs:
            choices["num_train_epochs"] = epochs
    else:  # only its adaptation has saved anything
        choices |= {name: inputs.get(name) for name in ("starting_vocabulary", "num_train_epochs")}
        choices = {"pooling": "last4", "truncation": "head_tail"} | choices
    contents = {name: settings[name] for name in _CONTENTS if settings.get(name) is not None}
    if "eval_data" not in inputs and contents.get("eval data") == contents.get("train data"):
        contents.pop("eval data", None)  # a held-out share was recorded under the name of the training data
    return {"format_version": 2, "id": "", "finished": record["finished"], "inputs": contents, "choices": choices}


def from_format_2(record: dict[str, Any], folder: Path, inputs: dict[str, Any]) -> dict[str, Any]:
    """Its keys were phrases, its only step was the adaptation, and self-training's teacher was a run of its own."""
    choices, steps = dict(record["choices"]), {}
    choices["few_labels"] = choices.pop("has a trial", False)
    if choices["few_labels"]:  # the model learns from all rows, and only its trial from those that were recorded
        del choices["train rows"], choices["eval rows"]
    choices["loss_weights"] = choices.pop("weights of the classes", None)
    choices |= dict.fromkeys(_UNKNOWN_TO_FORMAT_2, False) | {"prefix": ""}
    choices["rows_with_no_label"] = inputs.get("rows_with_no_label")  # it skipped them, so they may be any
    choices["halves_validation"] = False  # all held-out rows chose the epoch
    if choices.get("adapt_epochs"):
        steps["adapted"] = {name.partition("'s ")[2]: choices[name] for name in choices if "adaptation's " in name}
    if "unlabelled rows" in choices and "teacher" not in record["inputs"]:
        steps["teacher"] = {}
        with suppress(OSError, ValueError, KeyError):  # unless it had not begun
            teacher = json.loads((folder / "teacher" / "run.json").read_bytes())
            steps["teacher"] = teacher["choices"] | {"run_id": teacher["id"]}
    choices = {name: value for name, value in choices.items() if "'s " not in name} | {"steps": steps}
    return _with_plain_keys(record | {"choices": choices})


def _with_plain_keys(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    return {re.sub("[ -]", "_", name): _with_plain_keys(value) for name, value in values.items()}


def find_files_of_format_1(record: dict[str, Any], results: OwnFiles, adapted: OwnFiles) -> None:
    """It listed no files. This counts as ours its own model, or the one that it was about to replace."""
    if record["identity"].get("adapt_epochs"):
        adapted.count_as_ours(_MODEL_FILES)
    folder = results.folder
    if (folder / "modeling_bert_hf.py").exists() and (folder / "all_results.json").exists():
        results.count_as_ours([*_MODEL_FILES, "all_results.json", "trainer_state.json", "loss.png"])
        if (folder / "README.md").is_file() and b"Trained with bert-hf." in (folder / "README.md").read_bytes():
            results.count_as_ours(["README.md"])
        if b"_baseline_" in (folder / "all_results.json").read_bytes():  # a classifier that was scored
            results.count_as_ours(["confusion_matrix.png", "per_class.csv", "mistakes.csv"])
