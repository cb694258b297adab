"""The weights that did best on validation. They wait in memory, so that keeping them needs no checkpoint."""

from pathlib import Path

from safetensors.torch import load, save_file
from torch import Tensor, nn
from transformers import TrainerState, TrainingArguments

_FILE = "best_weights.safetensors"


class BestWeights:
    """Empty unless `load_best_model_at_end` is set."""

    def __init__(self, args: TrainingArguments) -> None:
        self.wanted = args.load_best_model_at_end
        self.metric = f"eval_{(args.metric_for_best_model or 'loss').removeprefix('eval_')}"
        self.sign = 1 if args.greater_is_better else -1
        self.weights: dict[str, Tensor] = {}

    def consider(self, model: nn.Module, state: TrainerState, metrics: dict[str, float]) -> None:
        """Of equally good weights, the later ones are kept."""
        if not self.wanted or self.metric not in metrics or not state.global_step:  # at step 0, nothing is learned yet
            return
        if state.best_metric is None or self.sign * metrics[self.metric] >= self.sign * state.best_metric:
            state.best_metric, state.best_global_step = metrics[self.metric], state.global_step
            self.weights = {name: values.to("cpu", copy=True) for name, values in model.state_dict().items()}

    def save(self, checkpoint: Path) -> None:
        if self.weights:
            save_file(self.weights, checkpoint / _FILE)

    def load(self, checkpoint: Path) -> None:
        if self.wanted and (checkpoint / _FILE).exists():
            self.weights = load((checkpoint / _FILE).read_bytes())

    def restore(self, model: nn.Module) -> None:
        if self.weights:
            model.load_state_dict(self.weights)
