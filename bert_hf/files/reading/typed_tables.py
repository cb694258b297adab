"""The rows of a Parquet file, a `datasets.Dataset` or a DataFrame. Class numbers are turned into their names."""

import sys
from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from bert_hf.errors import InputError
from bert_hf.files.reading.cells import plain_cell
from bert_hf.files.reading.files import reporting_read_errors
from bert_hf.files.reading.names import distinct_names
from bert_hf.files.reading.shard import BATCH_ROWS, Row, Shard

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


class InMemory:
    """Lets such data stand among the flags, which are tested for truth, compared, copied and printed."""

    def __init__(self, data: Any) -> None:
        if _is_instance(data, "polars", "DataFrame") or isinstance(data, pa.Table):
            data = pa.table(data).to_pandas(types_mapper=import_module("pandas").ArrowDtype)
        if not _is_frame(data) and not _is_instance(data, "datasets", "Dataset", "DatasetDict"):
            raise InputError(
                "The data must be a path, a list of paths, a DataFrame, a datasets.Dataset or a DatasetDict, "
                f"not {type(data).__name__}."
            )
        self.data = data

    def __repr__(self) -> str:
        return "the DataFrame" if _is_frame(self.data) else "the data set"

    def __iter__(self) -> Iterator[str]:
        """It stands where a list of file names does, and names none."""
        return iter(())

    def __deepcopy__(self, memo: object) -> Self:
        return self  # it is only ever read, and may be large


def loaded_shard(name: str, data: Any) -> Shard:
    """The rows of a DataFrame or a Dataset, numbered by their positions from 1 like those of a Parquet file."""
    if not _is_frame(data):
        return dataset_shard(name, data)

    def rows() -> Iterator[Row]:
        for start in range(0, len(data), BATCH_ROWS):
            batch = data.iloc[start : start + BATCH_ROWS]
            columns = [list(map(plain_cell, column.tolist())) for _, column in batch.items()]
            yield from enumerate(zip(*columns, strict=True), start + 1)

    return Shard(name, distinct_names([str(column) for column in data.columns]), rows)


def _is_frame(data: Any) -> bool:
    return _is_instance(data, "pandas", "DataFrame")


def _is_instance(data: Any, module: str, *classes: str) -> bool:
    """Imports nothing: whoever made such an object has imported its library."""
    return module in sys.modules and any(isinstance(data, getattr(sys.modules[module], name)) for name in classes)
