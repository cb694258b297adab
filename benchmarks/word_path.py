"""What a classifier's word path adds to `predict`'s time, on the quickest of the default encoders."""

import tempfile
import time
from typing import Any

import numpy as np

from benchmarks import inputs, quality
from benchmarks.jobs import Job

# A row of `quality`, how many of its rows are learned, and how many texts a call answers: many classes, the most terms,
# and long texts.
_CASES = [("banking77", 770, 200), ("yoruba", 1500, 50), ("imdb", 300, 10)]
_PAIRS_OF_CALLS = {"many": 15, "one": 150}


def added_time(data: str, name: str, rows: int, count: int) -> dict[str, float]:
    """In per cent: the median over pairs of calls on the same texts, with the word path and without it."""
    import bert_hf

    (train, _, test), folder = quality.load(data, name, 0), tempfile.mkdtemp()
    bert_hf.classify(train.frame()[:rows], model_name_or_path=quality.ENCODER, output_dir=folder, max_steps=1)
    model = bert_hf.load(folder, use_cpu=True)  # one for both sides: two copies of the weights differ in speed
    words, found = model.model.words, {"terms": len(model.model.words.terms)}

    def seconds(word_path: Any, texts: list[str]) -> float:
        model.model.words = word_path
        start = time.perf_counter()
        model.predict(texts)
        return time.perf_counter() - start

    rng = np.random.default_rng(0)
    for size, pairs in _PAIRS_OF_CALLS.items():
        ratios = []
        for turn in range(pairs):
            texts = rng.choice(test.texts[0], count if size == "many" else 1).tolist()
            order = (-1) ** turn  # whichever comes second finds the caches warm
            first, second = (seconds(word_path, texts) for word_path in [words, None][::order])
            ratios.append((first / second) ** order)
        found[f"per_cent_for_{size}"] = 100 * (np.median(ratios) - 1)
    return found


def run(paths: inputs.Paths) -> dict[str, Any]:
    table = {}
    for name, rows, count in _CASES:
        options = {"data": paths.data, "name": name, "rows": rows, "count": count}
        table[name] = Job(paths.work, f"word path {name}", added_time, **options).result()
    return {"Time that the word path adds to predict": table}
