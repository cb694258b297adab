"""What users stored with a release opens whole. `store.py` made the folders, and they are never made again."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import pipeline

from bert_hf.cli import main

HERE = Path(__file__).parent
EXPECTED = {
    folder.name: json.loads((folder / "expected.json").read_bytes()) for folder in sorted(HERE.glob("format_*"))
}
MODELS = [(version, name) for version, runs in EXPECTED.items() for name in runs if "answers" in runs[name]]
KILLED = [(version, name) for version, runs in EXPECTED.items() for name in runs if "answers" not in runs[name]]


@pytest.fixture
def expected(version, name, tmp_path, monkeypatch):
    """Works in a copy of the stored folder."""
    others = [other for other in EXPECTED[version] if other not in (name, "encoder")]
    monkeypatch.chdir(shutil.copytree(HERE / version, tmp_path / "stored", ignore=shutil.ignore_patterns(*others)))
    return EXPECTED[version][name]


def printed(capsys, *words):
    capsys.readouterr()
    main(words)
    return json.loads(capsys.readouterr().out)


def untimed(results):
    return {name: value for name, value in results.items() if name not in ("train_runtime", "train_tokens_per_second")}


@pytest.mark.parametrize(("version", "name"), MODELS)
def test_a_stored_model_gives_its_answers(expected, capsys, name):
    answers = expected["answers"]
    texts = [answer["text"] for answer in answers]
    found = printed(capsys, "predict", "--model_name_or_path", name, "--use_cpu", "--text", *texts)
    assert found == [answer | {"score": pytest.approx(answer["score"], abs=1e-4)} for answer in answers]

    wanted = [(answer["prediction"], pytest.approx(answer["score"], abs=1e-4)) for answer in answers]
    if name == "encoder":
        piped = pipeline("fill-mask", name, device="cpu")(texts)
        assert [(best["token_str"].strip(), best["score"]) for best, *_ in piped] == wanted
    elif name == "classifier":
        piped = pipeline("text-classification", name, device="cpu")(texts)
        assert [(best["label"], best["score"]) for best in piped] == wanted


@pytest.mark.parametrize(("version", "name"), MODELS)
def test_a_finished_run_is_known_again(expected, capsys, name):
    assert printed(capsys, *expected["command"].split(), "--output_dir", name) == expected["results"]


@pytest.mark.parametrize(("version", "name"), KILLED)
def test_a_killed_run_resumes_to_where_it_would_have_ended(expected, capsys, name):
    state = Path(name, "checkpoint-30", "trainer_state.json")  # absent if an earlier step was under way
    logged_before = json.loads(state.read_text())["log_history"] if state.exists() else []
    results = printed(capsys, *expected["command"].split(), "--output_dir", name)
    wanted = untimed(expected["results"])
    if "eval_classes_absent" in results:  # format 1 left a class with no held-out row out of F1
        wanted["eval_f1_of_present"] = wanted.pop("eval_f1")
        del wanted["eval_baseline_f1"]
    if wanted.pop("trial_samples", None):  # its scores were a trial's on a tenth of the rows, and are now the probe's
        wanted = {key: value for key, value in wanted.items() if not key.startswith(("eval_", "tfidf_"))}
    elif wanted.pop("eval_calibration_error", None):  # these two were of the rows that had set the calibration
        del wanted["eval_loss"]
    if results.get("baseline") == "crf":  # it was each word's commonest tag
        wanted = {key: value for key, value in wanted.items() if "_baseline_" not in key}
    if "unlabelled_samples" in wanted:  # format 2 stored no pseudo-labels, and they are now mixed by cross-validation
        assert results["train_loss"] < 1.25 * wanted.pop("train_loss")
    assert {key: results[key] for key in wanted} == pytest.approx(wanted, rel=2e-3)
    # The log holds speeds, which a run that had started again would not repeat.
    logged = json.loads(Path(name, "trainer_state.json").read_text())["log_history"]
    assert logged[: len(logged_before)] == logged_before
