"""The errors that the command line shows without a traceback."""


class InputError(ValueError):
    """A mistake in the user's files or flags. The message names the file, the row or the flag, and the mend."""


class RunStopped(RuntimeError):
    """Training ended before its last step. The message says why, and where the run can be taken up again."""
