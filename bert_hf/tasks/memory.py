"""What a fine-tuned model keeps for a run that starts from it. The file holds no text, and is never pushed.

`seen` has a hash of each labelled text that the model, or one that it came from, has learned. A classifier also has
the `features` that its head reads for a few rows of each class, and their `labels`.
"""

from pathlib import Path
from typing import Any

import numpy as np

from bert_hf.errors import InputError
from bert_hf.files.cache import read_arrays

FILE = "memory.npz"


def read(model: str | None) -> dict[str, np.ndarray]:
    """Empty for a model from the Hub or from an earlier release."""
    path = Path(model or "", FILE).expanduser()
    if not model or not path.is_file():
        return {}
    if not (arrays := read_arrays(path)):
        raise InputError(f"{path} is damaged. Copy it again, or delete it.")
    return arrays


def write(folder: Path, **arrays: Any) -> None:
    np.savez(folder / FILE, **arrays)
