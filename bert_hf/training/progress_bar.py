"""One bar for runs measured in steps and in minutes alike."""

import sys
from typing import Any

from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.utils import is_in_notebook

from bert_hf.errors import describe
from bert_hf.training.clock import Clock

_SPEEDS_OF_EVALUATION = ("_runtime", "_samples_per_second", "_steps_per_second")


class ProgressBar(TrainerCallback):
    """A log file gets a line for each log and no bar. A notebook gets the bar, with the loss on it, and evaluations."""

    def __init__(self, clock: Clock) -> None:
        self.clock, self.in_notebook = clock, is_in_notebook()
        self.bar: Any = None

    def on_train_begin(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        hidden = args.disable_tqdm or (False if self.in_notebook else None)  # None: shown on a terminal only
        form = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
        self.bar = tqdm(total=100, initial=100 * self.clock.progress.share, bar_format=form, disable=hidden)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.bar.update(100 * min(1.0, self.clock.progress.share) - self.bar.n)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        if self.bar is None or "train_runtime" in logs:  # outside training, the caller gets the figures back
            return
        if self.in_notebook and "loss" in logs and not self.bar.disable:
            self.bar.set_postfix_str(describe({"loss": logs["loss"]}), refresh=False)
            return
        shown = {name: value for name, value in logs.items() if not name.endswith(_SPEEDS_OF_EVALUATION)}
        tqdm.write(f"{self.clock.progress.share:4.0%}  step {state.global_step}  {describe(shown)}", file=sys.stderr)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.bar.close()
        self.bar = None
