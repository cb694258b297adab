"""How long bert-hf takes to reach the held-out loss of a stock run. Every run is complete, its rate decayed to zero."""

import os
import tempfile
import time
from dataclasses import replace
from typing import Any

import numpy as np
import transformers

from benchmarks import inputs, stock
from benchmarks.jobs import DEVICE, ON_GPU, REHEARSAL, clock, side_by_side, wait_for_turn
from benchmarks.stock import Setup
from bert_hf.arguments import PretrainArguments
from bert_hf.commands.pretrain import pretrain
from bert_hf.convert.loading import load_model
from bert_hf.data.batches import Batches, layout_for
from bert_hf.devices import fast_dtype
from bert_hf.inference.runner import Runner
from bert_hf.model import BertHFForPreTraining
from bert_hf.tasks.pretraining.defaults import PRETRAINING, SIZES
from bert_hf.training.evaluation import evaluate
from bert_hf.training.objectives import MaskedTokenLoss

_BERT = Setup("bert", attention="sdpa" if ON_GPU else "eager", compile="default" if ON_GPU else None)
_MODERN = replace(_BERT, family="modernbert")
_UNTIMED_STEPS = 2 if REHEARSAL else 20 if ON_GPU else 0  # at a rate of 0, so that stock's compiling is free
# The set-up, its masking, its dropout, and the three rates to try
BASELINES = {
    "stock BERT": (_BERT, 0.15, 0.1, (3e-4, 6e-4, 1.2e-3)),
    "stock ModernBERT": (_MODERN, 0.3, 0.0, (1e-3, 2e-3, 4e-3)),
    "stock ModernBERT with Muon": (replace(_MODERN, muon=True), 0.3, 0.0, (1e-3, 2e-3, 4e-3)),
}
_OUR_SHARES = (0.05, 0.2, 0.45)  # of the baselines' time


class _ByTheClock(transformers.TrainerCallback):
    """Gives a stock run what --max_minutes gives ours: warm-up and linear decay over a stretch of time."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def on_step_begin(self, args: Any, state: Any, control: Any, optimizer: Any = None, **_: Any) -> None:
        if state.global_step == _UNTIMED_STEPS:
            wait_for_turn()
            self.start = clock()
        self.share = (time.perf_counter() - self.start) / self.seconds if state.global_step >= _UNTIMED_STEPS else 0
        warmup = PRETRAINING["warmup_steps"]
        for group in optimizer.param_groups:
            group["lr"] = args.learning_rate * max(0.0, min(self.share / warmup, (1 - self.share) / (1 - warmup)))
        control.should_training_stop = self.share >= 1


def train_stock(
    flags: dict[str, Any],
    name: str,
    rate: float,
    batch: int,
    seconds: float | None = None,
    steps: int | None = None,
    folder: str | None = None,
) -> dict[str, float]:
    """For `seconds`, alone on the device; or for `steps`, which needs no quiet."""
    (setup, masking, dropout, _), (tokenizer, data) = BASELINES[name], inputs.pretraining_data(flags)
    transformers.set_seed(inputs.SEED)
    model = stock.masked_model(setup, tokenizer, *SIZES[flags["model_size"]][:2], dropout)
    rows = stock.features(data.training, data.collator, np.arange(len(data.training)), setup)
    options = PRETRAINING | {"learning_rate": rate, "per_device_train_batch_size": batch, "max_steps": steps or 10**9}
    trainer = stock.trainer(
        setup, model, tokenizer, rows, 128, masking, train_sampling_strategy="group_by_length", **options
    )
    if seconds:
        trainer.add_callback(timer := _ByTheClock(seconds))
    trainer.train()
    seconds = seconds and clock() - timer.start
    # Scored by the same code, on the same masks.
    folder = folder or trainer.args.output_dir
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    scored = load_model(BertHFForPreTraining, folder, new_head=False).to(DEVICE)
    held_out = Batches(data.validation, data.collator.for_evaluation(), layout_for(scored))
    metrics = evaluate(Runner(scored, fast_dtype(DEVICE)), held_out, MaskedTokenLoss(), with_predictions=False).metrics
    return {"loss": metrics["mlm_loss"], "seconds": seconds or 0, "steps": trainer.state.global_step, "rate": rate}


class _WaitForTurn(transformers.TrainerCallback):
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        wait_for_turn()


def train_ours(flags: dict[str, Any], seconds: float, folder: str) -> dict[str, float]:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp()  # every run pays for its own compiling
    transformers.trainer.DEFAULT_CALLBACKS.append(_WaitForTurn())
    results = pretrain(PretrainArguments(**flags, max_minutes=seconds / 60, output_dir=folder, overwrite=True))
    return {"loss": results["eval_mlm_loss"], "seconds": results["train_runtime"], "steps": results["train_steps"]}


def sweep(paths: inputs.Paths, flags: dict[str, Any], names: list[str], batch: int, steps: int) -> dict[str, Any]:
    """Each baseline at each of its rates. Only losses count here, so on a GPU all run at once."""
    inputs.pretraining_data(flags)
    calls = {
        f"{name}, rate {rate}": (
            train_stock,
            {"flags": flags, "name": name, "rate": rate, "batch": batch, "steps": steps},
        )
        for name in names
        for rate in BASELINES[name][3]
    }
    return side_by_side(paths.work, calls)


def best_rate(swept: dict[str, Any], name: str) -> float:
    runs = [run for key, run in swept.items() if key.startswith(f"{name},") and np.isfinite(run.get("loss", np.nan))]
    if not runs:
        raise RuntimeError(f"No rate of {name} ran to its end, so there is nothing to compare with.")
    return min(runs, key=lambda run: run["loss"])["rate"]


def run(paths: inputs.Paths, flags: dict[str, Any], rates: dict[str, float], batch: int, seconds: float) -> dict:
    inputs.pretraining_data(flags)
    common = {"flags": flags, "batch": batch, "seconds": seconds}

    def ours(share: float) -> dict[str, Any]:
        folder = paths.work / f"ours-{share * seconds:.0f}"
        return {
            f"bert-hf, {share * seconds:.0f} s": (
                train_ours,
                {"flags": flags, "seconds": share * seconds, "folder": folder},
            )
        }

    calls = {
        name: (train_stock, common | {"name": name, "rate": rate, "folder": paths.work / name})
        for name, rate in rates.items()
    }
    for share in _OUR_SHARES:
        calls |= ours(share)
    results = side_by_side(paths.work, calls)
    theirs = [results[name] for name in rates if "loss" in results[name]]
    for share in (0.7, 1):  # longer runs, only while a baseline is still ahead
        if not list(results.values())[-1].get("loss", 0) > min(run["loss"] for run in theirs):
            break
        results |= side_by_side(paths.work, ours(share))
    our_runs = [run for name, run in results.items() if name not in rates and "loss" in run]
    for run in theirs:
        run["ratio"] = run["seconds"] / seconds_to_reach(run["loss"], our_runs)
    return results


def seconds_to_reach(loss: float, runs: list[dict[str, float]]) -> float:
    """Between the two runs around that loss, linearly in log time; never less than the shortest run took."""
    losses, seconds = (np.array([run[key] for run in reversed(runs)]) for key in ("loss", "seconds"))
    return float(np.exp(np.interp(loss, losses, np.log(seconds), left=np.nan)))
