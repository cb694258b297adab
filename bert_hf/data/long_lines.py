"""A tokenizer needs over a hundred bytes for each character that it holds, so a book on one line goes in parts."""

from collections.abc import Iterable, Iterator

from tokenizers import Tokenizer

_PART_CHARACTERS = 100_000
_GROUP_CHARACTERS = 3_000_000
_CHARACTERS_A_TOKEN = 16  # three times what prose needs
_MOST_CHARACTERS_AN_END = 500_000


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


def ends_of(text: str, tokens: int, backend: Tokenizer) -> str:
    """`text` without a middle that no model reads: its first and last `tokens` tokens stay as they were."""
    size = _CHARACTERS_A_TOKEN * tokens
    while len(text) > 4 * size:
        head, tail = text[:size], text[-size:]
        tail = tail[max(0, tail.find(" ", 0, size // 2)) :]  # from the start of a word
        shortest = min(map(len, backend.encode_batch_fast([head, tail], add_special_tokens=False)))
        if shortest >= 2 * tokens or size > _MOST_CHARACTERS_AN_END:  # with room for the word that was cut
            return head + tail
        size *= 4
    return text
