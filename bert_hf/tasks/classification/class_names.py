"""The classes' names as evidence. An encoder reads each like a text, and texts of a class tend to resemble its name."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import pandas

from bert_hf.errors import InputError
from bert_hf.tasks.classification.labels import REGRESSION, SINGLE_LABEL, Labels

_ANSWERS = {"yes", "no", "true", "false"}  # to a question that the encoder is not told


def given_names(items: Sequence[str] | None) -> dict[str, str]:
    """Each name of `--class_names`, with its description or an empty one."""
    names = {name.strip(): text.strip() for name, _, text in (item.partition("=") for item in items or ())}
    if "" in names or len(names) < len(items or ()):
        raise InputError("--class_names takes each class once, as NAME or NAME=DESCRIPTION.")
    return names


def names_as_rows(given: dict[str, str]) -> pandas.DataFrame:
    """With no labelled text, each class has one row: what is read for it."""
    texts = class_texts(Labels(SINGLE_LABEL, list(given)), given)
    return pandas.DataFrame(
        {"text": [text or name for text, name in zip(texts, given, strict=True)], "label": list(given)}
    )


def with_given_names(found: Labels, given: dict[str, str]) -> Labels:
    """The data's labels, and after them those that only the user has named."""
    known = set(map(found.key, found.names))
    new = [name for name in given if found.key(name) not in known]
    if given and len(new) == len(given) and found.problem_type != REGRESSION:
        raise InputError(
            f"--class_names has none of the data's labels, {found.names[:10]}. Write each as the data does, and add "
            f"what it means, as in {found.names[0]}={new[0]}."
        )
    return replace(found, names=[*found.names, *new])


def class_texts(labels: Labels, given: dict[str, str]) -> list[str]:
    """What is read for each class: its name in words, and its description. Empty where those say nothing."""
    descriptions = {labels.key(name): text for name, text in given.items()}
    # `card_arrival` and `cardArrival` are words. `0`, `B` and `LABEL_1` are codes: without digits they are alike.
    in_words = [re.sub(r"[_\s]+|(?<=[a-z])(?=[A-Z])", " ", name).strip() for name in labels.names]
    stems = [re.sub(r"[\W\d]", "", name).lower() for name in in_words]
    counts, texts = Counter(stems), []
    for name, words, stem in zip(labels.names, in_words, stems, strict=True):
        is_code = counts[stem] > 1 or stem in _ANSWERS or len(stem.encode()) < 2
        texts.append(": ".join(filter(None, ["" if is_code else words, descriptions.get(labels.key(name))])))
    return texts
