"""Our default classifier beside what a user would try instead, on the same rows and encoder: score and time."""

import json
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pandas as pd
import torch
import transformers
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.multiclass import OneVsRestClassifier

from benchmarks import inputs
from benchmarks.jobs import DEVICE, ON_GPU, REHEARSAL, Job, keep_freed_memory
from bert_hf.devices import autocast, fast_dtype
from bert_hf.files.reading import Examples, Source, read_examples
from bert_hf.tasks.classification.baseline import WordCountModel
from bert_hf.tasks.classification.calibration import best_cut
from bert_hf.tasks.classification.labels import MULTI_LABEL, SINGLE_LABEL, Labels

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_VALIDATION_ROWS = 1000
_STOCK_RATES = (7e-5, 2e-4)
_DTYPE = fast_dtype(DEVICE)  # the peers train in the precision that bert-hf takes by default


@dataclass
class Row:
    train: str
    test: str
    per_class: int | None = None
    rows: int | None = None
    seeds: int = 1
    most_test_rows: int | None = None
    setfit_steps: int = 250  # of 16 pairs. Its own default, every pair of rows, would take days
    unlabelled: str | None = None  # by default the training file, whose other texts then serve without their labels
    # With a corpus, the encoder is pretrained on it for that many minutes, and TF-IDF is the only peer.
    corpus: tuple[str, ...] = ()
    minutes: float = 0


ROWS = {
    "banking77": Row("banking77/train.csv*", "banking77/test.csv*", per_class=10, seeds=3, setfit_steps=500),
    "sst2": Row("sst2/train.tsv*", "sst2/dev.tsv*", per_class=64, seeds=3, setfit_steps=500),
    "goemotions": Row("goemotions/train.jsonl*", "goemotions/dev.jsonl*", rows=2000),
    "chemprot": Row("chemprot/train.jsonl*", "chemprot/test.jsonl*"),
    "mrpc": Row("mrpc/train.tsv*", "mrpc/dev.tsv*"),
    "imdb": Row("imdb/train.csv*", "imdb/test.csv*", rows=2000, most_test_rows=3000, setfit_steps=125),
}
USUAL_ROWS = list(ROWS)
_IMDB = replace(ROWS["imdb"], unlabelled="imdb/unlabelled.txt*", corpus=("imdb/unlabelled.txt*",), minutes=6)
_HAUSA = Row("hausa/train.tsv*", "hausa/test.tsv*", corpus=("hausa/news.txt*", "hausa/train.tsv*"), minutes=5)
ROWS |= {
    "scratch-imdb": replace(_IMDB, rows=4000),
    "scratch-imdb-200": replace(_IMDB, rows=200),
    "scratch-hausa": replace(_HAUSA, rows=1500),
    "sst2-16": replace(ROWS["sst2"], per_class=16),
    "tweet-emotion-16": Row("tweet_emotion/train.csv*", "tweet_emotion/test.csv*", per_class=16),
    "tweet-irony-16": Row("tweet_irony/train.csv*", "tweet_irony/test.csv*", per_class=16),
}


@dataclass
class Part:
    texts: list[list[str]]  # one column, or two for pairs
    labels: np.ndarray

    def take(self, rows: np.ndarray) -> "Part":
        return Part([[column[row] for row in rows] for column in self.texts], self.labels[rows])

    def frame(self) -> pd.DataFrame:
        labels = self.labels if self.labels.ndim == 1 else [np.flatnonzero(row).tolist() for row in self.labels]
        return pd.DataFrame(dict(zip(("text", "text_pair"), self.texts, strict=False)) | {"label": list(labels)})


def examples(paths: inputs.Paths, pattern: str) -> Examples:
    return read_examples(Source(tuple(paths.find(pattern))))


def load(data: str, name: str, seed: int) -> tuple[Part, Part, Part]:
    """Training, validation and test rows. The peers choose their settings on the validation rows; bert-hf gets none.

    Those are other rows of the training file where there are any, and else a tenth of it, which the peers then lack.
    """
    row, paths, rng = ROWS[name], inputs.Paths(Path(data), Path()), np.random.default_rng(seed)
    files = [examples(paths, pattern) for pattern in (row.train, row.test)]
    labels = Labels.fit(files[0])
    whole, test = (
        Part(
            [found.dataset[key][:] for key in ("text", "text_pair") if key in found.dataset.column_names],
            labels.encode(found),
        )
        for found in files
    )
    order = rng.permutation(len(whole.labels))
    if row.per_class:
        chosen = pd.Series(order).groupby(whole.labels[order]).head(row.per_class).to_numpy()
    else:
        chosen = order[: row.rows]
    others = order[~np.isin(order, chosen)][:_VALIDATION_ROWS]
    test = test.take(
        np.sort(np.random.default_rng(0).permutation(len(test.labels))[: 20 if REHEARSAL else row.most_test_rows])
    )
    return whole.take(chosen), whole.take(others), test


