"""Sentences with a word a line: CoNLL's columns, and CoNLL-U."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, groupby, islice
from pathlib import Path

from bert_hf.errors import InputError
from bert_hf.files.reading.files import first_lines, format_suffix, read_lines
from bert_hf.files.reading.names import name_key
from bert_hf.files.reading.shard import LABEL_FLAG, TEXT_FLAG

Line = tuple[int, list[str]]  # its number, and its cells
Sentence = tuple[int, list[str], list[str]]  # the number of its first line, its words and their tags

_CONLLU_COLUMNS = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_NO_WORD_OF_ITS_OWN = re.compile(r"\d+[-.]\d+")  # in CoNLL-U: a contraction whose parts follow, or an elided word
# Such as "# text = ...". A line "# O" is the word "#", and "#love" is a word too.
_COMMENT = re.compile(r"# ?[\w.:-]+( [\w.:-]+)? ?= |# (id |new(doc|par)\b)")
_QUOTED = re.compile(r'"(?:[^"]|"")+"')
_QUOTED_BY_A_SPREADSHEET = re.compile(rf'(?=".*(?:""|[,;]).*"){_QUOTED.pattern}')  # which quotes only where it must
_SENTENCES_TO_JUDGE = 50
_CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
_ENTITY_TAG = re.compile(r"O|[BIMESLU][-_]\S+|\S+[-_][BIMESLU]", re.IGNORECASE)
_NEW_DOCUMENT = re.compile(r"\s*-DOCSTART-|# ?newdoc\b")


def is_conll(path: Path, encoding: str | None) -> bool:
    """By its ending; or of a plain text file, by a word and an entity's tag on each of its first lines."""
    if format_suffix(path) not in (".txt", ""):
        return format_suffix(path) in _CONLL_SUFFIXES
    rows = [line.split() for line in first_lines(path, encoding)[:19] if not _is_comment(line, False)]
    are_tagged = all(1 < len(row) < 6 and _ENTITY_TAG.fullmatch(row[-1]) for row in rows)
    return are_tagged and "O" in (row[-1] for row in rows)


def conll_sentences(
    path: Path, encoding: str | None, word_column: str | None, tag_column: str | None
) -> Iterator[Sentence]:
    """A column is chosen by its number from 1, or in CoNLL-U by its name. Otherwise it is found by its cells."""
    return tagged_sentences(path, _sentences(path, encoding), word_column, tag_column)


def tagged_sentences(
    path: Path | str,
    sentences: Iterator[list[Line]],
    word_column: str | None,
    tag_column: str | None,
    header: Sequence[str] = (),
) -> Iterator[Sentence]:
    first = list(islice(sentences, _SENTENCES_TO_JUDGE))
    if not first:
        raise InputError(f"{path} has no rows of data. Check that it was saved whole.")
    number, cells = max(first[0], key=lambda line: len(line[1]))
    width = len(cells)
    if width < 2:
        raise InputError(f"{path}, line {number}: there is no tag. Write a word and its tag on each line.")
    if all(re.fullmatch(r".+[/|_]\S+", cell) for _, cells in first[0] for cell in cells) and not header:
        raise InputError(f"{path}, line {number}: this is word/tag. Write one word and its tag on each line.")

    def checked(lines: list[Line]) -> list[Line]:
        for number, cells in lines:
            if len(cells) != width:
                raise InputError(
                    f"{path}, line {number}: there are {len(cells)} column(s), and {width} in the first sentence. "
                    "Give each word its tag, with tabs between the columns if a word has a space."
                )
        return lines

    columns = list(zip(*(cells for lines in first for _, cells in checked(lines)), strict=True))
    is_conllu = width == len(_CONLLU_COLUMNS) and _are_numbers(columns[0]) and not header
    names = _CONLLU_COLUMNS if is_conllu else list(map(name_key, header))
    choices = {str(place + 1): place for place in range(width)} | {name: place for place, name in enumerate(names)}
    for name, flag in ((word_column, TEXT_FLAG), (tag_column, LABEL_FLAG)):
        if name is not None and name_key(name) not in choices:
            raise InputError(f"{path} has no column {name!r}. Give {flag} one of: {', '.join(choices)}.")
    word, tag = (choices.get(name_key(name)) for name in (word_column, tag_column))
    if is_conllu:
        word, tag = 1 if word is None else word, 3 if tag is None else tag
    word, tag = _find_columns(columns, word, tag)
    if header and not tag_column and (names[tag].startswith("sent") or not any(columns[tag])):
        raise InputError(f"{path} has no column of tags. Its columns are {list(header)}: choose with {LABEL_FLAG}.")
    if word == tag:
        raise InputError(f"{path}: column {tag + 1} cannot be both word and tag. Change {TEXT_FLAG} or {LABEL_FLAG}.")
    for lines in map(checked, chain(first, sentences)):
        words = [cells for _, cells in lines if not (is_conllu and _NO_WORD_OF_ITS_OWN.fullmatch(cells[0]))]
        yield lines[0][0], [cells[word] for cells in words], [cells[tag] for cells in words]


