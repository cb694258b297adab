"""Rows kept as a memory-mapped Arrow file, found again by the content that they were read from."""

import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa
import xxhash

from bert_hf.data.reading.files import BLOCK_BYTES, format_suffix, reading
from bert_hf.data.reading.source import Source, cornell_copies
from bert_hf.errors import InputError

_VERSION = 4  # raise it whenever the same files would be read differently


class Reader(Protocol):
    schema: pa.Schema

    def batches(self) -> Iterator[dict[str, list[Any]]]: ...

    def details(self) -> dict[str, Any]:
        """What was learnt on the way, once the batches are spent."""


def cached(source: Source, options: list[Any], make_reader: Callable[[], Reader]) -> dict[str, Any]:
    """The reader's details, with its rows as `dataset` and their hash as `fingerprint`."""
    import datasets
    from filelock import FileLock

    folder = Path(datasets.config.HF_DATASETS_CACHE, "bert_hf", _key(source, options))
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"The cache cannot be written ({error}). Set HF_DATASETS_CACHE to another folder.") from error
    rows, details = folder / "rows.arrow", folder / "details.json"
    with FileLock(folder / "lock"):
        if not (rows.exists() and details.exists()):
            unfinished = folder / "rows.unfinished"
            try:
                reader = make_reader()
                fingerprint = _write(reader, unfinished)
                rows.unlink(missing_ok=True)
                details.write_text(json.dumps({"fingerprint": fingerprint, **reader.details()}))
                unfinished.replace(rows)  # last, so that the rows vouch for the details
            finally:
                unfinished.unlink(missing_ok=True)
    found = json.loads(details.read_text())
    table = datasets.table.MemoryMappedTable.from_file(str(rows))
    return {"dataset": datasets.Dataset(table, fingerprint=found["fingerprint"]), **found}


def _key(source: Source, options: list[Any]) -> str:
    contents: list[Any] = []
    for origin in source.origins():
        if isinstance(origin, Path) and origin.is_file():
            contents.append([format_suffix(origin), _file_hash(origin)])
        else:
            dataset = source.dataset(origin)
            files = [_file_hash(Path(file["filename"])) for file in dataset.cache_files]
            contents.append([repr(dataset.features), files or dataset._fingerprint])
    settings = [_VERSION, options, source.encoding, source.column_names, len(cornell_copies(source.paths()))]
    return xxhash.xxh3_128_hexdigest(json.dumps([settings, contents]).encode())


def _file_hash(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with reading(path), path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


def _write(reader: Reader, path: Path) -> str:
    """Returns a hash of the rows themselves, which compressing a file or changing its line ends leaves as it was."""
    digests = {name: xxhash.xxh3_128() for name in reader.schema.names}
    with path.open("wb") as file:
        with pa.ipc.new_stream(file, reader.schema) as writer:
            for batch in reader.batches():
                writer.write_batch(pa.RecordBatch.from_pydict(batch, reader.schema))
                for name, digest in digests.items():
                    digest.update("\0".join([*map(str, batch[name]), ""]).encode())
        file.flush()
        os.fsync(file.fileno())
    return xxhash.xxh3_64_hexdigest(b"".join(digest.digest() for digest in digests.values()))
