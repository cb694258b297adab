"""Training a model within a run. What the job and the user leave open is settled here, and kept for a resume.

`settings` are the fields of TrainingArguments, the job's defaults under the user's own, and three more: `max_minutes`,
`muon`, and `global_batch`, which holds unless the user sets a batch size.
"""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from bert_hf.data.batches import StepSampler
from bert_hf.data.collators import PackingCollator
from bert_hf.data.rows import Rows
from bert_hf.devices import rough_flops
from bert_hf.errors import InputError
from bert_hf.runs.identity import SHAPE_THE_WEIGHTS
from bert_hf.runs.run import Run
from bert_hf.training.arguments import PackedTrainingArguments, checked_arguments
from bert_hf.training.fast import costs
from bert_hf.training.fit_to_model import check_model
from bert_hf.training.objectives import Objective
from bert_hf.training.trainer import PackedTrainer
from bert_hf.wording import of_the_training

logger = logging.getLogger(__name__)

_ENDLESS = 10**9  # steps, for a run that only the clock ends
_LOGS_PER_RUN = 50


def check_flags(run: Run, model: Any, rows: Rows, settings: dict[str, Any], metric_names: Sequence[str]) -> None:
    """Finds what `fit` would refuse, before the run has taken its folder or spent time on earlier steps."""
    if run.arguments.muon and "optim" in settings:
        raise InputError("--muon and --optim each choose the optimiser. Leave one out.")
    if (settings.get("metric_for_best_model") or "loss").removeprefix("eval_") not in metric_names:
        raise InputError(f"--metric_for_best_model must be one of: {', '.join(metric_names)}.")
    _arguments(run, model, rows, settings, validates=True)


def fit(
    run: Run,
    model: Any,
    rows: Rows,
    collator: PackingCollator,
    objective: Objective,
    settings: dict[str, Any],
    *,
    step: str = "",
    validation: Rows | None = None,
    compute_metrics: Callable | None = None,
) -> PackedTrainer:
    """Trains `model`, from its last checkpoint if it has one. The collator brings the tokenizer that is saved with it.

    Args:
        step: The name of the `Run.model_step` that this is. The run's own model has none, and alone gets callbacks.
        validation: Rows that are scored during training, by the objective and by `compute_metrics`.
    """
    chosen = run.choices.of_step(step)
    earlier = {name: chosen[name] for name in (*SHAPE_THE_WEIGHTS, "global_batch", "muon") if name in chosen}
    settings = (
        settings | earlier | {"output_dir": str(run.path / step), "run_id": chosen.get("run_id", run.start.run_id)}
    )
    args, sampler = _arguments(run, model, rows, settings, validates=validation is not None)
    if "torch_compile" not in settings:
        tokens = args.max_steps * rows.lengths.sum() / sampler.steps / sampler.ranks
        flops = tokens * costs.flops_per_token(model.config, collator.target_share)
        seconds = min(flops / rough_flops(run.processes.device, run.dtype), 60 * (args.max_minutes or math.inf))
        args.torch_compile = costs.worth_compiling(seconds, model.config, run.processes.device)
    args.seconds_spent, run.seconds_spent = run.seconds_spent, 0.0

    chosen |= {name: getattr(args, name) for name in SHAPE_THE_WEIGHTS if name != "optim" or name in settings}
    chosen |= {"global_batch": sampler.global_batch, "muon": args.muon}
    run.processes.on_main(run.folder.write_record)
    run.settings = _described(run, model, args, sampler)
    logger.info("Training with %s.", of_the_training(run.settings))

    # Trainer would copy these itself, and warn that they are new.
    ends = {name: getattr(collator.tokenizer, name) for name in ("bos_token_id", "eos_token_id")}
    model.config.update({name: token for name, token in ends.items() if token is not None})
    trainer = PackedTrainer(
        model,
        args,
        data_collator=collator,
        train_dataset=rows,
        eval_dataset=validation,
        compute_metrics=compute_metrics,
        callbacks=None if step else run.callbacks,
        objective=objective,
    )
    trainer.train(run.processes.on_main(trainer.checkpoints.latest) if step else run.start.checkpoint)
    return trainer


