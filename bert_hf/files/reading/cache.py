"""Rows kept as a memory-mapped Arrow file, found again by the content that they were read from."""

import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa
import xxhash

from bert_hf.errors import WriteError
from bert_hf.files.atomic import atomic_write, unfinished_writes
from bert_hf.files.own_files import file_hash
from bert_hf.files.reading.files import format_suffix, reporting_read_errors
from bert_hf.files.reading.finding import cornell_copies
from bert_hf.files.reading.shard import Shard
from bert_hf.files.reading.source import Source
from bert_hf.files.reading.typed_tables import loaded_shard

_VERSION = 5  # raise it whenever the same files would be read differently
_ROWS, _DETAILS = "rows.arrow", "details.json"


class Reader(Protocol):
    schema: pa.Schema

    def batches(self) -> Iterator[dict[str, list[Any]]]: ...

    def details(self) -> dict[str, Any]:
        """What was learnt on the way, once the batches are spent."""


def cached_rows(source: Source, options: list[Any], make_reader: Callable[[], Reader]) -> dict[str, Any]:
    """The reader's details, with its rows as `dataset` and their hash as `fingerprint`."""
    import datasets
    from filelock import FileLock

    folder = Path(datasets.config.HF_DATASETS_CACHE, "bert_hf", _key(source, options))
    mend = "HF_DATASETS_CACHE moves the cache to another folder."
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            details = _details_if_whole(folder) or _build(folder, make_reader())
    except WriteError as error:
        raise WriteError(f"{error} {mend}") from error
    except OSError as error:
        raise WriteError(f"Cannot write {folder}: {error.strerror or error}. {mend}") from error
    table = datasets.table.MemoryMappedTable.from_file(str(folder / _ROWS))
    return {"dataset": datasets.Dataset(table, fingerprint=details["fingerprint"]), **details}


def _details_if_whole(folder: Path) -> dict[str, Any] | None:
    """Checks the rows by their content: Arrow reads zeroed bytes, or a file cut between two batches, without a word."""
    try:
        details = json.loads((folder / _DETAILS).read_bytes())
        return details if details.pop("rows_hash") == file_hash(folder / _ROWS) else None
    except (OSError, ValueError, KeyError):
        return None


def _build(folder: Path, reader: Reader) -> dict[str, Any]:
    for leftover in unfinished_writes(folder):
        shutil.rmtree(leftover)
    with atomic_write(folder / _ROWS) as path:
        details = {"fingerprint": _write(reader, path), **reader.details()}
        rows_hash = file_hash(path)
    with atomic_write(folder / _DETAILS) as path:
        path.write_text(json.dumps(details | {"rows_hash": rows_hash}))
    return details


def _key(source: Source, options: list[Any]) -> str:
    contents: list[Any] = []
    for origin in source.origins():
        if isinstance(origin, Path) and origin.is_file():
            with reporting_read_errors(origin):
                contents.append([format_suffix(origin), file_hash(origin)])
        elif source.streaming:  # by its name, so that a resume finds the same rows even if the Hub's have changed
            contents.append(str(source))
        elif source.in_memory:
            contents.append(_rows_hash(loaded_shard(str(source), source.dataset(origin))))
        else:
            dataset = source.dataset(origin)
            files = [file_hash(Path(file["filename"])) for file in dataset.cache_files]
            contents.append([repr(dataset.features), files or dataset._fingerprint])
    cornell_count = len(cornell_copies(source.paths()))
    settings = [_VERSION, options, source.encoding, source.column_names, source.found.skipped, cornell_count]
    return xxhash.xxh3_128_hexdigest(json.dumps([settings, contents]).encode())


def _rows_hash(shard: Shard) -> str:
    """A DataFrame may have been changed in place, and a Dataset's files say nothing of `select` or `rename_column`."""
    digest = xxhash.xxh3_128(ascii([shard.columns, shard.class_names]).encode())
    for _, cells in shard.rows():
        digest.update(ascii(cells).encode())
    return digest.hexdigest()


def _write(reader: Reader, path: Path) -> str:
    """Returns a hash of the rows themselves, which compressing a file or changing its line ends leaves as it was.

    A run records this fingerprint and resumes only if it is the same, so the way it is computed must never change.
    """
    digests = {name: xxhash.xxh3_128() for name in reader.schema.names}
    with path.open("wb") as file, pa.ipc.new_stream(file, reader.schema) as writer:
        for batch in reader.batches():
            writer.write_batch(pa.RecordBatch.from_pydict(batch, reader.schema))
            for name, digest in digests.items():
                digest.update("\0".join([*map(str, batch[name]), ""]).encode())
    return xxhash.xxh3_64_hexdigest(b"".join(digest.digest() for digest in digests.values()))
