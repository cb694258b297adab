"""Folders that are whole or absent, whenever the process is killed."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from bert_hf.errors import RunStopped

_MANIFEST = "manifest.json"


def staging_folder(folder: Path) -> Path:
    """Where files wait until they are whole. It is inside `folder`, so that moving them out is a rename."""
    return folder / ".partial"


def clear_staging(folder: Path) -> Path:
    shutil.rmtree(staging_folder(folder), ignore_errors=True)
    staging_folder(folder).mkdir(parents=True)
    return staging_folder(folder)


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Turns a full disk into a message. torch and safetensors each report it in a way of their own."""
    try:
        yield
    except RunStopped:
        raise
    except (OSError, RuntimeError, SafetensorError) as error:
        shutil.rmtree(staging_folder(folder), ignore_errors=True)
        raise RunStopped(
            f"Cannot write to {folder}: {str(error).splitlines()[0]}. Is the disk full? Earlier checkpoints are "
            "intact: make room, and run the same command again."
        ) from error


def flush(*paths: Path) -> None:
    """To the disk itself: a rename can otherwise survive a power cut that the file's contents do not."""
    for path in paths:
        if path.is_file() or os.name == "posix":
            descriptor = os.open(path, os.O_RDWR if path.is_file() else os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def commit_checkpoint(folder: Path, step: int, keep: int | None) -> None:
    """Makes the staged files `checkpoint-<step>`, and only then removes the oldest beyond `keep`."""
    staged, target = staging_folder(folder), folder / f"checkpoint-{step}"
    (staged / _MANIFEST).write_text(json.dumps({file.name: file.stat().st_size for file in staged.iterdir()}))
    flush(*staged.iterdir(), staged)
    shutil.rmtree(target, ignore_errors=True)  # a damaged one, which the resume passed over
    staged.rename(target)
    flush(folder)
    for old in whole_checkpoints(folder)[:-keep] if keep else ():
        remove(old)


def commit_files(folder: Path) -> None:
    """Moves the staged files into `folder`. The weights go last: where they stand, the rest does too."""
    staged = staging_folder(folder)
    flush(*staged.iterdir())
    (folder / "model.safetensors").unlink(missing_ok=True)
    for file in sorted(staged.iterdir(), key=lambda file: file.name == "model.safetensors"):
        file.replace(folder / file.name)
    staged.rmdir()
    flush(folder)


def remove(checkpoint: Path) -> None:
    """Renamed first, so that a half-deleted folder never bears a checkpoint's name."""
    staged = staging_folder(checkpoint.parent)
    shutil.rmtree(staged, ignore_errors=True)
    shutil.rmtree(checkpoint.rename(staged))


def checkpoint_folders(folder: Path) -> list[Path]:
    """Oldest first."""
    named = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(named, key=lambda path: int(path.name.partition("-")[2]))


def whole_checkpoints(folder: Path) -> list[Path]:
    return [checkpoint for checkpoint in checkpoint_folders(folder) if _is_whole(checkpoint)]


def _is_whole(checkpoint: Path) -> bool:
    try:
        sizes = json.loads((checkpoint / _MANIFEST).read_text())
        return all((checkpoint / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False
