"""What the collators alone give: a stock Trainer on Cornell's utterances, with ours and with transformers' own."""

import tempfile
from typing import Any

import datasets
import transformers

from benchmarks import inputs
from benchmarks.jobs import DEVICE, ON_GPU, clock, keep_freed_memory, peak_gigabytes, side_by_side, wait_for_turn
from bert_hf import BertHFConfig, BertHFForMaskedLM, MaskingCollator, PackedTrainer
from bert_hf.devices import fast_dtype
from bert_hf.files.reading import Source, read_corpus
from bert_hf.tasks.pretraining.defaults import shape

_BATCH, _LENGTH, _STEPS = 64, 64, 600 if ON_GPU else 60


def train(files: list[str], ours: bool, packed_trainer: bool = False, grouped: bool = False) -> dict[str, float]:
    """One whole epoch over a seeded sample, so that every contender sees the same tokens."""
    tokenizer, _ = inputs.pretraining_data({"train_file": files, "model_size": "tiny"})
    texts = read_corpus(Source(tuple(files))).dataset.shuffle(inputs.SEED, keep_in_memory=True)[: _BATCH * _STEPS][
        "text"
    ]
    rows = datasets.Dataset.from_dict(dict(tokenizer(texts, truncation=True, max_length=_LENGTH)))
    transformers.set_seed(inputs.SEED)
    model = BertHFForMaskedLM(BertHFConfig(vocab_size=len(tokenizer), **shape("tiny", {})))
    args = transformers.TrainingArguments(
        tempfile.mkdtemp(),
        per_device_train_batch_size=_BATCH,
        num_train_epochs=1,
        learning_rate=1e-3,
        bf16=str(fast_dtype(DEVICE)) == "torch.bfloat16",
        use_cpu=not ON_GPU,
        save_strategy="no",
        disable_tqdm=True,
        train_sampling_strategy="group_by_length" if grouped else "random",
    )
    collator = MaskingCollator(tokenizer) if ours else transformers.DataCollatorForLanguageModeling(tokenizer)
    trainer = (PackedTrainer if packed_trainer else transformers.Trainer)(model, args, collator, rows)
    keep_freed_memory()
    wait_for_turn()
    start = clock()
    loss = trainer.train().training_loss
    tokens = sum(map(len, rows["input_ids"]))
    return {"tokens_per_second": tokens / (clock() - start), "loss": loss, "gigabytes": peak_gigabytes()}


def run(paths: inputs.Paths) -> dict[str, Any]:
    files = paths.find("cornell")
    inputs.pretraining_data({"train_file": files, "model_size": "tiny"})  # fills the cache
    contenders = {
        "bert-hf": {"ours": True},
        "bert-hf, with PackedTrainer": {"ours": True, "packed_trainer": True},
        "DataCollatorForLanguageModeling": {"ours": False},
        "the same, grouped by length": {"ours": False, "grouped": True},
    }
    results = side_by_side(paths.work, {name: (train, {"files": files, **how}) for name, how in contenders.items()})
    return {f"Stock Trainer with MaskingCollator, Cornell, tiny, batch {_BATCH}": results}
