"""Prepared data is cached under a hash of all that it depends on."""

from collections.abc import Callable
from pathlib import Path

import datasets
import pyarrow as pa
import xxhash

_VERSION = 1  # raise it when the same inputs come to give other prepared data
_BATCH_BYTES = 2_000_000


def digest(*parts: object) -> str:
    """`parts` are bytes, or values whose repr says everything about them."""
    state = xxhash.xxh3_64(seed=_VERSION)
    for part in parts:
        state.update(part if isinstance(part, bytes) else repr(part).encode())
        state.update(b"\0")
    return state.hexdigest()


def cache_path(name: str) -> Path:
    folder = Path(datasets.config.HF_DATASETS_CACHE) / "bert_hf" / "prepared"
    folder.mkdir(parents=True, exist_ok=True)
    return folder / name


def rows_per_batch(dataset: datasets.Dataset) -> int:
    """Batches are sized in bytes, since a row can be a word or a book."""
    return max(1, min(20_000, _BATCH_BYTES * len(dataset) // max(1, dataset.data.nbytes)))


def cached_map(dataset: datasets.Dataset, function: Callable[[pa.Table], pa.Table], key: str, label: str) -> pa.Table:
    """The memory-mapped result of `Dataset.map`, which writes its file whole or not at all."""
    rows = rows_per_batch(dataset)
    mapped = dataset.with_format("arrow").map(
        function,
        batched=True,
        batch_size=rows,
        writer_batch_size=2**30,  # each batch's result is written as one chunk
        remove_columns=dataset.column_names,
        cache_file_name=str(cache_path(f"{key}.arrow")),
        new_fingerprint=key,
        desc=label,
    )
    return mapped.data.table
