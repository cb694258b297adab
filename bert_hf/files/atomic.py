"""The one way to write a file or a folder: it appears whole or not at all, whenever the process is killed."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bert_hf.errors import WriteError, first_line


@contextmanager
def atomic_write(target: Path, *faults: type[Exception]) -> Iterator[Path]:
    """Yields a path to write a file or a folder to, which becomes `target` if the block succeeds.

    `faults` are the errors, besides OSError, by which the block's library reports that it could not write.
    """
    with _staging_folder(target.parent, target, faults) as staging:
        yield staging / target.name
        _move_into_place(staging / target.name, target)


@contextmanager
def atomic_files(folder: Path, last: str, *faults: type[Exception]) -> Iterator[Path]:
    """Yields an empty folder, whose files move into `folder` if the block succeeds.

    The file named `last` is taken away first and comes back last. So wherever it stands, the others belong with it.
    """
    with _staging_folder(folder, folder, faults) as staging:
        yield staging
        (folder / last).unlink(missing_ok=True)
        for file in sorted(staging.iterdir(), key=lambda file: file.name == last):
            _move_into_place(file, folder / file.name)


def atomic_remove(path: Path) -> None:
    """Moves a folder aside before deleting it, so that a half-deleted one never bears its name."""
    with _staging_folder(path.parent, path, ()) as staging:
        path.rename(staging / path.name)


def unfinished_writes(folder: Path) -> list[Path]:
    """What killed processes left in `folder`."""
    return sorted(folder.glob(f".partial-{'[0-9a-f]' * 32}"))


def remove_unfinished_writes(folder: Path) -> None:
    """Only for a folder that no other process can be writing to."""
    for leftover in unfinished_writes(folder):
        shutil.rmtree(leftover)


@contextmanager
def _staging_folder(parent: Path, target: Path, faults: tuple[type[Exception], ...]) -> Iterator[Path]:
    """It stands in `parent`, on the target's own disk, so that moving a file out of it is a rename."""
    staging = parent / f".partial-{uuid.uuid4().hex}"
    faults = (OSError, *faults)
    try:
        staging.mkdir(parents=True)
        yield staging
    except WriteError:
        raise
    except Exception as error:
        # A library that tidies up after a failed write may fail again, with an error that hides the first.
        fault = error if isinstance(error, faults) else None if error.__cause__ else error.__context__
        if not isinstance(fault, faults):
            raise
        cause = getattr(fault, "strerror", None) or first_line(fault)
        raise WriteError(f"Cannot write {target}: {cause}. Is the disk full, or the folder read-only?") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _move_into_place(staged: Path, target: Path) -> None:
    # safetensors makes its files readable by their owner alone. The staging folder's mode shows what the umask allows.
    file_mode = staged.parent.stat().st_mode & 0o666
    for path in (*staged.glob("*"), staged):
        if path.is_file() and path.stat().st_mode & 0o666 != file_mode:
            path.chmod(file_mode)
        _flush(path)
    staged.replace(target)
    _flush(target.parent)


def _flush(path: Path) -> None:
    """To the disk itself: a rename can otherwise survive a power cut that the file's contents do not."""
    if path.is_file() or os.name == "posix":  # Windows cannot open a folder
        descriptor = os.open(path, os.O_RDWR if path.is_file() else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