def _for_peers(data: str, name: str, seed: int) -> tuple[Part, Part, Part]:
    train, validation, test = load(data, name, seed)
    if not len(validation.labels):
        rows = np.arange(len(train.labels))
        train, validation = train.take(rows[len(rows) // 10 :]), train.take(rows[: len(rows) // 10])
    keep_freed_memory()
    transformers.set_seed(seed)
    return train, validation, test


def _score(scores: np.ndarray, labels: np.ndarray, cut: float | None = None) -> float:
    """Accuracy; or micro F1, at `cut` or else at the best cut for these very rows."""
    if labels.ndim == 1:
        return float((scores.argmax(1) == labels).mean())
    return float(f1_score(labels, scores > (best_cut(scores, labels) if cut is None else cut), average="micro"))


def _test_score(on_validation: np.ndarray, on_test: np.ndarray, validation: Part, test: Part) -> float:
    return _score(on_test, test.labels, best_cut(on_validation, validation.labels) if test.labels.ndim == 2 else None)


def pretrain(files: list[str], folder: str, **flags: Any) -> dict[str, float]:
    import bert_hf

    return bert_hf.pretrain(files, output_dir=folder, **flags).metrics


def pretrained(paths: inputs.Paths, row: Row) -> str:
    """The folder of the row's encoder. A run that has finished there is not repeated."""
    files, name = [file for pattern in row.corpus for file in paths.find(pattern)], Path(row.train).parent.name
    folder = paths.work / name
    if not (folder / "all_results.json").exists():
        Job(paths.work, f"pretrain {name}", pretrain, files=files, max_minutes=row.minutes, folder=folder).result()
    return str(folder)


def ours_self_trained(data: str, name: str, seed: int, **flags: Any) -> dict[str, float]:
    files = inputs.Paths(Path(data), Path()).find(ROWS[name].unlabelled or ROWS[name].train)
    return ours(data, name, seed, unlabelled_file=files, **flags)


def ours(data: str, name: str, seed: int, **flags: Any) -> dict[str, float]:
    import bert_hf.commands.classify  # imports are not timed

    train, _, test = load(data, name, seed)
    flags = {"model_name_or_path": ENCODER, "output_dir": tempfile.mkdtemp(), "seed": seed} | flags
    start = time.perf_counter()
    model = bert_hf.classify(train.frame(), **flags)
    seconds = time.perf_counter() - start
    if test.labels.ndim == 2:  # the test rows may have a label that training lacked
        given = [list(map(int, row["prediction"])) for row in model.predict(test.frame())]
        flags = np.array([np.isin(np.arange(test.labels.shape[1]), row) for row in given])
        return {"score": _score(flags, test.labels, cut=0.5), "seconds": seconds}
    found = model.evaluate(test.frame())
    return {"score": found["test_accuracy"], "seconds": seconds, "calibration_error": found["test_calibration_error"]}


def tfidf(data: str, name: str, seed: int) -> dict[str, float]:
    train, validation, test = _for_peers(data, name, seed)
    kind = (MULTI_LABEL, train.labels.shape[1]) if train.labels.ndim == 2 else (SINGLE_LABEL, train.labels.max() + 1)
    start = time.perf_counter()
    models = [WordCountModel(*kind, c=c).fit(train.texts, train.labels) for c in (0.1, 0.5, 2.5)]
    seconds = (time.perf_counter() - start) / len(models)
    best = max(models, key=lambda model: _score(model.scores(validation.texts), validation.labels))
    return {
        "score": _test_score(best.scores(validation.texts), best.scores(test.texts), validation, test),
        "seconds": seconds,
    }


def _logistic(embed: Any, parts: tuple[Part, Part, Part], start: float) -> dict[str, float]:
    """A logistic regression on unit embeddings; for a pair, on their difference and their product."""

    def features(part: Part) -> np.ndarray:
        with autocast(DEVICE, _DTYPE, cache=True):
            first, *second = (embed(column) for column in part.texts)
        return np.hstack([abs(first - second[0]), first * second[0]]) if second else first

    def scores(model: Any, rows: np.ndarray) -> np.ndarray:
        return np.log(model.predict_proba(rows) + 1e-12)

    train, validation, test = parts
    rows = features(train)
    models = [LogisticRegression(alpha=alpha, max_iter=300) for alpha in (1, 0.1, 0.01)]
    models = [
        (OneVsRestClassifier(model) if train.labels.ndim == 2 else model).fit(rows, train.labels) for model in models
    ]
    seconds, held_out = time.perf_counter() - start, features(validation)
    best = max(models, key=lambda model: _score(scores(model, held_out), validation.labels))
    return {
        "score": _test_score(scores(best, held_out), scores(best, features(test)), validation, test),
        "seconds": seconds,
    }


def frozen(data: str, name: str, seed: int) -> dict[str, float]:
    from sentence_transformers import SentenceTransformer

    parts, start = _for_peers(data, name, seed), time.perf_counter()
    return _logistic(SentenceTransformer(ENCODER).encode, parts, start)


def setfit(data: str, name: str, seed: int) -> dict[str, float]:
    """SetFit's contrastive tuning, then the same choice of heads as `frozen`."""
    import setfit

    parts, start = _for_peers(data, name, seed), time.perf_counter()
    train = parts[0]
    model = setfit.SetFitModel.from_pretrained(
        ENCODER, **({"multi_target_strategy": "one-vs-rest"} if train.labels.ndim == 2 else {})
    )
    args = setfit.TrainingArguments(
        tempfile.mkdtemp(),
        num_iterations=20,
        max_steps=ROWS[name].setfit_steps,
        seed=seed,
        save_strategy="no",
        report_to="none",
    )
    texts = [" ".join(row) for row in zip(*train.texts, strict=True)]  # it has no notion of a pair
    with autocast(DEVICE, _DTYPE):
        setfit.Trainer(model=model, args=args).train_embeddings(texts, train.labels.astype(int).tolist())
    return _logistic(lambda column: model.model_body.encode(column, normalize_embeddings=True), parts, start)


def stock_trainer(data: str, name: str, seed: int, rate: float | None = None) -> dict[str, float]:
    """AdamW for 3 to 20 epochs, with samples grouped by length. The seconds are those of the best rate's run alone."""
    parts = _for_peers(data, name, seed)
    runs = {tried: _fine_tune(parts, tried, seed) for tried in ([rate] if rate else _STOCK_RATES)}
    best = max(runs, key=lambda tried: _score(runs[tried][2], parts[1].labels))
    trainer, rows, on_validation, seconds = runs[best]
    score = _test_score(on_validation, trainer.predict(rows).predictions, *parts[1:])
    return {"score": score, "seconds": seconds, "rate": best}


def _fine_tune(parts: tuple[Part, Part, Part], rate: float, seed: int) -> tuple[Any, Any, np.ndarray, float]:
    """The trainer, the tokenized test rows, the validation rows' logits, and the seconds of training."""
    start, labels = time.perf_counter(), parts[0].labels
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)

    def tokenized(part: Part) -> datasets.Dataset:
        return datasets.Dataset.from_dict({**tokenizer(*part.texts, truncation=True), "labels": part.labels.tolist()})

    classes = labels.shape[1] if labels.ndim == 2 else int(labels.max()) + 1
    model = transformers.AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=classes)
    steps = 1000 if classes > 20 else 400  # a random head for many classes is slow to learn
    args = transformers.TrainingArguments(
        tempfile.mkdtemp(),
        learning_rate=rate,
        per_device_train_batch_size=16,
        num_train_epochs=np.clip(round(steps * 16 / len(labels)), 3, 20).item(),
        warmup_steps=0.1,
        train_sampling_strategy="group_by_length",
        use_cpu=not ON_GPU,
        bf16=torch.bfloat16 == _DTYPE,
        save_strategy="no",
        disable_tqdm=True,
        seed=seed,
    )
    trainer = transformers.Trainer(model, args, train_dataset=tokenized(parts[0]), processing_class=tokenizer)
    trainer.train()
    seconds = time.perf_counter() - start
    trainer.args.train_sampling_strategy = "random"  # or predictions would come in the order of their lengths
    return trainer, tokenized(parts[2]), trainer.predict(tokenized(parts[1])).predictions, seconds


