"""Pretraining's settings that follow the model, the data and the device when the user leaves them open."""

from typing import Any

import numpy as np
import torch

from bert_hf.arguments import PretrainArguments
from bert_hf.devices import rough_flops
from bert_hf.model import BertHFConfig
from bert_hf.runs.run import Run
from bert_hf.tasks.fine_tuning import fine_tuning_rate
from bert_hf.training.fast.costs import flops_per_token

# layers, width, vocabulary
SIZES = {"tiny": (4, 256, 8192), "small": (8, 512, 16384), "base": (12, 768, 32768), "large": (24, 1024, 32768)}
PRETRAINING = {"warmup_steps": 0.1, "adam_beta2": 0.98, "weight_decay": 0.1}
_CONTINUED_EPOCHS = 3.0
_BATCH_PER_ROOT = 2  # tokens a step, for each root of the run's tokens


def shape(size: str, changes: dict[str, Any]) -> dict[str, int]:
    """Heads and feed-forward follow the width, also where `changes` sets that."""
    layers, width = SIZES[size][0], changes.get("hidden_size", SIZES[size][1])
    # A gated feed-forward has three matrices for the plain one's two; two thirds of the width keeps the cost equal.
    inner = max(1, round(width / 24)) * 64 if changes.get("gated_feed_forward", True) else 4 * width
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": max(1, width // 64),
        "intermediate_size": inner,
    }


def model_size(text_bytes: int, device: torch.device) -> str:
    if device.type == "cpu" or text_bytes < 20e6:
        return "tiny"
    return "small" if text_bytes < 2e9 else "base"


def pretraining_tokens(config: BertHFConfig, device: torch.device) -> float:
    """About 20 tokens a weight on a GPU, and a quarter of an hour's worth on a CPU."""
    return 20e6 if device.type == "cpu" else 20 * flops_per_token(config, 1.0) / 6


def pretraining_batch(run_tokens: float, mean_length: float) -> int:
    """Samples a step. Longer runs bear larger batches: the best grew with the root of the run's tokens."""
    tokens = np.clip(_BATCH_PER_ROOT * run_tokens**0.5, 512, 2**19)
    return max(8, round(tokens / mean_length / 8) * 8)


def pretraining_rate(config: BertHFConfig, muon: bool, continued: bool) -> float:
    if continued:
        return 2 * fine_tuning_rate(config)
    adamw_rate = 1e-3 if config.pre_norm else 5e-4
    return (2e-3 if muon else adamw_rate) * (512 / config.hidden_size) ** 0.5


def tokens_within_limits(run: Run, config: BertHFConfig, flags: dict[str, Any], corpus_tokens: float = np.inf) -> float:
    """How many the run will train on, by whichever limit ends it first."""
    tokens = flags.get("num_train_epochs", np.inf) * corpus_tokens
    if flags.get("max_steps", -1) > 0:
        tokens = float(_BATCH_PER_ROOT * flags["max_steps"]) ** 2  # for which `pretraining_batch` gives so many steps
    if minutes := run.arguments.max_minutes:
        flops = 60 * minutes * run.processes.count * rough_flops(run.processes.device, run.dtype)
        tokens = min(tokens, flops / flops_per_token(config, run.arguments.mlm_probability or 0.15))
    return tokens


def settings(run: Run, config: BertHFConfig, lengths: np.ndarray) -> dict[str, Any]:
    """For `fit`, on samples of these `lengths`."""
    arguments, continues = run.arguments, bool(run.arguments.model_name_or_path)
    muon = not continues and "optim" not in run.training if arguments.muon is None else arguments.muon
    found = {"learning_rate": pretraining_rate(config, muon, continues), **PRETRAINING, **run.training}
    if not arguments.max_minutes and not {"num_train_epochs", "max_steps"} & found.keys():
        epochs = float(np.clip(round(pretraining_tokens(config, run.processes.device) / lengths.sum()), 1, 40))
        found["num_train_epochs"] = run.choose_for_device("epochs", _CONTINUED_EPOCHS if continues else epochs)
    batch = pretraining_batch(tokens_within_limits(run, config, found, lengths.sum()), lengths.mean())
    return found | {"global_batch": run.processes.gather(batch)[0], "muon": muon, "max_minutes": arguments.max_minutes}


def sample_length(arguments: PretrainArguments, continued: BertHFConfig | None = None) -> int:
    return arguments.max_seq_length or (min(512, continued.max_position_embeddings) if continued else 128)
