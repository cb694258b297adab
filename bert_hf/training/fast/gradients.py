"""One batch's forward and backward pass, into gradient buffers that last for the whole run."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bert_hf.devices import autocast
from bert_hf.inference.operators import private_operators
from bert_hf.model.layers import Block, Embeddings
from bert_hf.training.fast.graphs import Replayer
from bert_hf.training.objectives import Objective

logger = logging.getLogger(__name__)
_MOST_OVERFLOWS_IN_A_ROW = 30
_OVERLAPPING_BUCKETS = 8
_COMPILED_PARTS = ("project", "mix")


@dataclass
class Bucket:
    values: Tensor  # a stretch of the buffer
    sources: list[Tensor]  # the tensors whose gradients fill it

    def send(self) -> Any:
        """Starts the sum over all ranks. The result has `wait()`."""
        return torch.distributed.all_reduce(self.values, async_op=True)


def buckets_of(weights: list[nn.Parameter], sources: dict[Tensor, Tensor], most: int) -> tuple[Tensor, list[Bucket]]:
    """Makes each weight's `grad` a part of one buffer. The buckets come last first, as the backward pass fills them."""
    # Each part starts on a 64-byte boundary; kernels are vectorised only for aligned tensors.
    sizes = np.array([weight.numel() + -weight.numel() % 16 for weight in weights])
    flat, starts = torch.zeros(int(sizes.sum()), device=weights[0].device), sizes.cumsum() - sizes
    for weight, start in zip(weights, starts, strict=True):
        weight.grad = flat[start : start + weight.numel()].view_as(weight)

    buckets, numbers = [], starts * most // len(flat)
    for number in np.unique(numbers)[::-1]:
        members = np.flatnonzero(numbers == number)
        held = {weights[member] for member in members}
        values = flat[starts[members[0]] :][: sizes[members].sum()]
        buckets.append(Bucket(values, [source for source, weight in sources.items() if weight in held]))
    return flat, buckets


@contextmanager
def _sparse_gradients(tables: list[nn.Embedding]) -> Iterator[None]:
    """A batch touches few rows of an embedding table. Adding just those saves several passes over the whole table."""
    for table in tables:
        table.sparse = True
    try:
        yield
    finally:
        for table in tables:
            table.sparse = False


