"""Which columns hold the texts and the labels: found where there is one good answer, asked for where not."""

from collections.abc import Sequence

from bert_hf.data.reading.cells import NUMBER, cell_list, cell_text
from bert_hf.data.reading.names import (
    LABEL_NAMES,
    PAIR_NAMES,
    SCORE_NAMES,
    TEXT_NAMES,
    is_identifier,
    is_named,
    name_key,
    name_words,
)
from bert_hf.data.reading.part import Part
from bert_hf.data.reading.tables import Table
from bert_hf.errors import InputError

TEXT_FLAG = "--text_column_names"
LABEL_FLAG = "--label_column_name"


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
    part = table.parts[0]
    sample = part.sample
    if not names and preferred and set(map(name_key, preferred)) <= set(map(name_key, part.columns)):
        names = preferred
    if not names:
        names = _likely_texts(part, count, label_column)
    if len(names) not in ((count,) if count else (1, 2)):
        needed = {None: "one text column, or two for pairs", 1: "one text column", 2: "two text columns"}[count]
        raise InputError(f"This needs {needed}, but {TEXT_FLAG} names {len(names)}: {list(names)}.")
    columns = _present(table, names, TEXT_FLAG)
    for column in columns:
        if any(isinstance(cell, list | dict | bytes) for cell in sample[column]):
            raise InputError(
                f"{part.name}: the column {column!r} holds lists, objects or bytes, not text. Choose another with "
                f"{TEXT_FLAG}, or save a record for each text (in pandas, to_json(orient='records'))."
            )
    return columns


def find_label_column(table: Table, name: str | None, text_columns: Sequence[str]) -> str:
    part = table.parts[0]
    name = name or _likely_label(part, text_columns)
    [column] = _present(table, [name], LABEL_FLAG)
    items = (item for cell in part.sample[column] for item in cell_list(cell) or [cell])
    if any(isinstance(item, dict | bytes) for item in items):
        raise InputError(f"{part.name}: the column {column!r} holds objects, not labels. Choose with {LABEL_FLAG}.")
    if column in text_columns:
        raise InputError(f"{part.name}: {column!r} cannot be both text and label. Change {TEXT_FLAG} or {LABEL_FLAG}.")
    return column


def _present(table: Table, names: Sequence[str], flag: str) -> list[str]:
    """The names as the first file spells them, once every file is known to have them."""
    return [[part.columns[part.position(name, flag)] for name in names] for part in table.parts][0]


def _likely_label(part: Part, text_columns: Sequence[str]) -> str:
    columns = [column for column in part.columns if column not in text_columns]
    hints = LABEL_NAMES | SCORE_NAMES
    hinted = [column for column in columns if any(is_named(word, hints) for word in name_words(column))]
    if exact := [column for column in columns if name_key(column) in ("label", "labels")]:
        found = exact
    elif any(is_named(column, LABEL_NAMES) for column in columns):
        found = hinted
    else:
        found = [column for column in columns if column in hinted or _may_be_labels(part, column)]
    if len(found) != 1:
        cause = f"several columns may hold the labels, {found}" if found else "no column of labels was found"
        raise NoLabelColumn(f"{part.name}: {cause}. Its columns are {part.columns}: choose with {LABEL_FLAG}.")
    return found[0]


def _may_be_labels(part: Part, column: str) -> bool:
    """Not if it is empty, or differs in nearly every row as addresses and dates do."""
    cells = part.sample[column]
    is_varied = len(_distinct_texts(part, column)) > max(20, 0.8 * len(cells))
    return any(map(cell_text, cells)) and not (is_varied or is_identifier(column) or is_named(column, TEXT_NAMES))


def _likely_texts(part: Part, count: int | None, label_column: str | None) -> list[str]:
    columns = [
        column
        for column in part.columns
        if not (is_identifier(column) or is_named(column, LABEL_NAMES) or name_key(column) == name_key(label_column))
    ]
    texts = {column: _distinct_texts(part, column) for column in columns}
    size = {column: sum(map(len, texts[column])) for column in columns}
    worded = [column for column in columns if texts[column]]
    pairs = [[first, second] for first in worded for second in worded if _is_pair(first, second)]
    if len(pairs) == 1 and count != 1:
        return pairs[0]
    prose = [column for column in worded if _is_prose(texts[column])]
    # A name such as `title` is no proof where another column has more to say.
    named = [column for column in columns if is_named(column, TEXT_NAMES)]
    if any(size[column] > max((size[name] for name in named), default=0) for column in prose):
        named = [column for column in columns if column in named or column in prose]
    found = [column for column in columns if name_key(column) == "text" and count != 2] or named or worded
    if len(found) != (count or 1):
        cause = f"several columns may hold the text, {found}" if found[1:] else "too few columns of text were found"
        raise InputError(f"{part.name}: {cause}. Its columns are {part.columns}: choose with {TEXT_FLAG}.")
    return found


def _distinct_texts(part: Part, column: str) -> set[str]:
    texts = {cell_text(cell) for cell in part.sample[column] if isinstance(cell, str) and cell_list(cell) is None}
    return {text for text in texts if text and not NUMBER.fullmatch(text)}


def _is_prose(texts: set[str]) -> bool:
    """Whether these have three words on average. In scripts without spaces, a character counts as half a word."""
    words = sum(len(text.split()) + sum(letter >= "\u0e00" for letter in text[:100]) / 2 for text in texts)
    return words >= 3 * len(texts)


def _is_pair(first: str, second: str) -> bool:
    """`sentence1` and `sentence2`, `text_a` and `text_b`, `premise` and `hypothesis`, and the like."""
    words, next_words = name_words(first), name_words(second)
    counted_on = [{"1": "2", "a": "b"}.get(word, word) for word in words]
    is_numbered = len(words) > 1 and words != counted_on == next_words
    return is_numbered or (" ".join(words), " ".join(next_words)) in PAIR_NAMES
