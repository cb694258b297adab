"""Which samples go into which batch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from bert_hf.data.collators import PackingCollator
from bert_hf.data.packing import Batch, Layout
from bert_hf.data.rows import Rows


def layout_for(model: Any) -> Layout:
    if not model.reads_packed:
        return "padded"
    return "gpu" if model.device.type == "cuda" else "cpu"


@dataclass
class Batches:
    """Rows with their collator: a data set that a DataLoader reads a whole batch at a time."""

    rows: Rows
    collator: PackingCollator
    layout: Layout
    seed: int = 0

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, indices: np.ndarray, epoch: int = 0) -> Batch:
        return self.collator.collate(self.rows, indices, self.seed, epoch, self.layout)

    def __getitems__(self, request: tuple[int, np.ndarray]) -> Batch:
        """Takes what `StepSampler` gives. An empty batch means that this rank has no share in an epoch's last step."""
        epoch, indices = request
        return self.batch(indices, epoch) if len(indices) else {}

    def by_length(self, tokens: int, most_samples: int | None = None) -> list[np.ndarray]:
        """For inference: batches of about `tokens` tokens, each of samples of like length, longest first."""
        order = np.argsort(-self.rows.lengths, kind="stable")
        if most_samples:
            return np.split(order, range(most_samples, len(order), most_samples))
        batch_numbers = (self.rows.lengths[order].cumsum() - 1) // tokens
        return np.split(order, np.flatnonzero(np.diff(batch_numbers)) + 1)


@dataclass(kw_only=True)
class StepSampler:
    """Deals each step's samples out to ranks and accumulation steps.

    A step's samples depend only on the seed, the epoch and the global batch size, and none is repeated to fill up.
    """

    samples: int
    global_batch: int
    accumulation: int = 1
    rank: int = 0
    ranks: int = 1
    seed: int = 0
    shuffle: bool = True
    drop_last: bool = False
    epoch: int = 0

    @property
    def batch_size(self) -> int:
        return -(-self.global_batch // (self.accumulation * self.ranks))

    @property
    def steps(self) -> int:
        return max(1, self.samples // self.global_batch if self.drop_last else -(-self.samples // self.global_batch))

    def __len__(self) -> int:
        return self.steps * self.accumulation

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        order = np.arange(self.samples)
        if self.shuffle:
            np.random.default_rng([self.seed, self.epoch]).shuffle(order)
        size = self.batch_size
        for step in range(self.steps):
            samples = order[step * self.global_batch : (step + 1) * self.global_batch]
            for turn in range(self.rank, self.accumulation * self.ranks, self.ranks):
                yield self.epoch, samples[turn * size : (turn + 1) * size]
