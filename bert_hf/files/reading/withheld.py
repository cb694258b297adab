"""Benchmarks publish their test split with -1 in place of every label."""

import re
from typing import Any

from bert_hf.files.reading.cells import cell_text
from bert_hf.files.reading.names import hints_at_labels, name_key


def is_minus_one(cell: Any) -> bool:
    return re.fullmatch(r"-1([.,]0+)?", cell_text(cell)) is not None


def labels_withheld(split: Any, training: Any, label_column: str | None) -> bool:
    """Whether a `datasets.Dataset` has no label but -1, where -1 is no class of the `training` split."""
    named = {name_key(label_column)} if label_column else {"label", "labels"}
    with_class_names = [name for name, feature in split.features.items() if hasattr(feature, "names")]
    columns = (
        [name for name in split.column_names if name_key(name) in named]
        or with_class_names
        or [name for name in split.column_names if hints_at_labels(name)]
    )

    def is_withheld(column: str) -> bool:
        if not all(cell is None or is_minus_one(cell) for cell in _cells(split, column)):
            return False
        may_be_a_class = column not in with_class_names and column in training.column_names
        return not (may_be_a_class and any(map(is_minus_one, _cells(training, column))))

    return bool(columns) and all(map(is_withheld, columns))


def _cells(dataset: Any, column: str) -> Any:
    batches = dataset.select_columns(column).with_format("arrow").iter(10_000)
    return (cell for batch in batches for cell in batch[column].to_pylist())
