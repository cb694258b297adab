"""`bert-hf tag`: its accuracy with default flags, and its time from start to exit beside a well-set stock script."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import inputs, quality
from benchmarks.jobs import DEVICE, ON_GPU, Job, keep_freed_memory
from bert_hf.devices import fast_dtype

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_STOCK_RATE, _STOCK_EPOCHS = 3e-4, 3
_SEEDS = (42, 43)


ROWS = ["swahili-scratch", "swahili", "wnut17", "ncbi_disease"]


def ours(files: dict[str, str], seed: int, encoder: str | None) -> dict[str, Any]:
    from huggingface_hub import ModelCard

    from bert_hf import tag

    held_out, folder = {"validation_file": files["dev"], "test_file": files["test"], "seed": seed}, tempfile.mkdtemp()
    found = tag(files["train"], model_name_or_path=encoder, output_dir=folder, **held_out).metrics
    print(folder, found)
    return {
        "score": found["test_f1"],
        "validation": found["eval_f1"],
        "without_words": found.get("test_encoder_f1", found["test_f1"]),
        "crf": found["test_baseline_f1"],
        "encoder": ModelCard.load(Path(folder, "README.md")).data.base_model or "own",
    }


def stock(files: dict[str, str], rate: float, seed: int) -> dict[str, float]:
    """Each word's first token is labelled, and batches are grouped by length."""
    import datasets
    import numpy as np
    import torch
    import transformers
    from seqeval.metrics import f1_score

    from bert_hf.files.reading.conll import conll_sentences
    from bert_hf.tasks.tagging.tags import Tags

    keep_freed_memory()
    transformers.set_seed(seed)
    splits = {name: list(conll_sentences(Path(file), None, None, None)) for name, file in files.items()}
    names = sorted({tag for _, _, tags in splits["train"] for tag in tags})
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)

    def tokenized(split: str) -> datasets.Dataset:
        rows = splits[split] if split == "train" else sorted(splits[split], key=lambda row: len(row[1]))
        batch, labels = tokenizer([words for _, words, _ in rows], is_split_into_words=True, truncation=True), []
        for index, (_, _, tags) in enumerate(rows):
            pairs = zip([None, *batch.word_ids(index)], batch.word_ids(index), strict=False)
            labels.append([-100 if word in (None, before) else names.index(tags[word]) for before, word in pairs])
        return datasets.Dataset.from_dict({**batch, "labels": labels})

    def score(found: Any) -> dict[str, float]:
        rows = list(zip(found.label_ids, found.predictions.argmax(-1), strict=True))
        true, given = ([[names[tag] for tag in row[side][row[0] != -100]] for row in rows] for side in (0, 1))
        return {"f1": f1_score(true, given)}

    model = transformers.AutoModelForTokenClassification.from_pretrained(
        ENCODER, num_labels=len(names), attn_implementation="sdpa" if ON_GPU else "eager"
    )
    args = transformers.TrainingArguments(
        tempfile.mkdtemp(),
        seed=seed,
        learning_rate=rate,
        num_train_epochs=_STOCK_EPOCHS,
        per_device_train_batch_size=16,
        per_device_eval_batch_size=32,
        warmup_steps=0.1,
        weight_decay=0.01,
        train_sampling_strategy="group_by_length",
        eval_strategy="epoch",
        save_strategy="epoch",
        save_only_model=True,
        load_best_model_at_end=True,
        metric_for_best_model="f1",
        use_cpu=not ON_GPU,
        bf16=fast_dtype(DEVICE) == torch.bfloat16,
        disable_tqdm=True,
    )
    collator = transformers.DataCollatorForTokenClassification(tokenizer)
    trainer = transformers.Trainer(model, args, collator, tokenized("train"), tokenized("dev"), compute_metrics=score)
    trainer.train()
    trainer.save_model()
    found = trainer.predict(tokenized("test"))
    scores = {"score": found.metrics["test_f1"], "validation": trainer.state.best_metric}
    is_word = found.label_ids != -100
    found.predictions[is_word] = np.eye(len(names))[
        Tags(names, strict_bio=True).likeliest(found.predictions[is_word], is_word.sum(1))
    ]
    return scores | {"score_with_our_decoding": score(found)["f1"]}


def _files(paths: inputs.Paths, name: str) -> dict[str, str]:
    return {split: paths.find(f"{name}/{split}.conll*")[0] for split in ("train", "dev", "test")}


def run_accuracy(paths: inputs.Paths, row: str) -> Iterator[tuple[str, dict]]:
    """From scratch, both seeds start from one encoder, which is pretrained for five minutes."""
    name, encoder = row.removesuffix("-scratch"), None
    if name != row:
        options = {"folder": (encoder := paths.work / row), "max_minutes": 5}
        Job(paths.work, "pretrain", quality.pretrain, files=paths.find(f"{name}/text.txt*"), **options).result()
    for seed in _SEEDS:
        found = Job(paths.work, f"{row} {seed}", ours, files=_files(paths, name), seed=seed, encoder=encoder).result()
        yield f"Tagging, {row}, seed {seed}", {"bert-hf": found}


def run_speed(paths: inputs.Paths) -> Iterator[tuple[str, dict]]:
    """Both on MiniLM. The rate does not change stock's time, so only one is tried."""
    for name in ("wnut17", "ncbi_disease"):
        options = {"files": _files(paths, name), "seed": _SEEDS[0]}
        table = {"bert-hf": Job(paths.work, "tag", ours, encoder=ENCODER, **options).result()}
        table["stock"] = Job(paths.work, "stock", stock, rate=_STOCK_RATE, **options).result()
        yield f"Tagging on one encoder, {name}", table
