"""What PackedTrainer adds to TrainingArguments, and the fields that it cannot honour: refused, never ignored."""

import dataclasses
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from transformers import Trainer, TrainingArguments, get_scheduler
from transformers.integrations import get_reporting_integration_callbacks
from transformers.trainer_pt_utils import AcceleratorConfig

from bert_hf.data.batches import StepSampler
from bert_hf.errors import InputError

# What the installed transformers calls the field behind --gradient_checkpointing.
CHECKPOINTING = (
    "activation" if hasattr(TrainingArguments, "activation_checkpointing") else "gradient"
) + "_checkpointing"

_DATA_PARALLEL = "only plain data parallelism is supported"
_OWN_ALL_REDUCE = "bert-hf sums the gradients itself, without DDP"
_EXACT_RESUME = "runs resume exactly and by themselves, from whole checkpoints in a folder that all nodes share"
_OWN_EVALUATION = "evaluation streams its own metrics, in the precision of training"
_REASONS = {
    **dict.fromkeys(["fsdp", "fsdp_config", "deepspeed", "parallelism_config"], _DATA_PARALLEL),
    **dict.fromkeys(
        ["ddp_find_unused_parameters", "ddp_bucket_cap_mb", "ddp_broadcast_buffers", "ddp_static_graph"],
        _OWN_ALL_REDUCE,
    ),
    **dict.fromkeys(
        ["save_only_model", "ignore_data_skip", "save_on_each_node", "enable_jit_checkpoint", "dataloader_in_order"],
        _EXACT_RESUME,
    ),
    **dict.fromkeys(
        ["bf16_full_eval", "fp16_full_eval", "include_for_metrics", "batch_eval_metrics", "eval_accumulation_steps"]
        + ["eval_do_concat_batches"],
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
    "label_names": "labels come from --label_column_name, or from a data set's `label` or `labels`",
}
_REFUSED_VALUES = {
    "train_sampling_strategy": (lambda value: value not in ("random", "sequential"), "packing leaves no padding"),
    "save_strategy": (lambda value: value == "best", "use --load_best_model_at_end, which keeps the best weights"),
    "optim": (lambda value: "lomo" in value or "layerwise" in value, "it steps inside the backward pass"),
    **dict.fromkeys(
        ["gradient_checkpointing_kwargs", "activation_checkpointing_kwargs"],
        (lambda value: "use_reentrant" in str(value) and "false" not in str(value).lower(), "it must not be reentrant"),
    ),
}
# TrainingArguments itself has some of these values by default, so they are refused only where a user has set them.
_REFUSED_AS_FLAGS = {
    "do_train": (lambda value: not value, "this command trains; `bert-hf evaluate` only scores"),
    "do_eval": (lambda value: not value, "--validation_split_percentage 0 leaves evaluation out"),
    "logging_nan_inf_filter": (bool, "a loss that is not finite stops the run"),
    "prediction_loss_only": (bool, _OWN_EVALUATION),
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


@dataclass
class FastPathOptions:
    """The fields that `PackedTrainingArguments` adds."""

    muon: bool = False
    cuda_graphs: bool | None = None
    max_minutes: float | None = None
    save_minutes: float | None = None
    global_batch_size: int | None = None
    eval_batches_by_tokens: bool = False
    logs_per_run: int = 0
    eval_with_timed_saves: bool = False
    fused_optimizer: bool = True
    seconds_spent: float = 0.0  # on setting the first weights, which counts against max_minutes
    advises_batch_size: bool = True  # when memory runs out; otherwise only more accumulation is advised
    run_id: str = ""  # only checkpoints with this mark are resumed from or removed

    @staticmethod
    def of(args: TrainingArguments) -> "FastPathOptions":
        return FastPathOptions(**{name: getattr(args, name, usual) for name, usual in vars(FastPathOptions()).items()})

    def fuses(self, args: TrainingArguments) -> bool:
        return self.fused_optimizer and args.optim in ("adamw_torch", "adamw_torch_fused")


@dataclass
class PackedTrainingArguments(FastPathOptions, TrainingArguments):
    """`TrainingArguments`, with what only `PackedTrainer` can do.

    Args:
        muon: Train the blocks' matrices with Muon and the rest with AdamW, both at `learning_rate`.
        cuda_graphs: Replay steps from CUDA graphs. By default on a GPU.
        max_minutes: Fit the schedule to this much training time, unless the steps or epochs end first.
        save_minutes: Also save a checkpoint this often.
        global_batch_size: The samples in a step, across processes and accumulation, in place of the per-device size.
        eval_batches_by_tokens: Size evaluation's batches to suit the device, in place of the per-device size.
        logs_per_run: Also log this many times, evenly over the run.
        eval_with_timed_saves: Also evaluate at each checkpoint of `save_minutes`.
        fused_optimizer: With false, AdamW too is Trainer's own.

    Example:
        >>> args = PackedTrainingArguments("out", muon=True, learning_rate=2e-3, max_minutes=10, num_train_epochs=40)
    """


def compute_dtype(args: TrainingArguments) -> torch.dtype:
    precision = "bf16" if args.bf16 else "fp16" if args.fp16 else os.environ.get("ACCELERATE_MIXED_PRECISION")
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision or "", torch.float32)


def check_arguments(args: TrainingArguments, options: FastPathOptions, has_own_optimizer: bool) -> None:
    """For arguments that are already built, which has filled in some fields."""
    filled_in = {"fsdp_config", "average_tokens_across_devices", *_REFUSED_AS_FLAGS}
    filled_in |= {"accelerator_config"} if args.accelerator_config == AcceleratorConfig() else set()
    filled_in |= {"torch_compile_backend"} if args.torch_compile_backend == "inductor" else set()
    fields = (field.name for field in dataclasses.fields(TrainingArguments) if field.name not in filled_in)
    values = {name: getattr(args, name) for name in fields}
    check_options({name: getattr(value, "value", value) for name, value in values.items()})
    if args.device.type not in ("cpu", "cuda"):
        raise InputError(f"The fast path runs on CUDA or the CPU, not on {args.device.type}. Pass --use_cpu true.")
    if args.push_to_hub and args.hub_strategy in ("checkpoint", "all_checkpoints"):
        raise InputError("Checkpoints are not pushed, only the model, by push_to_hub(). Leave out --hub_strategy.")
    if options.muon and (has_own_optimizer or not options.fuses(args)):
        raise InputError("--muon chooses the optimiser. Leave it out, or the other optimiser.")


def memory_advice(sampler: StepSampler, options: FastPathOptions) -> str:
    size, accumulation = sampler.batch_size, sampler.accumulation
    advice = "--gradient_checkpointing true, a lower --max_seq_length or a smaller model"
    if size > 1 and not options.advises_batch_size:
        advice = f"--gradient_accumulation_steps {2 * accumulation}, which keeps the global batch; or {advice}"
    elif size > 1:
        smaller = max(part for part in range(1, size // 2 + 1) if size % part == 0)
        flags = (
            f"--per_device_train_batch_size {smaller} --gradient_accumulation_steps {accumulation * size // smaller}"
        )
        advice = f"{flags}, which keeps the global batch; or {advice}"
    return f"The GPU ran out of memory. Run the same command with {advice}."


def check_options(training: dict[str, Any]) -> None:
    """`training` has the fields of TrainingArguments that are set."""
    refused = _REFUSED_VALUES | _REFUSED_AS_FLAGS
    defaults = {
        field.name: None if field.default is dataclasses.MISSING else field.default  # or else an empty list or dict
        for field in dataclasses.fields(TrainingArguments)
    }
    for name, value in training.items():
        if name not in defaults:
            raise InputError(f"{name} is not a field of TrainingArguments. See --help_all.")
        if name in _REASONS and (value or None) != (defaults[name] or None) and value != "no":
            raise InputError(f"--{name} is not supported: {_REASONS[name]}.")
        if name in refused and refused[name][0](value):
            raise InputError(f"--{name} {value} is not supported: {refused[name][1]}.")
        if name in _POSITIVE and value is not None and value <= 0:
            raise InputError(f"--{name} must be above 0.")
        if name in _BELOW and not 0 <= (value or 0) < _BELOW[name]:
            raise InputError(f"--{name} must be at least 0 and below {_BELOW[name]}.")
    for name, needed in _NEEDS.items():
        if training.get(name) and not training.get(needed):
            raise InputError(f"--{name} takes effect only with --{needed}.")


def checked_arguments(options: dict[str, Any], endless: bool) -> PackedTrainingArguments:
    """Also tries out what Trainer would build only after the output folder has been claimed."""
    if endless and "steps" in str(options.get("lr_scheduler_kwargs")):
        raise InputError("Under --max_minutes the number of steps is open, so --lr_scheduler_kwargs cannot count them.")
    options = {name.replace("gradient_checkpointing", CHECKPOINTING): value for name, value in options.items()}
    with _blaming("Trainer's flags"):
        args = PackedTrainingArguments(**options)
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
