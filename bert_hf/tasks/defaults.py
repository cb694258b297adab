"""The settings that follow the model, the data and the device when the user leaves them open."""

from typing import Any

import numpy as np
import torch

from bert_hf.data.packing import round_up
from bert_hf.model import BertHFConfig
from bert_hf.training.fast.costs import flops_per_token

# layers, width, vocabulary
SIZES = {"tiny": (4, 256, 8192), "small": (8, 512, 16384), "base": (12, 768, 32768), "large": (24, 1024, 32768)}
PRETRAINING = {"warmup_steps": 0.1, "adam_beta2": 0.98, "weight_decay": 0.1}
FINE_TUNING = {"warmup_steps": 0.1, "weight_decay": 0.01, "load_best_model_at_end": True}
FITTED_HEAD_SHARE = 0.5  # of its size, at which a fitted head starts when the encoder is tuned too
LONGEST_DOCUMENT = 2048  # tokens of one text that windows read
SELF_TRAINING_ROWS, SELF_TRAINING_TOKENS = 20_000, 2_000_000  # of unlabelled text; more adds time, and little else
CONTINUED_EPOCHS = 3.0
FROZEN_ENCODER_RATE = 2e-3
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


def pretraining_epochs(config: BertHFConfig, corpus_tokens: int, device: torch.device) -> float:
    return float(np.clip(round(pretraining_tokens(config, device) / corpus_tokens), 1, 40))


def pretraining_batch(run_tokens: float, mean_length: float) -> int:
    """Samples a step. Longer runs bear larger batches: the best grew with the root of the run's tokens."""
    tokens = np.clip(_BATCH_PER_ROOT * run_tokens**0.5, 512, 2**19)
    return max(8, round(tokens / mean_length / 8) * 8)


def tokens_in_steps(steps: int) -> float:
    """The run for which `pretraining_batch` gives this many steps."""
    return float(_BATCH_PER_ROOT * steps) ** 2


def pretraining_rate(config: BertHFConfig, muon: bool, continued: bool) -> float:
    if continued:
        return 2 * fine_tuning_rate(config)
    adamw_rate = 1e-3 if config.pre_norm else 5e-4
    return (2e-3 if muon else adamw_rate) * (512 / config.hidden_size) ** 0.5


def fine_tuning_rate(config: BertHFConfig) -> float:
    if config.from_scratch:
        return min(4e-4 * 256 / config.hidden_size, 1e-3)
    rate = 3e-5 * (768 / config.hidden_size) ** 1.5 * (12 / config.num_hidden_layers) ** 0.5
    # Several labels a text are learned more slowly than one class.
    return min(rate * (2 if config.problem_type == "multi_label_classification" else 1), 3e-4)


def classifier_length(lengths: np.ndarray, config: BertHFConfig) -> int:
    """Enough for 99 texts in 100. No padding is computed, so room to spare costs nothing."""
    return min(max(64, round_up(int(np.quantile(lengths, 0.99)), 32)), config.max_position_embeddings)


def loses_much(lengths: np.ndarray, length: int) -> bool:
    """Whether cutting to `length` would take more than a fifth of the average text."""
    return bool((1 - length / lengths).clip(min=0).mean() > 0.2)


def most_windows(length: int) -> int:
    return max(2, LONGEST_DOCUMENT // length)


def fine_tuning_batch(samples: int) -> int:
    return 16 if samples < 5000 else 32


def fine_tuning_epochs(samples: int, batch: int, head_is_fitted: bool) -> float:
    """Three, or more for a small set. A random head needs more steps than one that starts trained."""
    steps, most = (200, 10) if head_is_fitted else (300, 20)
    return float(np.clip(round(steps * batch / samples), 3, most))


def tagging_rate(config: BertHFConfig) -> float:
    """A label at every token steadies the gradient, so it bears a higher rate than a classifier's.

    A Hub encoder gets less of that: together with dropout, the lower rate did better on unseen entities.
    """
    return min((2.5 if config.from_scratch else 5 / 3) * fine_tuning_rate(config), 2e-3)


def tagging_batch(samples: int) -> int:
    return 16 if samples < 10_000 else 32


def tagging_epochs(samples: int, batch: int) -> float:
    """Two, or more for a small set."""
    return float(np.clip(round(400 * batch / samples), 2, 20))


def self_training_epochs(lengths: np.ndarray, batch: int) -> float:
    """About 600 steps, or fewer where the texts are long."""
    return float(np.clip(round(min(600 * batch / len(lengths), SELF_TRAINING_TOKENS / lengths.sum())), 1, 5))


def has_few_labels(rows: int, classes: int) -> bool:
    """Whether a tenth of the rows is too few to choose an epoch by, and too dear to leave out of training."""
    return rows <= 200 or rows <= min(2000, 20 * classes)


def rows_to_fit_a_head(mean_length: float, classes: int, most_tokens: float) -> int:
    """Beyond a few thousand rows, tuning trains the head anyway."""
    return int(max(min(max(2000, 20 * classes), min(200_000, most_tokens) / mean_length), 2 * classes))
