"""Which columns hold the texts and the labels: found where there is one good answer, asked for where not."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from bert_hf.errors import InputError
from bert_hf.files.reading.cells import NUMBER, cell_list, cell_text
from bert_hf.files.reading.names import (
    LABEL_NAMES,
    PAIR_NAMES,
    TEXT_NAMES,
    hints_at_labels,
    is_identifier,
    is_named,
    name_key,
    name_words,
)
from bert_hf.files.reading.shard import LABEL_FLAG, SUGGESTED_LABEL, TEXT_FLAG, Shard
from bert_hf.files.reading.tables import Table

_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


class NoLabelColumn(InputError):
    """No column, or more than one, may hold the labels."""


def find_text_columns(
    table: Table,
    names: Sequence[str] | None,
    preferred: Sequence[str] = (),
    count: int | None = None,
    label_column: str | None = None,
) -> list[str]:
    """One column, or two for pairs, as the table spells them: `names`, else `preferred` if present, else found."""
    shard = table.shards[0]
    sample = shard.sample
    if not names and preferred and set(map(name_key, preferred)) <= set(map(name_key, shard.columns)):
        names = preferred
    if not names:
        names = _likely_texts(shard, count, label_column)
    if len(names) not in ((count,) if count else (1, 2)):
        needed = {None: "one text column, or two for pairs", 1: "one text column", 2: "two text columns"}[count]
        raise InputError(f"This needs {needed}, but {TEXT_FLAG} names {len(names)}: {list(names)}.")
    columns = _existing_columns(table, names, TEXT_FLAG)
    for column in columns:
        if any(isinstance(cell, list | dict | bytes) for cell in sample[column]):
            raise InputError(
                f"{shard.name}: the column {column!r} holds lists, objects or bytes, not text. Choose another with "
                f"{TEXT_FLAG}, or save a record for each text (in pandas, to_json(orient='records'))."
            )
    return columns


def find_label_columns(table: Table, name: str | None, text_columns: Sequence[str]) -> list[str]:
    """The column of labels, or several if each label has a column of zeros and ones.

    Beside the files that `suggest` wrote, the sheet that they came from need not have it.
    """
    table = Table([shard for shard in table.shards if SUGGESTED_LABEL in shard.columns] or table.shards)
    shard = table.shards[0]
    columns = _existing_columns(
        table, _named_columns(shard, name) if name else _likely_labels(shard, text_columns), LABEL_FLAG
    )
    for column in columns:
        items = (item for cell in shard.sample[column] for item in cell_list(cell) or [cell])
        if any(isinstance(item, dict | bytes) for item in items):
            raise InputError(
                f"{shard.name}: the column {column!r} holds objects, not labels. Choose with {LABEL_FLAG}."
            )
        if column in text_columns:
            raise InputError(
                f"{shard.name}: {column!r} cannot be both text and label. Change {TEXT_FLAG} or {LABEL_FLAG}."
            )
    return columns


def label_columns_by_name(table: Table, name: str | None, text_columns: Sequence[str]) -> list[str]:
    """For a sheet that may have no labels yet. There a column of a few recurring words is as likely to be a country."""
    if name:
        return [name] if any(shard.find(name) is not None for shard in table.shards) else split_names(name)
    columns = (column for shard in table.shards for column in shard.own_columns)
    if table.has_suggestions or any(is_named(word, LABEL_NAMES) for column in columns for word in name_words(column)):
        return find_label_columns(table, None, text_columns)
    return ["label"]


def has_label_column(table: Table, name: str | None) -> bool:
    """Whether a table has the column, or any of the columns, that a model's `config.label_column` names."""
    shard = table.shards[0]
    return name is not None and any(shard.find(column) is not None for column in _named_columns(shard, name))


def _named_columns(shard: Shard, name: str) -> list[str]:
    return [name] if shard.find(name) is not None else split_names(name)


def _existing_columns(table: Table, names: Sequence[str], flag: str) -> list[str]:
    """The names as the first file spells them, once every file is known to have them."""
    first, *others = table.shards
    columns = [first.columns[first.position(name, flag)] for name in names]
    for shard in others:
        for name in names:
            shard.position(name, flag)  # raises if the column is missing
    return columns


def _likely_labels(shard: Shard, text_columns: Sequence[str]) -> list[str]:
    columns = [column for column in shard.own_columns if column not in text_columns]
    if columns[-2:] == ["prediction", "score"] and any(_may_be_labels(shard, column) for column in columns[:-2]):
        columns = columns[:-2]  # `predict` added these to a table that had its true labels
    if exact := [column for column in columns if name_key(column) in ("label", "labels")]:
        found = exact
    elif any(is_named(column, LABEL_NAMES) for column in columns):
        found = list(filter(hints_at_labels, columns))
    else:
        found = [column for column in columns if hints_at_labels(column) or _may_be_labels(shard, column)]
        if len(found) > 1 and all(are_flags(shard.sample[column]) for column in found):
            # Among other flags, `question` and `fake_id` are labels too, whatever their names suggest.
            found = [column for column in columns if are_flags(shard.sample[column]) and not _is_row_number(column)]
    if len(found) == 1 or (found and not exact and all(are_flags(shard.sample[column]) for column in found)):
        return found
    cause = f"several columns may hold the labels, {found}" if found else "no column of labels was found"
    how = " (if each label has a column of 0 and 1, join their names with commas)" if found else ""
    raise NoLabelColumn(f"{shard.name}: {cause}. Its columns are {shard.columns}: choose with {LABEL_FLAG}{how}.")


