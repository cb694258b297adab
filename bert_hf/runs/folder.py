"""An output folder belongs to one run. `run.json` says what that run was given, what it chose, and if it finished.

Each step before the run's own model has a folder of its name within it. The run's choices list those steps.
"""

import json
import logging
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from bert_hf import model
from bert_hf.errors import InputError
from bert_hf.files.atomic import atomic_write, remove_unfinished_writes
from bert_hf.files.own_files import OwnFiles
from bert_hf.runs import migrations
from bert_hf.runs.identity import differences
from bert_hf.training.checkpoints import SAVING_FAULTS, Checkpoints, named_like_checkpoints, stopping_if_unwritable

logger = logging.getLogger(__name__)

FORMAT_VERSION = 3
WEIGHTS, RESULTS, _RECORD = "model.safetensors", "all_results.json", "run.json"
MODEL_FILES = [WEIGHTS, "config.json", "tokenizer.json", "tokenizer_config.json"]
MODEL_FILES += [path.name for path in Path(model.__file__).parent.glob("[!_]*.py")]


@dataclass
class Start:
    """Where a command takes up its run."""

    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    finished: bool = False
    choices: dict[str, Any] = field(default_factory=dict)
    checkpoint: Path | None = None  # of the run's own model
    earlier_model: Path | None = None  # that checkpoint, or else a model or a checkpoint of an earlier step


