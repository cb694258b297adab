"""Common operations, each on the kernel that is quickest for its device and precision."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_MASK_OFFSETS = 2**20
# torch's own choice for fp32 products, MKL, is under half as fast on AMD's CPUs with AVX-512. With AVX2 it is faster.
PREFERS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"

# Code in a checkpoint cannot be upgraded, so it names none of torch's private operators. A caller may lend it these:
# oneDNN's product on ordinary tensors, called as `functional.linear` is, and the kernel of `attention._Flash`.
LINEAR_KERNEL: ContextVar[Callable[..., Tensor] | None] = ContextVar("linear_kernel", default=None)
FLASH_KERNEL: ContextVar[Callable[..., Tensor] | None] = ContextVar("flash_kernel", default=None)


def compute_dtype(states: Tensor) -> torch.dtype:
    """The precision of the products that `states` will enter."""
    kind = states.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else states.dtype


def _runs_plainly_on_cpu(states: Tensor) -> bool:
    """A compiler or an exporter must see the ordinary operation."""
    return states.device.type == "cpu" and not torch.compiler.is_compiling() and not torch.jit.is_tracing()


def dropout(states: Tensor, probability: float) -> Tensor:
    """A CPU spends most of dropout on random numbers, so its mask is a stretch of a ready one, from a random place."""
    if not probability:
        return states
    if not _runs_plainly_on_cpu(states):
        return functional.dropout(states, probability)
    size, start = states.numel(), int(torch.randint(_MASK_OFFSETS, ()))
    mask = _long_mask(1 << (size + _MASK_OFFSETS).bit_length(), probability, states.dtype)
    return states * mask[start : start + size].view(states.shape)


@cache
def _long_mask(size: int, probability: float, dtype: torch.dtype) -> Tensor:
    """The same in every process, so that a resumed run drops the same places."""
    with torch.inference_mode(False):
        kept = torch.empty(size, dtype=dtype).bernoulli_(1 - probability, generator=torch.Generator().manual_seed(0))
        return kept.div_(1 - probability)


def free_dropout_masks() -> None:
    """They can take a gigabyte. Whatever trains next makes the very same ones again."""
    _long_mask.cache_clear()


def _is_plain_fp32(states: Tensor) -> bool:
    return _runs_plainly_on_cpu(states) and compute_dtype(states) == torch.float32


def suits_onednn(states: Tensor) -> bool:
    return PREFERS_ONEDNN and _is_plain_fp32(states)


def apply_linear(layer: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
    """`layer(states)`, through oneDNN where that is quicker. The layer may be quantised, hooked or in an adapter."""
    # A kernel is lent only where it pays, and only a lent one has a gradient.
    if not _is_plain_fp32(states) or not (LINEAR_KERNEL.get() or PREFERS_ONEDNN and not torch.is_grad_enabled()):
        return layer(states)
    with _ProductsInOneDNN():
        return layer(states)


class _ProductsInOneDNN(TorchFunctionMode):
    """Inside this block, and in this thread only, oneDNN computes `functional.linear` for plain fp32 weights."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is not functional.linear or kwargs or len(args) != 3:
            return func(*args, **(kwargs or {}))
        states, weight, bias = args
        # In inference the kernel may keep a copy of each weight, so it gets none that is made anew for each call.
        is_plain = type(weight) is nn.Parameter or type(weight) is Tensor and torch.is_grad_enabled()
        if not is_plain or not weight.is_cpu or weight.dtype != torch.float32 or not states.numel():
            return func(*args)
        if kernel := LINEAR_KERNEL.get():
            return kernel(states, weight, bias)
        return func(states.to_mkldnn(), weight, bias).to_dense()  # the public way, at the price of two copies


class LayerNorm(nn.LayerNorm):
    """Keeps bf16 states in bf16, where a GPU's autocast would widen them. Its kernel sums in fp32 either way."""

    def forward(self, states: Tensor) -> Tensor:
        if not states.is_cuda or states.dtype != torch.bfloat16:
            return super().forward(states)
        weight, bias = self.weight.bfloat16(), None if self.bias is None else self.bias.bfloat16()
        with torch.autocast("cuda", enabled=False):
            return functional.layer_norm(states, self.normalized_shape, weight, bias, self.eps)
