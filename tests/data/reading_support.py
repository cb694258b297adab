"""What the tests of the reader share."""

import socket
import subprocess
import sys
from pathlib import Path

import datasets
import pytest

from bert_hf.files.reading import Source, open_table, read_corpus, read_examples

CASES = Path(__file__).parents[1] / "cases"


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Writes a file and returns its source, with the cache in a fresh folder and no network."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("a network call"))

    def write(name, content, **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return Source((str(path),), **options)

    return write


def source_of(*paths, **options):
    return Source(tuple(map(str, paths)), **options)


def labelled(source, *columns):
    return [(row["text"], *row["label"]) for row in read_examples(source, *columns).dataset]


def documents(source):
    return [tuple(row.values()) for row in read_corpus(source).dataset]


def column(source, name):
    return [cell for batch in open_table(source).batches() for cell in batch[name]]


def run_with_a_full_disk(statement, most_bytes):
    """Standard error of a process in which no file can grow past `most_bytes`. It ends as the command line does."""
    pytest.importorskip("resource")
    script = (
        "import random, resource, sys, openpyxl, pyarrow.parquet\n"
        "from bert_hf.files.reading import *\nfrom bert_hf.files.writing import write_table\n"
        f"resource.setrlimit(resource.RLIMIT_FSIZE, ({most_bytes}, {most_bytes}))\n"
        f"try: {statement}\nexcept OSError as error: sys.exit(str(error))"
    )
    return subprocess.run(
        [sys.executable, "-B", "-c", script], cwd=CASES.parents[1], capture_output=True, text=True
    ).stderr
