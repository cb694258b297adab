"""Small students of DistilBERT classifiers: their accuracy and their speed, beside the teacher's in ONNX Runtime."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import bert_hf
from benchmarks import inputs, quality, serving
from benchmarks.jobs import Job
from bert_hf.arguments import ExportArguments
from bert_hf.commands.export import export
from bert_hf.files.reading import Source, read_corpus

_TRAINING_FILES = {"SST-2": "sst2/train.tsv*", "Banking77": "banking77/train.csv*"}
_REVIEWS = 40_000
# With [CLS] pooling, the last layer is computed for one token. Its frozen state says too little to fit a head on.
_OF_TWO_LAYERS = {"keep_layers": 2, "pooling": "cls", "fit_head": False}
_OF_ALL = {"learning_rate": 5e-4, "per_device_train_batch_size": 64, "validation_split_percentage": 2}
STUDENTS: dict[str, dict[str, dict[str, Any]]] = {
    "SST-2": {
        "2 layers, 40,000 sentences": _OF_TWO_LAYERS | {"num_train_epochs": 2, "sentences": 40_000},
        "2 layers, 80,000 sentences": _OF_TWO_LAYERS | {"num_train_epochs": 3, "sentences": 80_000},
    },
    "Banking77": {
        "1 layer": {"keep_layers": 1, "num_train_epochs": 6},
        "2 layers": _OF_TWO_LAYERS | {"num_train_epochs": 8},
    },
}


def review_sentences(paths: inputs.Paths, count: int) -> Path:
    """Sentences of IMDB's unlabelled reviews, about as long as SST-2's."""
    path = paths.work / f"sentences-{count}.txt"
    if not path.exists():
        reviews = read_corpus(Source(tuple(paths.find("imdb/unlabelled.txt*")))).dataset["text"][:_REVIEWS]
        sentences = [part.strip() for review in reviews for part in re.split(r"<br />|(?<=[.!?]) ", review)]
        sentences = [sentence for sentence in sentences if 4 <= len(sentence.split()) <= 30]
        path.write_text("\n".join(sentences[:: len(sentences) // count][:count]), encoding="utf-8")
    return path


def classify(files: list[str], **flags: Any) -> dict[str, float]:
    return bert_hf.classify(files, **flags).metrics


def trained(paths: inputs.Paths, task: str, name: str, **flags: Any) -> Path:
    """The model's folder. A run that has finished there is not repeated."""
    folder, files = paths.work / re.sub(r"\W+", "-", f"{task} {name}"), paths.find(_TRAINING_FILES[task])
    if not (folder / "all_results.json").exists():
        Job(paths.work, f"train {folder.name}", classify, files=files, output_dir=folder, **flags).result()
    return folder


def teacher_of(paths: inputs.Paths, task: str) -> str:
    """A stock classifier. For Banking77 it is trained here, on all the training rows."""
    if task == "SST-2":
        return serving.MODEL
    flags = {"model_name_or_path": "distilbert/distilbert-base-uncased", "pooling": "stock", "learning_rate": 1e-4}
    ours, stock = trained(paths, task, "teacher", validation_split_percentage=0, **flags), paths.work / "stock-teacher"
    if not stock.exists():
        export(ExportArguments(model_name_or_path=str(ours), output_dir=str(stock)))
    return str(stock)


def student_of(paths: inputs.Paths, task: str, name: str) -> Path:
    flags = {"model_name_or_path": quality.ENCODER} | _OF_ALL | STUDENTS[task][name]
    if count := flags.pop("sentences", 0):
        flags["unlabelled_file"] = review_sentences(paths, count)
    return trained(paths, task, name, teacher=teacher_of(paths, task), **flags)


def run(paths: inputs.Paths) -> Iterator[tuple[str, dict]]:
    for task, students in STUDENTS.items():
        graphs = serving.stock_onnx(paths, teacher_of(paths, task))
        contenders = {"teacher, ONNX Runtime, int8": ("onnx", graphs, {"file": "int8.onnx"})}
        for name in students:
            student = student_of(paths, task, name)
            contenders[name] = "ours", student, {"dtype": "int8"}
            contenders[f"{name}, exported"] = "ours", serving.our_onnx(paths, student), {}
        yield f"Students, {task}", serving.compare(paths, task, contenders)
