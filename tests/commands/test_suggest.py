"""From a sheet of unlabelled texts to a classifier: rounds of `suggest`, from the shell and from Python."""

import json

import numpy as np
import openpyxl
import pandas as pd
import pytest

import bert_hf
from bert_hf.cli import main
from bert_hf.data.splits import random_sample
from bert_hf.errors import InputError
from bert_hf.tasks.classification.embedding import Embedder
from tests.commands.test_evidence import CPU, TOPICS, about_topics


@pytest.fixture
def truth(request):
    """Each test has texts of its own, so that none finds another's rounds in the cache."""
    frame = about_topics(400).drop_duplicates("text")
    return frame.assign(text=frame["text"] + f" {len(request.node.name)}").set_axis(
        [f"r{n}" for n in range(len(frame))]
    )


def test_rounds_from_python(truth, encoder, monkeypatch, tmp_path, caplog):
    sheet = truth[["text"]].assign(channel=["mail", "chat"] * (len(truth) // 2) + ["mail"] * (len(truth) % 2))
    sheet = pd.concat([sheet, sheet[:50].assign(text=sheet["text"].str.upper())])  # copies, under the same index
    sheet.index = [*truth.index, *range(50)]
    embedded, embed = [], Embedder.__call__
    monkeypatch.setattr(Embedder, "__call__", lambda self, columns: embedded.extend(columns[0]) or embed(self, columns))
    offered, reports = [], []
    for _ in range(4):
        todo = bert_hf.suggest(sheet, count=40, model_name_or_path=encoder, use_cpu=True)
        assert list(todo) == ["text", "channel", "label", "suggested_label", "score", "picked"]
        assert todo["text"].equals(sheet.loc[todo.index, "text"]) and todo["label"].isna().all()
        assert (todo["picked"] == "random").sum() == 4
        sheet.loc[todo.index, "label"] = truth["label"]
        offered += list(todo["text"].str.lower())
        reports.append(todo.attrs)
    assert len(set(offered)) == 160 and (todo["suggested_label"] == truth["label"][todo.index]).mean() > 0.8
    assert len([text for text in embedded if text not in TOPICS]) == len(truth)
    assert "moved" not in reports[1] and reports[3]["moved"] < 0.1 and reports[3]["random_samples"] >= 12

    caplog.set_level("INFO", "bert_hf")
    model = bert_hf.classify(sheet, model_name_or_path=encoder, output_dir=tmp_path, max_steps=2, **CPU)
    assert (model.metrics["train_samples"], model.metrics["unlabelled_samples"]) == (160, len(truth) - 160)
    assert 16 <= model.metrics["random_samples"] < 40 and "picked at random" in caplog.text


@pytest.mark.parametrize("ending", ["xlsx", "csv"])
def test_rounds_from_the_shell(truth, encoder, tmp_path, monkeypatch, capsys, ending):
    monkeypatch.chdir(tmp_path)
    truth["text"] = [f"{['=1+', '', '@'][n % 3]}{text}" for n, text in enumerate(truth["text"])]
    label_of, book = dict(zip(truth["text"], truth["label"], strict=True)), openpyxl.Workbook()
    for row in [("ticket id", "message", "score"), *((n, text, 5) for n, text in enumerate(truth["text"]))]:
        book.active.append(row)
    for cell in book.active["B"]:
        cell.data_type = "s"
    book.save("sheet.xlsx")
    files, usual = ["sheet.xlsx"], ["--model_name_or_path", encoder, "--use_cpu"]

    def suggest(name):
        main(
            [
                "suggest",
                "--train_file",
                *files,
                "--count",
                "30",
                "--output_file",
                name,
                "--class_names",
                *TOPICS,
                *usual,
            ]
        )
        return json.loads(capsys.readouterr().out)

    for name in (f"round1.{ending}", f"round2.{ending}"):
        assert suggest(name) == suggest(name)  # nothing is filled in yet, so nothing is lost
        if ending == "xlsx":
            book = openpyxl.load_workbook(name)
            assert {cell.data_type for cell in book.active["C"]} == {"s"}
            for number, ticket, text, _, label, *_ in list(book.active.rows)[1:]:
                assert number.value == ticket.value + 2
                label.value = label_of[text.value]
            book.save(name)
        else:
            rows = pd.read_csv(name)
            assert not rows["message"].str.startswith(("=", "@")).any()
            rows.assign(label=rows["message"].str.lstrip("'").map(label_of)).to_csv(name, index=False)
        filled = (tmp_path / name).read_bytes()
        with pytest.raises(SystemExit, match="may have labels in it"):
            suggest(name)
        assert (tmp_path / name).read_bytes() == filled
        files.append(name)
    report = suggest(f"unfilled.{ending}")
    assert (report["texts"], report["labelled"]) == (len(truth), 60) and "moved" in report

    # The last file has guesses and no labels.
    files.append(f"unfilled.{ending}")
    main(["classify", "--train_file", *files, "--output_dir", "c", "--max_unlabelled_samples", "0", *usual])
    results = json.loads(capsys.readouterr().out)
    assert results["train_samples"] == 60 and "unlabelled_samples" not in results and results["eval_accuracy"] > 0.8


def test_several_labels(truth, encoder):
    truth["label"] = [f"{label}|yes" if "yes" in text else label for text, label in truth.to_numpy()]
    sheet = truth.assign(label=truth["label"][:90])
    todo = bert_hf.suggest(sheet, count=20, model_name_or_path=encoder, problem_type="multi_label_classification")
    assert todo["label"].isna().all() and len(todo) == 20
    assert (
        np.mean(
            [
                topic.split("|")[0] in str(guess)
                for topic, guess in zip(truth["label"][todo.index], todo["suggested_label"], strict=True)
            ]
        )
        > 0.6
    )


def test_the_labelled_rows_choose_among_encoders_and_the_last_rows_end_the_loop(truth, encoder):
    sheet = truth.assign(label=truth["label"][3:])
    assert list(bert_hf.suggest(sheet, model_name_or_path=[encoder, encoder]).index) == list(truth.index[:3])
    with pytest.raises(InputError, match="Every text has a label"):
        bert_hf.suggest(truth, model_name_or_path=encoder)


@pytest.mark.parametrize("seed", range(5))
def test_the_random_sample_is_known_again_from_the_sheet_alone(seed):
    rng = np.random.default_rng(seed)
    ids, is_labelled, drawn = rng.integers(2**63, size=2000).astype(np.uint64), np.zeros(2000, bool), []
    for _ in range(4):
        drawn += random_sample(ids, is_labelled)[1][:10].tolist()
        is_labelled[[*drawn, *rng.choice(2000, 90)]] = True
    is_labelled[drawn.pop(20)] = False  # a row that the person could not label
    order = rng.permutation(2000)
    found = order[random_sample(ids[order], is_labelled[order])[0]]
    assert set(drawn) <= set(found) and len(found) < 55


def test_a_few_stray_empty_labels_start_no_self_training(truth, encoder, tmp_path):
    sheet = truth[:100].assign(label=truth["label"][:97])
    metrics = bert_hf.classify(sheet, model_name_or_path=encoder, output_dir=tmp_path, **CPU).metrics
    assert metrics["skipped rows with no label"] == 3 and "unlabelled_samples" not in metrics
