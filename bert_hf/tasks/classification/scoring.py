"""A run's scores: its classifier's beside its rivals', and those in a few lines for a person."""

from typing import Any

import numpy as np
from transformers import EvalPrediction

from bert_hf.data.rows import TokenizedRows
from bert_hf.hub.card import Summary
from bert_hf.inference.scores import TITLES, Scores, prefixed, score_table, scored_split, shown, without_intervals
from bert_hf.runs.run import Run
from bert_hf.tasks.classification import metrics
from bert_hf.tasks.classification.baseline import WordCountModel
from bert_hf.tasks.classification.calibration import Calibration, Calibrator
from bert_hf.tasks.classification.data import LabelledData
from bert_hf.tasks.classification.labels import MULTI_LABEL
from bert_hf.tasks.classification.probe import Probe
from bert_hf.tasks.classification.reports import Scored
from bert_hf.tasks.classification.teaching import Teacher
from bert_hf.tasks.fine_tuning import lines_on_seen_rows, mark_if_chosen, rows_scored

_BASELINES = {"tfidf": "TF-IDF, linear", "nbsvm": "NBSVM"}
_NO_SCORE = (
    "This classifier knows its classes by their names alone, and has no score. Its probabilities are not calibrated. "
    "Label some rows, and give them as --test_file to score it or as --train_file to improve it."
)
_FEWEST_ROWS_TO_TELL = 40  # on fewer, a model that is right three times in four may pass for guessing


def validation(data: LabelledData, rows: dict[str, TokenizedRows], calibrator: Calibrator) -> dict[str, Any]:
    """The arguments by which `fit` validates after each epoch."""
    split, problem_type = "selection" if "selection" in rows else "eval", data.labels.problem_type

    def compute_metrics(found: EvalPrediction) -> Scores:
        # With several labels a row, each epoch is judged at the threshold that it would be saved with.
        fitted = calibrator.fit(found.predictions, found.label_ids) if problem_type == MULTI_LABEL else Calibration()
        logits = fitted.logits(found.predictions)
        return without_intervals(metrics.score(logits, found.label_ids, problem_type, fitted.threshold))

    return {"validation": rows.get(split), "compute_metrics": compute_metrics}


def all_scores(
    run: Run, data: LabelledData, scored: dict[str, Scored], probe: Probe, teacher_name: str | None
) -> Scores:
    """`scored` has the answers for `eval` and `test`, and for `probe` where those are not the probe's."""
    problem_type, scores = data.labels.problem_type, dict[str, Any](mark_if_chosen(run))
    held_out = {name: answers for name, answers in scored.items() if name != "probe"}
    for name, answers in scored.items():
        scores |= prefixed(name, answers.metrics(data.training.labels if name in held_out else None))
    if not held_out:
        return scores
    if data.drawn_at_random is not None and (unseen := scored.get("probe") or scored.get("eval")):
        is_random = np.isin(unseen.split.rows, data.drawn_at_random)
        if is_random.any() and unseen.split.examples is data.training.examples:
            found = metrics.score(unseen.logits[is_random], unseen.labels[is_random], problem_type, unseen.threshold)
            scores |= prefixed("random", metrics.main_ones(found) | {"samples": int(is_random.sum())})
    if "eval" in scored:
        scores["eval_model"] = "probe" if data.has_few_labels else "saved model"

    def add_rival(rival: str, split: str, logits: np.ndarray, threshold: float) -> None:
        found = metrics.score(scored[split].padded(logits), scored[split].labels, problem_type, threshold)
        scores.update(prefixed(f"{split}_{rival}", metrics.main_ones(found)))

    # The baselines learn from the rows that the scored model learned from, and get their thresholds in the same way.
    baselines = WordCountModel(problem_type, len(data.labels.names), data.weights)
    if "test" in scored or not data.has_few_labels:
        scores["tfidf_train_samples"] = baselines.fit_split(data.training).rows
    found = {
        name: baselines.scores_of_split(rows.split)
        for name, rows in held_out.items()
        if name == "test" or not data.has_few_labels
    }
    if "eval" in scored and data.has_few_labels:
        found["eval"] = baselines.cross_validate(data.training, probe.rows, probe.folds)
    for name in baselines.names:
        calibration = Calibration()
        if "eval" in scored:
            calibration, logits = Calibrator(problem_type == MULTI_LABEL).cross_fit(
                found["eval"][name], scored["eval"].labels
            )
            add_rival(name, "eval", logits, calibration.threshold)
        if "test" in scored:
            add_rival(name, "test", calibration.logits(found["test"][name]), calibration.threshold)

    # With few labels, a teacher has learned from the rows of `eval`.
    if teacher_name and (splits := held_out.keys() - ({"eval"} if data.has_few_labels else set())):
        teacher = Teacher(run, teacher_name, data)
        for split in sorted(splits):
            add_rival("teacher", split, teacher.logits(scored[split].split), teacher.threshold)

    last = scored.get("test") or scored["eval"]
    if metrics.is_no_better_than_guessing(last.decisions, last.labels, problem_type):
        scores["learned_nothing" if len(last.labels) >= _FEWEST_ROWS_TO_TELL else "too_few_rows_to_tell"] = True
    return scores


