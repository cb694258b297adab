"""The Trainer that both jobs run through."""

import json
import logging
import signal
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader
from transformers import PrinterCallback, Trainer, TrainingArguments

from bert_hf.data.batches import PackedData, StepSampler
from bert_hf.errors import InputError, RunStopped
from bert_hf.training.best import KeepBest
from bert_hf.training.checkpoints import Checkpoints, step_of
from bert_hf.training.gradients import Gradients, Loss
from bert_hf.training.graphs import Replayer
from bert_hf.training.optimizer import FusedOptimizer
from bert_hf.training.pace import STOP_SIGNALS, Pace, Progress
from bert_hf.training.processes import Processes
from bert_hf.training.progress_bar import ProgressBar

logger = logging.getLogger(__name__)
_STEPS_AHEAD = 3  # how far the host may run ahead of the GPU; any further, and its clock would mislead


@dataclass
class FastPath:
    dtype: torch.dtype = torch.float32
    optimizer: str = "adamw"  # "adamw" or "muon", fused with clipping; "trainer" leaves it to --optim
    cuda_graphs: bool = False
    compile: bool = False


def _leave_signals_to_the_trainer(_worker: int) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


class PackedTrainer(Trainer):
    """Trains on packed batches, from CUDA graphs where it can, and resumes from its own atomic checkpoints."""

    optimizer: Any  # accelerate's wrapper, once training has begun
    control: Any

    def __init__(
        self,
        model: nn.Module,
        args: TrainingArguments,
        *,
        loss: Loss,
        sampler: StepSampler,
        fast_path: FastPath,
        processes: Processes,
        pace: Pace,
        checkpoints: Checkpoints,
        evaluator: Callable[[], dict[str, float]] | None = None,
        best: KeepBest | None = None,
        sized_by_user: bool = True,
        **kwargs: Any,
    ) -> None:
        self.loss, self.sampler, self.fast_path, self.processes = loss, sampler, fast_path, processes
        self.pace, self.evaluator, self.best = pace, evaluator, best
        self.folder, self.checkpoints, self.sized_by_user = Path(args.output_dir), checkpoints, sized_by_user
        callbacks = [pace, *([best] if best else []), *([ProgressBar(pace)] if processes.is_main else [])]
        # Trainer only asks whether there is an evaluation set; the evaluator holds the data.
        super().__init__(model, args, eval_dataset=evaluator, callbacks=callbacks, **kwargs)
        self.remove_callback(PrinterCallback if args.disable_tqdm else transformers.trainer.DEFAULT_PROGRESS_CALLBACK)
        if processes.count > 1:
            for weight in model.parameters():
                torch.distributed.broadcast(weight.data, src=0)
            torch.manual_seed(args.seed + processes.rank)  # or every rank would drop out the same places
        replayer = Replayer(processes.device, fast_path.cuda_graphs)
        accumulate = args.gradient_accumulation_steps > 1
        scaler = self.accelerator.scaler
        self.gradients = Gradients(model, loss, fast_path.dtype, replayer, accumulate, scaler, fast_path.compile)
        self._in_flight: deque[torch.cuda.Event] = deque()
        self._first_step = self._logged_step = 0
        self._unlogged = np.zeros(len(loss.names))

    def fit(self, checkpoint: Path | None) -> dict[str, float]:
        """Trains to the end, from `checkpoint` if there is one. Returns the training's figures."""
        if checkpoint:
            logger.info("Resuming from %s", checkpoint)
        try:
            with self.pace.catching_signals():
                self.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        except torch.OutOfMemoryError as error:
            raise RunStopped(self._memory_advice()) from error
        finally:
            self.model.eval()  # which also frees dropout's masks
            self.gradients.uncompile()
            self.gradients.replayer.release()
        if self.pace.interrupted:
            raise RunStopped(f"Stopped and saved at step {self.state.global_step}. The same command resumes the run.")
        if self.best:
            self.best.restore(self.model)
        self._collect_losses()
        progress = self.pace.progress
        return {
            "train_loss": progress.loss_sum / self.state.global_step,
            "train_steps": self.state.global_step,
            "train_epochs": self.state.global_step / self.sampler.steps,
            "train_tokens": progress.tokens,
            "train_runtime": progress.seconds,
            "train_tokens_per_second": progress.tokens / progress.seconds,
        }

    def _memory_advice(self) -> str:
        size, accumulation = self.sampler.batch_size, self.sampler.accumulation
        advice = "--gradient_checkpointing true, a lower --max_seq_length or a smaller model"
        if size > 1 and not self.sized_by_user:
            advice = f"--gradient_accumulation_steps {2 * accumulation}, which keeps the global batch; or {advice}"
        elif size > 1:
            smaller = max(part for part in range(1, size // 2 + 1) if size % part == 0)
            flags = f"--per_device_train_batch_size {smaller} --gradient_accumulation_steps"
            advice = f"{flags} {accumulation * size // smaller}, which keeps the global batch; or {advice}"
        return f"The GPU ran out of memory. Run the same command with {advice}."

    # Batches

    def get_train_dataloader(self) -> DataLoader:
        data: PackedData = self.train_dataset
        return DataLoader(
            data,  # type: ignore[arg-type]
            batch_sampler=self.sampler,  # type: ignore[arg-type]
            collate_fn=dict,  # type: ignore[arg-type]
            num_workers=self.args.dataloader_num_workers,
            prefetch_factor=self.args.dataloader_prefetch_factor,
            persistent_workers=self.args.dataloader_persistent_workers,
            multiprocessing_context=self.args.dataloader_multiprocessing_context,
            worker_init_fn=_leave_signals_to_the_trainer,
            generator=torch.Generator(),  # the global one must advance alike with and without a resume
        )

    def _run_epoch(self, **kwargs: Any) -> None:
        self.sampler.epoch = kwargs["epoch"]
        if not self.control.should_training_stop:  # as it is on resuming from the checkpoint of the very last step
            super()._run_epoch(**kwargs)

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: Any) -> tuple[list, None]:
        """A step's batches, each told the step's loss denominators, which cover all batches on all ranks."""
        batches = [next(epoch_iterator) for _ in range(num_batches)]
        totals = np.zeros(1 + len(self.loss.names))
        for batch in filter(None, batches):
            totals += [batch["lengths"].sum(), *self.loss.counts(batch)]
        totals = self.processes.sum(totals)
        self.pace.progress.tokens += int(totals[0])
        counts = np.maximum(totals[1:], 1).astype(np.float32)
        return [batch | {"counts": counts} for batch in batches], None

    # The step

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> nn.Module:
        return self.gradients

    def training_step(self, model: nn.Module, inputs: dict[str, np.ndarray], num_items_in_batch: Any = None) -> Tensor:
        if not self.model.training:
            self.model.train()
        if hasattr(self.optimizer.optimizer, "train"):  # schedule-free optimisers
            self.optimizer.train()
        loss = self.gradients.add(inputs)
        if self.processes.count > 1:
            loss = loss * self.processes.count  # Trainer logs the ranks' mean, and these are shares of a sum
            if self.accelerator.sync_gradients:
                torch.distributed.all_reduce(self.gradients.flat)
        if self.processes.device.type == "cuda":
            self._in_flight.append(torch.cuda.current_stream().record_event())
            if len(self._in_flight) > _STEPS_AHEAD:
                self._in_flight.popleft().synchronize()
        return loss

    def floating_point_ops(self, inputs: Any) -> int:
        """Not counted: Trainer would walk through all parameters at every step to do it."""
        return 0

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        if self.fast_path.optimizer != "trainer":
            decayed = self.get_decay_parameter_names(self.model)
            self.optimizer = FusedOptimizer(self.gradients, self.args, decayed, self.fast_path.optimizer == "muon")
        return super().create_optimizer()

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        if self.fast_path.optimizer == "trainer":
            return super()._clip_grad_norm(model)
        self.accelerator.unscale_gradients()
        return self.optimizer.optimizer.gradient_norm  # filled in by the step, which also clips

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """Under a time budget, the schedule is read at the run's share of the budget and not at its step."""
        scheduler = super().create_scheduler(num_training_steps, optimizer)
        if not self.pace.budget or not isinstance(scheduler, LambdaLR):
            return scheduler
        counted_warmup = self.args.warmup_steps if self.args.warmup_steps >= 1 else 0
        endless = self.args.lr_scheduler_type == "inverse_sqrt" and counted_warmup
        factor = scheduler.lr_lambdas[0]

        def by_the_clock(step: int) -> float:
            share, place = self.pace.progress.share, float(step)
            if share * num_training_steps > step + 1:  # the clock is ahead: a counted warm-up ends within a tenth
                place = max(place, 10 * share * counted_warmup)
                if not endless and place >= counted_warmup:
                    place = max(counted_warmup, share * num_training_steps)
            return factor(place)  # type: ignore[arg-type]

        scheduler.lr_lambdas = [by_the_clock] * len(scheduler.lr_lambdas)
        return scheduler

    # Logs and evaluation

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        control = self.control
        if control.should_log or control.should_save or control.should_evaluate or control.should_training_stop:
            self._stop_unless_finite(with_weights=control.should_save or control.should_training_stop)
            super()._maybe_log_save_evaluate(*args, **kwargs)

    def _stop_unless_finite(self, with_weights: bool) -> None:
        gradients, bad_step = self.gradients, None
        if not gradients.all_finite:
            bad_step = self._first_step + int(gradients.finite_batches) // self.sampler.accumulation + 1
        elif with_weights and not torch.stack([weight.detach().sum() for weight in gradients.trained]).isfinite().all():
            bad_step = self.state.global_step
        if bad_steps := [step for step in self.processes.gather(bad_step) if step is not None]:
            last = self.checkpoints.latest()
            raise RunStopped(
                f"The loss or the weights stopped being finite (NaN) at step {min(bad_steps)}. "
                f"{f'{last} is the last good checkpoint' if last else 'Nothing was saved'}. "
                "Start again with a lower --learning_rate."
            )

    def _collect_losses(self) -> None:
        totals = self.processes.sum(self.gradients.totals.cpu().numpy().astype(np.float64))
        self.gradients.totals.zero_()
        self._unlogged += totals
        self.pace.progress.loss_sum += totals.sum()

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            steps, self._logged_step = self.state.global_step - self._logged_step, self.state.global_step
            self._collect_losses()
            parts, self._unlogged = self._unlogged / steps, np.zeros_like(self._unlogged)
            speed = self.pace.progress.tokens / self.pace.progress.seconds
            logs |= dict(zip(self.loss.names, parts.tolist(), strict=True)) | {"tokens_per_second": speed}
        super().log(logs, start_time)

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        if self.evaluator is None:
            raise InputError("There is no validation data to evaluate on. Pass --validation_file.")
        if hasattr(self.optimizer, "eval"):
            self.optimizer.eval()
        metrics = {f"eval_{name}": value for name, value in self.evaluator().items()}
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def final_metrics(self) -> dict[str, float]:
        """The validation metrics of the weights that the run ends with, from the log if they stand there."""
        step = self.state.best_global_step or self.state.global_step
        for entry in self.state.log_history:
            if entry["step"] == step and "eval_loss" in entry:
                return {name: value for name, value in entry.items() if name.startswith("eval_")}
        return self.evaluate()

    def _determine_best_metric(self, **_: Any) -> bool:
        """KeepBest does this, also for checkpoints that are saved by the clock."""
        return False

    # Checkpoints

    def save_model(self, output_dir: str | Path | None = None, _internal_call: bool = False) -> None:
        """The model and its tokenizer, without the pickled arguments that Trainer would add."""
        if self.processes.is_main:
            self.model.save_pretrained(output_dir or self.folder)
            self.processing_class.save_pretrained(output_dir or self.folder)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        def write(staged: Path) -> None:
            self._save_rng_state(str(staged))
            if self.processes.is_main:
                self.save_model(str(staged))
                self._save_optimizer_and_scheduler(str(staged))
                self._save_scaler(str(staged))
                self.state.save_to_json(str(staged / "trainer_state.json"))
                (staged / "progress.json").write_text(json.dumps(asdict(self.pace.progress)))
                if self.best:
                    self.best.save(staged)

        self._collect_losses()
        writing = self.checkpoints.writing(self.state.global_step, self.args.save_total_limit)
        with ExitStack() as on_main:
            staged = self.processes.on_main(lambda: on_main.enter_context(writing))
            self.processes.together(lambda: write(staged))
            self.processes.on_main(on_main.close)

    def _load_scaler(self, checkpoint: str | None) -> None:
        """A run that began in fp16 may go on where nothing is scaled."""
        if self.accelerator.scaler is not None:
            super()._load_scaler(checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """Strictly: Trainer's own loading passes over weights that it does not find."""
        checkpoint = Path(resume_from_checkpoint)
        self.model.load_state_dict(type(self.model).from_pretrained(checkpoint).state_dict())
        self.pace.progress = Progress(**json.loads((checkpoint / "progress.json").read_text()))
        self._first_step = self._logged_step = step_of(checkpoint)
        if self.best:
            self.best.load(checkpoint)
