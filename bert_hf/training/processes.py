"""The processes of one run, and what they tell each other."""

import atexit
import os
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.distributed as distributed
from accelerate import PartialState

from bert_hf.errors import InputError, RunStopped


@cache
def _host_group() -> Any:
    # On the host, so that talking never waits for the GPU; with no time-out to speak of, since preparing data can take
    # hours. A process that dies closes its sockets, which ends the others at once.
    atexit.register(_leave)
    return distributed.new_group(backend="gloo", timeout=timedelta(days=20))


def _leave() -> None:
    """A group's threads must end before the interpreter does, or they abort the process."""
    _host_group.cache_clear()
    if distributed.is_initialized():
        distributed.destroy_process_group()


class Processes:
    def __init__(self, use_cpu: bool = False, backend: str | None = None, timeout_seconds: int = 1800) -> None:
        for variable, name in (("ACCELERATE_USE_FSDP", "FSDP"), ("ACCELERATE_USE_DEEPSPEED", "DeepSpeed")):
            if os.environ.get(variable, "").lower() in ("1", "true"):
                raise InputError(f"{name} is not supported. Launch with plain data parallelism (--multi_gpu).")
        forced_cpu = use_cpu or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
        cpu = forced_cpu or not torch.cuda.is_available()  # the fused step is written for CUDA and for CPUs
        launched = int(os.environ.get("WORLD_SIZE", 1))
        refusal = InputError(
            f"WORLD_SIZE is {launched}, but the processes have not joined one group. Start them with "
            "`accelerate launch --multi_gpu --num_processes N` or torchrun, or unset WORLD_SIZE."
        )
        if launched > 1 and not {"RANK", "MASTER_ADDR"} <= os.environ.keys():
            raise refusal
        state = PartialState(cpu=cpu, backend=backend, timeout=timedelta(seconds=timeout_seconds))
        if launched != state.num_processes and launched > 1:
            raise refusal
        self.device = torch.device("cpu") if cpu else state.device
        self.rank, self.count, self.local_rank = state.process_index, state.num_processes, state.local_process_index
        self.is_main = self.rank == 0

    def sum(self, values: np.ndarray) -> np.ndarray:
        if self.count > 1:
            values = values.copy()
            distributed.all_reduce(torch.from_numpy(values), group=_host_group())
        return values

    def gather[T](self, value: T) -> list[T]:
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value, group=_host_group())
        return values

    def together[T](self, function: Callable[[], T], takes_part: bool = True) -> T:
        """Runs `function` where `takes_part`, and waits for all. If it fails anywhere, it fails everywhere."""
        result: Any = None
        try:
            result = function() if takes_part else None
        except Exception as error:
            expected = isinstance(error, (InputError, RunStopped, OSError))
            self.gather(error if expected else RunStopped(f"Process {self.rank} failed: {error!r}"))
            raise
        for failure in self.gather(None):
            if failure is not None:
                raise failure
        return result

    def on_main[T](self, function: Callable[[], T]) -> T:
        """The main process's result, on every process."""
        return self.gather(self.together(function, self.is_main))[0]

    def in_turn[T](self, prepare: Callable[[], T]) -> T:
        """The main process fills the cache, then one process on each other node, and the rest only read it."""
        turn = 0 if self.is_main else 1 if self.local_rank == 0 else 2
        return [self.together(prepare, turn == now) for now in range(3)][turn]