class RunFolder:
    """Only the main process uses this. `reports` names what the run writes besides its model and its results."""

    def __init__(self, path: Path, overwrite: bool, reports: Sequence[str] = ()) -> None:
        self.path, self.overwrite, self.reports = path, overwrite, reports
        self._lock = FileLock(path / ".lock", blocking=False)
        self.record: dict[str, Any] = {}
        self.files_of = cache(lambda step: OwnFiles(path / step))

    def open(self) -> None:
        """Locks the folder, and refuses one that is evidently someone else's."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise InputError(
                f"Another run is using {self.path}. Wait for it, or choose another --output_dir."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot use {self.path} ({error.strerror}). Choose another --output_dir.") from error
        self.files, self.record = self.files_of(""), self._read_record()
        if self.record.get("format_version") == 1:
            migrations.find_files_of_format_1(self.record, self.files, self.files_of("adapted"))
        if not self.record:
            self.files.refuse_to_replace([_RECORD, RESULTS, *MODEL_FILES])
            used = self.files.of_others(self.reports) + [path.name for path in named_like_checkpoints(self.path)]
            used += [WEIGHTS] if (self.path / WEIGHTS).exists() else []
            if used and not self.overwrite:
                raise InputError(
                    f"{self.path} already holds {', '.join(used[:3])}. Choose another --output_dir, or pass "
                    "--overwrite to train there all the same. Your own files stay either way."
                )

    def close(self) -> None:
        self._lock.release()

    def _read_record(self) -> dict[str, Any]:
        try:
            record = json.loads((self.path / _RECORD).read_bytes())
            version, _ = record["format_version"], record["finished"]
        except (OSError, ValueError, KeyError, TypeError):
            return {}
        if version > FORMAT_VERSION:
            raise InputError(f"The run in {self.path} has format version {version}: upgrade bert-hf to continue it.")
        return record

    def recognize(self, inputs: dict[str, Any]) -> Start:
        """Whether the command with these `inputs` resumes the folder's run or starts anew. Nothing is written yet."""
        if not self.record:
            return Start()
        if self.record["format_version"] == 1:
            self.record = migrations.from_format_1(self.record, self.path, inputs)
        if self.record["format_version"] == 2:
            self.record = migrations.from_format_2(self.record, self.path, inputs)
        run_id, finished = self.record["id"], self.record["finished"]
        if changes := differences(self.record, inputs):
            # A run that saved no weights has nothing to lose, so its command may be corrected and tried again.
            saved = (self.path / WEIGHTS).exists() or self.checkpoints("").all() or self._models_of_steps()
            if saved and not self.overwrite:
                raise InputError(
                    f"{self.path} holds {'a finished' if finished else 'an unfinished'} run with other settings: "
                    f"{'; '.join(changes[:6])}. Choose another --output_dir, or pass --overwrite to replace it."
                )
            return Start()
        # A job that is restarted after pre-emption brings its --overwrite along, and resumes all the same.
        if finished and self.overwrite:
            return Start()
        if finished and self._model_is_whole():
            return Start(run_id, finished=True)
        checkpoint = self.checkpoints("").latest()
        earlier_model = checkpoint or next(iter(self._models_of_steps()), None)
        if not earlier_model and not any(self.files_of(step).hashes for step in self.steps):
            return Start()
        return Start(run_id, False, self.record["choices"], checkpoint, earlier_model)

    @property
    def steps(self) -> dict[str, dict[str, Any]]:
        """Those that have begun, each with its settings."""
        return self.record["choices"].setdefault("steps", {})

    def checkpoints(self, step: str) -> Checkpoints:
        return Checkpoints(self.path / step, self.steps.get(step, {}).get("run_id", self.record["id"]))

    def _models_of_steps(self) -> list[Path]:
        found = (
            self.path / step if self.files_of(step).is_ours(WEIGHTS) else self.checkpoints(step).latest()
            for step in self.steps
        )
        return list(filter(None, found))

    def _model_is_whole(self) -> bool:
        if WEIGHTS in self.files.hashes:
            self.files.refuse_to_replace([WEIGHTS])
        needed = (WEIGHTS, "config.json", "tokenizer.json", RESULTS)
        if missing := [name for name in needed if not (self.path / name).exists()]:
            logger.warning("The run in %s finished, but %s is missing. It is made again.", self.path, missing[0])
        return not missing

    def claim(self, start: Start, inputs: dict[str, Any], choices: dict[str, Any]) -> None:
        """Takes the folder. An earlier run's model stays until the new one is ready; its checkpoints go now."""
        self.files.refuse_to_replace([RESULTS, *MODEL_FILES])
        with stopping_if_unwritable():
            steps = list(self.steps) if self.record else []
            for step in ("", *steps):
                remove_unfinished_writes(self.path / step)
                if self.files_of(step).hashes:
                    self.files_of(step).save()
            if self.record and self.record["id"] != start.run_id:
                for checkpoint in self.checkpoints("").all():
                    logger.info("Removing %s, which belongs to the run that is replaced.", checkpoint)
                self._remove_checkpoints("")
                self._remove_steps(steps)
        self.record = {"format_version": FORMAT_VERSION, "id": start.run_id, "finished": False}
        self.record |= {"inputs": inputs, "choices": choices}
        self.write_record()

    def begin_step(self, step: str, result: str) -> bool:
        """Whether the step is still to be done: an earlier attempt of this run has not stored the file `result`."""
        if step in self.steps and self.files_of(step).is_ours(result):
            return False
        self.files_of(step).refuse_to_replace([result, *MODEL_FILES])
        self.files_of(step).remove([result])  # another run's
        self.steps.setdefault(step, {})
        self.write_record()
        return True

    def finish_step(self, step: str, result: str, write: Callable[[Path], None]) -> None:
        with stopping_if_unwritable(), self.files_of(step).writing(result, *SAVING_FAULTS) as staging:
            write(staging)
        self._remove_checkpoints(step)

    def _remove_checkpoints(self, step: str) -> None:
        for checkpoint in self.checkpoints(step).all():
            self.checkpoints(step).remove(checkpoint)

    def _remove_steps(self, steps: Sequence[str]) -> None:
        for step in steps:
            self._remove_checkpoints(step)
            files = self.files_of(step)
            if "run_id" in self.steps[step]:  # in format 2 it was a run of its own
                files.count_as_ours([_RECORD, ".lock"])
            files.remove(files.hashes)
            files.save()
            with suppress(OSError):  # unless the user has files there
                files.folder.rmdir()

    def finish(self, write_results: Callable[[Path], None], kept_steps: Sequence[str], keeps_checkpoints: bool) -> None:
        with stopping_if_unwritable(), self.files.writing(WEIGHTS, *SAVING_FAULTS, replace_all=True) as staging:
            write_results(staging)
            self._rename_past_the_users_files(staging)
        self.record["finished"] = True
        self.write_record()
        self._remove_steps([step for step in self.steps if step not in kept_steps])
        if not keeps_checkpoints:
            self._remove_checkpoints("")

    def _rename_past_the_users_files(self, staging: Path) -> None:
        """A README.md of the user's own must neither be lost nor cost them the run. Ours becomes README.bert-hf.md."""
        for file in sorted(staging.iterdir()):
            name = file.name
            while file.name not in (RESULTS, *MODEL_FILES) and self.files.of_others([name]):
                name = f"{Path(name).stem}.bert-hf{file.suffix}"
            if name != file.name:
                logger.warning("%s is yours and stays. The run's own is %s.", self.path / file.name, name)
                file.rename(staging / name)

    def write_record(self) -> None:
        with stopping_if_unwritable(), atomic_write(self.path / _RECORD) as unfinished:
            unfinished.write_text(json.dumps(self.record, indent=2))
