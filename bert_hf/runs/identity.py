"""What makes a run the same run: its data's and model's contents, the flags that shape the weights, and its choices."""

import base64
import json
import zlib
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

import numpy as np
import xxhash

from bert_hf.arguments import RunArguments

# These may change between a run and its resume. Data and models count by their contents, not by their names.
_FREE_TO_CHANGE = {
    "train_file", "validation_file", "test_file", "dataset_name", "dataset_config_name", "encoding", "column_names",
    "train_split_name", "validation_split_name", "test_split_name", "text_column_names", "label_column_name",
    "model_name_or_path", "tokenizer_name", "recipe", "output_dir", "save_minutes", "cuda_graphs", "overwrite",
    "trust_remote_code", "training", "model_size", "config_overrides", "unlabelled_file", "teacher",
}  # fmt: skip
# Of the fields of TrainingArguments.
SHAPE_THE_WEIGHTS = [
    "learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "max_steps", "optim", "optim_args",
    "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm", "label_smoothing_factor", "seed",
    "data_seed", "train_sampling_strategy", "dataloader_drop_last", "load_best_model_at_end", "metric_for_best_model",
    "greater_is_better",
]  # fmt: skip


def own_settings(arguments: RunArguments) -> dict[str, Any]:
    """Those of our own arguments that are set, and that a resume must not change."""
    return {
        field.name: getattr(arguments, field.name)
        for field in fields(arguments)
        if field.name not in _FREE_TO_CHANGE and getattr(arguments, field.name) != field.default
    }


def given_settings(arguments: RunArguments, processes: int) -> dict[str, Any]:
    """The same with Trainer's. The batch may be split another way, as long as the global batch stays."""
    training = arguments.training
    given = own_settings(arguments)
    given |= {name: training[name] for name in (*SHAPE_THE_WEIGHTS, "num_train_epochs") if name in training}
    if metric := given.get("metric_for_best_model"):
        given["metric_for_best_model"] = metric.removeprefix("eval_")
    if size := training.get("per_device_train_batch_size"):
        given["global_batch"] = size * (training.get("gradient_accumulation_steps") or 1) * processes
    return given


def differences(record: Mapping[str, Any], inputs: Mapping[str, Any]) -> list[str]:
    """How `inputs` differ from the recorded run's. Spelling out what that run chose by itself is no difference."""
    before, now = record["choices"] | record["inputs"], json.loads(json.dumps(inputs))
    return [
        f"{name} was {_shown(before.get(name))}, now {_shown(now.get(name))}"
        for name in record["inputs"] | now
        if before.get(name) != now.get(name)
    ]


def _shown(value: Any) -> Any:
    return "unset" if value is None else value


def vocabulary_digest(vocabulary: Mapping[str, int]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(sorted(vocabulary, key=vocabulary.__getitem__)).encode())


class Choices:
    """What a run chose for itself. A resume repeats it, also on another device or in a release with other defaults."""

    def __init__(self, earlier: Mapping[str, Any] | None = None) -> None:
        self.values = dict(earlier or {})

    def keep[T](self, name: str, value: T) -> T:
        """`value` in a new run, and what was chosen at its start in a resumed one. It must be fit for JSON."""
        if self.values.get(name) is None:
            self.values[name] = value
        return self.values[name]

    def keep_rows(self, name: str, count: int, choose: Callable[[], np.ndarray]) -> np.ndarray:
        """The same for a choice among `count` rows, as their numbers in order. Only a new run calls `choose`."""
        if name not in self.values:
            chosen = np.zeros(count, bool)
            chosen[choose()] = True
            self.values[name] = base64.b64encode(zlib.compress(np.packbits(chosen).tobytes())).decode()
        bits = np.frombuffer(zlib.decompress(base64.b64decode(self.values[name])), np.uint8)
        return np.flatnonzero(np.unpackbits(bits, count=count))

    def of_step(self, step: str) -> dict[str, Any]:
        """The training settings of a step. Those of the run's own model, whose step has no name, are among `values`."""
        return self.values.setdefault("steps", {}).setdefault(step, {}) if step else self.values
