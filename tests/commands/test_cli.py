import json
import re

import pytest

from bert_hf.arguments import PretrainArguments
from bert_hf.cli import main
from bert_hf.flags import parse_flags
from tests.support import TINY, finish, start


def test_only_the_flags_given_are_set():
    words = "--train_file a b --whole_word_mask --cuda_graphs false --learning_rate 1e-3 --gradient_checkpointing"
    assert parse_flags(PretrainArguments, words.split()) == {
        "train_file": ["a", "b"],
        "whole_word_mask": True,
        "cuda_graphs": False,
        "training": {"learning_rate": 1e-3, "gradient_checkpointing": True},
    }


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("pretrain --learning_rat 1", "did you mean --learning_rate"),
        ("pretrain --train_file x.txt", "with --output_dir"),
        ("classify --output_dir x", "--train_file"),
        ("tag --output_dir x", "--train_file"),
        ("predict --model_name_or_path x", "either --text or --input_file"),
        ("inspect --train_file missing.csv", "missing.csv: there is no such file"),
        ("train", "train is not a command"),
    ],
)
def test_mistakes_end_in_a_message(words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        main(words.split())


def test_help_and_inspect_import_no_torch(reviews):
    script = (
        "import contextlib, sys; from bert_hf.cli import main\n"
        "with contextlib.suppress(SystemExit): main(['classify', '--help'])\n"
        "main(['inspect', '--train_file', sys.argv[1]])\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    output = finish(start("-c", script, reviews))
    assert "--adapt_epochs" in output and "--learning_rate" in output and '"rows": 120' in output


def test_the_demo_runs_offline(tmp_path):
    output = finish(start("-m", "bert_hf", "demo", "--output_dir", tmp_path))
    predictions = json.loads(output[output.rindex("\n[\n") :])
    assert [row["prediction"] for row in predictions] == ["positive", "negative"] * 2
    assert "Warning" not in output


def test_a_script_with_no_main_guard_runs_once_with_data_workers(tmp_path, corpus):
    flags = {"output_dir": str(tmp_path / "out"), "config_overrides": TINY, "max_steps": 2, "use_cpu": True}
    flags |= {"dataloader_num_workers": 1, "gradient_checkpointing": True}
    (tmp_path / "script.py").write_text(f"import bert_hf\nprint('started')\nbert_hf.pretrain({corpus!r}, **{flags})")
    output = finish(start(tmp_path / "script.py"))
    assert output.count("started") == 1 and "Warning" not in output


def test_results_are_utf8_whatever_the_locale(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\nfine,好\ndull,bad\n", "utf-8")
    process = start("-m", "bert_hf", "inspect", "--train_file", tmp_path / "a.csv", PYTHONIOENCODING="ascii")
    assert "好" in finish(process)


def test_a_person_gets_a_few_lines_and_a_table_and_a_program_gets_json(encoder, reviews, tmp_path, capsys, monkeypatch):
    flags = f"--train_file {reviews} --output_dir {tmp_path} --max_steps 60 --use_cpu"
    main(f"classify --model_name_or_path {encoder} {flags}".split())
    shown = capsys.readouterr().err
    assert shown.count("  loss ") == 10 and "grad_norm" not in shown and "rows to train on" in shown
    evaluate = f"evaluate --model_name_or_path {tmp_path} --test_file {reviews}".split()
    main(evaluate)
    accuracy = json.loads(capsys.readouterr().out)["test_accuracy"]
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    main(evaluate)
    printed = capsys.readouterr()
    assert not printed.out and re.search(rf"this model +{accuracy:.1%} \(", printed.err)
