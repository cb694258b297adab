"""An output folder belongs to one run. `run.json` says what that run was given, what it chose, and if it finished."""

import json
import logging
import shutil
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from bert_hf import model
from bert_hf.errors import InputError
from bert_hf.files.atomic import atomic_write, unfinished_writes
from bert_hf.files.own_files import OwnFiles
from bert_hf.runs import format_1
from bert_hf.runs.identity import differences
from bert_hf.tasks.base import ADAPTED
from bert_hf.training.checkpoints import SAVING_FAULTS, Checkpoints, named_like_checkpoints, stopping_if_unwritable

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
WEIGHTS, RESULTS, _RECORD = "model.safetensors", "all_results.json", "run.json"
MODEL_FILES = [WEIGHTS, "config.json", "tokenizer.json", "tokenizer_config.json"]
MODEL_FILES += [path.name for path in Path(model.__file__).parent.glob("[!_]*.py")]


@dataclass
class Start:
    """Where a command takes up its run."""

    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    finished: bool = False
    choices: dict[str, Any] = field(default_factory=dict)
    checkpoint: Path | None = None
    adapted: Path | None = None  # what the --adapt_epochs stage has saved: a checkpoint, or its finished encoder


class RunFolder:
    """Only the main process uses this. `reports` names what the run writes besides its model and its results."""

    def __init__(self, path: Path, overwrite: bool, reports: Sequence[str] = ()) -> None:
        self.path, self.overwrite, self.reports = path, overwrite, reports
        self._lock = FileLock(path / ".lock", blocking=False)
        self.record: dict[str, Any] = {}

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
        self.files, self.adapted_files = OwnFiles(self.path), OwnFiles(self.path / ADAPTED)
        self.record = self._read_record()
        if self.record.get("format_version") == 1:
            format_1.find_files(self.record, self.files, self.adapted_files)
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
            self.record = format_1.migrated(self.record, self.path, inputs)
        run_id, finished = self.record["id"], self.record["finished"]
        checkpoints, adapted_checkpoints = Checkpoints(self.path, run_id), Checkpoints(self.path / ADAPTED, run_id)
        has_adapted = self.adapted_files.is_ours(WEIGHTS)
        if changes := differences(self.record, inputs):
            # A run that saved nothing has nothing to lose, so its command may be corrected and tried again.
            saved = (self.path / WEIGHTS).exists() or checkpoints.all() or adapted_checkpoints.all() or has_adapted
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
        checkpoint = checkpoints.latest()
        adapted = self.adapted_files.folder if has_adapted else adapted_checkpoints.latest()
        return Start(run_id, False, self.record["choices"], checkpoint, adapted) if checkpoint or adapted else Start()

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
        if inputs.get("adapt_epochs"):
            self.adapted_files.refuse_to_replace(MODEL_FILES)
        with stopping_if_unwritable():
            for leftover in unfinished_writes(self.path) + unfinished_writes(self.path / ADAPTED):
                shutil.rmtree(leftover)
            if self.record and self.record["id"] != start.run_id:
                self._remove_what_was_saved(self.record["id"])
            for files in (self.files, self.adapted_files):
                if files.hashes:
                    files.save()
        self.record = {"format_version": FORMAT_VERSION, "id": start.run_id, "finished": False}
        self.record |= {"inputs": inputs, "choices": choices}
        self._write_record()

    def _remove_what_was_saved(self, run_id: str) -> None:
        for folder in (self.path, self.path / ADAPTED):
            checkpoints = Checkpoints(folder, run_id)
            for checkpoint in checkpoints.all():
                logger.info("Removing %s, which belongs to the run that is replaced.", checkpoint)
                checkpoints.remove(checkpoint)
        if self.adapted_files.hashes:
            self.adapted_files.remove(self.adapted_files.hashes)
            self.adapted_files.save()
        if "adapt_epochs" in self.record["choices"]:
            with suppress(OSError):  # unless it is empty
                self.adapted_files.folder.rmdir()

    def finish_adapting(self, write_model: Callable[[Path], None]) -> None:
        with stopping_if_unwritable(), self.adapted_files.writing(WEIGHTS, *SAVING_FAULTS) as staging:
            write_model(staging)
        checkpoints = Checkpoints(self.path / ADAPTED, self.record["id"])
        for checkpoint in checkpoints.all():
            checkpoints.remove(checkpoint)

    def finish(self, write_results: Callable[[Path], None]) -> None:
        with stopping_if_unwritable(), self.files.writing(WEIGHTS, *SAVING_FAULTS, replace_all=True) as staging:
            write_results(staging)
            self._rename_past_the_users_files(staging)
        self.record["finished"] = True
        self._write_record()

    def _rename_past_the_users_files(self, staging: Path) -> None:
        """A README.md of the user's own must neither be lost nor cost them the run. Ours becomes README.bert-hf.md."""
        for file in sorted(staging.iterdir()):
            name = file.name
            while file.name not in (RESULTS, *MODEL_FILES) and self.files.of_others([name]):
                name = f"{Path(name).stem}.bert-hf{file.suffix}"
            if name != file.name:
                logger.warning("%s is yours and stays. The run's own is %s.", self.path / file.name, name)
                file.rename(staging / name)

    def _write_record(self) -> None:
        with stopping_if_unwritable(), atomic_write(self.path / _RECORD) as unfinished:
            unfinished.write_text(json.dumps(self.record, indent=2))
