"""bert-hf beside stock transformers, on whatever device is here."""

import argparse
import json
import os
import tempfile
import time
import traceback
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks import (
    collators,
    commands,
    data_path,
    inputs,
    intervals,
    labelling,
    on_a_gpu,
    pretrained,
    quality,
    scale,
    serving,
    steps,
    students,
    tagging,
    time_to_loss,
    whole_jobs,
    word_path,
)
from benchmarks.jobs import ON_GPU, REHEARSAL, Job

_STEP_ROWS = ["cornell+cornell512+short", "full", "reviews"]  # rows joined by + warm up together on a GPU
_PLAIN_PARTS = {
    "predict": whole_jobs.run_predict,
    "sentiment": whole_jobs.run_sentiment,
    "collators": collators.run,
    "data": data_path.run,
    "scale": scale.run,
}
_LONG_PLAIN_PARTS = {"probe": pretrained.run_probes, "tests": on_a_gpu.run_tests, "word-path": word_path.run}
_STAGED_PARTS = {
    "commands": commands.run,
    "tag-speed": tagging.run_speed,
    **{f"tag-{row}": partial(tagging.run_accuracy, row=row) for row in tagging.ROWS},
    "students": students.run,
    "intervals": intervals.run,
    "labelling": labelling.run,
    "defaults": on_a_gpu.run_defaults,
    "showcase": on_a_gpu.run_showcase,
}
_PARTS = [*_STEP_ROWS, *_PLAIN_PARTS, "loss"]
_OTHER_PARTS = ["quality", "accuracy", "full-accuracy", "rates", "serve-short", "serve-long"]
_OTHER_PARTS += [*_LONG_PLAIN_PARTS, *_STAGED_PARTS]
# The most important come first, since the deadline may cut off the last.
_GPU_PARTS = ["tests", "defaults", "cornell+short", "accuracy", "predict", "full"]


def _written(value: float | str) -> str:
    return value if isinstance(value, str) else format(value, ",.0f" if value >= 1000 else ".4g")


def show(title: str, table: dict[str, dict[str, Any]]) -> None:
    print(f"\n{title}")
    for name, result in table.items():
        print(f"  {name:44}", "  ".join(f"{key} {_written(value)}" for key, value in result.items()), flush=True)
    speeds = {
        name: result.get("tokens_per_second") or 1 / result["seconds"]
        for name, result in table.items()
        if not {"score", "loss"} & result.keys() and ("tokens_per_second" in result or result.get("seconds"))
    }
    others = {name: speed for name, speed in speeds.items() if not name.startswith("bert-hf")}
    if "bert-hf" in speeds and others:
        best = max(others, key=others.__getitem__)
        print(f"  => {speeds['bert-hf'] / others[best]:.2f}x the best of the others ({best})", flush=True)


def measure(part: str, paths: inputs.Paths, options: argparse.Namespace) -> Iterable[tuple[str, dict]]:
    """Each table with its title, as soon as it is ready."""
    if plain := (_PLAIN_PARTS | _LONG_PLAIN_PARTS).get(part):
        return plain(paths).items()
    if part in _STAGED_PARTS:
        return _STAGED_PARTS[part](paths)
    if part == "quality":
        return quality.run(paths, options.rows, options.contenders, options.seeds, options.out / "quality.json").items()
    if part == "full-accuracy":
        return pretrained.run_on_full_rows(paths, options.seconds).items()
    if part.startswith("serve-"):
        return serving.run(paths, part.removeprefix("serve-")).items()
    if part in ("loss", "rates", "accuracy"):
        return against_stock_pretraining(part, paths, options)
    return steps.run(paths, part.split("+"), options.ours_only, options.fp32, options.ranks).items()


