"""Sentences with a tag for each word: CoNLL files, tables whose cells are lists, and texts with spans."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa

from bert_hf.errors import InputError
from bert_hf.files.reading.cache import Reader, cached_rows
from bert_hf.files.reading.cells import cell_list, cell_text
from bert_hf.files.reading.conll import Line, Sentence, conll_sentences, document_lines, is_conll, tagged_sentences
from bert_hf.files.reading.examples import Texts
from bert_hf.files.reading.files import JSON_SUFFIXES, PARQUET_SUFFIXES, TABLE_SUFFIXES, first_lines, format_suffix
from bert_hf.files.reading.names import hints_at_labels, name_key, name_words
from bert_hf.files.reading.shard import LABEL_FLAG, TEXT_FLAG, RepeatedHeader, Shard, column_batches
from bert_hf.files.reading.source import Source
from bert_hf.files.reading.spans import SpanReader, has_spans, is_unlabelled, span_columns, text_of
from bert_hf.files.reading.tables import open_shard

logger = logging.getLogger(__name__)
NO_TAG = ("-100", "-100.0")  # for a word that is read, and neither learned nor scored
_LONGEST_SENTENCE = 200
_WORD_NAMES = ("tokens", "words", "text", "sentence")
_TAG_NAMES = ("ner_tags", "tags", "labels", "label", "ner", "upos")  # of several columns, the first of these is taken


def read_tagged(source: Source, word_columns: Sequence[str] | None, tag_column: str | None) -> Texts:
    """Its `dataset` has the lists `words` and `tags`, and as `text` the words joined."""
    word_column, *others = word_columns or (None,)
    if others:
        raise InputError(f"Tagging reads one column of words: give one name to {TEXT_FLAG}.")
    options = ["tagged", word_column, tag_column]
    found = cached_rows(source, options, lambda: TaggedReader(source, word_column, tag_column))
    for note in found.pop("notes"):
        logger.warning("%s", note)
    return Texts(**found, file_names=[str(origin) for origin in source.origins()])


def looks_tagged(source: Source, label_column: str | None) -> bool:
    """For `inspect`, which is not told the task: by the first file's ending, its column of words, or its spans."""
    origin = source.origins()[0]
    if isinstance(origin, Path) and origin.is_file():
        if is_conll(origin, source.encoding):
            return True
        if format_suffix(origin) not in (".csv", *JSON_SUFFIXES, *PARQUET_SUFFIXES):
            return False
    try:
        sample = open_shard(source, origin, ()).sample
    except InputError:  # the other readers know more of the user's flags, and say what is wrong if anything is
        return False
    has_words = any(isinstance(sample[name][0], list) for name in sample.keys() & {"tokens", "words"})
    cells = sample.get(label_column, ()) if label_column else chain(*sample.values())
    return has_words and "text" not in sample or any(map(has_spans, cells))


