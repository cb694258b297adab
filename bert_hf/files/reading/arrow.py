"""The rows of a Parquet file or a `datasets.Dataset`, with class numbers turned into their names."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from bert_hf.files.reading.files import reporting_read_errors
from bert_hf.files.reading.shard import Row, Shard

_BATCH_ROWS = 256


def dataset_shard(name: str, dataset: Any) -> Shard:
    class_names = _class_names(dataset.features)

    def rows() -> Iterator[Row]:
        return _rows(dataset.with_format("arrow").iter(_BATCH_ROWS), dataset.column_names, class_names)

    return Shard(name, dataset.column_names, rows, class_names)


def parquet_shard(path: Path) -> Shard:
    import pyarrow.parquet as pq

    with reporting_read_errors(path, pa.ArrowException), path.open("rb") as file:
        schema = pq.read_schema(file)
    class_names = {}
    if b"ClassLabel" in (schema.metadata or {}).get(b"huggingface", b""):
        from datasets import Features

        class_names = _class_names(Features.from_arrow_schema(schema))

    def rows() -> Iterator[Row]:
        with reporting_read_errors(path, pa.ArrowException), path.open("rb") as file:
            parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)  # or a row group is read whole
            yield from _rows(parquet.iter_batches(_BATCH_ROWS, use_threads=False), schema.names, class_names)

    return Shard(str(path), schema.names, rows, class_names)


def _class_names(features: dict[str, Any]) -> dict[str, list[str]]:
    """Of each column that is a ClassLabel, or a list of them."""
    items = {column: getattr(feature, "feature", feature) for column, feature in features.items()}
    return {column: item.names for column, item in items.items() if getattr(item, "names", None)}


def _rows(batches: Iterable[Any], columns: list[str], class_names: dict[str, list[str]]) -> Iterator[Row]:
    def cells(batch: Any, column: str) -> list[Any]:
        values = batch[column].to_pylist()
        return [_named(value, class_names[column]) for value in values] if column in class_names else values

    rows = (row for batch in batches for row in zip(*(cells(batch, column) for column in columns), strict=True))
    return enumerate(rows, 1)


def _named(value: Any, names: list[str]) -> Any:
    if isinstance(value, list):
        return [_named(item, names) for item in value]
    return None if value is None or value < 0 else names[value]