def _find_columns(columns: Sequence[Sequence[str]], word: int | None, tag: int | None) -> tuple[int, int]:
    """The places of the words and of the tags, where those are None."""

    def are_entity_tags(cells: Sequence[str]) -> bool:
        return sum(bool(_ENTITY_TAG.fullmatch(cell)) for cell in cells) > len(cells) / 2

    def variety(place: int) -> int:
        return len(set(columns[place]))

    others = [place for place in range(len(columns)) if place not in (word, tag)]
    of_entities = [place for place in others if are_entity_tags(columns[place])]
    if word is None:
        # Numbers count the words or the sentences, and so may an id. Words are far more varied than those or tags.
        worded = [place for place in others if place not in of_entities and not _are_numbers(columns[place])] or others
        word = next(place for place in worded if 2 * variety(place) >= max(map(variety, worded)))
    if tag is None:
        left = [place for place in others if place != word] or [word]
        left = [place for place in left if place in of_entities] or [p for p in left if variety(p) > 1] or left
        # Numbered formats, such as GermEval's, have their main tag after the word, and nested entities or notes last.
        is_numbered = word > 0 and _are_numbers(columns[0]) and left[-1] > word
        tag = next(place for place in left if place > word) if is_numbered else left[-1]
    return word, tag


def _are_numbers(cells: Sequence[str]) -> bool:
    return all(re.fullmatch(r"[\d.-]*", cell) for cell in cells)


def document_lines(path: Path, encoding: str | None) -> list[int]:
    """The numbers of the lines that mark a new document."""
    return [number for number, line in enumerate(read_lines(path, encoding), 1) if _NEW_DOCUMENT.match(line)]


def _sentences(path: Path, encoding: str | None) -> Iterator[list[Line]]:
    def is_a_gap(line: tuple[int, str]) -> bool:
        return not line[1].strip() or line[1].lstrip().startswith("-DOCSTART-")

    for is_gap, lines in groupby(enumerate(read_lines(path, encoding), 1), is_a_gap):
        block = [] if is_gap else list(lines)
        has_tabs = any("\t" in line for _, line in block if not line.startswith("#"))
        if words := [(number, _cells(line)) for number, line in block if not _is_comment(line, has_tabs)]:
            yield words


def _is_comment(line: str, among_tabs: bool) -> bool:
    return bool(_COMMENT.match(line)) or among_tabs and line.startswith("# ") and "\t" not in line


def _cells(line: str) -> list[str]:
    line = line.rstrip(" \t")
    if "\t" not in line:
        return re.split(" +", line.lstrip(" "))
    cells = [cell.strip(" ") for cell in re.split("\t+", line)]
    quoted = _QUOTED if all(map(_QUOTED.fullmatch, cells)) else _QUOTED_BY_A_SPREADSHEET
    return [cell[1:-1].replace('""', '"') if quoted.fullmatch(cell) else cell for cell in cells]
