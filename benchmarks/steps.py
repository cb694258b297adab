"""Training steps in their steady state, data loading included."""

import os
import tempfile
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks import inputs, stock
from benchmarks.jobs import (
    AT_FULL_SIZE_ON_GPU,
    DEVICE,
    ON_GPU,
    REHEARSAL,
    clock,
    finish,
    on_ranks,
    peak_gigabytes,
    side_by_side,
    wait_for_turn,
)
from benchmarks.stock import Setup
from bert_hf.arguments import ClassifyArguments, PretrainArguments
from bert_hf.commands.classify import classify
from bert_hf.commands.pretrain import pretrain
from bert_hf.data.collators import PackingCollator
from bert_hf.devices import fast_dtype
from bert_hf.inference.operators import product
from bert_hf.training.fast.costs import flops_per_token

_BLOCKS = 3 if AT_FULL_SIZE_ON_GPU else 1


@dataclass
class Row:
    title: str
    flags: dict[str, Any]  # bert-hf's arguments, from which the stock side takes its data too
    batch: int
    length: int
    cycle: int  # how many batches stand for the spread of the samples' lengths
    layers: int = 12
    dropout: float = 0.1
    also: dict[str, dict[str, Any]] = field(default_factory=dict)  # our runs beside the default one

    @property
    def classifies(self) -> bool:
        return "model_name_or_path" in self.flags


def rows(paths: inputs.Paths, names: list[str]) -> dict[str, Row]:
    def cornell(batch: int, cpu_cycle: int) -> Row:
        flags = {"recipe": "cornell", "train_file": paths.find("cornell")}
        also = {"bert-hf, --torch_compile": {"training": {"torch_compile": True}}} if ON_GPU and batch > 32 else {}
        return Row(
            f"Cornell pairs, 2x768, batch {batch}", flags, batch, 64, 16 if ON_GPU else cpu_cycle, layers=2, also=also
        )

    def full(batch: int) -> Row:
        flags = {"train_file": paths.full_rows(), "model_size": "base", "max_seq_length": 128}
        title, adamw = f"Full rows of 128, 12x768, batch {batch}", {"bert-hf, AdamW": {"muon": False}}
        return Row(title, flags, batch, 128, 8 if ON_GPU else 2, dropout=0.0, also=adamw)

    def classifier(title: str, batch: int, length: int) -> Row:
        data = {"train_file": paths.find("imdb/train.csv*"), "max_seq_length": length}
        flags = {"model_name_or_path": paths.bert_base(), "fit_head": False, **data}  # which is no part of a step
        return Row(f"Classifier, BERT-base, {title}", flags, batch, length, 12 if ON_GPU else 5)

    reviews = 32 if ON_GPU else 8
    makers = {
        "cornell": lambda: cornell(32, 16),
        "cornell512": lambda: cornell(512, 3),
        "full": lambda: full(128 if ON_GPU else 64),
        "short": lambda: classifier("16x64", 16, 64),
        "reviews": lambda: classifier(f"{reviews} reviews up to 512", reviews, 512),
    }
    found = {name: makers[name]() for name in names}
    return {name: _toy(row) for name, row in found.items()} if REHEARSAL else found


def _toy(row: Row) -> Row:
    flags = row.flags if row.classifies else row.flags | {"config_overrides": "num_hidden_layers=1"}
    return replace(row, flags=flags, batch=2, cycle=2, layers=1)


def setups(row: Row) -> dict[str, Setup]:
    """On a CPU, compiling gains nothing and plain attention can beat the fused kernel; on a GPU it is the reverse."""
    found = {"tutorial": Setup(tutorial=True)}
    for family in ("bert",) if row.classifies else ("bert", "modernbert"):
        found[family] = Setup(family, cudnn=row.dropout == 0)
        if ON_GPU:
            found[f"{family}, compiled"] = Setup(family, cudnn=row.dropout == 0, compile="default")
        else:
            found[f"{family}, eager attention"] = Setup(family, attention="eager")
    if ON_GPU and row.batch * row.length <= 2048:
        found["bert, compiled with CUDA graphs"] = Setup(cudnn=True, compile="reduce-overhead")
    return found


class Stopwatch(transformers.TrainerCallback):
    """Times blocks of steps after the warm-up, and ends the job with the median block.

    `describe` gets Trainer's objects, and counts the tokens of all blocks.
    """

    def __init__(self, warm: int, block: int, describe: Any, warms_up_alone: bool = False) -> None:
        self.warm, self.block, self.describe = warm, block, describe
        self.turn_at = 0 if warms_up_alone else max(0, warm - 5)  # the last steps refill caches after the wait
        self.marks: list[float] = []

    def on_step_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if state.global_step == self.turn_at:
            wait_for_turn()

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if state.global_step >= self.warm and (state.global_step - self.warm) % self.block == 0:
            self.marks.append(clock())
        if len(self.marks) > _BLOCKS:
            seconds, found = float(np.median(np.diff(self.marks))), self.describe(**objects)
            speeds = {"ms": 1000 * seconds / self.block, "tokens_per_second": found.pop("tokens") / _BLOCKS / seconds}
            finish(speeds | found | {"gigabytes": peak_gigabytes()})


