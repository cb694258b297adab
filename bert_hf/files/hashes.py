"""Telling by its content whether a file is still what was written."""

from pathlib import Path

import xxhash


def file_hash(path: Path) -> str | None:
    """None if there is no such file."""
    if not path.is_file():
        return None
    state = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            state.update(block)
    return state.hexdigest()
