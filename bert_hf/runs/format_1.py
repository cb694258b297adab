"""Reads a run.json of format 1, which recorded every setting after defaults, and listed no files and no rows."""

import json
import math
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from bert_hf.files.own_files import OwnFiles
from bert_hf.runs.identity import vocabulary_digest
from bert_hf.training.checkpoints import Checkpoints

_CONTENTS = ["corpus", "validation data", "train data", "eval data", "test data", "starting weights"]
_MODEL_FILES = [
    "model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json", "attention.py",
    "configuration_bert_hf.py", "kernels.py", "layers.py", "modeling_bert_hf.py", "truncation.py",
]  # fmt: skip


def migrated(record: dict[str, Any], folder: Path, inputs: dict[str, Any]) -> dict[str, Any]:
    """The record in today's format. `inputs` are those of the command that has come upon it."""
    settings = record["identity"]
    choices = {"split rule": "format 1", **record["choices"]}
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
        choices |= {name: inputs.get(name) for name in ("starting vocabulary", "num_train_epochs")}
        choices = {"pooling": "last4", "truncation": "head_tail"} | choices
    contents = {name: settings[name] for name in _CONTENTS if settings.get(name) is not None}
    if "eval data" not in inputs and contents.get("eval data") == contents.get("train data"):
        contents.pop("eval data", None)  # a held-out share was recorded under the name of the training data
    return {"id": "", "finished": record["finished"], "inputs": contents, "choices": choices}


def find_files(record: dict[str, Any], results: OwnFiles, adapted: OwnFiles) -> None:
    """Counts as ours what a run of format 1 wrote: its own model, or the one that it was about to replace."""
    if record["identity"].get("adapt_epochs"):
        adapted.count_as_ours(_MODEL_FILES)
    folder = results.folder
    if (folder / "modeling_bert_hf.py").exists() and (folder / "all_results.json").exists():
        results.count_as_ours([*_MODEL_FILES, "all_results.json", "trainer_state.json", "loss.png"])
        if (folder / "README.md").is_file() and b"Trained with bert-hf." in (folder / "README.md").read_bytes():
            results.count_as_ours(["README.md"])
        if b"_baseline_" in (folder / "all_results.json").read_bytes():  # a classifier that was scored
            results.count_as_ours(["confusion_matrix.png", "per_class.csv", "mistakes.csv"])
