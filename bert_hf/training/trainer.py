"""The Trainer that all jobs run through."""

import copy
import json
import logging
import math
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_model, save_model
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader
from transformers import EvalPrediction, PrinterCallback, TrainerState, TrainingArguments
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from bert_hf.data.batches import Batches, StepSampler, layout_for
from bert_hf.data.collators import PackingCollator
from bert_hf.data.rows import Rows
from bert_hf.errors import InputError, RunStopped
from bert_hf.inference.runner import Runner
from bert_hf.keywords import errors_naming
from bert_hf.training import evaluation
from bert_hf.training.arguments import FastPathOptions, check_arguments, compute_dtype, memory_advice
from bert_hf.training.checkpoints import BestWeights, Checkpoints, is_intact, step_of
from bert_hf.training.clock import STOP_SIGNALS, Clock, Progress, ProgressBar
from bert_hf.training.fast.gradients import Gradients
from bert_hf.training.fast.graphs import Replayer
from bert_hf.training.fast.optimizer import FusedOptimizer
from bert_hf.training.fit_to_model import check_model, objective_for, rows_for
from bert_hf.training.objectives import Objective
from bert_hf.training.processes import Processes
from bert_hf.training.trainer_hooks import HookedTrainer, check_hooks, use_one_gpu

logger = logging.getLogger(__name__)
_STEPS_AHEAD = 3  # how far the host may run ahead of the GPU; any further, and its clock would mislead
_HELPER_WEIGHTS = "objective.safetensors"


def _leave_signals_to_the_trainer(_worker: int) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _start_method(args: TrainingArguments) -> str | None:
    """Forked workers share the corpus. Any others would each be sent a copy, and would run the user's script again."""
    forks = sys.platform == "linux" and args.dataloader_num_workers > 0
    return args.dataloader_multiprocessing_context or ("fork" if forks else None)


