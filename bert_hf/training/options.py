"""The fields of TrainingArguments that the fast path cannot honour. They are refused, never ignored."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import Trainer, TrainingArguments, get_scheduler
from transformers.integrations import get_reporting_integration_callbacks

from bert_hf.errors import InputError

_DATA_PARALLEL = "only plain data parallelism is supported"
_ONE_ALL_REDUCE = "gradients are summed in one all-reduce, without DDP's hooks"
_EXACT_RESUME = "runs resume exactly and by themselves, from whole checkpoints in a folder that all nodes share"
_OWN_EVALUATION = "evaluation streams its own metrics, in the precision of training"
_REASONS = {
    **dict.fromkeys(["fsdp", "fsdp_config", "deepspeed", "parallelism_config"], _DATA_PARALLEL),
    **dict.fromkeys(
        ["ddp_find_unused_parameters", "ddp_bucket_cap_mb", "ddp_broadcast_buffers", "ddp_static_graph"],
        _ONE_ALL_REDUCE,
    ),
    **dict.fromkeys(
        ["save_only_model", "ignore_data_skip", "save_on_each_node", "restore_callback_states_from_checkpoint"]
        + ["enable_jit_checkpoint", "dataloader_in_order"],
        _EXACT_RESUME,
    ),
    **dict.fromkeys(
        ["bf16_full_eval", "fp16_full_eval", "prediction_loss_only", "include_for_metrics", "batch_eval_metrics"]
        + ["eval_accumulation_steps"],
        _OWN_EVALUATION,
    ),
    **dict.fromkeys(["torch_compile_backend", "torch_compile_mode"], "--torch_compile compiles the block its own way"),
    "auto_find_batch_size": "it would change the global batch; leave the batch size unset, and one that fits is chosen",
    "average_tokens_across_devices": "the loss is always a mean over the global batch",
    "include_num_input_tokens_seen": "tokens are always counted, and logged as tokens_per_second",
    "accelerator_config": "batches are dealt to processes by bert-hf itself",
    "neftune_noise_alpha": "the packed encoder adds no noise to its embeddings",
    "use_liger_kernel": "Liger has no kernels for this encoder",
    "torch_empty_cache_steps": "CUDA graphs keep their memory",
    "label_names": "name the label column with --label_column_name",
}
_REFUSED_VALUES = {
    "train_sampling_strategy": (lambda value: value not in ("random", "sequential"), "packing leaves no padding"),
    "save_strategy": (lambda value: value == "best", "use --load_best_model_at_end, which keeps the best weights"),
    "do_train": (lambda value: not value, "this command trains; `bert-hf evaluate` only scores"),
    "do_eval": (lambda value: not value, "--validation_split_percentage 0 leaves evaluation out"),
    "logging_nan_inf_filter": (bool, "a loss that is not finite stops the run"),
    "optim": (lambda value: "lomo" in value or "layerwise" in value, "it steps inside the backward pass"),
    **dict.fromkeys(
        ["gradient_checkpointing_kwargs", "activation_checkpointing_kwargs"],
        (lambda value: "use_reentrant" in str(value) and "false" not in str(value).lower(), "it must not be reentrant"),
    ),
}
_POSITIVE = [
    "per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps", "num_train_epochs",
    "save_total_limit",
]  # fmt: skip
_BELOW = {
    **dict.fromkeys(["learning_rate", "weight_decay", "max_grad_norm", "adam_epsilon"], math.inf),
    **dict.fromkeys(["adam_beta1", "adam_beta2", "label_smoothing_factor"], 1),
    **dict.fromkeys(["seed", "data_seed"], 2**32 - 2**16),  # each rank adds its number to the seed
    "dataloader_num_workers": 1024,
}
_NEEDS = {
    "optim_args": "optim",
    "optim_target_modules": "optim",
    "dataloader_persistent_workers": "dataloader_num_workers",
    "dataloader_prefetch_factor": "dataloader_num_workers",
}


def check_options(training: dict[str, Any]) -> None:
    defaults = {field.name: field.default for field in dataclasses.fields(TrainingArguments)}
    for name, value in training.items():
        if name not in defaults:
            raise InputError(f"{name} is not a field of TrainingArguments. See --help_all.")
        if name in _REASONS and (value or None) != (defaults[name] or None) and value != "no":
            raise InputError(f"--{name} is not supported: {_REASONS[name]}.")
        if name in _REFUSED_VALUES and _REFUSED_VALUES[name][0](value):
            raise InputError(f"--{name} {value} is not supported: {_REFUSED_VALUES[name][1]}.")
        if name in _POSITIVE and value is not None and value <= 0:
            raise InputError(f"--{name} must be above 0.")
        if name in _BELOW and not 0 <= (value or 0) < _BELOW[name]:
            raise InputError(f"--{name} must be at least 0 and below {_BELOW[name]}.")
    for name, needed in _NEEDS.items():
        if training.get(name) and not training.get(needed):
            raise InputError(f"--{name} takes effect only with --{needed}.")


def checked_arguments(options: dict[str, Any], endless: bool) -> TrainingArguments:
    """Also tries out what Trainer would build only after the output folder has been claimed."""
    if endless and "steps" in str(options.get("lr_scheduler_kwargs")):
        raise InputError("Under --max_minutes the number of steps is open, so --lr_scheduler_kwargs cannot count them.")
    with _blaming("Trainer's flags"):
        args = TrainingArguments(**options)
    with _blaming("--report_to"):
        for callback in get_reporting_integration_callbacks(args.report_to):
            callback()
    stand_in = torch.nn.Linear(1, 1)
    with _blaming("--optim"):
        Trainer.get_optimizer_cls_and_kwargs(args, stand_in)
    with _blaming("--lr_scheduler_type and --lr_scheduler_kwargs"):
        steps, optimizer = args.max_steps, torch.optim.SGD(stand_in.parameters(), args.learning_rate)
        get_scheduler(args.lr_scheduler_type, optimizer, args.get_warmup_steps(steps), steps, args.lr_scheduler_kwargs)
    return args


@contextmanager
def _blaming(flags: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, ImportError, RuntimeError) as error:
        raise InputError(f"Check {flags}: {str(error).strip()}") from error
