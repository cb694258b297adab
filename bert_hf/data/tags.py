"""Tags as people write them: plain ones, or entities in BIO, IOB1, BIOES or BILOU. A model learns entities in BIO."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from bert_hf.errors import InputError
from bert_hf.files.reading import TaggedTexts

OUTSIDE = "O"
Span = tuple[str, int, int]  # a type, its first word, and the word after its last
_OF_AN_ENTITY = re.compile(r"([BIESLU])(?:[-_](.+))?")
_NO_TYPE = "entity"  # for a bare B or I


@cache
def _parts(tag: str) -> tuple[str, str]:
    """("B", "PER") for B-PER; ("", "") for O, and for a plain tag."""
    match = _OF_AN_ENTITY.fullmatch(tag)
    return (match[1], match[2] or _NO_TYPE) if match else ("", "")


def entities(tags: Sequence[str]) -> list[Span]:
    """In any of the schemes. As in CoNLL's own scorer, an I that follows no like tag starts an entity."""
    found: list[Span] = []
    open_type = None
    for place, (role, kind) in enumerate(map(_parts, tags)):
        if role in ("I", "E", "L") and kind == open_type:
            found[-1] = kind, found[-1][1], place + 1
        elif role:
            found.append((kind, place, place + 1))
        open_type = kind if role in ("B", "I") else None
    return found


def as_bio(tags: Sequence[str]) -> list[str]:
    spelled = [OUTSIDE] * len(tags)
    for kind, start, end in entities(tags):
        spelled[start:end] = [f"B-{kind}", *[f"I-{kind}"] * (end - start - 1)]
    return spelled


def _are_entity_tags(names: set[str]) -> bool:
    """Single letters may be parts of speech, so a bare B or I counts only where there is nothing else."""
    return any(re.match("[BISU][-_].", name) for name in names) or OUTSIDE in names and names <= set("BIOESLU")


@dataclass
class Tags:
    """What a tagger predicts. `names[i]` is the name of output i."""

    names: list[str]

    def __post_init__(self) -> None:
        self.mark_entities = _are_entity_tags(set(self.names))

    @classmethod
    def fit(cls, texts: TaggedTexts, written: list[list[str]]) -> "Tags":
        """`written` has the tags of each of the `texts`."""
        names = {tag for tags in written for tag in tags}
        if len(names) < 2:
            raise InputError(f"{texts.place(0)}: every word has the tag {names.pop()!r}. Check --label_column_name.")
        if not _are_entity_tags(names):
            return cls(sorted(names))
        kinds = sorted({_parts(name)[1] for name in names} - {""})
        return cls([OUTSIDE, *(f"{role}-{kind}" for kind in kinds for role in "BI")])

    def checked(self, texts: TaggedTexts, written: list[list[str]]) -> list[list[str]]:
        """The tags as a model learns them. Held-out data may have tags that it lacks: it gets those wrong."""
        names = {tag for tags in written for tag in tags}
        if not self.mark_entities:
            if names.isdisjoint(self.names):
                raise InputError(f"{texts.place(0)}: the model knows none of these tags, only {self.names[:30]}.")
            return written
        if odd := {name for name in names if name != OUTSIDE and not _parts(name)[0]}:
            index, tag = next((index, tag) for index, tags in enumerate(written) for tag in tags if tag in odd)
            raise InputError(
                f"{texts.place(index)}: the tag {tag!r} is neither O nor an entity's, such as B-PER or I-PER. "
                "Correct it, or choose another column with --label_column_name."
            )
        return list(map(as_bio, written))

    def numbers(self, tags: list[list[str]]) -> np.ndarray:
        """One for each word, flat. An unknown tag counts as the first, which for entities is O."""
        known = {name: number for number, name in enumerate(self.names)}
        return np.array([known.get(tag, 0) for sentence in tags for tag in sentence], np.int64)

    def within_a_word(self) -> np.ndarray:
        """For each tag's number, that of the word's later tokens: I-PER for B-PER."""
        later = (f"I{name[1:]}" if self.mark_entities and name.startswith("B") else name for name in self.names)
        return self.numbers([list(later)])

    def spans(self, tags: Sequence[str]) -> list[Span]:
        """The entities; or with plain tags, each word."""
        return entities(tags) if self.mark_entities else [(tag, place, place + 1) for place, tag in enumerate(tags)]


def written_tags(texts: TaggedTexts, tag_names: Sequence[str] | None) -> list[list[str]]:
    """Each sentence's tags. Numbers stand for `tag_names`, since they do not show where an entity begins."""
    written = texts.dataset.data.column("tags").to_pylist()
    if not all(tag.isdecimal() for tags in written for tag in tags):
        return written
    for index, tags in enumerate(written):
        if (highest := max(map(int, tags))) >= len(tag_names or ()):
            raise InputError(
                f"{texts.place(index)}: the tags are numbers, and {highest} has no name. Name them in their order, "
                "as in --tag_names O B-PER I-PER."
            )
    assert tag_names is not None
    return [[tag_names[int(tag)] for tag in tags] for tags in written]
