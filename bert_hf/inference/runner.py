"""Running a model over a data set without gradients: each sample once, on whichever process."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bert_hf.data.batches import Batches
from bert_hf.data.packing import Batch
from bert_hf.devices import autocast, inference_tokens, to_device
from bert_hf.inference.operators import ReorderedWeights, private_operators
from bert_hf.progress import passing_bar

# cuDNN's attention plans for each new shape, which takes longer than a whole evaluation gains from it.
_UNPLANNED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Team(Protocol):
    """The processes that share the work."""

    rank: int
    count: int

    def gather(self, value: Any) -> list[Any]: ...


class _Growing:
    """Results in one buffer on the device. Packing a batch then overlaps with computing the last, and no small tensors
    are left scattered between the large ones, where they would keep the heap growing."""

    def __init__(self) -> None:
        self.buffer, self.filled = torch.empty(0), 0

    def add(self, values: Tensor) -> None:
        end = self.filled + len(values)
        if end > len(self.buffer) or not self.filled:
            dtype = torch.float32 if values.is_floating_point() else values.dtype
            earlier, self.buffer = self.buffer, values.new_empty((2 * end, *values.shape[1:]), dtype=dtype)
            if self.filled:
                self.buffer[: self.filled] = earlier[: self.filled]
        self.buffer[self.filled : end] = values
        self.filled = end


@dataclass
class Runner:
    model: Any
    dtype: torch.dtype = torch.float32  # to autocast to
    team: Team | None = None
    batch_size: int | None = None  # by default, batches have a number of tokens that suits the device
    reordered: ReorderedWeights | None = None  # for a model that is no longer being trained
    shows_progress: bool = False

    def collect(
        self,
        data: Batches,
        read: Callable[[dict[str, Tensor]], dict[str, Tensor]],
        annotate: Callable[[Batch], Batch] = lambda _: {},
    ) -> dict[str, np.ndarray]:
        """What `read` returns for each batch, joined by name, in no set order.

        A batch also has `indices`, [samples]: where each of its samples stands in the data. `annotate` adds more
        to it, on the host.
        """
        device = self.model.device
        rank, ranks = (self.team.rank, self.team.count) if self.team else (0, 1)
        results: dict[str, _Growing] = defaultdict(_Growing)
        if self.model.training:  # asked first, since it walks through every module
            self.model.eval()
        with (
            torch.no_grad(),
            sdpa_kernel(_UNPLANNED) if device.type == "cuda" else nullcontext(),
            autocast(device, self.dtype, cache=True),
            private_operators(self.reordered),
        ):
            batches = data.by_length(inference_tokens(device), self.batch_size)[rank::ranks]
            for indices in passing_bar("Reading the texts", "batch", batches) if self.shows_progress else batches:
                batch = data.batch(indices) | {"indices": indices}
                for name, values in read(to_device(batch | annotate(batch), device)).items():
                    results[name].add(values)
        mine = {name: found.buffer[: found.filled].cpu().numpy() for name, found in results.items()}
        everyone = self.team.gather(mine) if self.team else [mine]
        return {name: np.concatenate([part[name] for part in everyone if part]) for name in everyone[0]}

    def by_sample(self, data: Batches, read: Callable[[dict[str, Tensor]], Tensor]) -> np.ndarray:
        """What `read` returns, a row for each sample, in the data's order."""
        found = self.collect(data, lambda batch: {"values": read(batch), "indices": batch["indices"]})
        return found["values"][found["indices"].argsort()]
