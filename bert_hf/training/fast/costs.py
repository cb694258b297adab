"""Rough costs of training, which steer the defaults."""

import numpy as np
import torch

from bert_hf.model import BertHFConfig

_SECONDS_TO_REPAY_COMPILING = 45


def flops_per_token(config: BertHFConfig, target_share: float = 0.0) -> float:
    """Of the matrix products in a forward and backward pass, attention scores aside."""
    matrices = 3 if config.gated_feed_forward else 2
    inner = config.intermediate_size if config.backbone is None else 3 * config.hidden_size
    block = config.hidden_size * (4 * config.hidden_size + matrices * inner)
    return 6 * (config.num_hidden_layers * block + target_share * config.vocab_size * config.hidden_size)


def most_tokens_at_once(config: BertHFConfig, device: torch.device, dtype: torch.dtype) -> int:
    """What one forward and backward pass may hold. A larger batch is accumulated."""
    if device.type != "cuda":
        return 16384
    weights = flops_per_token(config, 1.0) / 6
    free = torch.cuda.get_device_properties(device).total_memory - 24 * weights
    activations = (config.num_hidden_layers + 4) * config.hidden_size * 28 * dtype.itemsize
    return int(np.clip(0.45 * free / activations, 512, 2**17))


def worth_compiling(seconds: float, config: BertHFConfig, device: torch.device) -> bool:
    """Never on a CPU, which is bound by arithmetic."""
    return device.type == "cuda" and config.backbone is None and seconds > _SECONDS_TO_REPAY_COMPILING
