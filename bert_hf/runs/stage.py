"""One stretch of training within a run: its settings settled, and its Trainer."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from bert_hf.data.batches import SampleSource, StepSampler
from bert_hf.errors import InputError
from bert_hf.model import BertHFConfig
from bert_hf.runs.identity import SHAPE_THE_WEIGHTS
from bert_hf.runs.run import Run
from bert_hf.training import defaults
from bert_hf.training.best import KeepBest
from bert_hf.training.checkpoints import Checkpoints
from bert_hf.training.device import rough_flops
from bert_hf.training.gradients import Loss
from bert_hf.training.inference import Inference, packed
from bert_hf.training.options import checked_arguments
from bert_hf.training.pace import Pace
from bert_hf.training.progress_bar import describe
from bert_hf.training.trainer import FastPath, PackedTrainer

logger = logging.getLogger(__name__)

_ENDLESS = 10**9  # steps, for a run that only the clock ends


@dataclass
class Stage:
    """`training` holds TrainingArguments' fields: the job's defaults, then the user's. The rest is settled here."""

    run: Run
    folder: Path
    config: BertHFConfig
    samples: SampleSource
    training: dict[str, Any]
    usual_batch: int  # the global batch, unless the user sets one
    muon: bool = False
    minutes: float | None = None
    target_share: float = 0.0
    metrics: list[str] = field(default_factory=list)  # what evaluation gives; none without validation data
    by_itself: set[str] = field(init=False)

    def __post_init__(self) -> None:
        run, prefix = self.run, "" if self.folder == self.run.path else "adaptation's "
        earlier = run.choices.values
        options = self.training | {
            name: earlier[prefix + name] for name in SHAPE_THE_WEIGHTS if prefix + name in earlier
        }
        self.usual_batch = earlier.get(f"{prefix}global batch", self.usual_batch)
        self.muon = earlier.get(f"{prefix}muon", self.muon)
        self.sampler = self._sampler(options)
        epochs = options.pop("num_train_epochs", None)
        if options.get("max_steps", -1) <= 0:
            options["max_steps"] = math.ceil(epochs * self.sampler.steps) if epochs else _ENDLESS
        self._settle_intervals(options)
        self.best = self._best(options)

        tokens = options["max_steps"] * self.samples.lengths.sum() / self.sampler.steps / run.processes.count
        flops = tokens * defaults.flops_per_token(self.config, self.target_share)
        seconds = min(flops / rough_flops(run.device, run.dtype), 60 * (self.minutes or math.inf))
        ours = self.config.backbone is None
        if not ours and (options.get("torch_compile") or run.arguments.cuda_graphs or self.muon):
            raise InputError("--torch_compile, --cuda_graphs and --muon are not available for this kind of encoder.")
        if run.arguments.muon and "optim" in options:
            raise InputError("--muon and --optim each choose the optimiser. Leave one out.")
        self.fast_path = FastPath(
            run.dtype,
            optimizer="trainer" if "optim" in options else "muon" if self.muon else "adamw",
            cuda_graphs=run.device.type == "cuda" and ours and run.arguments.cuda_graphs is not False,
            compile=options.pop("torch_compile", defaults.worth_compiling(seconds, self.config, run.device)),
        )
        options |= {
            "output_dir": str(self.folder),
            "per_device_train_batch_size": self.sampler.batch_size,
            "gradient_accumulation_steps": self.sampler.accumulation,
            "bf16": run.dtype == torch.bfloat16,
            "fp16": run.dtype == torch.float16,
            "use_cpu": run.device.type == "cpu",
            "logging_nan_inf_filter": False,
        }
        self.args = checked_arguments(options, endless=options["max_steps"] == _ENDLESS)
        if self.args.n_gpu > 1:
            logger.info("Using one of %d GPUs. `accelerate launch --multi_gpu` uses them all.", self.args.n_gpu)
            self.args._n_gpu = 1  # or Trainer would scale the batch for DataParallel
        settings = {name: getattr(self.args, name) for name in SHAPE_THE_WEIGHTS if name != "optim" or name in options}
        settings |= {"global batch": self.sampler.global_batch, "muon": self.muon}
        settings |= {"load_best_model_at_end": self.best is not None}
        run.choices.values |= {prefix + name: value for name, value in settings.items()}

    def _sampler(self, options: dict[str, Any]) -> StepSampler:
        run, ranks = self.run, self.run.processes.count
        accumulation = options.get("gradient_accumulation_steps")
        if size := options.get("per_device_train_batch_size"):
            global_batch = size * (accumulation or 1) * ranks
        else:
            global_batch = self.usual_batch
            tokens = global_batch / ranks * min(1.3 * self.samples.lengths.mean(), self.samples.longest)
            fitting = math.ceil(tokens / defaults.most_tokens_at_once(self.config, run.device, run.dtype))
            accumulation = accumulation or max(run.processes.gather(fitting))
        return StepSampler(
            len(self.samples),
            global_batch,
            accumulation or 1,
            run.processes.rank,
            ranks,
            run.data_seed,
            shuffle=options.get("train_sampling_strategy") != "sequential",
            drop_last=options.get("dataloader_drop_last", False),
        )

    def _best(self, options: dict[str, Any]) -> KeepBest | None:
        metric = (options.get("metric_for_best_model") or "loss").removeprefix("eval_")
        if self.metrics and metric not in self.metrics:
            raise InputError(f"--metric_for_best_model must be one of: {', '.join(self.metrics)}.")
        if options.get("metric_for_best_model") and options.get("greater_is_better") is None:
            options["greater_is_better"] = not metric.endswith(("loss", "rmse", "mae", "perplexity"))
        greater = bool(options.get("greater_is_better"))
        return KeepBest(metric, greater) if options.pop("load_best_model_at_end", False) and self.metrics else None

    def _settle_intervals(self, options: dict[str, Any]) -> None:
        """Every interval becomes one of steps: a checkpoint then never falls between a step and its evaluation."""
        self.by_itself = {
            kind for kind in ("logging", "eval") if not {f"{kind}_steps", f"{kind}_strategy"} & {*options}
        }
        options.setdefault("save_total_limit", 2)
        for kind in ("logging", "eval", "save"):
            steps, strategy = f"{kind}_steps", f"{kind}_strategy"
            options.setdefault(strategy, "no" if kind == "logging" and steps not in options else "steps")
            if options[strategy] == "epoch":
                options |= {strategy: "steps", steps: self.sampler.steps}
            if options.get(steps, 1) <= 0 or options.get(steps, 1) < 1 and options["max_steps"] == _ENDLESS:
                raise InputError(f"--{steps} must be a number of steps, or a share of a known number of steps.")
        options.setdefault("save_steps", 50_000)
        if "eval" in self.by_itself:
            options["eval_steps"] = _ENDLESS  # Pace evaluates with each timed checkpoint, and at the end
        if not self.metrics:
            options["eval_strategy"] = "no"
            self.by_itself.discard("eval")

    @property
    def summary(self) -> dict[str, Any]:
        length = {"max_minutes": self.minutes} if self.minutes else {}
        if self.args.max_steps != _ENDLESS:
            length |= {"steps": self.args.max_steps, "epochs": round(self.args.max_steps / self.sampler.steps, 2)}
        return {
            **length,
            "global_batch": self.sampler.global_batch,
            "accumulation": self.sampler.accumulation,
            "processes": self.sampler.ranks,
            "optimizer": self.args.optim.value if self.fast_path.optimizer == "trainer" else self.fast_path.optimizer,
            "learning_rate": self.args.learning_rate,
            "device": self.run.device.type,
            "precision": str(self.run.dtype).removeprefix("torch."),
            "cuda_graphs": self.fast_path.cuda_graphs,
            "compiled": self.fast_path.compile,
        }

    def inference(self, model: torch.nn.Module) -> Inference:
        return Inference(model, self.run.dtype, self.run.processes, self.training.get("per_device_eval_batch_size"))

    def trainer(
        self,
        model: torch.nn.Module,
        tokenizer: PreTrainedTokenizerBase,
        loss: Loss,
        evaluator: Callable[[], dict[str, float]] | None = None,
    ) -> PackedTrainer:
        logger.info("Training with  %s", describe(self.summary))
        if not self.metrics and self.folder == self.run.path:
            logger.info("Nothing is held out, so nothing is validated. --validation_file gives data for that.")
        return PackedTrainer(
            model,
            self.args,
            train_dataset=packed(self.samples, self.config, self.run.device, self.target_share),
            processing_class=tokenizer,
            loss=loss,
            sampler=self.sampler,
            fast_path=self.fast_path,
            processes=self.run.processes,
            pace=Pace(self.run.processes, self.minutes, self.run.arguments.save_minutes or 10, self.by_itself),
            evaluator=evaluator if self.metrics else None,
            best=self.best,
            checkpoints=Checkpoints(self.folder, self.run.start.run_id),
            sized_by_user="per_device_train_batch_size" in self.training,
        )
