"""A classifier's results in a few lines, for a person."""

from collections.abc import Mapping

_SHOWN = {"accuracy": "accuracy", "micro_f1": "micro F1", "f1": "macro F1", "rmse": "RMSE", "mae": "MAE"}
_CONTENDERS = {
    "this model": "",
    "its teacher": "teacher_",
    "TF-IDF, linear": "tfidf_",
    "one answer for all": "baseline_",
}


def _scored_on(results: Mapping[str, float]) -> str | None:
    return next((split for split in ("test", "eval") if f"{split}_loss" in results), None)


def closing_lines(results: Mapping[str, float]) -> list[str]:
    if (split := _scored_on(results)) is None:
        return []
    metrics = [name for name in _SHOWN if f"{split}_{name}" in results]
    rows = f"{results[f'{split}_samples']:,} {'test' if split == 'test' else 'held-out'} rows"
    lines = [f"{f'On {rows}':28}" + "".join(f"{_SHOWN[name]:>10}" for name in metrics)]
    for contender, prefix in _CONTENDERS.items():
        if f"{split}_{prefix}{metrics[0]}" in results:
            values = (results[f"{split}_{prefix}{name}"] for name in metrics)
            form = "10.4g" if "rmse" in metrics else "10.1%"
            lines.append(f"  {contender:26}" + "".join(format(value, form) for value in values))
    if (
        results.get("tfidf_train_samples", results["train_samples"]) < results["train_samples"]
        and "trial_samples" not in results
    ):
        lines.append(f"To stay quick, TF-IDF learned from {results['tfidf_train_samples']:,} of the training rows.")
    if split == "eval" and "trial_samples" in results:
        lines.append("These are the figures of a trial without those rows. The saved model was then trained on all.")
    if f"{split}_calibration_error" in results:
        lines.append("coverage.csv shows how accurate the answers above each score are.")
    return lines


def remarks(results: Mapping[str, float]) -> list[str]:
    if (split := _scored_on(results)) is None:
        return []
    metric = next(name for name in ("rmse", "micro_f1", "f1") if f"{split}_{name}" in results)
    ours, theirs = results[f"{split}_{metric}"], results.get(f"{split}_tfidf_{metric}")
    if theirs is None or (ours <= theirs if metric == "rmse" else ours >= theirs):
        return []
    return [
        f"TF-IDF with a linear model does better here ({_SHOWN[metric]} {theirs:.3f} against {ours:.3f}). "
        "Try an encoder that knows this language or field, more pretraining, or --unlabelled_file."
    ]
