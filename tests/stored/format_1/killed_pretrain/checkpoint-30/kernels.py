"""Common operations, each on the kernel that is quickest for its device and precision."""

import platform
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

_MASK_OFFSETS = 2**20
_HAS_ONEDNN = platform.machine().lower() in ("x86_64", "amd64") and hasattr(torch.ops.mkldnn, "_linear_pointwise")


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


class Linear(nn.Linear):
    """Infers in fp32 through oneDNN. torch's own choice, MKL, is under half as fast on AMD's CPUs with AVX-512."""

    def forward(self, states: Tensor) -> Tensor:
        plain = _HAS_ONEDNN and _runs_plainly_on_cpu(states) and type(self.weight) is nn.Parameter  # not quantised
        if plain and not torch.is_grad_enabled() and compute_dtype(states) == self.weight.dtype == torch.float32:
            return torch.ops.mkldnn._linear_pointwise(states, self.weight, self.bias, "none", [], "")
        return super().forward(states)


class LayerNorm(nn.LayerNorm):
    """Keeps bf16 states in bf16, where a GPU's autocast would widen them. Its kernel sums in fp32 either way."""

    def forward(self, states: Tensor) -> Tensor:
        if not states.is_cuda or states.dtype != torch.bfloat16:
            return super().forward(states)
        weight, bias = self.weight.bfloat16(), None if self.bias is None else self.bias.bfloat16()
        with torch.autocast("cuda", enabled=False):
            return functional.layer_norm(states, self.normalized_shape, weight, bias, self.eps)
