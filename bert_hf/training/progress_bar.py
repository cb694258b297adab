"""One bar for runs measured in steps and in minutes alike."""

import sys
from typing import Any

from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from bert_hf.training.pace import Pace


def describe(values: dict[str, Any]) -> str:
    def number(value: Any) -> str:
        return str(value) if not isinstance(value, float) else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"

    return "  ".join(f"{name} {number(value)}" for name, value in values.items())


class ProgressBar(TrainerCallback):
    def __init__(self, pace: Pace) -> None:
        self.pace = pace
        self.bar = tqdm(disable=True)

    def on_train_begin(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        self.bar = tqdm(
            total=100,
            initial=100 * self.pace.progress.share,
            bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
            disable=args.disable_tqdm or None,  # None: shown on a terminal only; a log file has the lines below
        )

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.bar.update(100 * self.pace.progress.share - self.bar.n)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if "train_runtime" not in kwargs["logs"]:  # Trainer's own summary; the command prints the results
            line = f"{self.pace.progress.share:4.0%}  step {state.global_step}  {describe(kwargs['logs'])}"
            tqdm.write(line, file=sys.stderr)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.bar.close()