CONTENDERS = {"bert-hf": ours, "tfidf": tfidf, "frozen": frozen, "trainer": stock_trainer, "setfit": setfit}
USUAL_CONTENDERS = list(CONTENDERS)
CONTENDERS["bert-hf-unlabelled"] = ours_self_trained


def run(paths: inputs.Paths, names: list[str], contenders: list[str], seeds: int | None, cache: Path) -> dict[str, Any]:
    """Seconds are those of training, without imports and the test rows. The peers' results are kept in `cache`."""
    known = json.loads(cache.read_text()) if cache.exists() else {}
    tables: dict[str, Any] = {}
    for name in names:
        table = tables[f"Quality, {name}"] = {}
        for contender in contenders:
            if ROWS[name].corpus and not contender.startswith(("bert-hf", "tfidf")):
                continue
            runs = []
            for seed in range(seeds or ROWS[name].seeds):
                key = f"{name} {contender} {seed}"
                if contender.startswith("bert-hf") or "score" not in known.get(key, {}):
                    options = {"data": paths.data, "name": name, "seed": seed}
                    options |= {"rate": runs[0]["rate"]} if runs and "rate" in runs[0] else {}  # swept with one seed
                    if ROWS[name].corpus and contender != "tfidf":
                        options["model_name_or_path"] = pretrained(paths, ROWS[name])
                    known[key] = Job(paths.work, key, CONTENDERS[contender], **options).result()
                    cache.write_text(json.dumps(known, indent=1))
                runs.append(known[key])
            failed = [found for found in runs if "failed" in found]
            means = {} if failed else {key: float(np.mean([found[key] for found in runs])) for key in runs[0]}
            means.pop("process_seconds", None)
            table[contender] = failed[0] if failed else means | {"seeds": len(runs)}
    return tables
