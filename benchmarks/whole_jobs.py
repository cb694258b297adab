"""Whole jobs as users run them: predicting a file, and the sentiment recipe from start-up to saved model."""

import csv
import tempfile
from typing import Any

import datasets
import torch
import transformers

from benchmarks import inputs, stock
from benchmarks.jobs import (
    DEVICE,
    ON_GPU,
    REHEARSAL,
    Job,
    clock,
    keep_freed_memory,
    peak_gigabytes,
    side_by_side,
    wait_for_turn,
)
from bert_hf.arguments import ClassifyArguments, PredictArguments
from bert_hf.commands.classify import classify
from bert_hf.commands.predict import predict
from bert_hf.convert.loading import load_config, load_model, load_tokenizer
from bert_hf.devices import fast_dtype
from bert_hf.files.reading import Source, open_table
from bert_hf.files.writing import write_table
from bert_hf.model import BertHFForSequenceClassification
from bert_hf.tasks.classification.start import tokenizer_for_classifier

_FAST_DTYPE = str(fast_dtype(DEVICE)).removeprefix("torch.")


def _reviews(paths: inputs.Paths, pattern: str, every: int) -> str:
    """A plain CSV of every so many reviews."""
    batches = open_table(Source(tuple(paths.find(pattern)))).batches()
    path = paths.work / "reviews.csv"
    write_table(path, ({name: cells[::every] for name, cells in batch.items()} for batch in batches))
    return str(path)


def predict_ours(model: str, file: str, dtype: str) -> dict[str, float]:
    torch.zeros(1, device=DEVICE)
    wait_for_turn()
    start = clock()
    predict(PredictArguments(model_name_or_path=model, input_file=file, output_file=f"{file}.a.csv", dtype=dtype))
    return {"seconds": clock() - start, "gigabytes": peak_gigabytes()}


def predict_by_pipeline(
    model: str, file: str, dtype: str, batch: int, workers: int, attention: str
) -> dict[str, float]:
    """Sorted by length, as an expert would."""
    keep_freed_memory()
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.zeros(1, device=DEVICE)
    make = transformers.pipeline
    wait_for_turn()
    with open(file, newline="") as source, open(f"{file}.b.csv", "w", newline="") as target:  # noqa: PTH123
        start = clock()
        options = {"device": DEVICE, "dtype": dtype, "model_kwargs": {"attn_implementation": attention}}
        pipeline = make("text-classification", model, **options)
        rows = list(csv.DictReader(source))
        ordered = sorted(rows, key=lambda row: -len(row["review"]))
        answers = pipeline([row["review"] for row in ordered], batch_size=batch, num_workers=workers, truncation=True)
        for row, answer in zip(ordered, answers, strict=True):
            row |= answer
        csv.writer(target).writerows(row.values() for row in rows)
        return {"seconds": clock() - start, "gigabytes": peak_gigabytes()}


def run_predict(paths: inputs.Paths) -> dict[str, Any]:
    """From a file to a file, loading the model included: in the device's fast precision, and in the default fp32."""
    every, base, ours = 2000 if REHEARSAL else 1 if ON_GPU else 100, paths.bert_base(), paths.work / "classifier"
    tokenizer = load_tokenizer(base)
    fields = {"max_seq_length": 512, "sep_token_id": tokenizer.sep_token_id, "text_columns": ["review"]}
    problem = {"problem_type": "single_label_classification"}
    load_model(BertHFForSequenceClassification, base, **fields, **problem).save_pretrained(ours)
    tokenizer_for_classifier(load_config(ours), tokenizer).save_pretrained(ours)
    file = _reviews(paths, "imdb/train.csv*", every)
    batch, workers = (128, 8) if ON_GPU and not REHEARSAL else (4, 0)
    tables = {}
    for dtype in dict.fromkeys((_FAST_DTYPE, "float32")):
        common = {"file": file, "dtype": dtype}
        piped = common | {"batch": batch, "workers": workers, "attention": "sdpa"}
        calls: dict[str, Any] = {
            "bert-hf": (predict_ours, common | {"model": ours}),
            "bert-hf's model in pipeline": (predict_by_pipeline, piped | {"model": ours}),
        }
        for attention in ("sdpa",) if ON_GPU else ("sdpa", "eager"):
            calls[f"pipeline, {attention}"] = predict_by_pipeline, piped | {"model": base, "attention": attention}
        results = side_by_side(paths.work, calls)
        for result in results.values():
            result.pop("process_seconds", None)
        tables[f"predict, BERT-base, {dtype}, 1 in {every} of 25,000 reviews"] = results
    return tables


def sentiment_ours(model: str, file: str) -> dict[str, float]:
    classify(
        ClassifyArguments(
            recipe="sentiment", model_name_or_path=model, train_file=[file], output_dir=tempfile.mkdtemp()
        )
    )
    return {"gigabytes": peak_gigabytes()}


def sentiment_stock(model: str, file: str) -> dict[str, float]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def encode(batch: dict[str, list[str]]) -> dict[str, Any]:
        labels = [int(label == "positive") for label in batch["sentiment"]]
        return {**tokenizer(batch["review"], truncation=True, max_length=64), "labels": labels}

    table = datasets.Dataset.from_csv(file)
    parts = table.map(encode, batched=True, remove_columns=table.column_names).train_test_split(0.2, seed=0)
    setup = stock.Setup(attention="sdpa" if ON_GPU else "eager")
    classifier = transformers.BertForSequenceClassification.from_pretrained(model, attn_implementation=setup.attention)
    options = {"per_device_train_batch_size": 16, "per_device_eval_batch_size": 256 if ON_GPU else 32}
    trainer = stock.trainer(setup, classifier, tokenizer, parts["train"], 64, None, num_train_epochs=1, **options)
    trainer.train()
    trainer.predict(parts["test"])
    trainer.save_model()
    return {"gigabytes": peak_gigabytes()}


def run_sentiment(paths: inputs.Paths) -> dict[str, Any]:
    every = 1 if ON_GPU else 25
    options = {"model": paths.bert_base(), "file": _reviews(paths, "imdb/train.csv*", every)}
    contenders = {"bert-hf": sentiment_ours, "bert": sentiment_stock}
    results = {name: Job(paths.work, name, function, **options).result() for name, function in contenders.items()}
    for result in results.values():
        result["seconds"] = result.pop("process_seconds", float("nan"))
    return {f"--recipe sentiment with start-up, 1 in {every} of 25,000 reviews": results}
