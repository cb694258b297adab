"""Which files of a folder bert-hf wrote. Only those are ever removed or replaced."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from bert_hf.errors import InputError
from bert_hf.files.atomic import atomic_files, atomic_write

LIST_NAME = ".bert-hf-files.json"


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


class OwnFiles:
    """A file is ours while it has the content that we gave it. Once the user has edited it, it is theirs."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # For each name its newest hash, and the one before: a kill can fall between writing this list and the file.
        self.hashes: dict[str, list[str | None]] = {}
        with suppress(OSError, ValueError):
            listed = json.loads((folder / LIST_NAME).read_bytes())
            self.hashes = {name: hashes for name, hashes in listed.items() if Path(name).name == name}

    def count_as_ours(self, names: Iterable[str]) -> None:
        """For files from a release that kept no list."""
        self.hashes |= {name: [found] for name in names if (found := file_hash(self.folder / name))}

    def is_ours(self, name: str) -> bool:
        found = file_hash(self.folder / name) if name in self.hashes else None
        return found is not None and found in self.hashes[name]

    def of_others(self, names: Iterable[str]) -> list[str]:
        """Those of `names` that something stands under which is not ours."""
        paths = (self.folder / name for name in names)
        return [path.name for path in paths if (path.exists() or path.is_symlink()) and not self.is_ours(path.name)]

    def refuse_to_replace(self, names: Iterable[str]) -> None:
        if taken := self.of_others(names):
            raise InputError(
                f"{self.folder} already holds {', '.join(taken[:3])}, which bert-hf did not write, or which has "
                "changed since. It is never replaced: move it away, or choose another --output_dir."
            )

    @contextmanager
    def writing(self, last: str, *faults: type[Exception], replace_all: bool = False) -> Iterator[Path]:
        """Like `atomic_files`. With `replace_all`, our earlier files that are not written again are removed."""
        with atomic_files(self.folder, last, *faults) as staging:
            yield staging
            written = {file.name: file_hash(file) for file in staging.iterdir()}
            self.refuse_to_replace({*written, last})
            if replace_all:
                self.remove(sorted(self.hashes.keys() - written.keys()))
            self.hashes |= {name: [new, file_hash(self.folder / name)] for name, new in written.items()}
            self.save()

    def remove(self, names: Iterable[str]) -> None:
        for name in list(names):
            if self.is_ours(name):
                (self.folder / name).unlink()
            self.hashes.pop(name, None)

    def save(self) -> None:
        if not self.hashes:
            (self.folder / LIST_NAME).unlink(missing_ok=True)
            return
        with atomic_write(self.folder / LIST_NAME) as unfinished:
            unfinished.write_text(json.dumps(self.hashes, indent=2))
