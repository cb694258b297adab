"""Every command and Python function from start to exit, on a small and a large input, with empty caches."""

import json
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accelerate.utils import patch_environment

from benchmarks import inputs
from bert_hf.files.reading.files import read_lines

# Training is cut short, since the other parts time its steps. What is left is all that surrounds them.
_COMMANDS = {
    "inspect": "inspect --train_file {table}",
    "pretrain": "pretrain --train_file {corpus} --output_dir out --max_steps 20 --per_device_train_batch_size 32",
    "classify": "classify --model_name_or_path out --train_file {table} --output_dir classifier --max_steps 20",
    "tag": "tag --model_name_or_path out --train_file {tagged} --output_dir tagger --max_steps 20",
    "predict": "predict --model_name_or_path classifier --input_file {table} --output_file answers.csv",
    "predict, tagger": "predict --model_name_or_path tagger --input_file {table} --output_file entities.csv",
    "evaluate": "evaluate --model_name_or_path classifier --test_file {table}",
}
_OF_NO_INPUT = {
    "export, stock": "export --model_name_or_path out --format transformers --output_dir stock",
    "export, ONNX": "export --model_name_or_path classifier --format onnx --output_dir onnx",
    "demo": "demo",
    "--help": "--help",
}
_FRAME = "import bert_hf, pandas; frame = pandas.read_csv({table!r}, sep='\\t', quoting=3); "
_FUNCTIONS = {
    "bert_hf.pretrain": "import bert_hf; texts = open({corpus!r}, encoding='utf-8').read().splitlines(); "
    "bert_hf.pretrain(texts, output_dir='a', max_steps=20, per_device_train_batch_size=32)",
    "bert_hf.classify": _FRAME + "bert_hf.classify(frame, model_name_or_path='out', output_dir='b', max_steps=20)",
    "bert_hf.tag": "import bert_hf; bert_hf.tag({tagged!r}, model_name_or_path='out', output_dir='c', max_steps=20)",
    "load, predict": _FRAME + "bert_hf.load('classifier').predict(frame['sentence'].tolist())",
    "load, evaluate": _FRAME + "bert_hf.load('classifier').evaluate(frame)",
    "pipeline": _FRAME + "from transformers import pipeline; texts = sorted(frame['sentence'], key=len); "
    "pipeline('text-classification', 'classifier')(texts, batch_size=64)",
}


def _files(paths: inputs.Paths, folder: Path, counts: tuple[int | None, ...]) -> dict[str, str]:
    """The first lines of Italian novels, SST-2 and NCBI's sentences."""
    patterns = {"corpus.txt": "italian/*", "table.tsv": "sst2/train.tsv*", "tagged.conll": "ncbi_disease/train.conll*"}
    for (name, pattern), count in zip(patterns.items(), counts, strict=True):
        lines = [line for file in paths.find(pattern) for line in read_lines(Path(file), None)]
        (folder / name).write_text("\n".join(lines[:count]), encoding="utf-8")
    return {Path(name).stem: name for name in patterns}


def _timed(words: list[str], folder: Path) -> dict[str, Any]:
    before, start = set(folder.glob("*/all_results.json")), time.perf_counter()
    with tempfile.TemporaryDirectory() as cache, patch_environment(HF_DATASETS_CACHE=cache):
        done = subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        return {"failed": done.stderr.strip().splitlines()[-1]}
    found = {"process_seconds": time.perf_counter() - start}
    for results in set(folder.glob("*/all_results.json")) - before:
        found["training_seconds"] = json.loads(results.read_text())["train_runtime"]
    return found


def run(paths: inputs.Paths) -> Iterator[tuple[str, dict]]:
    for size, counts in (("small", (400, 500, 2000)), ("large", (None, 20_000, None))):
        folder = Path(tempfile.mkdtemp(dir=paths.work))
        files, commands = _files(paths, folder, counts), _COMMANDS | (_OF_NO_INPUT if size == "small" else {})
        calls = {name: ["-m", "bert_hf", *shlex.split(line.format(**files))] for name, line in commands.items()}
        calls |= {name: ["-c", code.format(**files)] for name, code in _FUNCTIONS.items()}
        if size == "small":
            calls["importing Trainer"] = ["-c", "from transformers import Trainer"]
        yield f"Whole commands, {size} input", {name: _timed(words, folder) for name, words in calls.items()}
