"""Memory and time as the input grows tenfold or more, through the command line, on the CPU."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks import inputs
from bert_hf.files.reading import Source, read_corpus
from bert_hf.files.writing import write_table


def _watch(*words: object) -> dict[str, float]:
    """Peak memory that the process owns. Pages of the mapped data are left out: the system can drop them at will."""
    line = [sys.executable, "-m", "bert_hf", *map(str, words), "--use_cpu"]
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(line, env=os.environ | {"HF_DATASETS_CACHE": cache}, stdout=log, stderr=log)
        start, peak, found = time.perf_counter(), 0, {}
        while process.poll() is None:
            with suppress(IndexError, OSError):  # it has just ended
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = max(peak, int(status.split("RssAnon:")[1].split()[0]))
            if not found and b"Training with" in os.pread(log.fileno(), 1 << 20, 0):
                found = {"preparing_seconds": time.perf_counter() - start, "preparing_gigabytes": peak * 1024 / 1e9}
            time.sleep(0.05)
        if process.returncode:
            return {"failed": f"exit status {process.returncode}"}
    return found | {"total_seconds": time.perf_counter() - start, "gigabytes": peak * 1024 / 1e9}


def run(paths: inputs.Paths) -> dict[str, Any]:
    reviews = read_corpus(Source(tuple(paths.find("imdb/unlabelled.txt*")))).dataset["text"][:]
    corpus, encoder, classifier = (paths.work / name for name in ("scale.txt", "scale-encoder", "scale-classifier"))
    table = {}
    for megabytes in (60, 600):
        with corpus.open("w", encoding="utf-8") as file:
            for number in range(sys.maxsize):
                if file.tell() >= megabytes * 1e6:
                    break
                file.write(f"{number} {reviews[number % len(reviews)]}\n")
        flags = ["--model_size", "tiny", "--max_steps", 20, "--per_device_train_batch_size", 32, "--overwrite"]
        table[f"pretrain, {megabytes} MB"] = _watch("pretrain", "--train_file", corpus, "--output_dir", encoder, *flags)

    flags = ["--train_file", "bert_hf/sample/reviews.csv", "--max_steps", 1, "--overwrite"]
    _watch("classify", "--model_name_or_path", encoder, "--output_dir", classifier, *flags)
    file, model = paths.work / "scale.csv", ["--model_name_or_path", classifier, "--dtype", "bfloat16"]
    for rows in (200, 20_000):
        write_table(file, [{"review": reviews[:rows], "sentiment": ["positive", "negative"] * (rows // 2)}])
        table[f"evaluate, {rows:,} rows"] = _watch("evaluate", *model, "--test_file", file)
        table[f"predict, {rows:,} rows"] = _watch(
            "predict", *model, "--input_file", file, "--output_file", f"{file}.csv"
        )
    return {"Scale": table}
