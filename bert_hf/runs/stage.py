"""One stretch of training within a run: its plan's settings settled, and its trainer."""

import logging
import math
import time
from itertools import compress
from pathlib import Path
from typing import Any

import torch

from bert_hf.data.batches import StepSampler
from bert_hf.devices import rough_flops
from bert_hf.errors import InputError, describe
from bert_hf.runs.identity import SHAPE_THE_WEIGHTS
from bert_hf.runs.run import Run
from bert_hf.tasks.base import ADAPTED, Plan
from bert_hf.training.arguments import checked_arguments
from bert_hf.training.fast import costs
from bert_hf.training.fit_to_model import check_model
from bert_hf.training.trainer import PackedTrainer

logger = logging.getLogger(__name__)

_ENDLESS = 10**9  # steps, for a run that only the clock ends
_LOGS_PER_RUN = 50


class Stage:
    """Settles what the plan leaves open, and so finds every mistake before the run takes its folder.

    A resumed stage takes the settings that it began with.
    """

    def __init__(self, run: Run, plan: Plan) -> None:
        self.run, self.plan = run, plan
        prefix, choices = "" if plan.role == "main" else f"{plan.role}'s ", run.context.choices.values
        earlier = {name: choices[prefix + name] for name in SHAPE_THE_WEIGHTS if prefix + name in choices}
        options = plan.training | earlier
        self.sampler = self._sampler(options, choices.get(f"{prefix}global batch", plan.usual_batch))
        epochs = options.pop("num_train_epochs", None)
        if options.get("max_steps", -1) <= 0:
            options["max_steps"] = math.ceil(epochs * self.sampler.steps) if epochs else _ENDLESS
        if run.arguments.muon and "optim" in options:
            raise InputError("--muon and --optim each choose the optimiser. Leave one out.")
        options |= self._intervals(options)
        options |= self._best_metric(options)
        # These two are set afterwards. TrainingArguments would tie the first to the checkpoints' steps, and for the
        # second would lower the precision of all fp32 products.
        keeps_best = bool(options.pop("load_best_model_at_end", False)) and plan.eval_rows is not None
        compiles = options.pop("torch_compile", self._is_worth_compiling(options["max_steps"]))
        # A trial's folder is named as an unfinished write is, so that one which a kill leaves behind is cleared away.
        folders = {"main": "", "adaptation": ADAPTED, "trial": f".partial-{run.start.run_id}"}
        options |= {
            "output_dir": str(run.path / folders[plan.role]),
            "run_id": run.start.run_id,
            "global_batch_size": self.sampler.global_batch,
            "per_device_train_batch_size": self.sampler.batch_size,
            "gradient_accumulation_steps": self.sampler.accumulation,
            "advises_batch_size": "per_device_train_batch_size" in plan.training,
            "eval_batches_by_tokens": "per_device_eval_batch_size" not in options,
            "bf16": run.context.dtype == torch.bfloat16,
            "fp16": run.context.dtype == torch.float16,
            "use_cpu": run.processes.device.type == "cpu",
            "fused_optimizer": "optim" not in options,
            "muon": choices.get(f"{prefix}muon", plan.muon),
            "cuda_graphs": run.arguments.cuda_graphs,
            "max_minutes": plan.minutes,
            "save_minutes": run.arguments.save_minutes or 10,
        }
        self.args = args = checked_arguments(options, endless=options["max_steps"] == _ENDLESS)
        args.load_best_model_at_end, args.torch_compile = keeps_best, compiles
        check_model(plan.model, args, args)

        settings = {name: getattr(args, name) for name in SHAPE_THE_WEIGHTS if name != "optim" or name in options}
        settings |= {"global batch": self.sampler.global_batch, "muon": args.muon}
        choices |= {prefix + name: value for name, value in settings.items()}

    def _sampler(self, options: dict[str, Any], usual_batch: int) -> StepSampler:
        """How the global batch is split. What does not fit in memory at once is accumulated."""
        processes, rows = self.run.processes, self.plan.train_rows
        accumulation, global_batch = options.get("gradient_accumulation_steps"), usual_batch
        if size := options.get("per_device_train_batch_size"):
            global_batch = size * (accumulation or 1) * processes.count
        elif not accumulation:
            tokens = global_batch / processes.count * min(1.3 * rows.lengths.mean(), rows.longest)
            at_once = costs.most_tokens_at_once(self.plan.model.config, processes.device, self.run.context.dtype)
            accumulation = max(processes.gather(math.ceil(tokens / at_once)))
        return StepSampler(
            samples=len(rows),
            global_batch=global_batch,
            accumulation=accumulation or 1,
            ranks=processes.count,
            drop_last=options.get("dataloader_drop_last", False),
        )

    def _intervals(self, options: dict[str, Any]) -> dict[str, Any]:
        """Every interval becomes one of steps: a checkpoint then never falls between a step and its evaluation."""
        settled: dict[str, Any] = {"save_total_limit": 2, "save_steps": 50_000, "eval_steps": _ENDLESS}
        settled = {name: options.get(name, usual) for name, usual in settled.items()}
        for kind in ("logging", "eval", "save"):
            steps, strategy = f"{kind}_steps", f"{kind}_strategy"
            if options.get(steps, 1) <= 0 or options.get(steps, 1) < 1 and options["max_steps"] == _ENDLESS:
                raise InputError(f"--{steps} must be a number of steps, or a share of a known number of steps.")
            settled[strategy] = options.get(strategy, "steps")
            if settled[strategy] == "epoch":
                settled |= {strategy: "steps", steps: self.sampler.steps}
        if not {"logging_steps", "logging_strategy"} & options.keys():
            settled |= {"logging_strategy": "no", "logs_per_run": _LOGS_PER_RUN}
        if self.plan.eval_rows is None:
            settled["eval_strategy"] = "no"
        elif not {"eval_steps", "eval_strategy"} & options.keys():
            settled["eval_with_timed_saves"] = True
        elif "eval_steps" not in options and options["eval_strategy"] == "steps":
            del settled["eval_steps"]  # Trainer then takes logging_steps
        return settled

    def _best_metric(self, options: dict[str, Any]) -> dict[str, Any]:
        metric = options.get("metric_for_best_model") or ("loss" if options.get("load_best_model_at_end") else None)
        if metric is None:
            return {}
        metric, known = metric.removeprefix("eval_"), self.plan.metric_names
        if self.plan.eval_rows is not None and metric not in known:
            raise InputError(f"--metric_for_best_model must be one of: {', '.join(known)}.")
        greater = options.get("greater_is_better")
        if greater is None:
            greater = not metric.endswith(("loss", "rmse", "mae", "perplexity"))
        return {"metric_for_best_model": metric, "greater_is_better": greater}

    def _is_worth_compiling(self, steps: int) -> bool:
        plan, processes = self.plan, self.run.processes
        tokens = steps * plan.train_rows.lengths.sum() / self.sampler.steps / processes.count
        flops = tokens * costs.flops_per_token(plan.model.config, plan.collator.target_share)
        seconds = min(flops / rough_flops(processes.device, self.run.context.dtype), 60 * (plan.minutes or math.inf))
        return costs.worth_compiling(seconds, plan.model.config, processes.device)

    @property
    def summary(self) -> dict[str, Any]:
        args, device = self.args, self.run.processes.device.type
        length = {"max_minutes": args.max_minutes} if args.max_minutes else {}
        if args.max_steps != _ENDLESS:
            length |= {"steps": args.max_steps, "epochs": round(args.max_steps / self.sampler.steps, 2)}
        return {
            **length,
            "global_batch": self.sampler.global_batch,
            "accumulation": self.sampler.accumulation,
            "processes": self.sampler.ranks,
            "optimizer": args.optim.value if not args.fused_optimizer else "muon" if args.muon else "adamw",
            "learning_rate": args.learning_rate,
            "device": device,
            "precision": str(self.run.context.dtype).removeprefix("torch."),
            "cuda_graphs": device == "cuda" and args.cuda_graphs is not False and not self.plan.model.config.backbone,
            "compiled": args.torch_compile,
        }

    def train(self, checkpoint: Path | None, callbacks: list | None = None) -> tuple[PackedTrainer, dict[str, float]]:
        """Returns the figures of training, and those of validation for the weights that the model ends with."""
        plan = self.plan
        logger.info("Training with  %s", describe(self.summary))
        if plan.initialize and not checkpoint:
            self.args.seconds_spent = self.run.processes.on_main(self._initialize)
        trainer = PackedTrainer(
            plan.model,
            self.args,
            data_collator=plan.collator,
            train_dataset=plan.train_rows,
            eval_dataset=plan.eval_rows,
            compute_metrics=plan.compute_metrics,
            callbacks=callbacks,
            objective=plan.objective,
        )
        results = trainer.train(checkpoint).metrics
        if plan.eval_rows is not None:
            logged = (entry for entry in trainer.state.log_history if entry["step"] == trainer.final_step)
            found = next((entry for entry in logged if "eval_loss" in entry), None) or trainer.evaluate()
            is_a_score = [name.startswith("eval_") and not name.endswith(("_runtime", "_per_second")) for name in found]
            results |= dict(compress(found.items(), is_a_score))
        return trainer, plan.conclude(trainer, results) if plan.conclude else results

    def _initialize(self) -> float:
        """The other processes get these weights from the trainer."""
        assert self.plan.initialize is not None
        start = time.monotonic()
        self.plan.initialize(self.run.path / ADAPTED)
        return time.monotonic() - start
