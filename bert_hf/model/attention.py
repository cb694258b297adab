"""Who may attend to whom, and the fastest kernel for that on each device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from .configuration_bert_hf import BertHFConfig
from .kernels import FLASH_KERNEL, compute_dtype, dropout

_WIDEST_PLAIN_ATTENTION = 1024  # it holds all the scores at once, and they grow with the square of the width
_LARGEST_FLASH_HEAD = 192  # on some Ampere and Ada cards, the backward pass takes no larger one
_LENGTH_STEP = 32  # oneDNN builds kernels for each new shape, which takes longer than using them


class Attention(Protocol):
    """The attention pattern of one batch, built once and shared by the layers that use it."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, dropout_p: float) -> Tensor:
        """Each input is [tokens, heads, head size]; the result is [tokens, hidden]."""


def attention_over(
    config: BertHFConfig,
    states: Tensor,
    attention_mask: Tensor | None = None,
    sample_ids: Tensor | None = None,
    boundaries: Tensor | None = None,
    window: int | None = None,
    weights: list[Tensor] | None = None,
) -> Attention:
    """`states` is [rows, width, hidden]. Padded rows have a mask; packed ones have ids and, if wide, boundaries.

    Over padded rows, each layer adds its attention weights, [rows, heads, width, width], to `weights` if that is given.
    """
    rows, width = states.shape[:2]
    flash = None if boundaries is None else FLASH_KERNEL.get()
    if boundaries is not None and flash and _suits_flash_attention(states, config):
        return _Flash(flash, boundaries.int(), width, window)
    if boundaries is not None and states.is_cpu:
        lengths = [length for length in boundaries.diff().tolist() if length]
        real = (torch.arange(length + -length % _LENGTH_STEP) < length for length in lengths)
        return _OneByOne(lengths, [_bias(keys[None, None, None], len(keys), window, states) for keys in real])

    visible = None
    if sample_ids is not None:
        visible = sample_ids[:, None, :, None] == sample_ids[:, None, None, :]
    elif attention_mask is not None:
        visible = attention_mask[:, None, None, :] != 0
    bias = None if visible is None and window is None else _bias(visible, width, window, states)
    return _InRows(rows, width, bias, weights)


def _bias(visible: Tensor | None, width: int, window: int | None, states: Tensor) -> Tensor:
    """[rows or 1, 1, width or 1, width], to add to the scores."""
    if window is not None:
        columns = torch.arange(width, device=states.device)
        near = ((columns[:, None] - columns).abs() <= window)[None, None]
        visible = near if visible is None else visible & near
    assert visible is not None
    dtype = compute_dtype(states)
    # Finite even after a score is added, so that a query that sees nothing gives no NaN.
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min / 2)


@dataclass
class _InRows:
    rows: int
    width: int
    bias: Tensor | None
    weights: list[Tensor] | None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, dropout_p: float) -> Tensor:
        query, key, value = (
            part.view(self.rows, self.width, *part.shape[1:]).transpose(1, 2) for part in (query, key, value)
        )
        if self.weights is None:
            attended = _attend(query, key, value, self.bias, dropout_p)
        else:
            self.weights.append(_weights(query, key, self.bias, dropout_p))
            attended = self.weights[-1] @ value
        return attended.transpose(1, 2).reshape(self.rows * self.width, -1)


@dataclass
class _OneByOne:
    """Long samples on a CPU: no score between two samples is computed."""

    lengths: list[int]
    biases: list[Tensor]  # each as wide as its sample is padded

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, dropout_p: float) -> Tensor:
        attended = []
        samples = zip(*(part.split(self.lengths) for part in (query, key, value)), strict=True)
        for sample, length, bias in zip(samples, self.lengths, self.biases, strict=True):
            padding = (0, 0, 0, bias.shape[-1] - length)
            query, key, value = (functional.pad(part.transpose(0, 1), padding)[None] for part in sample)
            attended.append(_attend(query, key, value, bias, dropout_p)[0, :, :length].transpose(0, 1))
        return torch.cat(attended).flatten(1)


@dataclass
class _Flash:
    """Long samples on a GPU, with no mask."""

    kernel: Callable[..., Tensor]  # returns [tokens, heads, head size]
    boundaries: Tensor  # int32 [samples + 1], offsets into the flattened rows
    width: int
    window: int | None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, dropout_p: float) -> Tensor:
        return self.kernel(query, key, value, self.boundaries, self.width, self.window, dropout_p).flatten(1)


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout_p: float) -> Tensor:
    """Each is [rows, heads, width, head size], as is the result."""
    if torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export():
        # The exporter would spell the fused kernel out in twice as many nodes.
        return _weights(query, key, bias, dropout_p) @ value
    if query.is_cpu and (dropout_p or (query.dtype == torch.bfloat16 and query.shape[2] <= _WIDEST_PLAIN_ATTENTION)):
        # The fused CPU kernel has no dropout, and in bf16 it is slower than two plain products.
        return _weights(query, key, bias, dropout_p) @ value
    return functional.scaled_dot_product_attention(query, key, value, bias, dropout_p)


def _weights(query: Tensor, key: Tensor, bias: Tensor | None, dropout_p: float) -> Tensor:
    """[rows, heads, width, width]: how much each query takes from each key."""
    scores = (query * query.shape[-1] ** -0.5) @ key.contiguous().mT
    if bias is not None:
        scores += bias
    return dropout(scores.softmax(-1), dropout_p)


def _suits_flash_attention(states: Tensor, config: BertHFConfig) -> bool:
    head_size = config.hidden_size // config.num_attention_heads
    return (
        states.is_cuda
        and compute_dtype(states) != torch.float32
        and head_size % 8 == 0
        and head_size <= _LARGEST_FLASH_HEAD
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(states.device) >= (8, 0)
    )
