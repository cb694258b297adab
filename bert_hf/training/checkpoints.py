"""A run's checkpoints. Each has a manifest, which says whose it is and what its files must contain."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load, save_file
from torch import Tensor, nn
from transformers import TrainerState, TrainingArguments

from bert_hf.errors import RunStopped, WriteError
from bert_hf.files.atomic import atomic_remove, atomic_write
from bert_hf.files.own_files import file_hash

logger = logging.getLogger(__name__)

# Besides OSError, this is how torch and safetensors report a full disk.
SAVING_FAULTS = (RuntimeError, SafetensorError)
_MANIFEST = "manifest.json"
_NAME = re.compile(r"checkpoint-(\d+)(\.\d+)?")
_FILE = "best_weights.safetensors"


def step_of(checkpoint: Path) -> int:
    return int(json.loads((checkpoint / "trainer_state.json").read_bytes())["global_step"])


def named_like_checkpoints(folder: Path) -> list[Path]:
    """Whoever made them. Oldest first."""
    steps = {path: int(name[1]) for path in folder.glob("checkpoint-*") if (name := _NAME.fullmatch(path.name))}
    return sorted(steps, key=lambda path: (steps[path], path.name))


@contextmanager
def stopping_if_unwritable() -> Iterator[None]:
    try:
        yield
    except WriteError as error:
        raise RunStopped(
            f"{error} Earlier checkpoints are intact: make room, and run the same command again."
        ) from error


@dataclass
class Checkpoints:
    """Those that the run `run_id` wrote into `folder`. Any other is neither resumed from nor removed."""

    folder: Path
    run_id: str = ""

    def all(self) -> list[Path]:
        """Oldest first, damaged ones included. A copy that the user made under another name is theirs."""
        manifests = {path: _manifest(path) for path in named_like_checkpoints(self.folder)}
        return [path for path, found in manifests.items() if found and (found["run"], found["name"]) == self._key(path)]

    def _key(self, checkpoint: Path) -> tuple[str, str]:
        return self.run_id, checkpoint.name

    def latest(self) -> Path | None:
        """The newest whose files all have the content that was written."""
        for checkpoint in reversed(self.all()):
            if is_intact(checkpoint):
                return checkpoint
            logger.warning("%s is damaged, and is passed over.", checkpoint)
        return None

    @contextmanager
    def writing(self, step: int, keep: int | None) -> Iterator[Path]:
        """Yields an empty folder that becomes the step's checkpoint. Only then are the oldest beyond `keep` removed."""
        earlier = self.all()
        # Those from this step on are damaged, or of a run that has since gone back to an earlier checkpoint.
        passed_over = [path for path in earlier if _step_in_name(path) >= step]
        names = (self.folder / (f"checkpoint-{step}.{n}" if n else f"checkpoint-{step}") for n in count())
        target = next(path for path in names if path in passed_over or not path.exists())
        with stopping_if_unwritable(), atomic_write(target, *SAVING_FAULTS) as unfinished:
            unfinished.mkdir()
            yield unfinished
            hashes = {file.name: file_hash(file) for file in unfinished.iterdir()}
            (unfinished / _MANIFEST).write_text(json.dumps({"run": self.run_id, "name": target.name, "files": hashes}))
            if target in passed_over:
                self.remove(target)
        older = [path for path in earlier if path not in passed_over]
        for path in [*older, target][:-keep] if keep else ():
            self.remove(path)

    def remove(self, checkpoint: Path) -> None:
        """One to which the user has added a file stays."""
        if {path.name for path in checkpoint.iterdir()} <= {_MANIFEST, "__pycache__", *_manifest(checkpoint)["files"]}:
            atomic_remove(checkpoint)


def is_intact(checkpoint: Path) -> bool:
    def has(name: str, expected: str | int) -> bool:
        file = checkpoint / name
        return file.is_file() and expected == (file.stat().st_size if isinstance(expected, int) else file_hash(file))

    manifest = _manifest(checkpoint)
    return bool(manifest) and all(has(name, expected) for name, expected in manifest["files"].items())


def _step_in_name(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-").partition(".")[0])


def _manifest(checkpoint: Path) -> dict[str, Any]:
    """Empty if there is none of ours."""
    with suppress(OSError, ValueError, TypeError):
        manifest = json.loads((checkpoint / _MANIFEST).read_bytes())
        if "progress.json" in manifest:  # format 1 listed the files' sizes, and named no run
            return {"run": "", "name": checkpoint.name, "files": manifest}
        if {"run", "name", "files"} <= set(manifest):
            return manifest
    return {}


class BestWeights:
    """Empty unless `load_best_model_at_end` is set."""

    def __init__(self, args: TrainingArguments) -> None:
        self.wanted = args.load_best_model_at_end
        self.metric = f"eval_{(args.metric_for_best_model or 'loss').removeprefix('eval_')}"
        self.sign = 1 if args.greater_is_better else -1
        self.weights: dict[str, Tensor] = {}

    def consider(self, model: nn.Module, state: TrainerState, metrics: dict[str, float]) -> None:
        """Of equally good weights, the later ones are kept."""
        if not self.wanted or self.metric not in metrics or not state.global_step:  # at step 0, nothing is learned yet
            return
        if state.best_metric is None or self.sign * metrics[self.metric] >= self.sign * state.best_metric:
            state.best_metric, state.best_global_step = metrics[self.metric], state.global_step
            self.weights = {name: values.to("cpu", copy=True) for name, values in model.state_dict().items()}

    def save(self, checkpoint: Path) -> None:
        if self.weights:
            save_file(self.weights, checkpoint / _FILE)

    def load(self, checkpoint: Path) -> None:
        if self.wanted and (checkpoint / _FILE).exists():
            self.weights = load((checkpoint / _FILE).read_bytes())

    def restore(self, model: nn.Module) -> None:
        if self.weights:
            model.load_state_dict(self.weights)
