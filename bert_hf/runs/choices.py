"""What a run chose for itself. A resume repeats it, also on another device or in a release with other defaults."""

import base64
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


class Choices:
    def __init__(self, earlier: Mapping[str, Any] | None = None) -> None:
        self.values = dict(earlier or {})

    def keep[T](self, name: str, value: T) -> T:
        """`value` in a new run, and what was chosen at its start in a resumed one. It must be fit for JSON."""
        if self.values.get(name) is None:
            self.values[name] = value
        return self.values[name]

    def keep_rows(self, name: str, count: int, choose: Callable[[], np.ndarray]) -> np.ndarray:
        """The same for a choice among `count` rows, as their numbers in order. Only a new run calls `choose`."""
        if name not in self.values:
            chosen = np.zeros(count, bool)
            chosen[choose()] = True
            self.values[name] = base64.b64encode(zlib.compress(np.packbits(chosen).tobytes())).decode()
        bits = np.frombuffer(zlib.decompress(base64.b64decode(self.values[name])), np.uint8)
        return np.flatnonzero(np.unpackbits(bits, count=count))

    def of_step(self, step: str) -> dict[str, Any]:
        """The training settings of a step. Those of the run's own model, whose step has no name, are among `values`."""
        return self.values.setdefault("steps", {}).setdefault(step, {}) if step else self.values
