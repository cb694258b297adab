"""The names that people give to columns of texts and of labels."""

import re
from collections import Counter

from bert_hf.files.reading.cells import cell_text

TEXT_NAMES = frozenset(
    {"text", "sentence", "review", "content", "body", "document", "comment", "message", "tweet", "post", "utterance"}
    | {"article", "abstract", "description", "summary", "title", "headline", "question", "answer", "query", "passage"}
)
LABEL_NAMES = frozenset({"label", "class", "category", "target", "sentiment", "emotion", "intent", "topic", "tag"})
SCORE_NAMES = frozenset({"rating", "star", "score", "polarity", "stance"})  # often labels, and often not
PAIR_NAMES = (("text", "text pair"), ("premise", "hypothesis"), ("question", "sentence"))
SPLIT_SPELLINGS = {"train": ("train",), "validation": ("validation", "valid", "val", "dev"), "test": ("test",)}


def name_key(name: object) -> str:
    """Equal for names that differ only by case or by the spaces round them."""
    return cell_text(name).lower()


def name_words(name: object) -> list[str]:
    """`["review", "text", "1"]` for `reviewText_1`."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", cell_text(name)).lower())


def is_named(name: object, known: frozenset[str]) -> bool:
    """Whether a name is made of known words, singular or plural."""
    words = [word for word in name_words(name) if not word.isdigit()]
    return bool(words) and all({word, word.removesuffix("s"), word.replace("ies", "y")} & known for word in words)


def is_usual_name(name: str) -> bool:
    """Whether this reads as the heading of a column, rather than as a cell."""
    return (
        len(name) < 40 and len(name_words(name)) < 3 and is_named(name, TEXT_NAMES | LABEL_NAMES | SCORE_NAMES | {"id"})
    )


def hints_at_labels(name: str) -> bool:
    """Whether any word of a name is one for labels, as in `gold_label`."""
    return any(is_named(word, LABEL_NAMES | SCORE_NAMES) for word in name_words(name))


def is_identifier(name: str) -> bool:
    return bool({"id", "idx", "index", "unnamed", "uuid", "guid"}.intersection(name_words(name)))


def distinct_names(names: list[str]) -> list[str]:
    """Names for blank and repeated headings, as pandas gives them."""
    distinct: dict[str, str] = {}
    repeats: Counter[str] = Counter()
    for position, heading in enumerate(names):
        name = heading = heading or f"Unnamed: {position}"
        while name_key(name) in distinct:
            repeats[heading] += 1
            name = f"{heading}.{repeats[heading]}"
        distinct[name_key(name)] = name
    return list(distinct.values())
