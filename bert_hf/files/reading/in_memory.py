"""Data that the Python interface gives in place of files: a DataFrame, a Dataset or a DatasetDict."""

import sys
from collections.abc import Iterator
from typing import Any, Self

from bert_hf.errors import InputError
from bert_hf.files.reading.arrow import dataset_shard
from bert_hf.files.reading.names import distinct_names
from bert_hf.files.reading.records import without_surrogates
from bert_hf.files.reading.shard import BATCH_ROWS, Row, Shard


class InMemory:
    """Lets such data stand among the flags, which are tested for truth, compared, copied and printed."""

    def __init__(self, data: Any) -> None:
        if not _is_frame(data) and not _is_instance(data, "datasets", "Dataset", "DatasetDict"):
            raise InputError(
                "The data must be a path, a list of paths, a pandas.DataFrame, a datasets.Dataset or a DatasetDict, "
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
            columns = [_cells(column) for _, column in batch.items()]
            yield from enumerate(zip(*columns, strict=True), start + 1)

    return Shard(name, distinct_names([str(column) for column in data.columns]), rows)


def _cells(column: Any) -> list[Any]:
    """A column as Python's own values, with None for each of pandas' kinds of missing value."""
    pairs = zip(column.tolist(), column.isna().tolist(), strict=True)
    return [None if is_missing else without_surrogates(_plain(cell)) for cell, is_missing in pairs]


def _plain(cell: Any) -> Any:
    if hasattr(cell, "tolist"):  # NumPy's arrays and scalars
        cell = cell.tolist()
    if isinstance(cell, set | frozenset):
        cell = sorted(cell, key=str)  # a set's own order differs between processes
    return [_plain(item) for item in cell] if isinstance(cell, list | tuple) else cell


def _is_frame(data: Any) -> bool:
    return _is_instance(data, "pandas", "DataFrame")


def _is_instance(data: Any, module: str, *classes: str) -> bool:
    """Imports nothing: whoever made such an object has imported its library."""
    return module in sys.modules and any(isinstance(data, getattr(sys.modules[module], name)) for name in classes)
