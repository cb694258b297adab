"""An output folder belongs to one run. `run.json` says which, what that run chose, and whether it finished."""

import json
import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from bert_hf import model
from bert_hf.errors import InputError
from bert_hf.training import checkpoints

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
ADAPTED = "adapted"  # the folder of the --adapt_epochs stage
_RECORD = "run.json"
_RESULTS = [
    "model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json", "README.md", "all_results.json",
    "trainer_state.json", "loss.png", "confusion_matrix.png", "per_class.csv", "mistakes.csv",
    *(path.name for path in Path(model.__file__).parent.glob("[!_]*.py")),
]  # fmt: skip


class RunFolder:
    """Only the main process uses this."""

    def __init__(self, path: Path, overwrite: bool, command: str = "") -> None:
        """`command` is a hash of the user's flags."""
        self.path, self.overwrite, self.command = path, overwrite, command
        self._lock = FileLock(path / ".lock", blocking=False)
        self.record: dict[str, Any] = {}

    def open(self) -> dict[str, Any]:
        """Locks the folder, and returns the choices that a resume must repeat."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise InputError(
                f"Another run is using {self.path}. Wait for it, or choose another --output_dir."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot use {self.path} ({error.strerror}). Choose another --output_dir.") from error
        used = [name for name in (*_RESULTS, _RECORD, ADAPTED) if (self.path / name).exists()]
        used += [checkpoint.name for checkpoint in checkpoints.checkpoint_folders(self.path)]
        record = self._read_record()
        if used and not record and not self.overwrite:
            raise InputError(
                f"{self.path} already holds {', '.join(used[:3])}, which this run would replace. "
                "Choose another --output_dir, or pass --overwrite."
            )
        # A run that saved nothing has nothing to lose, so its command may be corrected and tried again.
        saved = [name for name in used if name not in (_RECORD, ADAPTED)] or any(self.path.glob(f"{ADAPTED}/[!.]*"))
        self.record = record if saved else {}
        # A job that is restarted after pre-emption brings its --overwrite along, and must resume all the same.
        restarted = self.record.get("command") == self.command and not self.record["finished"]
        return {} if self.overwrite and not restarted else self.record.get("choices", {})

    def close(self) -> None:
        self._lock.release()

    def _read_record(self) -> dict[str, Any]:
        try:
            record = json.loads((self.path / _RECORD).read_bytes())
            version = record["format_version"]
        except (OSError, ValueError, KeyError, TypeError):
            return {}
        if version > FORMAT_VERSION:
            raise InputError(f"The run in {self.path} has format version {version}: upgrade bert-hf to continue it.")
        return record

    def claim(self, identity: dict[str, Any], choices: dict[str, Any]) -> bool:
        """Takes the folder for the run that `identity` describes. Returns whether that run has already finished."""
        identity, before = json.loads(json.dumps(identity)), self.record.get("identity")
        # Only what the earlier run recorded is compared, so that a release with more settings can resume it.
        changes = [
            f"{name} was {value}, now {identity.get(name)}"
            for name, value in (before or {}).items()
            if identity.get(name) != value
        ]
        if before and not changes and not (self.overwrite and self.record["finished"]):
            return self.record["finished"]
        if changes and not self.overwrite:
            raise InputError(
                f"{self.path} holds {'a finished' if self.record['finished'] else 'an unfinished'} run with other "
                f"settings: {'; '.join(changes[:6])}. Choose another --output_dir, or pass --overwrite to replace it."
            )
        # An old model stays until the new one is ready. Old checkpoints go now, or this run would resume from them.
        for checkpoint in checkpoints.checkpoint_folders(self.path):
            logger.info("Removing %s, which belongs to the run that is replaced.", checkpoint)
            checkpoints.remove(checkpoint)
        shutil.rmtree(self.path / ADAPTED, ignore_errors=True)
        self.record = {"format_version": FORMAT_VERSION, "identity": identity, "choices": choices}
        self.record |= {"command": self.command, "finished": False}
        self._write_record()
        return False

    def finish(self, write_results: Callable[[Path], None]) -> None:
        with checkpoints.writing(self.path):
            write_results(checkpoints.clear_staging(self.path))
            for name in _RESULTS:
                (self.path / name).unlink(missing_ok=True)
            checkpoints.commit_files(self.path)
        self.record["finished"] = True
        self._write_record()

    def _write_record(self) -> None:
        with checkpoints.writing(self.path):
            staged = checkpoints.clear_staging(self.path) / _RECORD
            staged.write_text(json.dumps(self.record, indent=2))
            checkpoints.flush(staged)
            staged.replace(self.path / _RECORD)
            staged.parent.rmdir()
