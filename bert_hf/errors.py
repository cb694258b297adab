"""What the user is told: errors that are shown without a traceback, remarks that are shown last, and figures."""

import logging
from typing import Any

closing_logger = logging.getLogger("bert_hf.closing")


class InputError(ValueError):
    """A mistake in the user's files or flags. The message names the file, the row or the flag, and the mend."""


class RunStopped(RuntimeError):
    """Training ended before its last step. The message says why, and where the run can be taken up again."""


class WriteError(OSError):
    """A file could not be written. The message names it, and the cause."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def describe(values: dict[str, Any]) -> str:
    """Named figures on one line of a log."""

    def shown(value: Any) -> str:
        if not isinstance(value, float):
            return str(value)
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"

    return "  ".join(f"{name} {shown(value)}" for name, value in values.items())
