"""Each contender runs in a process of its own, so that memory and library state are its own."""

import importlib
import json
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from bert_hf.devices import keeping_freed_memory

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
_held: list[Any] = []


class Job:
    """Calls `function(**options)` in a new process."""

    def __init__(self, folder: Path, name: str, function: Callable, /, **options: Any) -> None:
        self.stem = folder / "".join(letter if letter.isalnum() else "_" for letter in name)
        self.stem.with_suffix(".json").unlink(missing_ok=True)
        call = json.dumps([function.__module__, function.__name__, options], default=str)
        self.started = time.perf_counter()
        with self.stem.with_suffix(".log").open("w") as log:
            self.process = subprocess.Popen([sys.executable, "-m", __name__, self.stem, call], stdout=log, stderr=log)

    def is_waiting_or_over(self) -> bool:
        return self.stem.with_suffix(".ready").exists() or self.process.poll() is not None

    def result(self) -> dict[str, Any]:
        if self.process.wait():
            return {"failed": self.stem.with_suffix(".log").read_text().strip().splitlines()[-1][:200]}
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


def wait_for_turn() -> None:
    """Within a job: waits until no other job is at work. The turn lasts until this job's process ends."""
    stem = Path(sys.argv[1])
    if ON_GPU:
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
