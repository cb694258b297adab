"""torch's private operators, lent to the model for the length of a call.

They stand here because this file can follow torch's changes, and the model's code in a checkpoint cannot. Where torch
lacks one, the model takes its own way to the same result.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bert_hf.devices import HAS_AVX2
from bert_hf.model import kernels
from bert_hf.model.kernels import FLASH_KERNEL, LINEAR_KERNEL, suits_onednn

_USUAL_TOKENS = 512
# With AVX2 alone, oneDNN is quicker than MKL only on weights that stay in its layout, and only for a text or two.
_MOST_TOKENS_WITH_AVX2 = 100


@contextmanager
def private_operators(reordered: "ReorderedWeights | None" = None) -> Iterator[None]:
    pays = kernels.PREFERS_ONEDNN or reordered is not None and HAS_AVX2
    linear = LINEAR_KERNEL.set(reordered or _OneDNNLinear.apply if pays and _has_onednn_linear() else None)
    flash = FLASH_KERNEL.set(_flash_attention if hasattr(torch.ops.aten, "_flash_attention_forward") else None)
    try:
        yield
    finally:
        FLASH_KERNEL.reset(flash)
        LINEAR_KERNEL.reset(linear)


def _has_onednn_linear() -> bool:
    return hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _onednn_linear(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for two matrices or two stacks of them, with no gradient, through oneDNN where that is quicker."""
    if not (suits_onednn(left) and _has_onednn_linear() and left.numel() and right.numel()):
        return left @ right
    if left.ndim == 3:
        return torch.stack(list(map(product, left, right)))
    if not left.is_contiguous() and left.T.is_contiguous():  # the usual kernel would first copy it, slowly
        return torch.mkldnn_linear_backward_weights(left.T.to_mkldnn(), right.to_mkldnn(), right, False)[0]
    return _onednn_linear(left, right.T)


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(states, weight)
        return _onednn_linear(states, weight, bias)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (states, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        errors = upstream[0].reshape(-1, weight.shape[0])  # [tokens, outputs]
        return (
            product(errors, weight).reshape(states.shape) if wanted[0] else None,
            product(errors.T, states.reshape(-1, weight.shape[1])) if wanted[1] else None,
            errors.sum(0) if wanted[2] else None,
        )


class ReorderedWeights:
    """oneDNN's product on weights that are kept in its own layout, at the price of a second copy of them.

    Otherwise it lays them out anew at each call, which for one short text takes longer than the product.
    """

    def __init__(self) -> None:
        self._known: dict[Tensor, tuple[int, Tensor, Tensor]] = {}

    def __call__(self, states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not kernels.PREFERS_ONEDNN and states.shape[:-1].numel() > _MOST_TOKENS_WITH_AVX2:
            return functional.linear(states, weight, bias)
        version, first_row, reordered = self._known.get(weight, (-1, weight, weight))
        # A user may have trained the model on. A change made through `.data` leaves the version as it was.
        latest = 0 if weight.is_inference() else weight._version  # one made in inference mode has none
        if version != latest or not torch.equal(first_row, weight[0]):
            reordered = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_TOKENS)
            self._known[weight] = latest, weight[0].clone(), reordered
        return _onednn_linear(states, reordered, bias)


def _flash_attention(
    query: Tensor, key: Tensor, value: Tensor, boundaries: Tensor, longest: int, window: int | None, dropout_p: float
) -> Tensor:
    """The operator under the public `varlen_attn`, which itself offers no dropout."""
    return torch.ops.aten._flash_attention_forward(
        query, key, value, boundaries, boundaries, longest, longest, dropout_p, False, False,
        window_size_left=window, window_size_right=window,
    )[0]  # fmt: skip
