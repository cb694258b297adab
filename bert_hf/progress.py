"""A progress bar for long work other than training."""

import logging
from collections.abc import Iterable

from tqdm.auto import tqdm
from transformers.utils import is_in_notebook

logger = logging.getLogger(__name__)
_DELAY = 3.0  # seconds. Quicker work shows nothing


def passing_bar(description: str, unit: str, items: Iterable | None = None, total: int | None = None) -> tqdm:
    """It shows on a terminal and in a notebook, unless the log is silenced, and is removed at the end."""
    hidden = not logger.isEnabledFor(logging.INFO) or (False if is_in_notebook() else None)  # None: a terminal only
    return tqdm(items, description, total, unit=unit, delay=_DELAY, leave=False, disable=hidden)
