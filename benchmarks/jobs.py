"""Each contender runs in a process of its own, so that memory and library state are its own."""

import importlib
import json
import math
import multiprocessing
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from accelerate.utils import patch_environment
from filelock import FileLock

from benchmarks import REHEARSAL
from bert_hf.devices import keeping_freed_memory

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
AT_FULL_SIZE_ON_GPU = ON_GPU and not REHEARSAL
_held: list[Any] = []


class Job:
    """Calls `function(**options)` in a new process. One that is still running at the `deadline` is killed."""

    deadline = math.inf  # on the clock of `time.perf_counter`

    def __init__(self, folder: Path, name: str, function: Callable, /, **options: Any) -> None:
        self.stem = folder / "".join(letter if letter.isalnum() else "_" for letter in name)
        self.stem.with_suffix(".json").unlink(missing_ok=True)
        call = json.dumps([function.__module__, function.__name__, options], default=str)
        self.started = time.perf_counter()
        with self.stem.with_suffix(".log").open("w") as log:
            self.process = subprocess.Popen([sys.executable, "-m", __name__, self.stem, call], stdout=log, stderr=log)

    def is_over(self) -> bool:
        if self.process.poll() is None and time.perf_counter() > self.deadline:
            with suppress(psutil.NoSuchProcess):
                for process in [*psutil.Process(self.process.pid).children(recursive=True), self.process]:
                    process.kill()
        return self.process.poll() is not None

    def is_waiting_or_over(self) -> bool:
        return self.is_over() or self.stem.with_suffix(".ready").exists()

    def result(self) -> dict[str, Any]:
        while not self.is_over():
            time.sleep(0.02)
        if self.process.returncode:
            last_line = self.stem.with_suffix(".log").read_text().strip().rpartition("\n")[2][:200]
            return {"failed": "out of time" if time.perf_counter() > self.deadline else last_line or "no message"}
        seconds = time.perf_counter() - self.started
        return json.loads(self.stem.with_suffix(".json").read_text()) | {"process_seconds": seconds}


def side_by_side(folder: Path, calls: dict[str, tuple[Callable, dict[str, Any]]]) -> dict[str, dict[str, Any]]:
    """On a GPU, all start up and compile at once, and then take turns to be timed. On a CPU, one after another."""
    if not ON_GPU:
        return {name: Job(folder, name, call[0], **call[1]).result() for name, call in calls.items()}
    for stale in folder.glob("*.ready"):
        stale.unlink()
    with FileLock(folder / "turn.lock"):
        jobs = {name: Job(folder, name, call[0], **call[1]) for name, call in calls.items()}
        while not all(job.is_waiting_or_over() for job in jobs.values()):
            time.sleep(0.2)
    return {name: job.result() for name, job in jobs.items()}


def on_ranks(folder: Path, name: str, ranks: int, function: Callable, options: dict[str, Any]) -> dict[str, Any]:
    """The first rank's result. The ranks share this machine's cores equally."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1], "GLOO_SOCKET_IFNAME": "lo"}
    group |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "OMP_NUM_THREADS": torch.get_num_threads() // ranks or 1}
    jobs = []
    for rank in range(ranks):
        variables = group | {"RANK": rank, "LOCAL_RANK": rank, "ACCELERATE_USE_CPU": not ON_GPU}
        with patch_environment(**variables):
            jobs.append(Job(folder, f"{name}, rank {rank}", function, **options))
    return [job.result() for job in jobs][0]


def wait_for_turn() -> None:
    """Within a job: waits until no other job is at work. The turn lasts until this job's process ends."""
    if not ON_GPU or "RANK" in os.environ:  # then no other job runs
        return
    stem = Path(sys.argv[1])
    torch.cuda.empty_cache()
    stem.with_suffix(".ready").touch()
    _held.append(FileLock(stem.parent / "turn.lock").acquire())


def keep_freed_memory() -> None:
    """bert-hf's setting of the allocator, for the rest of this job."""
    _held.append(keeping_freed_memory(DEVICE))
    _held[-1].__enter__()


def clock() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_gigabytes() -> float:
    """What the allocator held on a GPU, graph pools included; the process's resident memory on a CPU."""
    if ON_GPU:
        return torch.cuda.max_memory_reserved() / 1e9
    # Not getrusage, whose peak a process inherits from its parent.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9


def finish(result: dict[str, Any]) -> None:
    """Ends the job at once, also from inside a training loop."""
    Path(sys.argv[1]).with_suffix(".json").write_text(json.dumps(result))
    for child in multiprocessing.active_children():
        child.kill()
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    module, name, options = json.loads(sys.argv[2])
    finish(getattr(importlib.import_module(module), name)(**options))
