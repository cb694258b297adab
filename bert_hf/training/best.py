"""The weights that did best on validation. They wait in memory, so that keeping them needs no checkpoint."""

from pathlib import Path
from typing import Any

from safetensors.torch import load, save_file
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

_FILE = "best_weights.safetensors"


class KeepBest(TrainerCallback):
    def __init__(self, metric: str, greater_is_better: bool) -> None:
        self.metric = f"eval_{metric}"
        self.sign = 1 if greater_is_better else -1
        self.weights: dict[str, Tensor] = {}

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        metrics = kwargs["metrics"]
        if not metrics or not state.global_step:  # --eval_on_start scores a model that has learned nothing yet
            return
        if state.best_metric is None or self.sign * metrics[self.metric] >= self.sign * state.best_metric:
            state.best_metric, state.best_global_step = metrics[self.metric], state.global_step
            self.weights = {name: values.to("cpu", copy=True) for name, values in kwargs["model"].state_dict().items()}

    def save(self, checkpoint: Path) -> None:
        if self.weights:
            save_file(self.weights, checkpoint / _FILE)

    def load(self, checkpoint: Path) -> None:
        if (checkpoint / _FILE).exists():
            self.weights = load((checkpoint / _FILE).read_bytes())

    def restore(self, model: nn.Module) -> None:
        if self.weights:
            model.load_state_dict(self.weights)
