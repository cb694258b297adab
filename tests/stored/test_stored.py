"""What users stored with a release opens whole. `store.py` made the folders, and they are never made again."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import pipeline

from bert_hf.cli import main

FORMATS = sorted(Path(__file__).parent.glob("format_*"))


@pytest.fixture(params=FORMATS, ids=lambda folder: folder.name)
def expected(request, tmp_path, monkeypatch):
    """Works in a copy of the stored folder."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return json.loads(Path("expected.json").read_bytes())


def printed(capsys, *words):
    capsys.readouterr()
    main(words)
    return json.loads(capsys.readouterr().out)


def untimed(results):
    return {name: value for name, value in results.items() if name not in ("train_runtime", "train_tokens_per_second")}


@pytest.mark.parametrize("name", ["encoder", "classifier"])
def test_a_stored_model_gives_its_answers(expected, capsys, name):
    answers = expected[name]["answers"]
    texts = [answer["text"] for answer in answers]
    found = printed(capsys, "predict", "--model_name_or_path", name, "--use_cpu", "--text", *texts)
    assert found == [pytest.approx(answer, abs=1e-4) for answer in answers]

    if name == "encoder":
        piped = [(best["token_str"], best["score"]) for best, *_ in pipeline("fill-mask", name, device="cpu")(texts)]
    else:
        piped = [(best["label"], best["score"]) for best in pipeline("text-classification", name, device="cpu")(texts)]
    assert piped == [(answer["prediction"], pytest.approx(answer["score"], abs=1e-4)) for answer in answers]


@pytest.mark.parametrize("name", ["encoder", "classifier"])
def test_a_finished_run_is_known_again(expected, capsys, name):
    assert printed(capsys, *expected[name]["command"].split(), "--output_dir", name) == expected[name]["results"]


@pytest.mark.parametrize("name", ["killed_pretrain", "killed_classify"])
def test_a_killed_run_resumes_to_where_it_would_have_ended(expected, capsys, name):
    logged_before = json.loads(Path(name, "checkpoint-30", "trainer_state.json").read_text())["log_history"]
    results = printed(capsys, *expected[name]["command"].split(), "--output_dir", name)
    wanted = untimed(expected[name]["results"])
    if "eval_classes_absent" in results:  # format 1 left a class with no held-out row out of F1
        wanted["eval_f1_of_present"] = wanted.pop("eval_f1")
        del wanted["eval_baseline_f1"]
    assert {key: results[key] for key in wanted} == pytest.approx(wanted, rel=2e-3)
    # The log holds speeds, which a run that had started again would not repeat.
    logged = json.loads(Path(name, "trainer_state.json").read_text())["log_history"]
    assert logged[: len(logged_before)] == logged_before