class PackedTrainer(HookedTrainer):
    """A `Trainer` for bert-hf's models, with the whole fast path and checkpoints that resume exactly.

    It builds each batch at once from the data set's Arrow columns, fuses the loss and the optimiser's step, and on a
    GPU replays steps from CUDA graphs. What it cannot honour, it refuses.

    Args:
        model: One of bert-hf's models. `bert_hf.load_model` makes one from a Hub encoder.
        args: `TrainingArguments`; or `PackedTrainingArguments`, which adds Muon and a time budget.
        data_collator: A `MaskingCollator` or a `PackingCollator`; by default the latter, on `processing_class`.
        train_dataset: Tokenized rows: a `datasets.Dataset`, or a sequence of dicts. So is `eval_dataset`.
        objective: What to train for. By default the model's own loss.

        The others are Trainer's.

    Example:
        >>> trainer = PackedTrainer(model, args, MaskingCollator(tokenizer), tokenized["train"], tokenized["test"])
        >>> trainer.train()
        >>> trainer.evaluate()["eval_mlm_loss"]
    """

    model: Any
    model_init: Callable | None
    optimizer: Any  # accelerate's wrapper, once training has begun
    state: TrainerState
    is_in_train: bool

    @errors_naming(keywords=True)
    def __init__(
        self,
        model: nn.Module | None = None,
        args: TrainingArguments | None = None,
        data_collator: PackingCollator | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        model_init: Callable | None = None,
        compute_loss_func: Callable | None = None,
        compute_metrics: Callable[[EvalPrediction], dict] | None = None,
        callbacks: list | None = None,
        optimizers: tuple = (None, None),
        optimizer_cls_and_kwargs: tuple | None = None,
        preprocess_logits_for_metrics: Callable | None = None,
        *,
        objective: Objective | None = None,
    ) -> None:
        check_hooks()
        args = copy.copy(args or TrainingArguments("tmp_trainer"))
        self.options = FastPathOptions.of(args)
        check_arguments(args, self.options, has_own_optimizer=bool(optimizers[0] or optimizer_cls_and_kwargs))
        args.logging_nan_inf_filter = False  # it waits for the GPU at every step, and here such a loss stops the run
        if args.n_gpu > 1:
            logger.warning("Using one of %d GPUs. `accelerate launch --multi_gpu` uses them all.", args.n_gpu)
            use_one_gpu(args)
        if data_collator is None and processing_class is not None:
            data_collator = PackingCollator(processing_class)
        if not isinstance(data_collator, PackingCollator):
            raise InputError("Pass a MaskingCollator or a PackingCollator as data_collator.")

        self.processes = Processes(use_cpu=args.device.type == "cpu")
        self.clock = Clock(self.processes, self.options)
        self.checkpoints = Checkpoints(Path(args.output_dir), self.options.run_id)
        self.dtype = compute_dtype(args)
        super().__init__(
            model=model,
            args=args,
            data_collator=data_collator,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class or data_collator.tokenizer,
            model_init=model_init,
            compute_loss_func=compute_loss_func,
            compute_metrics=compute_metrics,
            callbacks=[self.clock, *(callbacks or ())],
            optimizers=optimizers,
            optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        )
        # Trainer's bar counts steps, of which a run that the clock ends has no known number.
        self.remove_callback(PrinterCallback if args.disable_tqdm else transformers.trainer.DEFAULT_PROGRESS_CALLBACK)
        if self.processes.is_main:
            self.add_callback(ProgressBar(self.clock))
        check_model(self.model, args, self.options)
        if objective and compute_loss_func:
            raise InputError("objective and compute_loss_func each set the loss. Leave one out.")
        self._given_objective, self._makes_optimizer = objective, optimizers[0] is None
        self._rows: dict[int, tuple[Any, Rows]] = {}  # of the data sets that are read again and again
        self.best = BestWeights(args)

    # Data

    def _batches(self, dataset: Any, collator: PackingCollator, seed: int = 0) -> Batches:
        if id(dataset) not in self._rows:
            rows = rows_for(self.model, collator, dataset)
            own = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
            if not any(dataset is other for other in (self.train_dataset, *own)):
                return Batches(rows, collator, layout_for(self.model), seed)
            self._rows[id(dataset)] = dataset, rows  # kept with its data set, so that the id stays its own
        return Batches(self._rows[id(dataset)][1], collator, layout_for(self.model), seed)

    def _objective_on(self, data: Batches) -> Objective:
        smoothing = self.args.label_smoothing_factor
        objective = self._given_objective or objective_for(self.model, data, smoothing, self.compute_loss_func)
        return objective.to(self.model.device)

    def get_train_dataloader(self) -> DataLoader:
        args = self.args
        if self.train_dataset is None:
            raise InputError("Training needs a train_dataset.")
        seed = args.seed if args.data_seed is None else args.data_seed
        data = self._batches(self.train_dataset, self.data_collator, seed)
        if data.layout == "gpu":
            data.layout = "graphs"  # also with graphs off, so that turning them off changes no result
        accumulation, ranks = args.gradient_accumulation_steps, self.processes.count
        sampler = StepSampler(
            samples=len(data),
            global_batch=self.options.global_batch_size or args.per_device_train_batch_size * accumulation * ranks,
            accumulation=accumulation,
            rank=self.processes.rank,
            ranks=ranks,
            seed=seed,
            shuffle=args.train_sampling_strategy != "sequential",
            drop_last=args.dataloader_drop_last,
        )
        self.clock.sampler = self.sampler = sampler
        return DataLoader(
            data,  # type: ignore[arg-type]
            batch_sampler=sampler,  # type: ignore[arg-type]
            collate_fn=dict,  # type: ignore[arg-type]
            num_workers=args.dataloader_num_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            persistent_workers=args.dataloader_persistent_workers,
            multiprocessing_context=_start_method(args),
            worker_init_fn=_leave_signals_to_the_trainer,
            generator=torch.Generator(),  # the global one must advance alike with and without a resume
        )

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Batches:
        if eval_dataset is None or isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset] if eval_dataset else self.eval_dataset
        if eval_dataset is None:
            raise InputError("There is no data to evaluate on. Pass an eval_dataset.")
        return self.get_test_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Batches:
        """Masks for evaluation are always the same, whatever the run's seed."""
        return self._batches(test_dataset, self.data_collator.for_evaluation())

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: Any) -> tuple[list, None]:
        """A step's batches, each told the step's loss denominators, which cover all batches on all ranks."""
        batches, objective = [next(epoch_iterator) for _ in range(num_batches)], self.gradients.objective
        totals = np.zeros(1 + len(objective.names))
        for batch in filter(None, batches):
            counts = objective.counts(batch)
            totals += [batch["lengths"].sum(), *(counts[name] for name in objective.names)]
        totals = self.processes.sum(totals)
        self.clock.progress.tokens += int(totals[0])
        denominators = np.maximum(totals[1:], 1).astype(np.float32)
        return [batch | {"counts": denominators} for batch in batches], None

    # Training

    @errors_naming(keywords=True)
    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, ignore_keys_for_eval: Any = None
    ) -> TrainOutput:
        """As Trainer's. SIGTERM or Ctrl-C saves a checkpoint at the next step, and raises `RunStopped`."""
        if trial is not None:
            raise InputError("PackedTrainer has no hyperparameter search. Make a trainer for each trial.")
        checkpoint = self._checkpoint_to_resume(resume_from_checkpoint)
        model_init = self.model_init
        if model_init is not None:  # called here, since the gradients' buffers are made for its model
            transformers.set_seed(self.args.seed)
            self.model, self.model_init = self.call_model_init().to(self.args.device), None
        self._prepare_the_step()
        try:
            if checkpoint and self._ends_training(checkpoint):  # Trainer would take one more step
                self.read_checkpoint(checkpoint)
                self.state = TrainerState.load_from_json(str(checkpoint / "trainer_state.json"))
            else:
                with self.clock.catching_signals():
                    super().train(checkpoint and str(checkpoint), ignore_keys_for_eval=ignore_keys_for_eval)
            self._stop_unless_finite(with_weights=True)
        except torch.OutOfMemoryError as error:
            raise RunStopped(memory_advice(self.sampler, self.options)) from error
        finally:
            self.model_wrapped, self.model_init, self.is_in_train = self.model, model_init, False
            self.gradients.release()
        if self.clock.interrupted:
            raise RunStopped(f"Stopped and saved at step {self.state.global_step}. The run can resume from there.")
        self.best.restore(self.model)
        self._collect_losses()
        figures = self.training_figures
        return TrainOutput(self.state.global_step, figures["train_loss"], figures)

    def _checkpoint_to_resume(self, asked: Any) -> Path | None:
        if not asked:
            return None
        checkpoint = self.processes.on_main(self.checkpoints.latest) if asked is True else Path(asked)
        if checkpoint is None or not self.processes.on_main(lambda: is_intact(checkpoint)):
            raise InputError(f"{checkpoint or self.args.output_dir} holds no whole checkpoint of a PackedTrainer.")
        logger.info("Resuming from %s", checkpoint)
        return checkpoint

    def _ends_training(self, checkpoint: Path) -> bool:
        args, share = self.args, json.loads((checkpoint / "progress.json").read_text())["share"]
        steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * self.sampler.steps)
        return step_of(checkpoint) >= steps or bool(self.options.max_minutes) and share >= 1

    def _prepare_the_step(self) -> None:
        args, processes = self.args, self.processes
        data: Any = self.get_train_dataloader().dataset
        objective = self._objective_on(data)
        if not self._given_objective and "labels" not in data.batch(np.arange(1)):
            raise InputError("The rows of train_dataset have no labels. Name their column `label` or `labels`.")
        has_graphs = self.options.cuda_graphs is not False and self.model.config.backbone is None
        self.gradients = Gradients(
            self.model,
            objective,
            self.dtype,
            Replayer(processes.device, has_graphs),
            accumulate=args.gradient_accumulation_steps > 1,
            scaler=self.accelerator.scaler,
            compiled=args.torch_compile,
            ranks=processes.count,
        )
        self.model_wrapped = self.gradients  # where Trainer would put DistributedDataParallel
        if processes.count > 1:
            for weight in self.gradients.parameters():
                torch.distributed.broadcast(weight.data, src=0)
            torch.manual_seed(args.seed + processes.rank)  # or every rank would drop out the same places
        if self._makes_optimizer:
            self.optimizer = None
        self.best, self.clock.progress = BestWeights(args), Progress(seconds=self.options.seconds_spent)
        self._in_flight: deque[torch.cuda.Event] = deque()
        self._first_step = self._logged_step = 0
        self._unlogged = np.zeros(len(objective.names))

    @property
    def training_figures(self) -> dict[str, float]:
        progress, steps = self.clock.progress, self.state.global_step
        return {
            "train_loss": progress.loss_sum / max(1, steps),
            "train_steps": steps,
            "train_epochs": steps / self.sampler.steps,
            "train_tokens": progress.tokens,
            "train_runtime": progress.seconds,
            "train_tokens_per_second": progress.tokens_per_second,
        }

    @property
    def final_step(self) -> int:
        """The step whose weights the model has after training."""
        return self.state.best_global_step if self.best.weights else self.state.global_step

    def training_step(self, model: nn.Module, inputs: dict[str, np.ndarray], num_items_in_batch: Any = None) -> Tensor:
        if not self.model.training:
            self.gradients.train()
        if hasattr(self.optimizer.optimizer, "train"):  # schedule-free optimisers
            self.optimizer.train()
        loss = self.gradients.add(inputs, self.accelerator.sync_gradients)
        if self.processes.count > 1:
            loss = loss * self.processes.count  # Trainer logs the ranks' mean, and these are shares of a sum
        if self.processes.device.type == "cuda":
            self._in_flight.append(torch.cuda.current_stream().record_event())
            if len(self._in_flight) > _STEPS_AHEAD:
                self._in_flight.popleft().synchronize()
        return loss

    def floating_point_ops(self, inputs: Any) -> int:
        """Not counted: Trainer would walk through all parameters at every step to do it."""
        return 0

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        """Trainer's default, AdamW, runs fused with the clipping. Any other optimiser is Trainer's own."""
        if self.optimizer is None and self.optimizer_cls_and_kwargs is None and self.options.fuses(self.args):
            decayed = self.get_decay_parameter_names(self.gradients)
            self.optimizer = FusedOptimizer(self.gradients, self.args, decayed, self.options.muon)
        return super().create_optimizer(self.gradients if self._has_helper_weights else None)

    @property
    def _has_helper_weights(self) -> bool:
        return bool(self.gradients.objective.state_dict())

    def norm_clipped_in_the_step(self) -> Tensor | None:
        optimizer = self.optimizer.optimizer
        return optimizer.gradient_norm if isinstance(optimizer, FusedOptimizer) else None

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        scheduler = super().create_scheduler(num_training_steps, optimizer)
        if self.options.max_minutes and isinstance(scheduler, LambdaLR):
            self.clock.drive(scheduler, self.args, num_training_steps)
        return scheduler

    # Logs and evaluation

    def _stop_unless_finite(self, with_weights: bool) -> None:
        """Asked only when something is logged or saved, since it waits for the GPU."""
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
        self.clock.progress.loss_sum += float(totals.sum())

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self.is_in_train and self.state.global_step > self._logged_step:
            self._stop_unless_finite(with_weights=False)
            steps, self._logged_step = self.state.global_step - self._logged_step, self.state.global_step
            self._collect_losses()
            parts, self._unlogged = self._unlogged / steps, np.zeros_like(self._unlogged)
            logs |= dict(zip(self.gradients.objective.names, parts.tolist(), strict=True))
            logs["tokens_per_second"] = self.clock.progress.tokens_per_second
        super().log(logs, start_time)

    @errors_naming(keywords=True)
    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> dict:
        """As Trainer's. For MLM, `compute_metrics` gets the logits and the labels of the masked tokens alone."""
        if self.is_in_train:
            self._stop_unless_finite(with_weights=True)
        metrics = super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)
        if self.is_in_train and (eval_dataset is None or isinstance(eval_dataset, str)):
            self.best.consider(self.model, self.state, metrics)  # after the callbacks, which compare with the old best
        return metrics

    def evaluation_loop(
        self,
        dataloader: Batches,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: Any = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        if hasattr(self.optimizer, "eval"):  # schedule-free optimisers
            self.optimizer.eval()
        batch_size = None if self.options.eval_batches_by_tokens else self.args.per_device_eval_batch_size
        found = evaluation.evaluate(
            Runner(self.model, self.dtype, self.processes, batch_size),
            dataloader,
            self._objective_on(dataloader),
            with_predictions=not (prediction_loss_only or self.args.prediction_loss_only),
            preprocess=self.preprocess_logits_for_metrics,
        )
        if self.compute_metrics and found.labels is not None:
            found.metrics |= self.compute_metrics(EvalPrediction(found.predictions, found.labels))
        prefix, metrics = f"{metric_key_prefix}_", transformers.trainer_utils.denumpify_detensorize(found.metrics)
        metrics = {prefix + name.removeprefix(prefix): value for name, value in metrics.items()}
        return EvalLoopOutput(found.predictions, found.labels, metrics, len(dataloader))

    # Checkpoints

    def write_checkpoint(self) -> None:
        def write(folder: Path) -> None:
            self.write_trainers_state(folder)
            if not self.processes.is_main:
                return
            self.model.save_pretrained(folder)  # `save_model` would add the pickled arguments
            self.processing_class.save_pretrained(folder)
            for callback in self.callback_handler.callbacks:
                if isinstance(callback, ExportableState):
                    self.state.stateful_callbacks[type(callback).__name__] = callback.state()
            self.state.save_to_json(str(folder / "trainer_state.json"))
            (folder / "progress.json").write_text(json.dumps(asdict(self.clock.progress)))
            self.best.save(folder)
            if self._has_helper_weights:
                save_model(self.gradients.objective, str(folder / _HELPER_WEIGHTS))

        self._stop_unless_finite(with_weights=True)
        self._collect_losses()
        writing = self.checkpoints.writing(self.state.global_step, self.args.save_total_limit)
        with ExitStack() as on_main:
            folder = self.processes.on_main(lambda: on_main.enter_context(writing))
            self.processes.together(lambda: write(folder))
            self.processes.on_main(on_main.close)

    def read_checkpoint(self, checkpoint: Path) -> None:
        """Strictly: Trainer's own loading passes over weights that it does not find."""
        self.model.load_state_dict(type(self.model).from_pretrained(checkpoint).state_dict())
        if self._has_helper_weights:
            load_model(self.gradients.objective, checkpoint / _HELPER_WEIGHTS)
        self.clock.progress = Progress(**json.loads((checkpoint / "progress.json").read_text()))
        self._first_step = self._logged_step = step_of(checkpoint)
        self.best.load(checkpoint)
