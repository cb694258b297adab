"""The interface of an objective."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Batch = dict[str, Tensor]


class Objective(nn.Module):
    """Returns named sums. The trainer divides each by its own count over the whole step, across all processes.

    An objective may own helper weights. They are trained and checkpointed, but are no part of the saved model. On a
    GPU its `forward` is replayed from a CUDA graph, so it must not wait for the device, as `.item()` does.

    Example:
        >>> class Shrink(Objective):
        ...     names = ("size_loss",)
        ...     def counts(self, batch):
        ...         return {"size_loss": len(batch["lengths"])}
        ...     def forward(self, model, batch):
        ...         return {"size_loss": model.classify_packed(batch).square().sum()}
    """

    names: tuple[str, ...]

    def counts(self, batch: dict[str, np.ndarray]) -> dict[str, float]:
        """What each sum is a mean over, in this batch. It is needed before the forward pass, so the batch is NumPy."""
        raise NotImplementedError

    def forward(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        raise NotImplementedError

    def evaluate(self, model: Any, batch: Batch, with_predictions: bool) -> tuple[dict[str, Tensor], Batch]:
        """The batch's sums for `metrics`; and, if asked for, its `predictions`, their `labels` and their `indices`."""
        return self(model, batch), {}

    def metrics(self, sums: dict[str, float], counts: dict[str, float]) -> dict[str, float]:
        """From the totals of `evaluate` and of `counts`, over a whole data set."""
        return {name: sums[name] / counts[name] for name in self.names if counts[name]}


class StateObjective(Objective):
    """One that reads the last layer at some tokens. That layer is then computed for those tokens only."""

    def positions(self, batch: Batch) -> Tensor | None:
        """The tokens to read, as places in the flattened batch. None reads all."""
        raise NotImplementedError

    def sums(self, model: Any, batch: Batch, states: Tensor) -> dict[str, Tensor]:
        """`states` is [len(positions), hidden]."""
        raise NotImplementedError

    def score(
        self, model: Any, batch: Batch, states: Tensor, with_predictions: bool
    ) -> tuple[dict[str, Tensor], Batch]:
        return self.sums(model, batch, states), {}

    def forward(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        [states] = model.encoder.read_packed(batch, self.positions(batch))
        return self.sums(model, batch, states)

    def evaluate(self, model: Any, batch: Batch, with_predictions: bool) -> tuple[dict[str, Tensor], Batch]:
        [states] = model.encoder.read_packed(batch, self.positions(batch))
        return self.score(model, batch, states, with_predictions)


class AuxiliaryObjective(StateObjective):
    """One that reads every token, in training alone. `eval_loss` then still compares across recipes."""

    def positions(self, batch: Batch) -> None:
        return None

    def score(
        self, model: Any, batch: Batch, states: Tensor, with_predictions: bool
    ) -> tuple[dict[str, Tensor], Batch]:
        return {}, {}

    def metrics(self, sums: dict[str, float], counts: dict[str, float]) -> dict[str, float]:
        return {}


class Joint(StateObjective):
    """Several objectives on one pass through the encoder. The predictions are those of the first."""

    def __init__(self, *parts: StateObjective) -> None:
        super().__init__()
        self.parts: Any = nn.ModuleList(parts)
        self.names = tuple(name for part in parts for name in part.names)

    def counts(self, batch: dict[str, np.ndarray]) -> dict[str, float]:
        return {name: count for part in self.parts for name, count in part.counts(batch).items()}

    def positions(self, batch: Batch) -> Tensor | None:
        wanted = [part.positions(batch) for part in self.parts]
        return None if any(places is None for places in wanted) else torch.cat(wanted)

    def _shares(self, batch: Batch, states: Tensor) -> list[tuple[StateObjective, Tensor]]:
        wanted = [part.positions(batch) for part in self.parts]
        if any(places is None for places in wanted):
            shares: Any = [states if places is None else states.index_select(0, places) for places in wanted]
        else:
            shares = states.split(list(map(len, wanted)))
        return list(zip(self.parts, shares, strict=True))

    def sums(self, model: Any, batch: Batch, states: Tensor) -> dict[str, Tensor]:
        found = (part.sums(model, batch, share) for part, share in self._shares(batch, states))
        return {name: total for sums in found for name, total in sums.items()}

    def score(
        self, model: Any, batch: Batch, states: Tensor, with_predictions: bool
    ) -> tuple[dict[str, Tensor], Batch]:
        found = [part.score(model, batch, share, with_predictions) for part, share in self._shares(batch, states)]
        return {name: total for sums, _ in found for name, total in sums.items()}, found[0][1]

    def metrics(self, sums: dict[str, float], counts: dict[str, float]) -> dict[str, float]:
        return {name: value for part in self.parts for name, value in part.metrics(sums, counts).items()}
