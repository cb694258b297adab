"""bert-hf beside stock transformers, on whatever device is here."""

import argparse
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks import (
    collators,
    data_path,
    inputs,
    pretrained,
    quality,
    scale,
    serving,
    steps,
    tagging,
    time_to_loss,
    whole_jobs,
)
from benchmarks.jobs import ON_GPU

_STEP_ROWS = ["cornell+cornell512+short", "full", "reviews"]  # rows joined by + warm up together on a GPU
_PLAIN_PARTS = {
    "predict": whole_jobs.run_predict,
    "sentiment": whole_jobs.run_sentiment,
    "collators": collators.run,
    "data": data_path.run,
    "scale": scale.run,
}
_PARTS = [*_STEP_ROWS, *_PLAIN_PARTS, "loss"]
_LONG_PARTS = "quality probe accuracy rates tagging serve-short serve-long serve-student"


def show(title: str, table: dict[str, dict[str, Any]]) -> None:
    print(f"\n{title}")
    for name, result in table.items():
        cells = (
            f"{key} {value:{',.0f' if value >= 1000 else '.4g'}}" for key, value in result.items() if key != "failed"
        )
        print(f"  {name:44}", result.get("failed") or "  ".join(cells))
    speeds = {
        name: result.get("tokens_per_second") or 1 / result["seconds"]
        for name, result in table.items()
        if "score" not in result and ("tokens_per_second" in result or result.get("seconds"))
    }
    others = {name: speed for name, speed in speeds.items() if not name.startswith("bert-hf")}
    if "bert-hf" in speeds and others:
        best = max(others, key=others.__getitem__)
        print(f"  => {speeds['bert-hf'] / others[best]:.2f}x the best of the others ({best})", flush=True)


def measure(part: str, paths: inputs.Paths, options: argparse.Namespace) -> dict[str, Any]:
    if part in _PLAIN_PARTS:
        return _PLAIN_PARTS[part](paths)
    if part == "quality":
        return quality.run(paths, options.rows, options.contenders, options.seeds, options.out / "quality.json")
    if part == "tagging":
        return tagging.run(paths)
    if part.startswith("serve-"):
        return serving.run(paths, part.removeprefix("serve-"))
    if part == "probe":
        return pretrained.run_probes(paths)
    if part == "accuracy":
        return pretrained.run_time_to_accuracy(paths, options.seconds)
    if part not in ("loss", "rates"):
        return steps.run(paths, part.split("+"), options.ours_only)

    flags = {"train_file": paths.find(options.corpus), "model_size": options.size}
    names = [name for name, rate in zip(time_to_loss.BASELINES, options.rates, strict=True) if rate != "-"]
    rates = {
        name: float(rate) for name, rate in zip(time_to_loss.BASELINES, options.rates, strict=True) if rate not in "-?"
    }
    tables, title = {}, f"{options.corpus}, {options.size}"
    if open_names := [name for name in names if name not in rates]:
        swept = time_to_loss.sweep(paths, flags, open_names, options.batch, options.sweep_steps)
        tables[f"Rates, {title}, {options.sweep_steps} steps"] = swept
        for name in open_names:
            runs = [run for key, run in swept.items() if key.startswith(f"{name},") and run.get("loss", 99) < 99]
            rates[name] = min(runs, key=lambda run: run["loss"])["rate"]
    if part == "loss":
        timed = {f"Time to loss, {title}": time_to_loss.run(paths, flags, rates, options.batch, options.seconds)}
        time_to_loss.plot(timed, options.out / "time_to_loss.png")
        tables |= timed
    return tables


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", default=_PARTS, help=f"by default: {' '.join(_PARTS)}. Also: {_LONG_PARTS}")
    add("--data", type=Path, required=True, help="a folder with cornell/ and imdb/")
    add("--out", type=Path, default=Path("out"), help="gets results.json and the plot")
    add("--work", type=Path, help="keeps the prepared inputs and each contender's log")
    add("--ours_only", action="store_true", help="time no stock steps")
    add("--corpus", default="imdb/unlabelled.txt*", help="for `loss`: files in --data")
    add("--size", default="small" if ON_GPU else "tiny", help="for `loss`: the model's size")
    add("--seconds", type=float, default=120 if ON_GPU else 600, help="for `loss` and `accuracy`: stock's time")
    add("--batch", type=int, default=256 if ON_GPU else 48, help="for `loss`: a stock run's batch")
    add("--sweep_steps", type=int, default=2000, help="for `loss`: the length of a run that tries a rate")
    add("--rates", nargs=3, default=["?"] * 3, help="of BERT, ModernBERT and Muon; ? tries three, - leaves it out")
    add("--rows", nargs="+", default=quality.USUAL_ROWS, choices=quality.ROWS, help="for `quality`")
    add("--contenders", nargs="+", default=quality.USUAL_CONTENDERS, choices=quality.CONTENDERS, help="for `quality`")
    add("--seeds", type=int, help="for `quality`: this many for each row")
    options = parser.parse_args()

    paths = inputs.Paths(options.data, options.work or Path(tempfile.mkdtemp()))
    for folder in (paths.work, options.out):
        folder.mkdir(parents=True, exist_ok=True)
    device = torch.cuda.get_device_name() if ON_GPU else f"{os.cpu_count()} CPU cores"
    print(f"{device}, torch {torch.__version__}, transformers {transformers.__version__}")
    record = options.out / "results.json"
    results = json.loads(record.read_text()) if record.exists() else {}
    for part in options.parts:
        for title, table in measure(part, paths, options).items():
            show(title, table)
            results[title] = table
        record.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
