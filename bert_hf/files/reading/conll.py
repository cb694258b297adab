"""Sentences with a word a line: CoNLL's columns, and CoNLL-U."""

import re
from collections.abc import Iterator
from itertools import chain, groupby, islice
from pathlib import Path

from bert_hf.errors import InputError
from bert_hf.files.reading.columns import LABEL_FLAG, TEXT_FLAG
from bert_hf.files.reading.files import read_lines

Line = tuple[int, list[str]]  # its number, and its cells
Sentence = tuple[int, list[str], list[str]]  # the number of its first line, its words and their tags

_CONLLU_COLUMNS = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_NO_WORD_OF_ITS_OWN = re.compile(r"\d+[-.]\d+")  # in CoNLL-U: a contraction whose parts follow, or an elided word
# Such as "# text = ...". A line "# O" is the word "#", and "#love" is a word too.
_COMMENT = re.compile(r"# ?[\w.:-]+( [\w.:-]+)? ?= |# (id |new(doc|par)\b)")
_SENTENCES_TO_JUDGE = 50


def conll_sentences(
    path: Path, encoding: str | None, word_column: str | None, tag_column: str | None
) -> Iterator[Sentence]:
    """A column is chosen by its number from 1, or in CoNLL-U by its name. By default the tag is last, or is `upos`."""
    sentences = _sentences(path, encoding)
    first = list(islice(sentences, _SENTENCES_TO_JUDGE))
    if not first:
        raise InputError(f"{path} has no rows of data. Check that it was saved whole.")
    width = max(len(cells) for _, cells in first[0])
    is_numbered = width > 2 and all(map(_counts_its_words, first))
    names = _CONLLU_COLUMNS if is_numbered and width == len(_CONLLU_COLUMNS) else []
    if width < 2:
        raise InputError(f"{path}, line {first[0][0][0]}: there is no tag. Write a word and its tag on each line.")

    def position(name: str | None, usual: int, flag: str) -> int:
        choices = {str(number + 1): number for number in range(width)} | dict(zip(names, range(width), strict=False))
        if name is not None and name.lower() not in choices:
            raise InputError(f"{path} has no column {name!r}. Give {flag} one of: {', '.join(choices)}.")
        return usual if name is None else choices[name.lower()]

    word = position(word_column, 1 if is_numbered else 0, TEXT_FLAG)
    # Numbered formats, such as GermEval's, have their main tag after the word, and nested entities or notes last.
    tag = position(tag_column, names.index("upos") if names else 2 if is_numbered else width - 1, LABEL_FLAG)
    if word == tag:
        raise InputError(f"{path}: column {tag + 1} cannot be both word and tag. Change {TEXT_FLAG} or {LABEL_FLAG}.")
    for lines in chain(first, sentences):
        for number, cells in lines:
            if len(cells) != width:
                raise InputError(
                    f"{path}, line {number}: there are {len(cells)} column(s), and {width} in the first sentence. "
                    "Give each word its tag, with tabs between the columns if a word has a space."
                )
        words = [cells for _, cells in lines if not (names and _NO_WORD_OF_ITS_OWN.fullmatch(cells[0]))]
        yield lines[0][0], [cells[word] for cells in words], [cells[tag] for cells in words]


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
    return [cell.strip(" ") for cell in re.split("\t+", line)] if "\t" in line else re.split(" +", line.lstrip(" "))


def _counts_its_words(lines: list[Line]) -> bool:
    numbers = [cells[0] for _, cells in lines if not _NO_WORD_OF_ITS_OWN.fullmatch(cells[0])]
    return numbers == [str(number + 1) for number in range(len(numbers))]
