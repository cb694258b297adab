"""Tags as people write them: plain ones, or entities in any usual scheme. A model learns entities in BIO."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from bert_hf.errors import InputError
from bert_hf.files.reading import Texts
from bert_hf.files.reading.tagged import NO_TAG
from bert_hf.model.word_tags import best_sequences

OUTSIDE = "O"
Span = tuple[str, int, int]  # a type, its first word, and the word after its last
_OF_AN_ENTITY = re.compile(r"([BIESLU])(?:[-_](.+))?")
_FORMS = [
    re.compile(form, re.IGNORECASE)
    for form in ("(?P<role>[BIMESLU])[-_](?P<type>.+)", "(?P<type>.+)[-_](?P<role>[BIMESLU])")
]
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


def _respelled(written: list[list[str]], known: Sequence[str] = ()) -> list[list[str]]:
    """With each entity's tag as in B-PER, from b-per, PER-B, M-PER or a bare PER. `known` are a model's tags."""
    counts = Counter(tag for tags in written for tag in tags)
    names = [name for name in counts if name.upper() != OUTSIDE]
    forms = ({name: form.fullmatch(name) for name in names} for form in _FORMS)
    matches = max(forms, key=lambda found: sum(map(bool, found.values())))
    parts = {name: (match["role"], match["type"]) for name, match in matches.items() if match}
    # Where most words are O, the others are entities. Among parts of speech, O is one of many.
    if not parts and 2 * sum(counts[name] for name in names) < counts.total() and not set(names) <= set("BIESLU"):
        parts = {name: ("I", name) for name in names}
    spelling = {kind.casefold(): kind for _, kind in map(_parts, known)}
    new = dict.fromkeys(counts.keys() - names, OUTSIDE) if parts else {}
    for name in sorted(parts, key=lambda name: (-counts[name], parts[name][1])):
        role, kind = parts[name]
        kind = spelling.setdefault(kind.casefold(), kind.upper() if role.islower() else kind)
        new[name] = f"{role.upper().replace('M', 'I')}-{kind}"
    return [[new.get(tag, tag) for tag in tags] for tags in written]


def _are_entity_tags(names: set[str]) -> bool:
    """Single letters may be parts of speech, so a bare B or I counts only where there is nothing else."""
    return any(re.match("[BISU][-_].", name) for name in names) or OUTSIDE in names and names <= set("BIOESLU")


@dataclass
class Tags:
    """What a tagger predicts. `names[i]` is the name of output i."""

    names: list[str]
    strict_bio: bool = False  # an I is given only after a B or an I of its type

    def __post_init__(self) -> None:
        self.mark_entities = _are_entity_tags(set(self.names))

    @classmethod
    def fit(cls, texts: Texts, written: list[list[str]]) -> "Tags":
        """`written` has the tags of each of the `texts`."""
        names, respelled = ({tag for tags in rows for tag in tags} for rows in (written, _respelled(written)))
        if len(names) < 2:
            raise InputError(f"{texts.place(0)}: every word has the tag {names.pop()!r}. Check --label_column_name.")
        # A few parts of speech, such as NN-S, only look like entities.
        if not _are_entity_tags(names) and not (OUTSIDE in respelled and _are_entity_tags(respelled)):
            return cls(sorted(names))
        kinds = sorted({_parts(name)[1] for name in respelled} - {""})
        return cls([OUTSIDE, *(f"{role}-{kind}" for kind in kinds for role in "BI")])

    def checked(self, texts: Texts, written: list[list[str]]) -> list[list[str]]:
        """The tags as a model learns them. Held-out data may have tags that it lacks: it gets those wrong."""
        written = _respelled(written, self.names) if self.mark_entities else written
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

    def likeliest(self, scores: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Each word's tag number, from its logits, [words, tags]. `counts` has the number of words in each text."""
        if not (self.strict_bio and self.mark_entities):
            return scores.argmax(1)
        ends = counts.cumsum()  # a boundary is put at each
        flat, is_boundary = np.insert(scores, ends, 0, 0), np.insert(np.zeros(len(scores), bool), ends, True)
        best = best_sequences(torch.from_numpy(flat), torch.from_numpy(is_boundary), self.names)
        return best.numpy()[~is_boundary].argmax(1)

    def spans(self, tags: Sequence[str]) -> list[Span]:
        """The entities; or with plain tags, each word."""
        return entities(tags) if self.mark_entities else [(tag, place, place + 1) for place, tag in enumerate(tags)]


def written_tags(texts: Texts, tag_names: Sequence[str] | None) -> list[list[str]]:
    """The tags of the words that have one. Numbers need `tag_names`: they do not show where an entity begins."""
    written = [[tag for tag in tags if tag not in NO_TAG] for tags in texts.dataset.data.column("tags").to_pylist()]
    if not all(re.fullmatch(r"\d+(\.0*)?", tag) for tags in written for tag in tags):
        return written
    written = [[int(float(tag)) for tag in tags] for tags in written]
    for index, tags in enumerate(written):
        if (highest := max(tags)) >= len(tag_names or ()):
            raise InputError(
                f"{texts.place(index)}: the tags are numbers, and {highest} has no name. Name them in their order, "
                "as in --tag_names O B-PER I-PER."
            )
    assert tag_names is not None
    return [[tag_names[tag] for tag in tags] for tags in written]