def summarize(results: Scores) -> Summary:
    if (split := scored_split(results)) is None:
        return Summary(lines_on_seen_rows(results), [_NO_SCORE] if results.get("from_names_alone") else [])
    heading, model = rows_scored(results, split), "this model"
    is_of_the_probe = results.get(f"{split}_model") == "probe"
    if is_of_the_probe:
        heading, model = f"Cross-validated on {results['eval_samples']:,} rows", "the frozen encoder"
    elif split == "eval" and "trial_samples" in results:  # of a run that an earlier release finished
        model = "a trial without them"
    best = _better_baseline(results, split)
    rivals = {"teacher": "its teacher", best: _BASELINES[best], "baseline": "one answer for all"}
    lines = score_table(results, heading, {split: model} | prefixed(split, rivals))
    lines += lines_on_seen_rows(results)
    if split == "eval" and (count := results.get("random_samples")):
        metric = next(name for name in ("rmse", "micro_f1", "accuracy") if f"random_{name}" in results)
        lines.append("Most of these rows were chosen for being hard, so the model will do better on the others.")
        score = f"{TITLES[metric]} is {shown(results, f'random_{metric}')}"
        lines.append(f"On the {count:,} that were picked at random, the frozen encoder's {score}.")
    if absent := results.get(f"{split}_classes_absent"):
        lines.append(f"{absent} of the model's classes have no row here. They were not scored, and count as 0 in F1.")
    if results.get("stayed_frozen"):
        why = "did worse on the held-out rows" if "train_steps" in results else "needs more labelled rows"
        lines.append(f"The saved model's encoder is frozen, since tuning {why}.")
    elif is_of_the_probe:
        lines.append("The saved model was then tuned on all labelled rows, so only a --test_file can score it.")
    if results.get("tfidf_train_samples", np.inf) < results["train_samples"] and "trial_samples" not in results:
        lines.append(
            f"To stay quick, the baselines learned from {results['tfidf_train_samples']:,} of the training rows."
        )
    if f"{split}_calibration_error" in results:
        lines.append("coverage.csv shows how accurate the answers above each score are.")
    return Summary(lines, _remarks(results, split, model))


def _remarks(results: Scores, split: str, model: str) -> list[str]:
    if results.get("too_few_rows_to_tell"):
        return [f"{results[f'{split}_samples']} rows are too few to tell whether {model} does better than guessing."]
    if results.get("learned_nothing"):
        return [
            f"{model.capitalize()} has learned nothing that these rows can show: it does no better than guessing. "
            "Check the data with `bert-hf inspect`, then try more data, a longer run or another encoder."
        ]
    accuracy, of_one_answer = (results.get(f"{split}{name}_accuracy", 0) for name in ("", "_baseline"))
    if accuracy < of_one_answer and f"{split}_micro_f1" not in results:
        return [
            f"Always giving the commonest label is more accurate than {model} ({of_one_answer:.1%} against "
            f"{accuracy:.1%}). If accuracy matters more than the rare classes, pass --class_weights none."
        ]
    metric, best = _main_metric(results, split), _better_baseline(results, split)
    ours, theirs = results[f"{split}_{metric}"], results.get(f"{split}_{best}_{metric}")
    if theirs is None or (ours <= theirs if metric == "rmse" else ours >= theirs):
        return []
    advice = " or more pretraining" if "unlabelled_samples" in results else ", more pretraining, or --unlabelled_file"
    return [
        f"{'NBSVM' if best == 'nbsvm' else 'TF-IDF with a linear model'} does better here than {model} "
        f"({TITLES[metric]} {theirs:.3f} against {ours:.3f}). "
        f"Try an encoder that knows this language or field{advice}."
    ]


def _main_metric(results: Scores, split: str) -> str:
    return next(name for name in ("rmse", "micro_f1", "f1") if f"{split}_{name}" in results)


def _better_baseline(results: Scores, split: str) -> str:
    """A regression has TF-IDF alone."""
    metric = _main_metric(results, split)
    return max(_BASELINES, key=lambda name: results.get(f"{split}_{name}_{metric}", -1))
