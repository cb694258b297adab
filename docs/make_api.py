"""Writes docs/api.md from the docstrings of the package's public names.

python docs/make_api.py
"""

import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import bert_hf

PAGE = Path(__file__).with_name("api.md")
_OPENING = """# API reference

Look up a function or class of `bert_hf` here. [From Python](python.md) shows them at work. `python docs/make_api.py`
writes this page from the docstrings."""
_FIRST = ["classify", "suggest", "pretrain", "tag", "load", "TrainedModel", "TextClassifier"]
_METHODS = {"TrainedModel": ["predict", "predict_proba", "embed", "evaluate", "labels"], "MaskingCollator": ["mask"]}


def _call(name: str, function: Any) -> str:
    """Without the annotations, which each version of Python spells in its own way."""
    signature = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    call = name + str(signature.replace(parameters=parameters, return_annotation=signature.empty))
    return textwrap.fill(call, 110, subsequent_indent="    ")


def _entry(heading: str, name: str, found: Any) -> Iterator[str]:
    summary, _, details = inspect.cleandoc(found.__doc__).partition("\n\n")
    yield f"{heading} {name}\n\n{summary}"
    if block := "\n\n".join(filter(None, [_call(name, found) if inspect.isfunction(found) else "", details])):
        yield f"```text\n{block}\n```"


def page() -> str:
    parts = [_OPENING]
    for name in dict.fromkeys([*_FIRST, *bert_hf.__all__]):
        parts += _entry("##", name, found := getattr(bert_hf, name))
        for method in _METHODS.get(name, ()):
            parts += _entry("###", f"{name}.{method}", getattr(found, method))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
