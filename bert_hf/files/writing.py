"""Writing a table in the format that its name asks for, whole or not at all."""

import csv
import datetime
import io
import json
import math
import pickle
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from bert_hf.errors import InputError
from bert_hf.files.atomic import atomic_write
from bert_hf.files.reading.cells import guarded
from bert_hf.files.reading.files import COMPRESSIONS, format_suffix
from bert_hf.files.reading.finding import files_below, matching_paths
from bert_hf.files.reading.typed_tables import InMemory

Batches = Iterable[dict[str, list[Any]]]

_SHEET_ROWS = 1_048_576
_SHEET_CELL_CHARACTERS = 32_767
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
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a file. Choose another --output_file.")
    refuse_overwriting_inputs([path], inputs)
    count = 0

    def counted() -> Batches:
        nonlocal count
        for batch in batches:
            count += len(next(iter(batch.values()), ()))
            yield batch

    # A link stays a link: the file that it points to is the one replaced.
    with (
        atomic_write(path.resolve() if path.is_symlink() else path) as staged,
        staged.open("wb") as file,
        compress(file, "wb") if compress else file as stream,
    ):
        _WRITERS[suffix](stream, counted())
    return count


def refuse_overwriting_inputs(
    outputs: Iterable[Path], inputs: Iterable[str | InMemory], output_dir: str | Path | None = None
) -> None:
    """Raises an InputError if writing, or removing, any of `outputs` would destroy a file of `inputs`.

    Args:
        outputs: The files, or whole folders, that a command replaces. Those that do not exist yet are safe.
        inputs: Files, globs and folders, as the user gave them. A name that is not on the disk, such as a Hub
            model's, matches nothing, and neither does data in memory.
        output_dir: The command's output folder. Like the folder of any run, it is no part of an input folder that it
            stands in.
    """
    files = (file for output in outputs for file in files_below(output.expanduser(), None, only_data=False))
    replaced = {_file_identity(file): file for file in files if file.exists()}
    if not replaced:
        return
    for name in inputs:
        if isinstance(name, InMemory):
            continue
        for match in matching_paths(name, output_dir):
            for file in files_below(match, output_dir, only_data=False):
                if file.exists() and (output := replaced.get(_file_identity(file))):
                    raise InputError(
                        f"{output} is also the input ({name}), which is never overwritten. "
                        "Choose another --output_file or --output_dir."
                    )


def _file_identity(path: Path) -> tuple[int, int]:
    """The same for every name and link of one file."""
    status = path.stat()
    return status.st_dev, status.st_ino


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
    def written(cell: Any) -> str | None:
        return guarded(cell) if isinstance(cell, str) else _as_text(cell)

    text = io.TextIOWrapper(file, encoding="utf-8", newline="")
    try:
        csv.writer(text, delimiter=delimiter).writerows(map(written, row) for row in _rows(batches))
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
        sheet.close()
    except BaseException:
        # A sheet that is left open writes on when it is collected, and prints a traceback if the disk is still full.
        with suppress(Exception):
            sheet.close()
        raise
    # For the same reason the archive is made in memory, where no write can fail and leave it open.
    archive = io.BytesIO()
    workbook.save(archive)
    file.write(archive.getbuffer())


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
