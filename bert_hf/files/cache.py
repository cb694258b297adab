"""What was read or prepared is cached under a hash of all that it depends on."""

from collections.abc import Callable
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import datasets
import numpy as np
import pyarrow as pa
import xxhash
from filelock import FileLock

from bert_hf.errors import WriteError
from bert_hf.files.atomic import atomic_write, remove_unfinished_writes
from bert_hf.files.own_files import file_hash

_VERSION = 7  # raise it when the same inputs come to be read or prepared differently
_BATCH_BYTES = 2_000_000


def digest(*parts: object) -> str:
    """`parts` are bytes, or values whose repr says everything about them."""
    state = xxhash.xxh3_64()
    for part in parts:
        state.update(part if isinstance(part, bytes) else repr(part).encode())
        state.update(b"\0")
    return state.hexdigest()


def cache_folder(name: str) -> Path:
    return Path(datasets.config.HF_DATASETS_CACHE, "bert_hf", f"version-{_VERSION}", name)


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    with atomic_write(path) as unfinished:
        np.savez(unfinished, **arrays)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Empty if the file is damaged, which its checksums show."""
    try:
        with np.load(path) as stored:
            return dict(stored)
    except (ValueError, EOFError, BadZipFile):
        return {}


def cached_file(name: str, write: Callable[[Path], object]) -> Path:
    """The cache's file of this name. `write` makes it if it is missing, or is no longer what was written."""
    folder = cache_folder(name)
    path, seal = folder / name, folder / "hash"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            # Checked by content: Arrow reads zeroed bytes, or a file cut between two batches, without a word.
            if not seal.exists() or seal.read_bytes() != str(file_hash(path)).encode():
                remove_unfinished_writes(folder)
                with atomic_write(path) as unfinished:
                    write(unfinished)
                seal.write_text(str(file_hash(path)))
    except OSError as error:
        cause = error if isinstance(error, WriteError) else f"Cannot write {path}: {error.strerror or error}."
        raise WriteError(f"{cause} HF_DATASETS_CACHE moves the cache to another folder.") from error
    return path


def rows_per_batch(dataset: datasets.Dataset) -> int:
    """Batches are sized in bytes, since a row can be a word or a book."""
    return max(1, min(20_000, _BATCH_BYTES * len(dataset) // max(1, dataset.data.nbytes)))


def cached_map(dataset: datasets.Dataset, function: Callable[[pa.Table], pa.Table], key: str, label: str) -> pa.Table:
    """The memory-mapped result of `Dataset.map`."""

    def write(path: Path) -> None:
        dataset.with_format("arrow").map(
            function,
            batched=True,
            batch_size=rows_per_batch(dataset),
            writer_batch_size=2**30,  # each batch's result is written as one chunk
            remove_columns=dataset.column_names,
            cache_file_name=str(path),
            new_fingerprint=key,
            desc=label,
        )

    return datasets.table.MemoryMappedTable.from_file(str(cached_file(f"{key}.arrow", write))).table