def _arguments(
    run: Run, model: Any, rows: Rows, settings: dict[str, Any], validates: bool
) -> tuple[PackedTrainingArguments, StepSampler]:
    options = dict(settings)
    sampler = _sampler(run, model, rows, options, options.pop("global_batch"))
    epochs = options.pop("num_train_epochs", None)
    if options.get("max_steps", -1) <= 0:
        options["max_steps"] = math.ceil(epochs * sampler.steps) if epochs else _ENDLESS
    options |= _intervals(options, sampler.steps, validates) | _best_metric(options)
    # These two are set afterwards. TrainingArguments would tie the first to the checkpoints' steps, and for the second
    # would lower the precision of all fp32 products.
    keeps_best = bool(options.pop("load_best_model_at_end", False)) and validates
    compiles = options.pop("torch_compile", False)
    options |= {
        "global_batch_size": sampler.global_batch,
        "per_device_train_batch_size": sampler.batch_size,
        "gradient_accumulation_steps": sampler.accumulation,
        "advises_batch_size": "per_device_train_batch_size" in settings,
        "eval_batches_by_tokens": "per_device_eval_batch_size" not in options,
        "bf16": run.dtype == torch.bfloat16,
        "fp16": run.dtype == torch.float16,
        "use_cpu": run.processes.device.type == "cpu",
        "fused_optimizer": "optim" not in options,
        "cuda_graphs": run.arguments.cuda_graphs,
        "save_minutes": run.arguments.save_minutes or 10,
    }
    args = checked_arguments(options, endless=options["max_steps"] == _ENDLESS)
    args.load_best_model_at_end, args.torch_compile = keeps_best, compiles
    check_model(model, args, args)
    return args, sampler


def _sampler(run: Run, model: Any, rows: Rows, options: dict[str, Any], global_batch: int) -> StepSampler:
    """How the global batch is split. What does not fit in memory at once is accumulated."""
    processes, accumulation = run.processes, options.get("gradient_accumulation_steps")
    if size := options.get("per_device_train_batch_size"):
        global_batch = size * (accumulation or 1) * processes.count
    elif not accumulation:
        tokens = global_batch / processes.count * min(1.3 * rows.lengths.mean(), rows.longest)
        at_once = costs.most_tokens_at_once(model.config, processes.device, run.dtype)
        accumulation = max(processes.gather(math.ceil(tokens / at_once)))
    return StepSampler(
        samples=len(rows),
        global_batch=global_batch,
        accumulation=accumulation or 1,
        ranks=processes.count,
        drop_last=options.get("dataloader_drop_last", False),
    )


def _intervals(options: dict[str, Any], steps_an_epoch: int, validates: bool) -> dict[str, Any]:
    """Every interval becomes one of steps: a checkpoint then never falls between a step and its evaluation."""
    settled: dict[str, Any] = {"save_total_limit": 2, "save_steps": 50_000, "eval_steps": _ENDLESS}
    settled = {name: options.get(name, usual) for name, usual in settled.items()}
    for kind in ("logging", "eval", "save"):
        steps, strategy = f"{kind}_steps", f"{kind}_strategy"
        if options.get(steps, 1) <= 0 or options.get(steps, 1) < 1 and options["max_steps"] == _ENDLESS:
            raise InputError(f"--{steps} must be a number of steps, or a share of a known number of steps.")
        settled[strategy] = options.get(strategy, "steps")
        if settled[strategy] == "epoch":
            settled |= {strategy: "steps", steps: steps_an_epoch}
    if not {"logging_steps", "logging_strategy"} & options.keys():
        settled |= {"logging_strategy": "no", "logs_per_run": _LOGS_PER_RUN}
    if not validates:
        settled |= {"eval_strategy": "no", "eval_on_start": False}
    elif not {"eval_steps", "eval_strategy"} & options.keys():
        settled["eval_with_timed_saves"] = True
    elif "eval_steps" not in options and options["eval_strategy"] == "steps":
        del settled["eval_steps"]  # Trainer then takes logging_steps
    return settled


def _best_metric(options: dict[str, Any]) -> dict[str, Any]:
    metric = options.get("metric_for_best_model") or ("loss" if options.get("load_best_model_at_end") else None)
    if metric is None:
        return {}
    greater = options.get("greater_is_better")
    if greater is None:
        greater = not metric.endswith(("loss", "rmse", "mae", "perplexity"))
    return {"metric_for_best_model": metric.removeprefix("eval_"), "greater_is_better": greater}


def _described(run: Run, model: Any, args: PackedTrainingArguments, sampler: StepSampler) -> dict[str, Any]:
    device = run.processes.device.type
    length = {"max_minutes": args.max_minutes} if args.max_minutes else {}
    if args.max_steps != _ENDLESS:
        length |= {"steps": args.max_steps, "epochs": round(args.max_steps / sampler.steps, 2)}
    return {
        **length,
        "global_batch": sampler.global_batch,
        "accumulation": sampler.accumulation,
        "processes": sampler.ranks,
        "optimizer": args.optim.value if not args.fused_optimizer else "muon" if args.muon else "adamw",
        "learning_rate": args.learning_rate,
        "device": device,
        "precision": str(run.dtype).removeprefix("torch."),
        "cuda_graphs": device == "cuda" and args.cuda_graphs is not False and not model.config.backbone,
        "compiled": args.torch_compile,
    }
