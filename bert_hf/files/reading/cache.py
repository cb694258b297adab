"""Rows kept as a memory-mapped Arrow file, found again by the content that they were read from."""

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from bert_hf.files.own_files import file_hash
from bert_hf.files.reading.files import format_suffix, reporting_read_errors
from bert_hf.files.reading.finding import cornell_copies
from bert_hf.files.reading.shard import Shard
from bert_hf.files.reading.source import Source
from bert_hf.files.reading.typed_tables import loaded_shard


class Reader(ABC):
    """Streams a source's rows once, and counts what it passes over."""

    schema: pa.Schema

    def __init__(self, source: Source) -> None:
        self.source, self.skipped = source, Counter(source.found.skipped)
        self.learnt: dict[str, Any] = {}  # besides the rows; complete once those are spent

    @abstractmethod
    def batches(self) -> Iterator[dict[str, list[Any]]]: ...

    def details(self) -> dict[str, Any]:
        return {"skipped": dict(+self.skipped), **self.learnt}


def cached_rows(source: Source, options: list[Any], make_reader: Callable[[], Reader]) -> dict[str, Any]:
    """The reader's details, with its rows as `dataset` and their hash as `fingerprint`."""
    import datasets  # it takes a second, and `inspect` needs no cache

    from bert_hf.files.cache import cached_file, digest

    path = str(cached_file(f"{digest(options, _contents(source))}.arrow", lambda path: _write(make_reader(), path)))
    *_, (_, ending) = pa.ipc.open_stream(pa.memory_map(path)).iter_batches_with_custom_metadata()
    details, table = json.loads(ending["details"]), datasets.table.MemoryMappedTable.from_file(path)
    return {"dataset": datasets.Dataset(table, fingerprint=details["fingerprint"]), **details}


def _contents(source: Source) -> list[Any]:
    """All that decides which rows the source has."""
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
    return [contents, source.encoding, source.column_names, source.found.skipped, len(cornell_copies(source.paths()))]


def _rows_hash(shard: Shard) -> str:
    """A DataFrame may have been changed in place, and a Dataset's files say nothing of `select` or `rename_column`."""
    state = xxhash.xxh3_128(ascii([shard.columns, shard.class_names]).encode())
    for _, cells in shard.rows():
        state.update(ascii(cells).encode())
    return state.hexdigest()


def _write(reader: Reader, path: Path) -> None:
    """The details go with a last, empty batch. Their fingerprint is of the rows, whatever file those came from.

    A run records this fingerprint and resumes only if it is the same, so the way it is computed must never change.
    """
    states = {name: xxhash.xxh3_128() for name in reader.schema.names}
    with path.open("wb") as file, pa.ipc.new_stream(file, reader.schema) as writer:
        for batch in reader.batches():
            writer.write_batch(pa.RecordBatch.from_pydict(batch, reader.schema))
            for name, state in states.items():
                state.update("\0".join([*map(str, batch[name]), ""]).encode())
        fingerprint = xxhash.xxh3_64_hexdigest(b"".join(state.digest() for state in states.values()))
        details = json.dumps(reader.details() | {"fingerprint": fingerprint})
        writer.write_batch(pa.RecordBatch.from_pylist([], reader.schema), custom_metadata={"details": details})
