"""What a fine-tuned model keeps for a run that starts from it. The file holds no text, and is never pushed.

`seen` has a hash of each labelled text that the model, or one that it came from, has learned. A classifier also has
the `features` that its head reads for a few rows of each class, and their `labels`.
"""

from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from bert_hf.errors import InputError

FILE = "memory.npz"


def read(model: str | None) -> dict[str, np.ndarray]:
    """Empty for a model from the Hub or from an earlier release."""
    path = Path(model or "", FILE).expanduser()
    if not model or not path.is_file():
        return {}
    try:
        with np.load(path) as stored:
            return dict(stored)
    except (ValueError, EOFError, BadZipFile) as error:
        raise InputError(f"{path} is damaged ({error}). Copy it again, or delete it.") from error


def write(folder: Path, **arrays: Any) -> None:
    np.savez(folder / FILE, **arrays)
