import gc
import logging
import os
import random
import signal
import tempfile

os.environ["HF_DATASETS_CACHE"] = tempfile.mkdtemp(prefix="bert-hf-tests-")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest  # noqa: E402

from tests.support import BAD, FILLER, GOOD, pretrain_tiny, tagged_sentence  # noqa: E402


def pytest_collection_modifyitems(items):
    """A file's tests share fixtures, and so a worker. The slowest files go first, so that the workers end together."""
    items.sort(key=lambda item: item.path.stem not in ("test_simulated_cuda", "test_processes"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Trainer collects garbage in every run, which would walk through all that the libraries have imported."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def plain_logging(monkeypatch):
    """The command line gives the package's logger a handler of its own; this takes it away again."""
    monkeypatch.setattr(logging.getLogger("bert_hf"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("bert_hf"), "propagate", True)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """60 documents of two to five lines."""
    rng = random.Random(0)

    def line():
        return " ".join(rng.choices(FILLER + GOOD + BAD, k=rng.randint(1, 14))) + "."

    path = tmp_path_factory.mktemp("corpus") / "corpus.txt"
    path.write_text("\n\n".join("\n".join(line() for _ in range(rng.randint(2, 5))) for _ in range(60)), "utf-8")
    return str(path)


@pytest.fixture(scope="session")
def reviews(tmp_path_factory):
    """120 rows; one word in each gives its label away."""
    rng, rows = random.Random(1), ["text,label"]
    for index in range(120):
        words = [*rng.choices(FILLER, k=rng.randint(1, 12)), rng.choice(GOOD if index % 2 else BAD)]
        rows.append(f"{' '.join(words)},{'good' if index % 2 else 'bad'}")
    path = tmp_path_factory.mktemp("reviews") / "reviews.csv"
    path.write_text("\n".join(rows), "utf-8")
    return str(path)


@pytest.fixture(scope="session")
def tagged(tmp_path_factory):
    """200 sentences, with an entity of two words and one of a single word."""
    rng, path = random.Random(0), tmp_path_factory.mktemp("tagged") / "train.conll"
    path.write_text("\n\n".join("\n".join(map("\t".join, tagged_sentence(rng))) for _ in range(200)), "utf-8")
    return path


@pytest.fixture
def onnxruntime():
    return pytest.importorskip("onnxruntime")


@pytest.fixture(scope="session")
def encoder(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("encoder")
    pretrain_tiny(corpus, folder, max_steps=3)
    return str(folder)


@pytest.fixture
def at_batch(monkeypatch):
    """Calls `action(gradients)` before the nth batch from now. Returns the list of the batches seen."""
    from bert_hf.training.fast.gradients import Gradients

    add = Gradients.add

    def arrange(number, action=lambda _: os.kill(os.getpid(), signal.SIGTERM)):
        seen = []

        def counting(self, batch, *rest):
            seen.append(batch)
            if len(seen) == number:
                action(self)
            return add(self, batch, *rest)

        monkeypatch.setattr(Gradients, "add", counting)
        return seen

    return arrange