def time_ours(row: dict[str, Any], changes: dict[str, Any]) -> None:
    spec = Row(**row)
    block = int(np.clip(3e5 / (spec.batch * spec.length), 20, 120)) if AT_FULL_SIZE_ON_GPU else spec.cycle
    # All within the first epoch, so that no evaluation falls among them.
    warm, steps = 8 * block if AT_FULL_SIZE_ON_GPU else block, _BLOCKS * block

    def describe(model: Any, train_dataloader: Any, **_: Any) -> dict[str, float]:
        data, requests = train_dataloader.dataset, islice(train_dataloader.batch_sampler, warm, warm + steps)
        lengths = np.concatenate([data.__getitems__(request)["lengths"] for request in requests])
        config = model.config
        attention = 12 * config.num_hidden_layers * config.hidden_size * (lengths**2).sum() / lengths.sum()
        return {"tokens": int(lengths.sum()), "flops": flops_per_token(config, data.collator.target_share) + attention}

    transformers.trainer.DEFAULT_CALLBACKS.append(Stopwatch(warm, block, describe))
    training = {"per_device_train_batch_size": spec.batch} | changes.pop("training", {})
    # So that little time goes into the probe. On a GPU, the length of a run also decides if it is compiled.
    training |= {"max_steps": warm + steps + 1} if spec.classifies and not ON_GPU else {}
    flags = spec.flags | changes | {"training": training}
    classify(ClassifyArguments(**flags)) if spec.classifies else pretrain(PretrainArguments(**flags))


def time_stock(row: dict[str, Any], setup: dict[str, Any]) -> None:
    spec, chosen = Row(**row), Setup(**setup)
    if spec.classifies:
        (tokenizer, source), masking = inputs.classification_data(spec.flags), None
        collator = PackingCollator(tokenizer)
        model = transformers.BertForSequenceClassification.from_pretrained(
            spec.flags["model_name_or_path"], attn_implementation=chosen.attention
        )
    else:
        tokenizer, data = inputs.pretraining_data(spec.flags)
        source, collator, masking = data.training, data.collator, data.collator.mlm_probability
        model = stock.masked_model(chosen, tokenizer, spec.layers, 768, spec.dropout, collator.next_sentence)

    # Perfect length grouping: batches cut from the sorted samples, at even spaces, so that they stand for an epoch.
    block = (
        spec.cycle if not chosen.tutorial else 4 if AT_FULL_SIZE_ON_GPU else 1
    )  # every padded batch takes the same time
    warm, timed = block + 8 * bool(chosen.compile and not REHEARSAL), _BLOCKS * block
    order = np.argsort(-source.lengths, kind="stable")
    middles = ((np.arange(spec.cycle) + 0.5) / spec.cycle * len(order)).astype(int)
    samples = stock.features(
        source, collator, np.concatenate([order[middle:][: spec.batch] for middle in middles]), chosen
    )
    batches = [samples[start : start + spec.batch] for start in range(0, len(samples), spec.batch)]
    # Every rank gets the same batch, so that none waits for another's longer one.
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    stream = [sample for step in range(warm + timed + 1) for sample in batches[step % spec.cycle] * ranks]
    tokens = timed * sum(len(sample["input_ids"]) for sample in samples) / spec.cycle

    options = {"per_device_train_batch_size": spec.batch, "train_sampling_strategy": "sequential"}
    trainer = stock.trainer(chosen, model, tokenizer, stream, spec.length, masking, **options)
    trainer.add_callback(Stopwatch(warm, block, lambda **_: {"tokens": tokens}, warms_up_alone=not chosen.compile))
    trainer.train()


def matrix_rate(dtype: torch.dtype) -> float:
    """FLOP/s of a large matrix product, the best of five."""
    size = 8192 if AT_FULL_SIZE_ON_GPU else 256 if REHEARSAL else 2048
    matrix, best = torch.randn(size, size, device=DEVICE).to(dtype), 0.0
    for _ in range(5):
        start = clock()
        for _ in range(5):
            product(matrix, matrix)
        best = max(best, 10 * size**3 / (clock() - start))
    return best


def run(paths: inputs.Paths, names: list[str], ours_only: bool, fp32: bool, ranks: int) -> dict[str, Any]:
    """The rows given in one call warm up together on a GPU, so they must fit in its memory together.

    With several ranks, the batch and the figures are those of one of them.
    """
    calls, variant = {}, ", fp32" * fp32 + f", {ranks} ranks" * (ranks > 1)
    precision = {"bf16": False, "fp16": False} if fp32 else {}
    for row in rows(paths, names).values():
        (inputs.classification_data if row.classifies else inputs.pretraining_data)(row.flags)  # fills the cache
        for name, changes in ({"bert-hf": {}} | row.also).items():
            own = {"output_dir": tempfile.mkdtemp(), "training": changes.get("training", {}) | precision}
            calls[f"{row.title}{variant}: {name}"] = time_ours, {"row": asdict(row), "changes": changes | own}
        for name, setup in {} if ours_only else setups(row).items():
            if not (setup.tutorial and variant):
                options = {"row": asdict(row), "setup": asdict(setup) | {"half": not fp32}}
                calls[f"{row.title}{variant}: {name}"] = time_stock, options
    if ranks > 1:
        results = {name: on_ranks(paths.work, name, ranks, *call) for name, call in calls.items()}
    else:
        results = side_by_side(paths.work, calls)
    tables: dict[str, Any] = {}
    for key, result in results.items():
        title, name = key.split(": ")
        tables.setdefault(title, {})[name] = result
    rate = matrix_rate(torch.float32 if fp32 else fast_dtype(DEVICE))
    for table in tables.values():
        flops = table["bert-hf"].get("flops", 0)
        for result in table.values():
            result.pop("flops", None), result.pop("process_seconds", None)
            result["share_of_matrix_rate"] = result.get("tokens_per_second", 0) * flops / rate
    return tables | {f"Matrix product{variant}": {"measured": {"tflops": rate / 1e12}}}
