"""The way to the model, on the CPU: preparing text, building batches, and how soon the quick commands answer."""

import subprocess
import sys
import time
from itertools import islice
from typing import Any

from benchmarks import inputs
from bert_hf.data.batches import Batches, StepSampler
from bert_hf.data.tokenizer import text_backend
from bert_hf.files.reading import Source, read_corpus
from bert_hf.tasks.pretraining.segments import Segments


def _seconds(work: Any) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _collator(flags: dict[str, Any], batch: int) -> dict[str, float]:
    _, data = inputs.pretraining_data(flags)
    packed = Batches(data.training, data.collator, "gpu")
    requests, tokens = list(islice(StepSampler(samples=len(packed), global_batch=batch), 300)), []
    seconds = _seconds(lambda: tokens.extend(packed.__getitems__(request)["lengths"].sum() for request in requests))
    return {"tokens_per_second": float(sum(tokens) / seconds)}


def run(paths: inputs.Paths) -> dict[str, Any]:
    cornell = {"recipe": "cornell", "train_file": paths.find("cornell")}
    reviews = {"train_file": paths.find("imdb/unlabelled.txt*"), "model_size": "tiny"}
    collator = {f"Cornell, batch {batch}": _collator(cornell, batch) for batch in (32, 512)}
    collator["reviews, batch 128"] = _collator(reviews, 128)

    backend = text_backend(inputs.pretraining_data(reviews)[0])
    corpus = read_corpus(Source(tuple(reviews["train_file"]))).dataset
    texts = corpus["text"][:]
    batches = [texts[start : start + 2000] for start in range(0, len(texts), 2000)]
    preparing = {
        "bert-hf": {"seconds": _seconds(lambda: Segments(corpus, str(time.time()), backend, 126, False))},
        "encode_batch": {"seconds": _seconds(lambda: [len(backend.encode_batch(batch)) for batch in batches])},
    }

    def command(*words: str) -> dict[str, float]:
        line = [sys.executable, "-m", "bert_hf", *words]
        return {
            "seconds": min(_seconds(lambda: subprocess.run(line, check=True, capture_output=True)) for _ in range(3))
        }

    quick = {
        "pretrain --help": command("pretrain", "--help"),
        "inspect, 300 rows": command("inspect", "--train_file", "bert_hf/sample/reviews.csv"),
    }
    return {"Building batches, one core": collator, "Tokenizing the unlabelled reviews": preparing, "Commands": quick}
