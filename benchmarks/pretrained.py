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
from benchmarks.jobs import DEVICE, REHEARSAL, Job, side_by_side
from bert_hf.data.batches import Batches, layout_for
from bert_hf.devices import fast_dtype
from bert_hf.files.reading.conll import conll_sentences
from bert_hf.inference.runner import Runner
from bert_hf.tasks.classification.predictor import Classifier
from bert_hf.tasks.fine_tuning import fine_tuning_rate
from bert_hf.tasks.pretraining import defaults

_PROBE_RUN = {"max_steps": 350, "per_device_train_batch_size": 24, "max_eval_samples": 500}
_RECIPES = {"modern": {}, "MLM alone": {"sample_losses": False}}
STOCK = "stock ModernBERT"
_READING = {"max_seq_length": 128, "truncation": "windows"}  # as the encoders were trained
_OUR_SHARES = (0.05, 0.2)  # of stock's time


def _features(folder: str, texts: list[str], windows: int = 4) -> np.ndarray:
    """What a classifier's head reads, with a total variance of 1."""
    reading = _READING | {"pooling": "last4_mean", "max_windows": windows}
    model = bert_hf.load_model(bert_hf.BertHFForSequenceClassification, folder, **reading).to(DEVICE)
    classifier = Classifier(model, bert_hf.load(folder).tokenizer)
    batches = Batches(classifier.tokenize([texts]), bert_hf.PackingCollator(classifier.tokenizer), layout_for(model))
    found = Runner(model, fast_dtype(DEVICE)).by_sample(batches, model.pool_packed)
    return (found - found.mean(0)) / found.var(0).sum() ** 0.5


def _linear(features: np.ndarray, labels: np.ndarray) -> LogisticRegression:
    return LogisticRegression(alpha=1 / 30, max_iter=300).fit(features, labels)


def probe_reviews(data: str, flags: dict[str, Any]) -> dict[str, float]:
    folder, files = tempfile.mkdtemp(), inputs.Paths(Path(data), Path()).find("imdb/unlabelled.txt*")
    found = {"mlm_loss": quality.pretrain(files, folder, **_PROBE_RUN | flags)["eval_mlm_loss"]}
    return found | _probe(data, folder, 3000, 4)


def _probe(data: str, folder: str, count: int, windows: int) -> dict[str, float]:
    """A logistic regression's accuracy when it knows a fifteenth of `count` training reviews, and two thirds."""
    rows, found = np.arange(count), {}
    part = quality.load(data, "scratch-imdb", seed=0)[0].take(rows)
    features, labels = _features(folder, part.texts[0], windows), part.labels
    for folds in ([rows % 15 == n for n in range(15)], [rows % 3 != n for n in range(3)]):
        scores = [_linear(features[known], labels[known]).score(features[~known], labels[~known]) for known in folds]
        found[f"{folds[0].sum():,} labels"] = float(np.mean(scores))
    return found


def probe_biomedicine(data: str, flags: dict[str, Any]) -> dict[str, float]:
    """Pretrained on the training texts of ChemProt and NCBI, and scored on their development rows."""
    paths, folder = inputs.Paths(Path(data), Path()), tempfile.mkdtemp()

    def sentences(split: str) -> list[tuple[list[str], list[str]]]:
        file = Path(paths.find(f"ncbi_disease/{split}.conll*")[0])
        return [(words, tags) for _, words, tags in conll_sentences(file, None, None, None)]

    def word_states(tagged: list[tuple[list[str], list[str]]]) -> tuple[np.ndarray, list[bool]]:
        states = []
        for words, _ in tagged:
            batch = encoder.tokenizer(words, is_split_into_words=True, return_tensors="pt")
            firsts = [batch.word_to_tokens(word).start for word in range(len(words))]
            states.append(encoder.model.encoder(**batch.to(DEVICE)).last_hidden_state[0, firsts].cpu())
        return torch.cat(states).numpy() / 16, [tag != "O" for _, tags in tagged for tag in tags]

    training, development = (quality.examples(paths, f"chemprot/{split}.jsonl*") for split in ("train", "dev"))
    texts = [*training.dataset["text"], *(" ".join(words) for words, _ in sentences("train"))]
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


def run_time_to_accuracy(paths: inputs.Paths, flags: dict, rate: float, batch: int, seconds: float) -> dict[str, Any]:
    """Stock ModernBERT pretrains for `seconds`, and we for shares of that.

    Each encoder is then fine-tuned by `classify`, with its defaults, on the same 4,000 reviews.
    """
    inputs.pretraining_data(flags)
    stock = {"name": STOCK, "rate": rate, "batch": batch, "seconds": seconds}
    runs: dict[str, tuple[Any, dict[str, Any]]] = {STOCK: (time_to_loss.train_stock, stock)}
    for share in _OUR_SHARES:
        runs[f"bert-hf, {share * seconds:.0f} s"] = time_to_loss.train_ours, {"seconds": share * seconds}
    for name, (_, options) in runs.items():
        options |= {"flags": flags, "folder": paths.work / name}
    table = side_by_side(paths.work, runs)

    # The rate is the default for our own encoders, which a stock folder would not get.
    own = bert_hf.BertHFConfig(from_scratch=True, **defaults.shape(flags["model_size"], {}))
    tuning = _READING | {"data": paths.data, "name": "scratch-imdb", "seed": 0}
    tuning |= {"learning_rate": fine_tuning_rate(own)} | ({"max_train_samples": 50} if REHEARSAL else {})
    tuning |= {"word_path": False}  # it is the same on both sides, and would hide how the encoders differ
    calls = {f"tune {name}": (quality.ours, tuning | {"model_name_or_path": paths.work / name}) for name in runs}
    for result, tuned in zip(table.values(), side_by_side(paths.work, calls).values(), strict=True):
        result |= {"score": tuned["score"]} if "score" in tuned else tuned
    return {f"Time to accuracy, IMDB, {flags['model_size']}": table}


def run_on_full_rows(paths: inputs.Paths, seconds: float) -> dict[str, Any]:
    """The shape of the step row `full`, where our step is slowest. We get half of stock's time, and a frozen probe."""
    flags = {"train_file": paths.find("imdb/unlabelled.txt*"), "model_size": "base", "max_eval_samples": 64}
    inputs.pretraining_data(flags)
    stock = {"flags": flags, "name": STOCK, "batch": 64, "seconds": seconds}
    ours = {"flags": flags | {"training": {"per_device_train_batch_size": 64}}, "seconds": seconds / 2}
    runs = {f"{STOCK}, rate {rate}": (time_to_loss.train_stock, stock | {"rate": rate}) for rate in (5e-4, 1.5e-3)}
    table = {}
    for name, (train, options) in (runs | {"bert-hf": (time_to_loss.train_ours, ours)}).items():
        folder = paths.work / name
        table[name] = Job(paths.work, name, train, folder=folder, **options).result()
        probed = Job(paths.work, f"probe {name}", _probe, data=paths.data, folder=folder, count=750, windows=2).result()
        table[name] |= probed
    return {"Time to accuracy, IMDB, base, batch 64": table}
