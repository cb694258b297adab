"""A tokenizer needs over a hundred bytes for each character that it holds, so a book on one line goes in parts."""

from collections.abc import Iterable, Iterator

_PART_CHARACTERS = 100_000
_GROUP_CHARACTERS = 3_000_000


def parts_of(text: str) -> Iterator[str]:
    """Cut before a space where there is one, which leaves the tokens as they would have been."""
    start = 0
    while len(text) - start > _PART_CHARACTERS:
        space = text.rfind(" ", start + 1, start + _PART_CHARACTERS)
        end = space if space > 0 else start + _PART_CHARACTERS
        yield text[start:end]
        start = end
    yield text[start:]


def in_groups(texts: Iterable[str]) -> Iterator[tuple[list[int], list[str]]]:
    """The texts' parts, a few million characters at a time, each with the index of its text."""
    indices: list[int] = []
    parts: list[str] = []
    size = 0
    for index, text in enumerate(texts):
        for part in parts_of(text):
            if size > _GROUP_CHARACTERS:
                yield indices, parts
                indices, parts, size = [], [], 0
            indices.append(index)
            parts.append(part)
            size += len(part)
    yield indices, parts
