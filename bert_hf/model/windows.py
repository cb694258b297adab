"""Reading a long text in windows of nearly equal size, each framed as a text of its own."""

from typing import Any

import torch
from torch import Tensor

from .padding import take_columns, text_starts


def window_count(tokens: Any, window: int) -> Any:
    """For texts of `tokens` tokens without their frames. Here and below, NumPy arrays or tensors."""
    room = window - 2
    return ((tokens + room - 1) // room).clip(min=1)


def window_span(number: Any, tokens: Any, count: Any) -> tuple[Any, Any]:
    """The tokens before window `number` of `count`, and those in it."""
    before = number * tokens // count
    return before, (number + 1) * tokens // count - before


def in_windows(inputs: dict[str, Tensor], window: int) -> tuple[dict[str, Tensor], Tensor]:
    """A batch that is padded on the right, as one with a row for each window; and [texts, windows], who owns which.

    Every text gets as many rows as the batch's width could fill. Those that it does not need are all padding.
    """
    mask = inputs["attention_mask"]
    texts, width = mask.shape
    most = torch.sym_max(1, (width + window - 5) // (window - 2))
    numbers = torch.arange(most, device=mask.device)[:, None]  # [windows, 1]
    places = torch.arange(width, device=mask.device)[:window]  # within a window
    tokens = (mask.sum(1) - 2).clip(min=0)[:, None, None]
    count = window_count(tokens, window)
    before, size = window_span(numbers, tokens, count)
    # The text's own first and last token frame each window.
    columns = torch.where(places > size, tokens + 1, (before + places) * (places > 0)).clip(max=width - 1)
    is_real = (places <= size + 1) & (numbers < count)  # [texts, windows, places]

    def spread(name: str, values: Tensor) -> Tensor:
        chosen = places.expand_as(columns) if name == "position_ids" else columns
        return take_columns(values, chosen.flatten(1)).reshape(-1, columns.shape[2], *values.shape[2:])

    windows = {name: spread(name, values) for name, values in inputs.items()}
    windows["attention_mask"] = windows["attention_mask"] * is_real.flatten(0, 1)
    owners = torch.arange(texts, device=mask.device)
    return windows, owners[:, None] == owners[:, None].expand_as(columns[..., 0]).flatten()


def _room_and_middle(window: int) -> tuple[int, int]:
    """A tagger's window answers for its middle, and has an eighth of its room to each side."""
    room = window - 2
    return room, room - 2 * (room // 8)


def overlapping_count(tokens: Any, window: int) -> Any:
    """How many windows a tagger needs."""
    room, most = _room_and_middle(window)
    return 1 + (tokens > room) * ((tokens + most - 1) // most - 1)


def overlapping_span(number: Any, tokens: Any, count: Any, window: int) -> tuple[Any, Any, Any]:
    """The tokens before a tagger's window, those before the first that it answers for, and how many it answers for."""
    own_start, own_size = window_span(number, tokens, count)
    size = tokens.clip(max=window - 2)
    return (own_start - (size - own_size) // 2).clip(min=0).clip(max=tokens - size), own_start, own_size


def in_overlapping_windows(inputs: dict[str, Tensor], window: int) -> tuple[dict[str, Tensor], Tensor]:
    """As `in_windows`, for a tagger; and [texts, width], where each token's answer is among the windows' tokens."""
    mask = inputs["attention_mask"]
    texts, width = mask.shape
    room, middle = _room_and_middle(window)
    most = 1 + torch.sym_min(1, width // (room + 3)) * ((width + middle - 3) // middle - 1)  # `overlapping_count`
    most = torch.sym_max(1, most)
    numbers, columns = torch.arange(most, device=mask.device)[:, None], torch.arange(width, device=mask.device)
    places, starts = columns[:window], text_starts(mask)
    tokens = (mask.sum(1) - 2).clip(min=0)[:, None, None]
    count, size = overlapping_count(tokens, window), tokens.clip(max=room)
    before, own_start, _ = overlapping_span(numbers, tokens, count, window)  # each [texts, windows, 1]
    sources = (torch.where(places > size, tokens + 1, (before + places) * (places > 0)) + starts[..., None]).clip(
        max=width - 1
    )
    is_real = ((places <= size + 1) & (numbers < count)).flatten(0, 1)
    windows = {
        name: take_columns(values, sources.flatten(1)).reshape(-1, sources.shape[2], *values.shape[2:])
        for name, values in inputs.items()
    }
    windows["attention_mask"] = windows["attention_mask"] * is_real

    in_text = (columns - starts).clip(min=0)  # [texts, width]; the opening token is 0
    owner = ((own_start < in_text[:, None]) & (numbers < count)).sum(1).clip(min=1) - 1
    place = (in_text - before[..., 0].gather(1, owner)).clip(max=sources.shape[2] - 1)
    return windows, (torch.arange(texts, device=mask.device)[:, None] * most + owner) * sources.shape[2] + place
