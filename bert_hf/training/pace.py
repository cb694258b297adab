"""When to log, save and stop: by the clock, by progress and on a signal, with all processes agreeing."""

import signal
import statistics
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from bert_hf.training.processes import Processes

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_WORTH_SAVING = 60  # seconds of training
_LOGS_PER_RUN = 50
_MOST_SECONDS_BETWEEN_LOGS = 120  # a loss that is not finite is noticed at the next log


@dataclass
class Progress:
    """Saved with each checkpoint."""

    share: float = 0.0  # of the whole run, from 0 to 1
    seconds: float = 0.0
    tokens: int = 0
    loss_sum: float = 0.0


class Pace(TrainerCallback):
    def __init__(self, processes: Processes, max_minutes: float | None, save_minutes: float, by_itself: set[str]):
        """`by_itself` names what the user left to us, of "logging" and "eval"."""
        self.processes, self.by_itself = processes, by_itself
        self.budget, self.save_seconds = max_minutes and 60 * max_minutes, 60 * save_minutes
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
        control.should_training_stop = self.progress.share >= 1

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

        save_due = progress.seconds - self._saved_at >= self.save_seconds and args.save_strategy != "no" and not done
        on_a_save_step = args.save_strategy == "steps" and state.global_step % state.save_steps == 0
        # What follows the last step (scoring a test file, writing the results) can fail or be cut off too.
        worth_a_last_save = done and args.save_strategy != "no" and progress.seconds - self._saved_at > _WORTH_SAVING
        control.should_save = self.interrupted or save_due or on_a_save_step or worth_a_last_save
        control.should_training_stop = self.interrupted or done
        if done and args.eval_strategy != "no" or save_due and "eval" in self.by_itself:
            control.should_evaluate = True
        if "logging" in self.by_itself:
            next_mark = int(progress.share * _LOGS_PER_RUN) > int(share_before * _LOGS_PER_RUN)
            control.should_log |= next_mark or progress.seconds - self._logged_at > _MOST_SECONDS_BETWEEN_LOGS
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
