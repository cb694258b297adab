"""The errors that the command line shows without a traceback, and the remarks that it shows last."""

import logging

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
