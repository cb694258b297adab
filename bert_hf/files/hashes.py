"""Telling by its content whether a file is still what was written."""

import hashlib
from pathlib import Path
from typing import Any

import xxhash


def file_hash(path: Path) -> str | None:
    """None if there is no such file."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def weights_digest(model: Any) -> str:
    """Of a torch module on the CPU."""
    state = xxhash.xxh3_64()
    for values in model.state_dict().values():
        state.update(values.contiguous().numpy())
    return state.hexdigest()