class Gradients(nn.Module):
    """Trainer sees this in the place of a DDP wrapper, whose hooks a graph's replay would not run.

    Ranks add up `flat`: after the replay, or without graphs a bucket at a time, while the backward pass goes on.
    """

    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        dtype: torch.dtype,
        replayer: Replayer,
        *,
        accumulate: bool = False,
        scaler: torch.amp.GradScaler | None = None,
        compiled: bool = False,
        ranks: int = 1,
    ) -> None:
        super().__init__()
        self.model, self.objective, self.dtype, self.replayer = model, objective, dtype, replayer
        self.accumulate, self.scaler, self.compiled, self.ranks = accumulate, scaler, compiled, ranks
        device = replayer.device
        self.trained = [weight for weight in self.parameters() if weight.requires_grad]

        # Linear layers run on half-precision copies. One fused cast then replaces autocast's two for each weight.
        self.copies: dict[str, Tensor] = {}
        self.originals: list[Tensor] = []
        uncopied: dict[Tensor, Tensor] = {}  # a tied weight is here for its look-ups, and has a copy for its decoder
        for prefix, module in self.named_modules():
            for name, weight in module.named_parameters(prefix, recurse=False):
                if weight.requires_grad and isinstance(module, nn.Linear) and dtype != torch.float32:
                    self.copies[name] = nn.Parameter(weight.detach().to(dtype))
                    self.originals.append(weight)
                elif weight.requires_grad:
                    uncopied[weight] = weight
        self._copied = set(self.originals)
        # Each tensor that the loss is differentiated by, and the weight whose gradient that gives.
        self._sources = dict(zip(self.copies.values(), self.originals, strict=True)) | uncopied
        # All ranks must have the same buckets, so these do not follow compiling, which depends on each one's device.
        most = _OVERLAPPING_BUCKETS if ranks > 1 and not replayer.enabled else 1
        self.flat, self._buckets = buckets_of(self.trained, self._sources, most)
        self._sent: list[Any] = []  # the all-reduces of the first so many buckets
        self._sends_early = False
        self._tables = [
            table
            for module in model.modules()
            if isinstance(module, Embeddings)
            for table in module.children()
            if isinstance(table, nn.Embedding)
        ]

        self.latest = torch.zeros((), device=device)
        self.totals = torch.zeros(len(objective.names), device=device)
        self.all_finite = torch.ones((), dtype=torch.bool, device=device)
        self.finite_batches = torch.zeros((), dtype=torch.long, device=device)  # those before the first bad one
        self.bad_in_a_row = torch.zeros_like(self.finite_batches)
        if scaler is not None:
            scaler.scale(self.latest)  # it sets itself up at its first use, and a process may start with no samples
        if compiled:
            compile_blocks(model)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Graphs hold the buffers' addresses. Without accumulation, the next batch overwrites them anyway."""
        if self.accumulate:
            self.flat.zero_()

    def add(self, batch: dict[str, np.ndarray], ends_step: bool = True) -> Tensor:
        """Adds the gradient of this batch's share of the step's loss, and returns that share.

        After the batch that `ends_step`, the buffers hold the sum over all ranks.
        """
        self._sends_early = ends_step and len(self._buckets) > 1 and not self.compiled
        if "input_ids" in batch:
            self._run(batch)
        else:
            if not self.accumulate:
                self.flat.zero_()
            self._record(torch.zeros_like(self.totals))
        if self.ranks > 1 and ends_step:
            self._sent += [bucket.send() for bucket in self._buckets[len(self._sent) :]]
            while self._sent:
                self._sent.pop().wait()
        return self.latest

    def _run(self, batch: dict[str, np.ndarray]) -> None:
        try:
            self.replayer(self._differentiate, batch)
        except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
            if not self.compiled:
                raise
            logger.warning("Compiling failed, so blocks run uncompiled: %s", str(error).splitlines()[0])
            self.uncompile()
            self.replayer(self._differentiate, batch)

    def release(self) -> None:
        """Leaves the model as a plain one, and frees the buffers and the graphs."""
        self.uncompile()
        self.replayer.release()
        self.eval()  # which also frees dropout's masks
        self.flat, self.copies, self._sources, self._buckets = self.flat.new_empty(0), {}, {}, []
        for weight in self.trained:
            weight.grad = None

    def uncompile(self) -> None:
        self.compiled = False
        restore_blocks(self.model)

    def _differentiate(self, batch: dict[str, Tensor]) -> None:
        if self.copies:
            with torch.no_grad():
                torch._foreach_copy_(list(self.copies.values()), self.originals)
        torch.func.functional_call(self, self.copies, (batch,), tie_weights=False)

    def forward(self, batch: dict[str, Tensor]) -> None:
        """The backward pass is in here too, since activation checkpointing must recompute with the same copies."""
        with private_operators():
            with autocast(self.replayer.device, self.dtype), _sparse_gradients(self._tables):
                sums = self.objective(self.model, batch)
            parts = torch.stack([sums[name].float() for name in self.objective.names]) / batch["counts"]
            loss = parts.sum() if self.scaler is None else self.scaler.scale(parts.sum())
            with self._sending_early():
                gradients = torch.autograd.grad(loss, list(self._sources), materialize_grads=True)
        # In a compiled run nothing lasting has changed before this line, so a batch that failed can be tried again.
        by_source = dict(zip(self._sources, gradients, strict=True))
        for bucket in self._buckets[len(self._sent) :]:
            self._fill(bucket, by_source)
        self._record(parts.detach())

    @contextmanager
    def _sending_early(self) -> Iterator[None]:
        """Sends each bucket once its gradients are there, but never out of turn: all ranks must keep to one order."""
        arrived: dict[Tensor, Tensor] = {}

        def arrive(source: Tensor, gradient: Tensor) -> None:
            arrived[source] = gradient
            for bucket in self._buckets[len(self._sent) :]:
                if not all(needed in arrived for needed in bucket.sources):
                    break
                self._fill(bucket, arrived)
                self._sent.append(bucket.send())

        with ExitStack() as hooks:
            for source in self._sources if self._sends_early else ():
                hooks.enter_context(source.register_hook(partial(arrive, source)))
            yield

    def _fill(self, bucket: Bucket, gradients: dict[Tensor, Tensor]) -> None:
        """The copies go first, since a tied weight's look-ups are added to its decoder's gradient."""
        pairs = [(self._sources[source], source) for source in bucket.sources]
        self._store([(weight, gradients[source]) for weight, source in pairs if source is not weight])
        self._store([(weight, gradients[source]) for weight, source in pairs if source is weight])

    def _store(self, pairs: list[tuple[Any, Tensor]]) -> None:
        """The gradients have one dtype: a mixed list would fall back to a kernel for each tensor."""
        if dense := [(weight.grad, values) for weight, values in pairs if not values.is_sparse]:
            store: Any = torch._foreach_add_ if self.accumulate else torch._foreach_copy_
            store(*zip(*dense, strict=True))
        for weight, values in pairs:
            if values.is_sparse:
                if not self.accumulate and weight not in self._copied:
                    weight.grad.zero_()
                weight.grad.index_add_(0, values._indices()[0], values._values())

    def _record(self, parts: Tensor) -> None:
        is_finite = parts.isfinite().all()
        self.bad_in_a_row.add_(1).mul_(~is_finite)
        # In fp16 a batch may overflow by chance. The scaler skips that step, and only a series of them ends the run.
        self.all_finite &= self.bad_in_a_row <= (0 if self.scaler is None else _MOST_OVERFLOWS_IN_A_ROW)
        self.finite_batches += self.all_finite
        parts = parts.where(is_finite, 0)
        torch.sum(parts, 0, out=self.latest)
        self.totals += parts


def _call_compiled(compiled: Callable, plain: Callable, block: Block, *tensors: torch.Tensor | None) -> Any:
    if not block.training:  # evaluation is too short to repay a second compilation
        return plain(block, *tensors)
    for tensor in tensors:
        if tensor is not None:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return compiled(block, *tensors)


def compile_blocks(model: nn.Module) -> None:
    """Once, for all layers and batch shapes: far quicker than compiling the model."""
    for name in _COMPILED_PARTS:
        plain = getattr(Block, name)
        compiled = torch.compile(plain, fullgraph=True)
        for block in model.modules():
            if isinstance(block, Block):
                setattr(block, name, partial(_call_compiled, compiled, plain, block))


def restore_blocks(model: nn.Module) -> None:
    for block in model.modules():
        if isinstance(block, Block):
            for name in _COMPILED_PARTS:
                block.__dict__.pop(name, None)
