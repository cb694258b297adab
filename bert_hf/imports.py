"""Importing torch and transformers, which is most of a short job."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collecting() -> Iterator[None]:
    """Those imports make a million objects that last. Searching them for garbage again and again takes a second."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # what the caller has frozen must stay so
            gc.freeze()
            gc.unfreeze()  # they now count as old, and are seldom searched
        if was_enabled:
            gc.enable()
