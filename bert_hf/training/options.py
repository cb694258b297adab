"""The fields of TrainingArguments that the fast path cannot honour. They are refused, never ignored."""

import dataclasses
from typing import Any

from transformers import TrainingArguments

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
        if name in ("learning_rate", "weight_decay", "seed", "data_seed", "max_grad_norm") and (value or 0) < 0:
            raise InputError(f"--{name} cannot be negative.")