class TaggedReader(Reader):
    schema = pa.schema(
        {"text": pa.string(), "words": pa.list_(pa.string()), "tags": pa.list_(pa.string()), "row": pa.int64()}
    )

    def __init__(self, source: Source, word_column: str | None, tag_column: str | None) -> None:
        super().__init__(replace(source, keeps_line_ends=True))
        self.word_column, self.tag_column, self._spans = word_column, tag_column, SpanReader()
        self.learnt = {"file_ends": [], "document_starts": []}

    def batches(self) -> Iterator[dict[str, list[Any]]]:
        return column_batches(self.schema.names, self._rows())

    def _rows(self) -> Iterator[tuple[Any, ...]]:
        count = 0
        for origin in self.source.origins():
            is_of_lines = isinstance(origin, Path) and origin.is_file() and self._has_a_word_a_line(origin)
            marks = document_lines(Path(str(origin)), self.source.encoding)[::-1] if is_of_lines else []
            for number, words, tags in self._of_lines(origin) if is_of_lines else self._of_a_table(origin):
                while marks and marks[-1] < number:
                    marks.pop()
                    self.learnt["document_starts"].append(count)
                words = [word.get("text") if isinstance(word, dict) else word for word in words]  # as Prodigy has them
                words, tags = list(map(cell_text, words)), list(map(cell_text, tags))
                if len(words) != len(tags):
                    raise InputError(
                        f"{origin}, row {number}: there are {len(words)} word(s) and {len(tags)} tag(s). "
                        "Give each word one tag."
                    )
                if not all(tags):
                    raise InputError(f"{origin}, row {number}: word {tags.index('') + 1} has no tag. Give it one.")
                is_tagged = any(tag not in NO_TAG for tag in tags)
                self.skipped["rows with no tag" if words else "rows with no words"] += not is_tagged
                if is_tagged:
                    count += 1
                    yield " ".join(words), words, tags, number
            self.learnt["file_ends"].append(count)
        self.learnt["notes"] = self._spans.notes()
        if not count:
            raise InputError(f"{self.source}: no row has words.")

    def _of_lines(self, origin: Any) -> Iterator[Sentence]:
        return conll_sentences(origin, self.source.encoding, self.word_column, self.tag_column)

    def _of_a_table(self, origin: Path | Source) -> Iterator[Sentence]:
        shard = open_shard(self.source, origin, [name for name in (self.word_column, self.tag_column) if name])
        may_have_spans = self.tag_column or not _has_lists_of_tags(shard)
        if may_have_spans and (columns := span_columns(shard, self.word_column, self.tag_column)):
            for number, cells in shard.accepted_rows(self.skipped, columns):
                place = f"{shard.name}, row {number}"
                if is_unlabelled(shard, cells, columns[1]):
                    self.skipped["tasks that were not labelled"] += 1
                else:
                    text = text_of(place, cells[columns[0]], self.word_column)
                    yield from self._spans.sentences(place, number, text, cells[columns[1]])
            return
        if _has_a_word_a_row(shard):
            yield from tagged_sentences(shard.name, _word_rows(shard), self.word_column, self.tag_column, shard.columns)
            return
        word = _list_column(shard, self.word_column, _WORD_NAMES, TEXT_FLAG)
        tag = _list_column(shard, self.tag_column, _TAG_NAMES, LABEL_FLAG, besides=word)
        for number, cells in shard.accepted_rows(self.skipped, (word, tag)):
            words, tags = ([] if cells[at] in (None, "") else cell_list(cells[at]) for at in (word, tag))
            if words is None or tags is None:
                raise InputError(f"{shard.name}, row {number}: the words and the tags must each be a list.")
            yield number, words, tags

    def _has_a_word_a_line(self, path: Path) -> bool:
        """A .tsv file may be either. As a table, its first row of data has a list of words."""
        if format_suffix(path) != ".tsv":
            return format_suffix(path) not in TABLE_SUFFIXES
        header, *rows = first_lines(path, self.source.encoding) or [""]
        has_header = {*_WORD_NAMES, "token", "word"} & set(header.lower().split("\t")) and hints_at_labels(header)
        return not has_header and not any(line.count("[") > 1 for line in rows[:1])


def _has_lists_of_tags(shard: Shard) -> bool:
    """Some data sets have their entities both as tags and as spans."""
    cells = [cell for name in _TAG_NAMES for cell in shard.sample.get(name, ())]
    has_words = not {"tokens", "words"}.isdisjoint(shard.columns)
    return has_words and any(map(cell_list, cells)) and not any(map(has_spans, cells))


def _has_a_word_a_row(shard: Shard) -> bool:
    """No cell is a list, and a column is named for words."""
    cells = [cell for column in shard.sample.values() for cell in column]
    names = {word.removesuffix("s") for name in shard.columns for word in name_words(name)}
    return not any(map(cell_list, cells)) and bool(names & {"word", "token"})


def _word_rows(shard: Shard) -> Iterator[list[Line]]:
    """A sentence ends where the column that numbers the sentences has a new value; without one, at an empty row."""
    at = next((place for place, name in enumerate(shard.columns) if re.match("sent", name_key(name))), None)
    sentence, count = "", 0
    lines: list[Line] = []
    for number, row in shard.rows():
        cells = list(map(cell_text, row))
        named = "" if at is None else cells[at]  # some give it at a sentence's first word alone
        if lines and (not any(cells) if at is None else named not in ("", sentence)):
            yield lines
            lines, count = [], count + 1
        if any(cells) and not isinstance(row, RepeatedHeader):
            sentence = named or sentence
            lines.append((number, [str(count) if place == at else cell for place, cell in enumerate(cells)]))
    if at is None and not count and len(lines) > _LONGEST_SENTENCE:
        raise InputError(f"{shard.name} has a word a row, and no sentence ends. Add a column `sentence_id`.")
    yield from [lines] if lines else []


def _list_column(shard: Shard, name: str | None, usual: Sequence[str], flag: str, besides: int | None = None) -> int:
    if name:
        return shard.position(name, flag)
    columns = enumerate(shard.sample.values())
    lists = [position for position, cells in columns if position != besides and any(map(cell_list, cells))]
    found = [position for position in map(shard.find, usual) if position in lists][:1] or lists
    if len(found) != 1:
        raise InputError(
            f"{shard.name} needs a column with a list of words, and one with a list of tags. Its columns are "
            f"{shard.columns}: choose with {flag}."
        )
    return int(found[0] or 0)
