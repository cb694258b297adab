"""When to log, save and stop: by the clock, by progress and on a signal. And the bar that shows that progress."""

import signal
import statistics
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.optim.lr_scheduler import LambdaLR
from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.utils import is_in_notebook

from bert_hf.data.batches import StepSampler
from bert_hf.errors import describe
from bert_hf.training.arguments import FastPathOptions
from bert_hf.training.processes import Processes

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_WORTH_SAVING = 60  # seconds of training
_MOST_SECONDS_BETWEEN_LOGS = 120  # a loss that is not finite is noticed at the next log
_SPEEDS_OF_EVALUATION = ("_runtime", "_samples_per_second", "_steps_per_second")
_OF_PRETRAINING = ("eval_mlm_accuracy", "eval_nsp_accuracy")


@dataclass
class Progress:
    """Saved with each checkpoint."""

    share: float = 0.0  # of the whole run, from 0 to 1
    seconds: float = 0.0
    tokens: int = 0
    loss_sum: float = 0.0

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds if self.seconds else 0.0


class Clock(TrainerCallback):
    """It comes before the user's callbacks, so that theirs is the last word."""

    sampler: StepSampler  # which it tells the epoch

    def __init__(self, processes: Processes, options: FastPathOptions) -> None:
        self.processes, self.options = processes, options
        self.budget = 60 * options.max_minutes if options.max_minutes else None
        self.progress = Progress()
        self.interrupted = self._signalled = False
        self._step_seconds: deque[float] = deque(maxlen=15)

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        def note(*_: Any) -> None:
            self._signalled = True

        caught = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, note) for number in caught}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        state.compute_steps(args, state.max_steps)  # a resumed state has the intervals of the earlier command
        self._last_step = time.monotonic()
        self._saved_at = self._logged_at = self.progress.seconds
        self.interrupted = self._signalled = False
        self.sampler.epoch = state.global_step // self.sampler.steps

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self.sampler.epoch += 1

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        now, progress = time.monotonic(), self.progress
        seconds, self._last_step = now - self._last_step, now
        # The main process's clock counts for all, and a signal to any process stops all.
        seconds, signals = self.processes.sum(np.array([seconds * self.processes.is_main, self._signalled])).tolist()
        share_before = progress.share
        progress.share = max(state.global_step / state.max_steps, self._share_of_budget(seconds))
        progress.seconds += seconds
        done = progress.share >= 1
        self.interrupted = bool(signals)

        if self.options.save_minutes and args.save_strategy != "no":
            unsaved = progress.seconds - self._saved_at
            save_due = unsaved >= 60 * self.options.save_minutes and not done
            on_a_save_step = args.save_strategy == "steps" and state.global_step % state.save_steps == 0
            # What follows the last step (scoring a test file, writing the results) can fail or be cut off too. A run
            # too short for that to matter is spared Trainer's last checkpoint.
            control.should_save = save_due or on_a_save_step or done and unsaved > _WORTH_SAVING
            control.should_evaluate |= save_due and self.options.eval_with_timed_saves
        control.should_save |= self.interrupted
        control.should_training_stop |= self.interrupted or done
        control.should_evaluate |= done and args.eval_strategy == "steps"
        if marks := self.options.logs_per_run:
            passed_a_mark = int(progress.share * marks) > int(share_before * marks)
            control.should_log |= passed_a_mark or progress.seconds - self._logged_at > _MOST_SECONDS_BETWEEN_LOGS
        if control.should_save:
            self._saved_at = progress.seconds
        if control.should_log:
            self._logged_at = progress.seconds

    def _share_of_budget(self, seconds: float) -> float:
        """Spreads what is left of the schedule over the time that is left.

        A stall (compiling, saving, evaluating) shortens that time but moves the schedule by one ordinary step only;
        otherwise the first step's compilation alone could skip the warm-up.
        """
        if not self.budget:
            return 0.0
        seconds_left = self.budget - self.progress.seconds - seconds
        if seconds_left <= 0:
            return 1.0
        self._step_seconds.append(seconds)
        ordinary = min(seconds, 3 * statistics.median_low(self._step_seconds)) if len(self._step_seconds) > 2 else 0.0
        return self.progress.share + (1 - self.progress.share) * ordinary / (ordinary + seconds_left)

    def drive(self, scheduler: LambdaLR, args: TrainingArguments, steps: int) -> None:
        """Has the schedule read at the run's share of the time budget, where that is ahead of its step."""
        counted_warmup = args.warmup_steps if args.warmup_steps >= 1 else 0
        has_no_end = args.lr_scheduler_type == "inverse_sqrt" and counted_warmup

        def place(step: int) -> float:
            share = self.progress.share
            if share * steps <= step + 1:
                return step
            warmed = max(step, 10 * share * counted_warmup)  # a warm-up counted in steps ends within a tenth
            return warmed if has_no_end or warmed < counted_warmup else max(counted_warmup, share * steps)

        def by_the_clock(factor: Callable) -> Callable[[int], float]:
            return lambda step: factor(place(step))

        scheduler.lr_lambdas = [by_the_clock(factor) for factor in scheduler.lr_lambdas]


class ProgressBar(TrainerCallback):
    """A terminal or a notebook gets a bar with the loss on it, and a log file a line at each tenth of the run.

    Evaluations get a line, at most one for each tenth. Whoever sets the steps between logs gets every log.
    """

    def __init__(self, clock: Clock) -> None:
        self.clock, self.in_notebook = clock, is_in_notebook()
        self.bar: Any = None
        self._tenths = {True: 0, False: -1}  # of the run, at the last line on training and on an evaluation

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
        share, is_brief = self.clock.progress.share, bool(self.clock.options.logs_per_run)
        if "loss" in logs and not self.bar.disable and (is_brief or self.in_notebook):
            self.bar.set_postfix_str(describe({"loss": logs["loss"]}), refresh=False)
            return
        if is_brief:
            if int(10 * share) == self._tenths["loss" in logs]:
                return
            self._tenths["loss" in logs] = int(10 * share)
        shown = {name: value for name, value in logs.items() if not name.endswith(_SPEEDS_OF_EVALUATION)}
        if is_brief:
            wanted = {"loss", "eval_loss", "eval_accuracy", f"eval_{args.metric_for_best_model}", *_OF_PRETRAINING}
            shown = {name.replace("eval_", "held-out "): value for name, value in shown.items() if name in wanted}
        tqdm.write(f"{share:4.0%}  step {state.global_step}  {describe(shown)}", file=sys.stderr)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.bar.close()
        self.bar = None
