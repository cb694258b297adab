"""Writing a table in the format that its name asks for, whole or not at all."""

import csv
import datetime
import io
import json
import math
import pickle
import re
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from bert_hf.data.reading.cells import NUMBER
from bert_hf.data.reading.files import COMPRESSIONS, data_files, format_suffix, matching_paths
from bert_hf.errors import InputError

Batches = Iterable[dict[str, list[Any]]]

_SHEET_ROWS = 1_048_576
_SHEET_CELL_CHARACTERS = 32_767
# What a spreadsheet would work out. Labels such as -1, -0.5, +ve and -- are let through: they can do nothing.
_FORMULA = re.compile(rf"\s*(=|@|(?!({NUMBER.pattern}|[-+]+\w*)\s*$)[-+])")
_NOT_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]")


def write_table(path: str | Path, batches: Batches, inputs: Sequence[str] = ()) -> int:
    """Streams batches of columns to `path`, which may be none of the files in `inputs`. Returns the row count."""
    path = Path(path).expanduser()
    suffix, compress = format_suffix(path), COMPRESSIONS.get(path.suffix.lower())
    if suffix not in _WRITERS or (compress and suffix in (".parquet", ".xlsx")):
        raise InputError(
            f"{path}: the name does not say which format to write. End it in {', '.join(_WRITERS)}; "
            f"the text formats may go on with {', '.join(COMPRESSIONS)}."
        )
    _refuse_inputs(path, inputs)
    count = 0

    def counted() -> Batches:
        nonlocal count
        for batch in batches:
            count += len(next(iter(batch.values()), ()))
            yield batch

    target = path.resolve()
    unfinished = target.with_name(f".{uuid.uuid4().hex}.unfinished")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        file = unfinished.open("wb")
    except OSError as error:
        raise InputError(f"{path} cannot be written ({error.strerror}). Choose another --output_file.") from error
    try:
        with file, compress(file, "wb") if compress else file as stream:
            _WRITERS[suffix](stream, counted())
        unfinished.replace(target)
    finally:
        unfinished.unlink(missing_ok=True)
    return count


def _refuse_inputs(path: Path, inputs: Sequence[str]) -> None:
    if not path.exists():
        return
    if not path.is_file():
        raise InputError(f"{path} is not a file. Choose another --output_file.")
    files = (file for name in inputs for match in matching_paths(name) for file in data_files(match))
    if any(file.exists() and (path.samefile(file) or file.resolve() in path.resolve().parents) for file in files):
        raise InputError(f"{path} is also the input, which is never overwritten. Choose another --output_file.")


def _rows(batches: Batches) -> Iterator[Sequence[Any]]:
    """The header, then each row."""
    header = None
    for batch in batches:
        if header is None:
            header = list(batch)
            yield header
        yield from zip(*(batch[column] for column in header), strict=True)


def _finite(cell: Any) -> Any:
    """NaN and infinity, which neither JSON nor a workbook can hold, as empty cells."""
    if isinstance(cell, list):
        return [_finite(item) for item in cell]
    if isinstance(cell, dict):
        return {key: _finite(item) for key, item in cell.items()}
    return None if isinstance(cell, float) and not math.isfinite(cell) else cell


def _json(value: Any) -> str:
    return json.dumps(_finite(value), ensure_ascii=False, default=str)


def _as_text(cell: Any) -> str | None:
    if cell is None or cell != cell:
        return None
    return _json(cell) if isinstance(cell, list | dict) else str(cell)


def _write_delimited(file: BinaryIO, batches: Batches, delimiter: str) -> None:
    def guarded(cell: Any) -> str | None:
        """A leading apostrophe keeps a spreadsheet from running a text as a formula."""
        return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else _as_text(cell)

    text = io.TextIOWrapper(file, encoding="utf-8", newline="")
    try:
        csv.writer(text, delimiter=delimiter).writerows(map(guarded, row) for row in _rows(batches))
    finally:
        text.detach()


def _json_records(batches: Batches) -> Iterator[bytes]:
    rows = _rows(batches)
    header = next(rows, ())
    return (_json(dict(zip(header, row, strict=True))).encode() for row in rows)


def _write_json_lines(file: BinaryIO, batches: Batches) -> None:
    for record in _json_records(batches):
        file.write(record + b"\n")


def _write_json_array(file: BinaryIO, batches: Batches) -> None:
    file.write(b"[")
    for position, record in enumerate(_json_records(batches)):
        file.write((b",\n" if position else b"\n") + record)
    file.write(b"\n]\n")


def _write_parquet(file: BinaryIO, batches: Batches) -> None:
    """A column's type is known only after its last cell, so the batches wait on disk. Mixed columns become text."""
    import pyarrow.parquet as pq

    types: dict[str, pa.DataType | None] = {}  # None where no one type holds all the cells
    with tempfile.TemporaryFile() as waiting:
        count = 0
        for batch in batches:
            types = {name: _common_type(types.get(name, pa.null()), cells) for name, cells in batch.items()}
            pickle.dump(batch, waiting)
            count += 1
        waiting.seek(0)
        schema = pa.schema({name: pa.string() if kind is None else kind for name, kind in types.items()})
        with pq.ParquetWriter(file, schema) as writer:
            for _ in range(count):
                batch = pickle.load(waiting)
                mixed = {name: list(map(_as_text, batch[name])) for name, kind in types.items() if kind is None}
                writer.write_table(pa.Table.from_pydict(batch | mixed, schema))


def _common_type(so_far: pa.DataType | None, cells: list[Any]) -> pa.DataType | None:
    if so_far is not None:
        with suppress(pa.ArrowException, OverflowError):
            schemas = [pa.schema({"cell": kind}) for kind in (so_far, pa.array(cells).type)]
            kind = pa.unify_schemas(schemas, promote_options="permissive").types[0]
            return None if "struct<>" in str(kind) else kind  # Parquet has no type for {}
    return None


def _write_workbook(file: BinaryIO, batches: Batches) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet()

    def stored(cell: Any, number: int) -> Any:
        is_exact_number = isinstance(cell, float) or (isinstance(cell, int) and abs(cell) < 10**15)
        is_local_time = isinstance(cell, datetime.date) and getattr(cell, "tzinfo", None) is None
        if cell is None or is_exact_number or is_local_time:
            return _finite(cell)
        text = _NOT_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", _as_text(cell) or "")
        if len(text) > _SHEET_CELL_CHARACTERS:
            raise _too_large_for_sheet(number, f"{_SHEET_CELL_CHARACTERS:,} characters in a cell")
        typed = WriteOnlyCell(sheet, text)
        typed.data_type = "s"  # or `=1+1` would be a formula
        return typed

    try:
        for number, row in enumerate(_rows(batches), 1):
            if number > _SHEET_ROWS:
                raise _too_large_for_sheet(number, f"{_SHEET_ROWS:,} rows")
            sheet.append([stored(cell, number) for cell in row])
    finally:
        workbook.save(file)  # the only way to release the sheet's temporary file


def _too_large_for_sheet(number: int, limit: str) -> InputError:
    return InputError(f"Row {number} of the output does not fit: .xlsx holds {limit}. End --output_file in .csv.")


_WRITERS: dict[str, Callable[[BinaryIO, Batches], None]] = {
    ".csv": partial(_write_delimited, delimiter=","),
    ".tsv": partial(_write_delimited, delimiter="\t"),
    ".jsonl": _write_json_lines,
    ".json": _write_json_array,
    ".parquet": _write_parquet,
    ".xlsx": _write_workbook,
}
