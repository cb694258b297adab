"""Our default classifier beside what a user would try instead, on the same rows: score and time."""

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
from huggingface_hub import ModelCard
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.multiclass import OneVsRestClassifier

from benchmarks import inputs
from benchmarks.jobs import DEVICE, ON_GPU, REHEARSAL, Job, keep_freed_memory
from bert_hf.convert.sentence_encoders import text_prefix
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
    class_names: tuple[str, ...] = ()  # where the labels are numbers


ROWS = {
    "banking77": Row("banking77/train.csv*", "banking77/test.csv*", per_class=10, seeds=3, setfit_steps=500),
    "sst2": Row(
        "sst2/train.tsv*",
        "sst2/dev.tsv*",
        per_class=64,
        seeds=3,
        setfit_steps=500,
        class_names=("0=negative", "1=positive"),
    ),
    "goemotions": Row("goemotions/train.jsonl*", "goemotions/dev.jsonl*", rows=2000),
    "chemprot": Row("chemprot/train.jsonl*", "chemprot/test.jsonl*"),
    "mrpc": Row("mrpc/train.tsv*", "mrpc/dev.tsv*"),
    "imdb": Row("imdb/train.csv*", "imdb/test.csv*", rows=2000, most_test_rows=3000, setfit_steps=125),
}
_EMOTION = Row("tweet_emotion/train.csv*", "tweet_emotion/test.csv*")
ROWS |= {
    "sst2-8": replace(ROWS["sst2"], per_class=8, setfit_steps=100),
    "tweet-emotion-16": replace(_EMOTION, per_class=16, seeds=3, setfit_steps=200),
    "tweet-emotion": replace(_EMOTION, rows=1000),
    "banking77-1": replace(ROWS["banking77"], per_class=1, setfit_steps=200),
    "yoruba": Row("yoruba/train.tsv*", "yoruba/test.tsv*", rows=1500),
}
USUAL_ROWS = list(ROWS)
_IMDB = replace(ROWS["imdb"], unlabelled="imdb/unlabelled.txt*", corpus=("imdb/unlabelled.txt*",), minutes=6)
_HAUSA = Row("hausa/train.tsv*", "hausa/test.tsv*", corpus=("hausa/news.txt*", "hausa/train.tsv*"), minutes=5)
ROWS |= {
    "scratch-imdb": replace(_IMDB, rows=4000),
    "scratch-imdb-200": replace(_IMDB, rows=200),
    "scratch-hausa": replace(_HAUSA, rows=1500),
    "scratch-yoruba": replace(ROWS["yoruba"], corpus=("yoruba/text.txt*",), minutes=5),
    "banking77-all": replace(ROWS["banking77"], per_class=None),
    "tweet-emotion-all": _EMOTION,
    "sst2-10000": replace(ROWS["sst2"], per_class=None, rows=10_000),
    "sst2-16": replace(ROWS["sst2"], per_class=16),
    "tweet-irony-16": Row("tweet_irony/train.csv*", "tweet_irony/test.csv*", per_class=16),
}


@dataclass
class Part:
    texts: list[list[str]]  # one column, or two for pairs
    labels: np.ndarray
    names: list[str]

    def take(self, rows: np.ndarray) -> "Part":
        return Part([[column[row] for row in rows] for column in self.texts], self.labels[rows], self.names)

    def frame(self) -> pd.DataFrame:
        names = np.array(self.names)
        labels = names[self.labels] if self.labels.ndim == 1 else [names[row > 0].tolist() for row in self.labels]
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
            labels.names,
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


def _for_peers(data: str, name: str, seed: int, encoder: str | None = None) -> tuple[Part, Part, Part]:
    train, validation, test = load(data, name, seed)
    prefix = text_prefix(encoder) if encoder else ""
    for part in (train, validation, test):
        part.texts = [[prefix + text for text in column] for column in part.texts]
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


def ours_from_names(data: str, name: str, seed: int) -> dict[str, Any]:
    return ours(data, name, seed, has_rows=False)


def ours(data: str, name: str, seed: int, has_rows: bool = True, **flags: Any) -> dict[str, Any]:
    import bert_hf.commands.classify  # imports are not timed

    train, _, test = load(data, name, seed)
    names, folder = ROWS[name].class_names or (None if has_rows else train.names), tempfile.mkdtemp()
    flags = {"class_names": names, "output_dir": folder, "seed": seed} | flags
    start = time.perf_counter()
    model = bert_hf.classify(train.frame() if has_rows else None, **flags)
    found = {
        "seconds": time.perf_counter() - start,
        "encoder": ModelCard.load(Path(folder, "README.md")).data.base_model or "own",
    }
    if test.labels.ndim == 2:  # the test rows may have a label that training lacked
        given = np.array([np.isin(test.names, row["prediction"]) for row in model.predict(test.frame())])
        return {"score": _score(given, test.labels, cut=0.5)} | found
    scores = model.evaluate(test.frame())
    return {"score": scores["test_accuracy"], "calibration_error": scores["test_calibration_error"]} | found


