"""What a GPU should run first: its tests, each job with its defaults, and the showcase."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import bert_hf
from benchmarks import imdb_without_test, inputs
from benchmarks.jobs import REHEARSAL, Job, peak_gigabytes

_SHOWN = ("eval_mlm_loss", "eval_accuracy", "eval_f1", "test_accuracy", "train_runtime", "train_tokens_per_second")
_TOY = {"max_minutes": 0.02, "max_train_samples": 100, "max_eval_samples": 50} if REHEARSAL else {}


def gpu_tests() -> dict[str, str]:
    where = ["-p", "tests.simulated_cuda.plugin", "-n", "2"] if REHEARSAL else ["-n", "6"]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", *where, "tests/gpu"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    print(done.stdout, done.stderr)
    summary = [line for line in done.stdout.splitlines() if line.startswith(("FAILED", "ERROR"))]
    return {"failed" if done.returncode else "result": "; ".join([*summary, *done.stdout.splitlines()[-1:]])}


def run_tests(paths: inputs.Paths) -> dict[str, Any]:
    return {"GPU tests": {"pytest -m gpu": Job(paths.work, "tests", gpu_tests).result()}}


def train(job: str, flags: dict[str, Any]) -> dict[str, float]:
    found = getattr(bert_hf, job)(**flags | _TOY, overwrite=True).metrics
    return {name: found[name] for name in _SHOWN if name in found} | {"gigabytes": peak_gigabytes()}


def _in_turn(paths: inputs.Paths, title: str, jobs: dict[str, dict[str, Any]]) -> Iterator[tuple[str, dict]]:
    """The jobs after `pretrain` start from its encoder."""
    for job, flags in jobs.items():
        flags |= {} if job == "pretrain" else {"model_name_or_path": paths.work / f"{title}-pretrain"}
        flags |= {"output_dir": paths.work / f"{title}-{job}"}
        yield f"{title}, {job}", {job: Job(paths.work, f"{title} {job}", train, job=job, flags=flags).result()}


def run_defaults(paths: inputs.Paths) -> Iterator[tuple[str, dict]]:
    """Pretraining is just long enough to be compiled."""
    jobs = {
        "pretrain": {"train_file": paths.find("imdb/unlabelled.txt*"), "max_minutes": 0.8},
        "classify": {"train_file": paths.find("imdb/train.csv*"), "max_train_samples": 4000},
        "tag": {"train_file": paths.find("wnut17/train.conll*")},
    }
    return _in_turn(paths, "Defaults", jobs)


def run_showcase(paths: inputs.Paths) -> Iterator[tuple[str, dict]]:
    """From raw text to a classifier, on no review that stands in the test file."""
    train_only, test = str(paths.work / "train_only.csv"), paths.find("imdb/test.csv*")
    imdb_without_test.main(paths.find("imdb/train.csv*")[0], test[0], train_only)
    corpus = [train_only, *paths.find("imdb/unlabelled.txt*")]
    jobs = {
        "pretrain": {"train_file": corpus, "max_seq_length": 512, "max_minutes": 3},
        "classify": {"train_file": train_only, "test_file": None if REHEARSAL else test, "num_train_epochs": 2},
    }
    return _in_turn(paths, "Showcase", jobs)
