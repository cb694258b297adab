"""Who may attend to whom, and the fastest kernel for that on each device."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

_WIDEST_PLAIN_ATTENTION = 1024  # it holds all the scores at once, and they grow with the square of the width


def compute_dtype(states: Tensor) -> torch.dtype:
    """The precision of the products that `states` will enter."""
    kind = states.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else states.dtype


def dropout(states: Tensor, probability: float) -> Tensor:
    if not probability:
        return states
    if states.device.type != "cpu":
        return functional.dropout(states, probability)
    # Random numbers are most of a CPU's dropout time, so each 64-bit draw serves four elements.
    draws = torch.empty((states.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    kept = draws.view(torch.int16)[: states.numel()].view(states.shape) >= round(probability * 2**16) - 2**15
    return states * kept.to(states.dtype).mul_(1 / (1 - probability))


@dataclass
class Attention:
    """The attention pattern of one batch, built once and shared by the layers that use it."""

    rows: int
    width: int
    bias: Tensor | None = None  # [rows, 1, width or 1, width], added to the scores
    boundaries: Tensor | None = None  # int32 [samples + 1], offsets into the flattened rows; replaces `bias`
    window: int | None = None

    @classmethod
    def over(
        cls,
        states: Tensor,
        attention_mask: Tensor | None = None,
        sample_ids: Tensor | None = None,
        boundaries: Tensor | None = None,
        window: int | None = None,
    ) -> "Attention":
        """`states` is [rows, width, hidden]. Padded rows have a mask; packed ones have ids and, if wide, boundaries."""
        rows, width = states.shape[:2]
        device, dtype = states.device, compute_dtype(states)
        if boundaries is not None and _has_flash_attention(device, dtype):
            return cls(rows, width, boundaries=boundaries.int(), window=window)

        visible = None
        if sample_ids is not None:
            visible = sample_ids[:, None, :, None] == sample_ids[:, None, None, :]
        elif attention_mask is not None:
            visible = attention_mask[:, None, None, :] != 0
        if window is not None:
            columns = torch.arange(width, device=device)
            near = ((columns[:, None] - columns).abs() <= window)[None, None]
            visible = near if visible is None else visible & near
        if visible is None:
            return cls(rows, width)
        # Finite even after a score is added, so that a query that sees nothing gives no NaN.
        hidden_score = torch.finfo(dtype).min / 2
        return cls(rows, width, torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, hidden_score))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, dropout_p: float) -> Tensor:
        """Each input is [tokens, heads, head size]; the result is [tokens, hidden]."""
        if self.boundaries is not None:
            # The operator under `varlen_attn`, which itself offers no dropout.
            attended = torch.ops.aten._flash_attention_forward(
                query, key, value, self.boundaries, self.boundaries, self.width, self.width, dropout_p, False, False,
                window_size_left=self.window, window_size_right=self.window,
            )[0]  # fmt: skip
            return attended.flatten(1)

        query, key, value = (
            part.view(self.rows, self.width, *part.shape[1:]).transpose(1, 2) for part in (query, key, value)
        )
        on_cpu = query.device.type == "cpu"
        if on_cpu and (dropout_p or (query.dtype == torch.bfloat16 and self.width <= _WIDEST_PLAIN_ATTENTION)):
            # The fused CPU kernel has no dropout, and in bf16 it is slower than two plain products.
            scores = (query * query.shape[-1] ** -0.5) @ key.contiguous().mT
            if self.bias is not None:
                scores += self.bias
            attended = dropout(scores.softmax(-1), dropout_p) @ value
        else:
            attended = functional.scaled_dot_product_attention(query, key, value, self.bias, dropout_p)
        return attended.transpose(1, 2).reshape(self.rows * self.width, -1)


def _has_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    return (
        device.type == "cuda"
        and dtype != torch.float32
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )
