"""Texts whose entities are character spans, as doccano, Label Studio and Prodigy export them, as tagged words."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise
from typing import Any

import regex

from bert_hf.errors import InputError
from bert_hf.files.reading.cells import cell_list, cell_text
from bert_hf.files.reading.conll import Sentence
from bert_hf.files.reading.shard import LABEL_FLAG, TEXT_FLAG, Shard

# These patterns also go into tokenizers, so they keep to what Python's `regex` and Oniguruma both read.
LETTER_BY_LETTER = r"\p{Han}\p{Hiragana}\p{Katakana}ー"
UNSPACED = r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
LINE_END = "[\n\r\x0b\x0c\x85\u2028\u2029]"
_MOST_EXAMPLES, _ROWS_SEARCHED = 3, 10_000


def word_pattern(alone: str) -> str:
    """A run of letters and digits, or any other character. Those of the scripts `alone` form no runs."""
    return rf"(?:(?![{alone}])[\p{{L}}\p{{N}}][\p{{M}}\p{{Cf}}]*)+|\S\p{{M}}*"


_WORD = regex.compile(word_pattern(LETTER_BY_LETTER + UNSPACED))


@dataclass(frozen=True)
class Entity:
    start: int
    end: int
    label: str
    text: str  # empty, unless the tool writes it too


@dataclass
class SpanReader:
    """`mended` has, for each kind of span that could not be taken as it is, where each one stands."""

    mended: dict[str, list[str]] = field(default_factory=dict)

    def sentences(self, place: str, number: int, text: str, cell: Any) -> Iterator[Sentence]:
        """One for each line of the text."""
        words = [match.span() for match in _WORD.finditer(text)]
        starts, ends, tags = [start for start, _ in words], [end for _, end in words], ["O"] * len(words)
        line_starts = {0, *(bisect_left(starts, match.end()) for match in regex.finditer(LINE_END, text))}
        entities = _located(place, text, list(_entities(place, cell)), set(starts), set(ends))
        for start, end, label in sorted(entities, key=lambda entity: (entity[0] - entity[1], entity)):  # longest first
            first, after = bisect_right(ends, start), bisect_left(starts, end)
            if first >= after:
                raise InputError(f"{place}: the span from {start} to {end} covers no word. Correct it.")
            named = f"{place}: {text[start:end][:60]!r}"
            if set(tags[first:after]) != {"O"}:
                self.mended.setdefault("overlap a longer one, and are left out", []).append(named)
                continue
            if starts[first] < start or ends[after - 1] > end:
                self.mended.setdefault("cut a word, and now cover it", []).append(named)
            if not line_starts.isdisjoint(range(first + 1, after)):
                self.mended.setdefault("cross a line's end, and are parted there", []).append(named)
            for word in range(first, after):
                tags[word] = f"{'B' if word == first or word in line_starts else 'I'}-{label}"
        for first, after in pairwise(sorted({*line_starts, len(words)})):
            yield number, [text[start:end] for start, end in words[first:after]], tags[first:after]

    def notes(self) -> list[str]:
        return [
            f"{len(places):,} span(s) {kind}, such as {'; '.join(places[:_MOST_EXAMPLES])}."
            for kind, places in self.mended.items()
        ]


def span_columns(shard: Shard, text_name: str | None, span_name: str | None) -> tuple[int, int] | None:
    """Where the texts and their spans are, if the table has spans."""
    named = [shard.position(span_name, LABEL_FLAG)] if span_name else range(len(shard.columns))
    # Label Studio keeps a model's guesses beside the annotations.
    named = [at for at in named if span_name or shard.columns[at] not in ("predictions", "drafts")]
    found = {at for _, cells in islice(shard.rows(), _ROWS_SEARCHED) for at in named if has_spans(cells[at])}
    if not found:
        return None
    if len(found) > 1:
        raise InputError(f"{shard.name} has spans in {[shard.columns[at] for at in found]}. Choose with {LABEL_FLAG}.")
    if "data" in shard.columns and "annotations" in shard.columns:  # `text_of` looks inside
        return shard.columns.index("data"), found.pop()
    usual = next((name for name in ("text", "data", "sentence", "content") if shard.find(name) is not None), "text")
    return shard.position(text_name or usual, TEXT_FLAG), found.pop()


def text_of(place: str, cell: Any, name: str | None) -> str:
    """As it was written, since the offsets count its characters. Label Studio's full export has it in a dict."""
    if isinstance(cell, dict):
        if (name := name or "text") not in cell:
            raise InputError(f"{place}: `data` has {list(cell)}. Name the text with {TEXT_FLAG}.")
        cell = cell[name]
    return cell if isinstance(cell, str) else cell_text(cell)


def is_unlabelled(shard: Shard, cells: Any, at: int) -> bool:
    """Label Studio also exports the tasks that nobody has done, or that were skipped."""
    if shard.columns[at] == "annotations" and "data" in shard.columns:
        return all(annotation.get("was_cancelled") for annotation in cells[at] or ())
    return "annotation_id" in shard.columns and not cell_text(cells[shard.columns.index("annotation_id")])


def _items(cell: Any) -> list[Any]:
    if isinstance(cell, dict):  # spaCy's {"entities": [...]}
        return cell.get("entities") or []
    items = cell_list(cell) or []
    if items and isinstance(items[0], dict) and "result" in items[0]:  # of several annotations, the latest counts
        results: list = next((item["result"] for item in reversed(items) if not item.get("was_cancelled")), [])
        return [result["value"] for result in results if "start" in result.get("value", ())]
    return items


def has_spans(cell: Any) -> bool:
    first = next(iter(_items(cell)), None)
    if isinstance(first, dict):
        return bool({"start", "start_offset"} & first.keys() and {"label", "labels"} & first.keys())
    return isinstance(first, list | tuple) and [str(part).isdigit() for part in first] == [True, True, False]


def _entities(place: str, cell: Any) -> Iterator[Entity]:
    if isinstance(cell, str) and cell.strip() and cell_list(cell) is None:
        raise InputError(f'{place}: the spans must be a list, such as [[0, 3, "PER"]].')
    for item in _items(cell):
        try:
            span: Any = item if isinstance(item, dict) else dict(zip(("start", "end", "label"), item, strict=True))
            start, end = (int(span.get(name, span.get(f"{name}_offset"))) for name in ("start", "end"))
            labels = [cell_text(label) for label in span.get("labels") or [span["label"]]]
            if not all(labels):
                raise ValueError
        except (TypeError, ValueError, KeyError):
            raise InputError(f"{place}: {str(item)[:80]} is no span. Each needs a start, an end and a label.") from None
        yield from (Entity(start, end, label, str(span.get("text") or "")) for label in labels)


def _located(
    place: str, text: str, entities: list[Entity], starts: set[int], ends: set[int]
) -> set[tuple[int, int, str]]:
    """Tools that run in a browser may count an emoji as two characters. They did, if only then all spans fit."""

    def has_its_text(entity: Entity) -> bool:
        found, wanted = (part.replace("\\n", " ").split() for part in (text[entity.start : entity.end], entity.text))
        return found == wanted  # Label Studio spells a line's end as \n

    def fits(entity: Entity) -> bool:
        return has_its_text(entity) if entity.text else entity.start in starts and entity.end in ends

    def in_characters(offset: int) -> int:
        return len(text.encode("utf-16-le")[: 2 * offset].decode("utf-16-le", "ignore"))

    utf16_length = len(text.encode("utf-16-le")) // 2
    if not all(map(fits, entities)) and all(0 <= one.start < one.end <= utf16_length for one in entities):
        recounted = [replace(one, start=in_characters(one.start), end=in_characters(one.end)) for one in entities]
        entities = recounted if all(map(fits, recounted)) else entities
    for entity in entities:
        if not 0 <= entity.start < entity.end <= len(text):
            raise _misplaced(place, entity, f"is not within the text's {len(text)} characters")
        if entity.text and not has_its_text(entity):
            raise _misplaced(place, entity, f"should be {entity.text!r}, and is {text[entity.start : entity.end]!r}")
    return {(entity.start, entity.end, entity.label) for entity in entities}


def _misplaced(place: str, entity: Entity, fault: str) -> InputError:
    return InputError(
        f"{place}: the span from {entity.start} to {entity.end} {fault}. Export the file again, and edit no text in it."
    )