def _is_row_number(column: str) -> bool:
    return all(is_identifier(word) or word.isdigit() for word in name_words(column)) and is_identifier(column)


def _may_be_labels(shard: Shard, column: str) -> bool:
    """Not if it is empty, or differs in nearly every row as addresses and dates do."""
    cells = shard.sample[column]
    is_varied = len(_distinct_texts(shard, column)) > max(20, 0.8 * len(cells))
    return any(map(cell_text, cells)) and not (is_varied or is_identifier(column) or is_named(column, TEXT_NAMES))


def _likely_texts(shard: Shard, count: int | None, label_column: str | None) -> list[str]:
    columns = [
        column
        for column in shard.own_columns
        if not (is_identifier(column) or is_named(column, LABEL_NAMES) or name_key(column) == name_key(label_column))
    ]
    texts = {column: _distinct_texts(shard, column) for column in columns}

    def most_said(among: Iterable[str]) -> int:
        return max((sum(map(len, texts[column])) for column in among), default=0)

    worded = [column for column in columns if texts[column]]
    pairs = list(islice(_pairs(worded), 2))
    called_text = [column for column in columns if name_key(column) == "text" and count != 2]
    if len(pairs) == 1 and count != 1:
        is_named_as_text = any(is_named(word, TEXT_NAMES | {"premise"}) for word in name_words(pairs[0][0]))
        if is_named_as_text or not called_text:  # `address1` and `address2` are no rivals of `text`
            return pairs[0]
    prose = {column for column in worded if _is_prose(texts[column])}
    named = [column for column in columns if is_named(column, TEXT_NAMES)]
    # A name such as `title` is no proof where another column has more to say.
    if most_said(prose) > most_said(named):
        named = [column for column in columns if column in prose or is_named(column, TEXT_NAMES)]
    found = called_text or named or worded
    if len(found) != (count or 1):
        cause = f"several columns may hold the text, {found}" if found[1:] else "too few columns of text were found"
        raise InputError(f"{shard.name}: {cause}. Its columns are {shard.columns}: choose with {TEXT_FLAG}.")
    return found


def _distinct_texts(shard: Shard, column: str) -> set[str]:
    texts = {cell_text(cell) for cell in shard.sample[column] if isinstance(cell, str) and cell_list(cell) is None}
    return {text for text in texts if text and not NUMBER.fullmatch(text)}


def _is_prose(texts: set[str]) -> bool:
    """Whether these have three words on average. In scripts without spaces, a character counts as half a word."""
    words = sum(len(text.split()) + sum(letter >= "\u0e00" for letter in text[:100]) / 2 for text in texts)
    return words >= 3 * len(texts)


def _pairs(columns: list[str]) -> Iterator[list[str]]:
    """`sentence1` and `sentence2`, `text_a` and `text_b`, `premise` and `hypothesis`, and the like."""
    by_words = defaultdict(list)
    for column in columns:
        by_words[" ".join(name_words(column))].append(column)
    for first in columns:
        words = name_words(first)
        partners = [second for name, second in PAIR_NAMES if name == " ".join(words)]
        counted_on = [{"1": "2", "a": "b"}.get(word, word) for word in words]
        if len(words) > 1 and counted_on != words:
            partners.append(" ".join(counted_on))
        yield from ([first, second] for partner in partners for second in by_words[partner])


def are_flags(cells: Sequence[Any]) -> bool:
    """Among many flags one other cell is let through, such as a total, so that its row can be named later."""
    values = [_value(cell) for cell in cells if cell_text(cell)]
    others = sum(value not in (0, 1, -1) for value in values)
    return (0 in values or 1 in values) and others <= (1 if len(values) >= 10 else 0)


def _value(cell: Any) -> float | None:
    text = cell_text(cell).lower()
    try:
        return _WORDS[text] if text in _WORDS else float(text.replace(",", "."))
    except ValueError:
        return None


def joined_names(columns: list[str]) -> str:
    """Several columns as the one string that --label_column_name takes, and that a model's config keeps."""
    if len(columns) > 1 and any("," in column for column in columns):
        return json.dumps(columns, ensure_ascii=False)
    return ",".join(columns)


def split_names(joined: str) -> list[str]:
    if joined.startswith('["'):
        with suppress(ValueError):
            return list(map(str, json.loads(joined)))
    return list(dict.fromkeys(name.strip() for name in joined.split(",")))


def flagged_labels(columns: list[str], cells: Sequence[Any], place: str) -> list[str] | None:
    """The labels that apply to a row, or None if the row was left empty, or is withheld with -1 in every column."""
    values = list(map(_value, cells))
    if not any(map(cell_text, cells)) or all(value == -1 for value in values):
        return None
    for column, cell, value in zip(columns, cells, values, strict=True):
        if value not in (0, 1):
            found = repr(cell_text(cell)) if cell_text(cell) else "an empty cell"
            raise InputError(
                f"{place}: the label column {column!r} has {found}. Where each label has a column, write 0 or 1 in "
                "every cell, or delete the row. To read one column alone, name it with --label_column_name."
            )
    return [column for column, value in zip(columns, values, strict=True) if value == 1]
