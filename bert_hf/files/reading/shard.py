"""The columns and rows of one file, data set or DataFrame, whatever its format. A table has one shard or more."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

from bert_hf.errors import InputError
from bert_hf.files.reading.names import name_key

Row = tuple[int, Sequence[Any]]  # the number by which the user finds the row, and its cells

TEXT_FLAG, LABEL_FLAG = "--text_column_names", "--label_column_name"
SHEET_ROW, SUGGESTED_LABEL, PICKED = "sheet_row", "suggested_label", "picked"  # columns that `suggest` adds
BATCH_ROWS = 1000
BATCH_CHARACTERS = 4_000_000


class EmptyRow(list[Any]):
    """The cells of a row of several columns with nothing in any of them."""


class RepeatedHeader(list[Any]):
    """The cells of a row that has the header's words, as where files were joined with `cat`."""


@dataclass
class Shard:
    name: str
    columns: list[str]
    rows: Callable[[], Iterator[Row]]  # every row that gets a prediction; starts from the top at each call
    class_names: dict[str, list[str]] = field(default_factory=dict)  # of each ClassLabel column, in the order of ids

    @property
    def own_columns(self) -> list[str]:
        """Without those that `suggest` has added, so that a guess is never taken for a label."""
        score = "new_score" if "new_score" in self.columns else "score"
        added = (SHEET_ROW, SUGGESTED_LABEL, score, PICKED) if SUGGESTED_LABEL in self.columns else ()
        return [column for column in self.columns if column not in added]

    def data_rows(self, skipped: Counter[str]) -> Iterator[Row]:
        """The rows to learn from. The others are counted in `skipped`."""
        for number, cells in self.rows():
            if isinstance(cells, EmptyRow):
                skipped["empty rows"] += 1
            elif isinstance(cells, RepeatedHeader):
                skipped["repeated headers"] += 1
            else:
                yield number, cells

    def accepted_rows(self, skipped: Counter[str], read: Sequence[int]) -> Iterator[Row]:
        """Less those that were turned down in a labelling tool, unless that verdict is among the columns `read`."""
        at = self.find("answer")
        verdicts = set() if at is None or at in read else set(map(name_key, self.sample[self.columns[at]])) - {""}
        has_verdicts = bool(verdicts) and verdicts <= {"accept", "reject", "ignore"}
        for number, cells in self.data_rows(skipped):
            if has_verdicts and name_key(cells[at or 0]) in ("reject", "ignore"):
                skipped["rejected or ignored rows"] += 1
            else:
                yield number, cells

    @cached_property
    def sample(self) -> dict[str, Sequence[Any]]:
        """The first cells of each column."""
        first = next(batched(cells for _, cells in islice(self.data_rows(Counter()), 200)), None)
        if not first:
            raise InputError(f"{self.name} has no rows of data. Check that it was saved whole.")
        return dict(zip(self.columns, zip(*first, strict=True), strict=True))

    def find(self, name: str) -> int | None:
        """Where the column of this name is. If none is spelt just so, one in another case will do."""
        return self._positions.get(name, self._positions_by_key.get(name_key(name)))

    def position(self, name: str, flag: str) -> int:
        """Where the column is that `flag` names."""
        position = self.find(name)
        if position is None:
            raise InputError(f"{self.name} has no column {name!r}. Its columns are {self.columns}: choose with {flag}.")
        return position

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {column: position for position, column in reversed(list(enumerate(self.columns)))}

    @cached_property
    def _positions_by_key(self) -> dict[str, int]:
        return {name_key(column): position for position, column in reversed(list(enumerate(self.columns)))}


def batched[Cells: Sequence[Any]](rows: Iterable[Cells]) -> Iterator[list[Cells]]:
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


def column_batches(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> Iterator[dict[str, list[Any]]]:
    """Rows as batches of named columns."""
    for batch in batched(rows):
        yield dict(zip(columns, map(list, zip(*batch, strict=True)), strict=True))
