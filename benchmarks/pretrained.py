"""Pretraining, judged by the classifier that it gives."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score

import bert_hf
from benchmarks import inputs, quality, time_to_loss
from benchmarks.jobs import DEVICE, Job
from bert_hf.devices import fast_dtype
from bert_hf.files.reading.files import read_lines
from bert_hf.tasks.classification.predictor import Classifier

_PROBE_RUN = {"max_steps": 350, "per_device_train_batch_size": 24, "max_eval_samples": 500}
_RECIPES = {"modern": {}, "MLM alone": {"sample_losses": False}}
_STOCK, _STOCK_RATE, _STOCK_BATCH = "stock ModernBERT", 2e-3, 48  # the best of `benchmarks rates` on a CPU
_READING = {"max_seq_length": 128, "truncation": "windows"}  # as the encoders were trained
_OUR_SHARES = (0.05, 0.1, 0.3)  # of stock's time


def _features(folder: str, texts: list[str]) -> np.ndarray:
    """What a classifier's head reads, with a total variance of 1."""
    reading = _READING | {"pooling": "last4_mean", "max_windows": 4}
    model = bert_hf.load_model(bert_hf.BertHFForSequenceClassification, folder, **reading).to(DEVICE)
    classifier = Classifier(model, bert_hf.load(folder).tokenizer)
    found = classifier.by_sample(classifier.tokenize([texts]), model.pool_packed, fast_dtype(DEVICE))
    return (found - found.mean(0)) / found.var(0).sum() ** 0.5


def _linear(features: np.ndarray, labels: np.ndarray) -> LogisticRegression:
    return LogisticRegression(C=30, max_iter=300).fit(features, labels)


def probe_reviews(data: str, flags: dict[str, Any]) -> dict[str, float]:
    """Cross-validated on 3,000 reviews of the training file."""
    folder, files = tempfile.mkdtemp(), inputs.Paths(Path(data), Path()).find("imdb/unlabelled.txt*")
    found = {"mlm_loss": quality.pretrain(files, folder, **_PROBE_RUN | flags)["eval_mlm_loss"]}
    part = quality.load(data, "scratch-imdb", seed=0)[0].take(np.arange(3000))
    features, labels, rows = _features(folder, part.texts[0]), part.labels, np.arange(3000)
    for name, folds in (("200", [rows % 15 == n for n in range(15)]), ("2,000", [rows % 3 != n for n in range(3)])):
        scores = [_linear(features[known], labels[known]).score(features[~known], labels[~known]) for known in folds]
        found[f"{name} labels"] = float(np.mean(scores))
    return found


def probe_biomedicine(data: str, flags: dict[str, Any]) -> dict[str, float]:
    """Pretrained on the training texts of ChemProt and NCBI, and scored on their development rows."""
    paths, folder = inputs.Paths(Path(data), Path()), tempfile.mkdtemp()

    def sentences(split: str) -> list[list[list[str]]]:
        text = "\n".join(read_lines(Path(paths.find(f"ncbi_disease/{split}.conll*")[0]), None))
        return [[line.split() for line in block.splitlines()] for block in text.strip().split("\n\n")]

    def word_states(tagged: list[list[list[str]]]) -> tuple[np.ndarray, list[bool]]:
        states = []
        for sentence in tagged:
            batch = encoder.tokenizer([line[0] for line in sentence], is_split_into_words=True, return_tensors="pt")
            firsts = [batch.word_to_tokens(word).start for word in range(len(sentence))]
            states.append(encoder.model.encoder(**batch.to(DEVICE)).last_hidden_state[0, firsts].cpu())
        return torch.cat(states).numpy() / 16, [line[-1] != "O" for sentence in tagged for line in sentence]

    training, development = (quality.examples(paths, f"chemprot/{split}.jsonl*") for split in ("train", "dev"))
    texts = [*training.dataset["text"], *(" ".join(line[0] for line in lines) for lines in sentences("train"))]
    encoder = bert_hf.pretrain(texts, output_dir=folder, **_PROBE_RUN | flags)
    known = len(training.dataset)
    features = _features(folder, [*training.dataset["text"], *development.dataset["text"]])
    relations = [np.array([cell[0] for cell in part.dataset["label"]]) for part in (training, development)]
    with torch.no_grad():
        tagger, (states, is_disease) = _linear(*word_states(sentences("train")[::3])), word_states(sentences("dev"))
    return {
        "mlm_loss": encoder.metrics["eval_mlm_loss"],
        "ChemProt accuracy": _linear(features[:known], relations[0]).score(features[known:], relations[1]),
        "NCBI word F1": f1_score(is_disease, tagger.predict(states)),
    }


def run_probes(paths: inputs.Paths) -> dict[str, Any]:
    """A short run, then a logistic regression on the frozen encoder. No test row is read, and nothing is timed."""
    tables = {}
    for title, probe in (("IMDB", probe_reviews), ("biomedicine", probe_biomedicine)):
        jobs = {name: Job(paths.work, name, probe, data=paths.data, flags=flags) for name, flags in _RECIPES.items()}
        tables[f"Frozen probe, {title}"] = {name: job.result() for name, job in jobs.items()}
    return tables


def run_time_to_accuracy(paths: inputs.Paths, seconds: float) -> dict[str, Any]:
    """Stock ModernBERT pretrains for `seconds`, and we for ever longer shares of that, until we are as accurate.

    Each encoder is then fine-tuned by `classify`, with its defaults, on the same 4,000 reviews.
    """
    flags = {"train_file": paths.find("imdb/unlabelled.txt*"), "model_size": "tiny"}
    inputs.pretraining_data(flags)

    def scored(name: str, pretrain: Any, /, **options: Any) -> dict[str, float]:
        folder = paths.work / name
        found = Job(paths.work, name, pretrain, flags=flags, folder=folder, **options).result()
        tuning = {"data": paths.data, "name": "scratch-imdb", "seed": 0, "model_name_or_path": folder}
        tuning["learning_rate"] = 4e-4  # the default for our own encoders, which a stock folder would not get
        tuned = Job(paths.work, f"tune {name}", quality.ours, **tuning, **_READING).result()
        return found | {"score": tuned["score"]}

    stock = {"name": _STOCK, "rate": _STOCK_RATE, "batch": _STOCK_BATCH, "seconds": seconds}
    table = {_STOCK: scored(_STOCK, time_to_loss.train_stock, **stock)}
    for share in _OUR_SHARES:
        name = f"bert-hf, {share * seconds:.0f} s"
        table[name] = scored(name, time_to_loss.train_ours, seconds=share * seconds)
        if table[name]["score"] >= table[_STOCK]["score"]:
            break
    return {"Time to accuracy, IMDB, tiny": table}