def tfidf(data: str, name: str, seed: int) -> dict[str, float]:
    """The better of TF-IDF and NBSVM."""
    train, validation, test = _for_peers(data, name, seed)
    kind, start = MULTI_LABEL if train.labels.ndim == 2 else SINGLE_LABEL, time.perf_counter()
    models = [WordCountModel(kind, len(train.names), c=c).fit(train.texts, train.labels) for c in (0.1, 0.5, 2.5)]
    seconds = (time.perf_counter() - start) / len(models)
    tried = [(scores, model, key) for model in models for key, scores in model.scores(validation.texts).items()]
    scores, best, key = max(tried, key=lambda found: _score(found[0], validation.labels))
    return {"score": _test_score(scores, best.scores(test.texts)[key], validation, test), "seconds": seconds}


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


def frozen(data: str, name: str, seed: int, encoder: str = ENCODER) -> dict[str, float]:
    from sentence_transformers import SentenceTransformer

    parts, start = _for_peers(data, name, seed, encoder), time.perf_counter()
    return _logistic(SentenceTransformer(encoder).encode, parts, start)


def setfit(data: str, name: str, seed: int, encoder: str = ENCODER) -> dict[str, float]:
    """SetFit's contrastive tuning, then the same choice of heads as `frozen`."""
    import setfit

    parts, start = _for_peers(data, name, seed, encoder), time.perf_counter()
    train = parts[0]
    model = setfit.SetFitModel.from_pretrained(
        encoder, **({"multi_target_strategy": "one-vs-rest"} if train.labels.ndim == 2 else {})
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


def stock_trainer(
    data: str, name: str, seed: int, rate: float | None = None, encoder: str = ENCODER
) -> dict[str, float]:
    """AdamW for 3 to 20 epochs, with samples grouped by length. The seconds are those of the best rate's run alone."""
    parts = _for_peers(data, name, seed, encoder)
    runs = {tried: _fine_tune(parts, tried, seed, encoder) for tried in ([rate] if rate else _STOCK_RATES)}
    best = max(runs, key=lambda tried: _score(runs[tried][2], parts[1].labels))
    trainer, rows, on_validation, seconds = runs[best]
    score = _test_score(on_validation, trainer.predict(rows).predictions, *parts[1:])
    return {"score": score, "seconds": seconds, "rate": best}


def _fine_tune(
    parts: tuple[Part, Part, Part], rate: float, seed: int, encoder: str
) -> tuple[Any, Any, np.ndarray, float]:
    """The trainer, the tokenized test rows, the validation rows' logits, and the seconds of training."""
    start, labels = time.perf_counter(), parts[0].labels
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder)

    def tokenized(part: Part) -> datasets.Dataset:
        return datasets.Dataset.from_dict({**tokenizer(*part.texts, truncation=True), "labels": part.labels.tolist()})

    classes = labels.shape[1] if labels.ndim == 2 else int(labels.max()) + 1
    model = transformers.AutoModelForSequenceClassification.from_pretrained(encoder, num_labels=classes)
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
CONTENDERS |= {f"{peer}-chosen": CONTENDERS[peer] for peer in ("frozen", "trainer", "setfit")}  # on bert-hf's encoder
USUAL_CONTENDERS = list(CONTENDERS)
CONTENDERS |= {"bert-hf-unlabelled": ours_self_trained, "bert-hf-names": ours_from_names}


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
                chosen = known[f"{name} bert-hf {seed}"]["encoder"] if contender.endswith("-chosen") else None
                key = key.replace("-chosen", "") if chosen == ENCODER else key
                if contender.startswith("bert-hf") or "score" not in known.get(key, {}):
                    options = {"data": paths.data, "name": name, "seed": seed}
                    options |= {"rate": runs[0]["rate"]} if runs and "rate" in runs[0] else {}  # swept with one seed
                    options |= {"encoder": chosen} if chosen else {}
                    if ROWS[name].corpus and contender != "tfidf":
                        options["model_name_or_path"] = pretrained(paths, ROWS[name])
                    known[key] = Job(paths.work, key, CONTENDERS[contender], **options).result()
                    cache.write_text(json.dumps(known, indent=1))
                runs.append(known[key])
            failed = [found for found in runs if "failed" in found]
            figures = () if failed else [key for key in runs[0] if key not in ("process_seconds", "encoder")]
            means: dict[str, Any] = {key: float(np.mean([found[key] for found in runs])) for key in figures}
            means |= (
                {"encoder": ", ".join(sorted({found["encoder"] for found in runs}))}
                if figures and "encoder" in runs[0]
                else {}
            )
            table[contender] = failed[0] if failed else means | {"seeds": len(runs)}
    return tables
