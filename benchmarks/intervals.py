"""Whether a run on few labels can be trusted: how often its 95% interval holds the test score, and its calibration."""

import tempfile
from collections.abc import Iterator

import numpy as np

import bert_hf
from benchmarks import inputs, quality
from benchmarks.jobs import Job

_ROWS = ["sst2-16", "tweet-emotion-16", "tweet-irony-16"]
_DRAWS = 20


def draws(data: str, name: str, count: int = _DRAWS) -> dict[str, float]:
    """Each draw has other labelled rows and another seed. The run itself never sees the test rows."""
    runs = []
    for seed in range(count):
        train, _, test = quality.load(data, name, seed)
        with tempfile.TemporaryDirectory() as folder:
            model = bert_hf.classify(train.frame(), model_name_or_path=quality.ENCODER, output_dir=folder, seed=seed)
            runs.append(model.metrics | model.evaluate(test.frame()))
    low, high, true, reported, error = (
        np.array([run[key] for run in runs])
        for key in (
            "eval_accuracy_low",
            "eval_accuracy_high",
            "test_accuracy",
            "eval_accuracy",
            "test_calibration_error",
        )
    )
    return {
        "draws": count,
        "held": int(((low <= true) & (true <= high)).sum()),
        "width": (high - low).mean(),
        "reported": reported.mean(),
        "score": true.mean(),
        "calibration_error": error.mean(),
    }


def run(paths: inputs.Paths) -> Iterator[tuple[str, dict]]:
    for name in _ROWS:
        yield f"Intervals, {name}", {"bert-hf": Job(paths.work, name, draws, data=paths.data, name=name).result()}
