"""Messages are written for the command line. A Python caller gets them with keywords in place of flags."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from bert_hf.errors import InputError, RunStopped

_WORDS = (
    "mlm|none|wordpiece|regression|folder|file|onnx|stock|int8"  # values that messages name, and that read like prose
)
_FLAG = re.compile(
    rf"(?<![^\s(])--([a-z][a-z0-9_]+)(?: (true|false|-?\d+(?:\.\d+)?|{_WORDS}|[\w-]+[/_][\w/-]+)(?![\w-]))?"
)
_WORDING = {
    "`bert-hf pretrain`": "`bert_hf.pretrain`",
    "`bert-hf classify`": "`bert_hf.classify`",
    "`bert-hf tag`": "`bert_hf.tag`",
    "--tag_names O B-PER I-PER": 'tag_names=["O", "B-PER", "I-PER"]',
    "the same command": "the same call",
    "The same command": "The same call",
    "--column_names text label": 'column_names=["text", "label"]',
    " See --help_all.": "",
}
_wording_is_chosen: ContextVar[bool] = ContextVar("wording_is_chosen", default=False)


def with_keywords(message: str) -> str:
    """`Pass --problem_type regression` becomes `Pass problem_type="regression"`."""

    def keyword(match: re.Match) -> str:
        name, value = match.groups()
        if value is None:
            return "overwrite=True" if name == "overwrite" else name
        if value in ("true", "false"):
            return f"{name}={value.title()}"
        return f"{name}={value}" if value.lstrip("-")[0].isdigit() else f'{name}="{value}"'

    for for_the_shell, for_python in _WORDING.items():
        message = message.replace(for_the_shell, for_python)
    # A whole command line that is given for copying stays as it is.
    return "\n".join(line if "bert-hf push --" in line else _FLAG.sub(keyword, line) for line in message.split("\n"))


@contextmanager
def errors_naming(keywords: bool) -> Iterator[None]:
    """Whether errors from the block name keywords or flags. Where blocks are nested, the outermost decides."""
    decides = not _wording_is_chosen.get()
    token = _wording_is_chosen.set(True)
    try:
        yield
    except (InputError, RunStopped) as error:
        if keywords and decides:
            error.args = (with_keywords(str(error)),)
        raise
    finally:
        _wording_is_chosen.reset(token)
