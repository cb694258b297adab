"""Which samples go into which batch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from bert_hf.data.packing import Batch, Packer
from bert_hf.data.ragged import Samples


class SampleSource(Protocol):
    lengths: np.ndarray
    longest: int

    def __len__(self) -> int: ...

    def draw(self, indices: np.ndarray, epoch: int) -> Samples: ...


@dataclass
class PackedData:
    """A data set that a DataLoader reads a whole batch at a time."""

    source: SampleSource
    packer: Packer

    def __len__(self) -> int:
        return len(self.source)

    def __getitems__(self, request: tuple[int, np.ndarray]) -> Batch:
        """An empty batch means that this rank has no share in an epoch's last step."""
        epoch, indices = request
        return self.packer(self.source.draw(indices, epoch)) if len(indices) else {}

    def by_length(self, tokens: int, most_samples: int | None = None) -> list[np.ndarray]:
        """For inference: batches of about `tokens` tokens, each of samples of like length, longest first."""
        order = np.argsort(-self.source.lengths, kind="stable")
        if most_samples:
            return np.split(order, range(most_samples, len(order), most_samples))
        batch_numbers = (self.source.lengths[order].cumsum() - 1) // tokens
        return np.split(order, np.flatnonzero(np.diff(batch_numbers)) + 1)


@dataclass
class StepSampler:
    """Deals each step's samples out to ranks and accumulation steps.

    A step's samples depend only on the seed, the epoch and the global batch size, and none is repeated to fill up.
    """

    samples: int
    global_batch: int
    accumulation: int
    rank: int
    ranks: int
    seed: int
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
