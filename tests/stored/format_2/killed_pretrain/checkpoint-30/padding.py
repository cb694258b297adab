"""Rows that are padded on the left. A text must give the same answer wherever in its row it starts."""

import torch
from torch import Tensor


def text_starts(attention_mask: Tensor) -> Tensor:
    """[rows, 1]: the column of each row's first real token."""
    before_text = (attention_mask != 0).long().cumsum(1) == 0
    return before_text[:, :-1].sum(1, keepdim=True)


def take_columns(values: Tensor, columns: Tensor) -> Tensor:
    """From [rows, width] or [rows, width, hidden], each row's own `columns`, [rows, count]."""
    return values.gather(1, columns if values.dim() == 2 else columns[..., None].expand(-1, -1, values.shape[2]))


def rolled_columns(steps: Tensor, width: int) -> Tensor:
    """[rows, width]: the columns that move each row `steps` to the left, and its start round to its end."""
    columns = torch.arange(width, device=steps.device) + steps
    return torch.where(columns < width, columns, columns - width)


def first_states(states: Tensor, attention_mask: Tensor | None) -> Tensor:
    """[rows, hidden]: the state of each row's first real token."""
    # A backbone's layer that has pooled tokens, and so is narrower than the mask, starts with its text.
    if attention_mask is None or states.shape[1] != attention_mask.shape[1]:
        return states[:, 0]
    return take_columns(states, text_starts(attention_mask))[:, 0]
