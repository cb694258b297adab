"""The rows of a Parquet file or a `datasets.Dataset`, with class numbers turned into their names."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from bert_hf.data.reading.files import reading
from bert_hf.data.reading.part import Part, Row

_BATCH_ROWS = 256


def dataset_part(name: str, dataset: Any) -> Part:
    return Part(
        name, dataset.column_names, lambda: _rows(dataset.with_format("arrow").iter(_BATCH_ROWS), dataset.features)
    )


def parquet_part(path: Path) -> Part:
    import pyarrow.parquet as pq

    with reading(path, pa.ArrowException), path.open("rb") as file:
        schema = pq.read_schema(file)
    features = {}
    if b"ClassLabel" in (schema.metadata or {}).get(b"huggingface", b""):
        from datasets import Features

        features = Features.from_arrow_schema(schema)

    def rows() -> Iterator[Row]:
        with reading(path, pa.ArrowException), path.open("rb") as file:
            parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)  # or a row group is read whole
            yield from _rows(parquet.iter_batches(_BATCH_ROWS, use_threads=False), features)

    return Part(str(path), schema.names, rows)


def _rows(batches: Iterable[Any], features: dict[str, Any]) -> Iterator[Row]:
    def cells(batch: Any, column: str) -> list[Any]:
        feature = features.get(column)
        names = getattr(getattr(feature, "feature", feature), "names", None)
        values = batch[column].to_pylist()
        return [_named(value, names) for value in values] if names else values

    columns = ([cells(batch, column) for column in batch.column_names] for batch in batches)
    return enumerate((row for batch in columns for row in zip(*batch, strict=True)), 1)


def _named(value: Any, names: list[str]) -> Any:
    if isinstance(value, list):
        return [_named(item, names) for item in value]
    return None if value is None or value < 0 else names[value]
