"""One file's worth of a table, whatever its format."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar

from bert_hf.data.reading.names import name_key
from bert_hf.errors import InputError

Row = tuple[int, Sequence[Any]]  # the number by which the user finds the row, and its cells
Cells = TypeVar("Cells", bound=Sequence[Any])

BATCH_ROWS = 1000
BATCH_CHARACTERS = 4_000_000


@dataclass
class Part:
    name: str
    columns: list[str]
    rows: Callable[[], Iterator[Row]]  # starts from the top at each call

    @cached_property
    def sample(self) -> dict[str, Sequence[Any]]:
        """The first cells of each column."""
        first = next(batched(cells for _, cells in islice(self.rows(), 200)), None)
        if not first:
            raise InputError(f"{self.name} has no rows of data. Check that it was saved whole.")
        return dict(zip(self.columns, zip(*first, strict=True), strict=True))

    def position(self, name: str, flag: str) -> int:
        """Where the column is that `flag` names, in any case."""
        if name in self.columns:
            return self.columns.index(name)
        for position, column in enumerate(self.columns):
            if name_key(column) == name_key(name):
                return position
        raise InputError(f"{self.name} has no column {name!r}. Its columns are {self.columns}: choose with {flag}.")


def batched(rows: Iterable[Cells]) -> Iterator[list[Cells]]:
    """Lists of rows, bounded in size as well as in number, since one cell may hold a book."""
    batch, characters = [], 0
    for cells in rows:
        batch.append(cells)
        for cell in cells:
            if isinstance(cell, str):
                characters += len(cell)
        if len(batch) == BATCH_ROWS or characters > BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def by_column(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> Iterator[dict[str, list[Any]]]:
    """Rows as batches of named columns."""
    for batch in batched(rows):
        yield dict(zip(columns, map(list, zip(*batch, strict=True)), strict=True))