def against_stock_pretraining(part: str, paths: inputs.Paths, options: argparse.Namespace) -> Iterator[tuple]:
    flags = {"train_file": paths.find(options.corpus), "model_size": options.size}
    flags |= {"max_train_samples": 200, "max_eval_samples": 50} if REHEARSAL else {}
    asked = dict(zip(time_to_loss.BASELINES, options.rates, strict=True))
    asked = {pretrained.STOCK: asked[pretrained.STOCK]} if part == "accuracy" else asked
    rates = {name: float(rate) for name, rate in asked.items() if rate not in ("-", "?")}
    title = f"{options.corpus}, {options.size}"
    if open_names := [name for name, rate in asked.items() if rate == "?"]:
        swept = time_to_loss.sweep(paths, flags, open_names, options.batch, options.sweep_steps)
        yield f"Rates, {title}, {options.sweep_steps} steps", swept
        rates |= {name: time_to_loss.best_rate(swept, name) for name in open_names}
    if part == "accuracy":
        rate = rates[pretrained.STOCK]
        yield from pretrained.run_time_to_accuracy(paths, flags, rate, options.batch, options.seconds).items()
    if part == "loss":
        yield f"Time to loss, {title}", time_to_loss.run(paths, flags, rates, options.batch, options.seconds)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", default=_PARTS, help=f"by default {_PARTS}. Also {_OTHER_PARTS}, and gpu: {_GPU_PARTS}")
    add("--data", type=Path, required=True, help="a folder with cornell/ and imdb/")
    add("--out", type=Path, default=Path("out"), help="gets results.json, after each table")
    add("--work", type=Path, help="keeps the prepared inputs and each contender's log")
    add("--ours_only", action="store_true", help="time no stock steps")
    add("--fp32", action="store_true", help="time the steps in fp32")
    add("--ranks", type=int, default=1, help="time the steps on this many processes, beside DDP")
    add("--minutes", type=float, help="stop whatever still runs by then")
    add("--corpus", default="imdb/unlabelled.txt*", help="for `loss`: files in --data")
    add("--size", default="small" if ON_GPU else "tiny", help="for `loss`: the model's size")
    add("--seconds", type=float, default=40 if ON_GPU else 600, help="for `loss` and `accuracy`: stock's time")
    add("--batch", type=int, default=256 if ON_GPU else 48, help="for `loss`: a stock run's batch")
    add("--sweep_steps", type=int, default=600, help="for `loss`: the length of a run that tries a rate")
    add("--rates", nargs=3, default=["?"] * 3, help="of BERT, ModernBERT and Muon; ? tries three, - leaves it out")
    add("--rows", nargs="+", default=quality.USUAL_ROWS, choices=quality.ROWS, help="for `quality`")
    add("--contenders", nargs="+", default=quality.USUAL_CONTENDERS, choices=quality.CONTENDERS, help="for `quality`")
    add("--seeds", type=int, help="for `quality`: this many for each row")
    if REHEARSAL:
        parser.set_defaults(seconds=4, batch=4, sweep_steps=4, size="tiny")
    options = parser.parse_args()
    if options.minutes:
        Job.deadline = time.perf_counter() + 60 * options.minutes

    paths = inputs.Paths(options.data, options.work or Path(tempfile.mkdtemp()))
    for folder in (paths.work, options.out):
        folder.mkdir(parents=True, exist_ok=True)
    device = torch.cuda.get_device_name() if ON_GPU else f"{os.cpu_count()} CPU cores"
    print(f"{device}, torch {torch.__version__}, transformers {transformers.__version__}")
    record = options.out / "results.json"
    results = json.loads(record.read_text()) if record.exists() else {}
    failed = []
    for part in [part for name in options.parts for part in (_GPU_PARTS if name == "gpu" else [name])]:
        if time.perf_counter() > Job.deadline:
            failed.append(f"{part} (out of time)")
            continue
        try:
            for title, table in measure(part, paths, options):
                show(title, table)
                results[title] = table
                record.write_text(json.dumps(results, indent=1))
                failed += [f"{title}: {name}" for name, result in table.items() if "failed" in result]
        except Exception:  # the later parts are still worth their time
            traceback.print_exc()
            failed.append(part)
    if failed:
        raise SystemExit(f"Failed, with logs in {paths.work}: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
