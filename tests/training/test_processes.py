"""Two real ranks on the CPU, through `accelerate launch`."""

import csv
import json
import os
import signal
import time

import psutil
import pytest

from bert_hf.errors import InputError
from tests.support import (
    TINY,
    answers,
    assert_same_weights,
    classify_tiny,
    finish,
    history,
    pretrain_tiny,
    start,
    tag_tiny,
)
from tests.training.test_step import SGD


def flags(**options):
    return [word for name, value in options.items() for word in (f"--{name}", value)]


def pretraining(corpus, folder, **options):
    usual = {"train_file": corpus, "output_dir": folder, "config_overrides": TINY, "vocab_size": 350, "bf16": False}
    return ["run_pretrain.py", *flags(**usual | {"max_seq_length": 32} | options)]


def assert_same_run(first, second):
    assert history(first, "loss") == pytest.approx(history(second, "loss"), rel=1e-4)
    assert_same_weights(first, second, 1e-4)
    results = [json.loads((folder / "all_results.json").read_text()) for folder in (first, second)]
    timeless = [{k: v for k, v in found.items() if "runtime" not in k and "second" not in k} for found in results]
    assert timeless[0].pop("eval_model", None) == timeless[1].pop("eval_model", None)
    assert timeless[0] == pytest.approx(timeless[1], rel=1e-3)


# The third step has one sample, so one rank has none.
FEW_SAMPLES = SGD | {"max_train_samples": 17, "max_steps": 4, "learning_rate": 0.05}
# A fitted head, calibration and the words' weight would each magnify the rounding in which two runs differ.
CLASSIFYING = FEW_SAMPLES | {"per_device_eval_batch_size": 4, "fit_head": False, "calibrate": False, "adapt_epochs": 1}
CLASSIFYING |= {"word_path": False}
LONG = {"config_overrides": f"{TINY},hidden_dropout_prob=0.1", "max_steps": 150, "save_steps": 10}


@pytest.fixture(scope="module")
def two(tmp_path_factory, corpus, encoder, reviews, tagged):
    """The folder of several jobs on two ranks. Starting ranks takes longer than a job, so one launch runs them all."""
    root = tmp_path_factory.mktemp("two")
    (root / "test.csv").write_text(
        "text,label\n" + "".join(f"{'film ' * (n * 7 % 11)}yes,{'good' if n % 3 else 'bad'}\n" for n in range(11))
    )
    split = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "per_device_eval_batch_size": 3}
    jobs = [pretraining(corpus, root / name, objective=name, **FEW_SAMPLES, **split) for name in ("mlm", "mlm+nsp")]
    jobs.append(pretraining(corpus, root / "long", **LONG))
    tuning = {"model_name_or_path": encoder, "per_device_train_batch_size": 4, "bf16": False}
    files = {"train_file": reviews, "test_file": root / "test.csv", "output_dir": root / "classifier"}
    jobs.append(["run_classify.py", *flags(**tuning, **files, **CLASSIFYING)])
    by_default = flags(train_file=reviews, output_dir=root / "default", validation_split_percentage=20, bf16=False)
    jobs.append(["run_classify.py", *by_default, "--model_name_or_path", encoder, encoder])
    jobs.append(["run_tag.py", *flags(**tuning, train_file=tagged, output_dir=root / "tagger", max_steps=8)])
    (root / "jobs.py").write_text(
        "import os, pathlib, runpy, sys\n"
        f"for sys.argv in {[list(map(str, words)) for words in jobs]}:\n"
        "    runpy.run_path(sys.argv[0], run_name='__main__')\n"
        "    if os.environ['RANK'] == '0':\n"
        "        cache = pathlib.Path(os.environ['HF_DATASETS_CACHE'])\n"
        "        print('prepared files:', len(list(cache.glob('bert_hf/*/*/*.arrow'))), flush=True)\n"
    )
    (root / "output").write_text(finish(start(root / "jobs.py", ranks=2, HF_DATASETS_CACHE=str(root / "cache"))))
    return root


def test_the_first_rank_prepares_the_data_for_all(two):
    first_job, _, rest = (two / "output").read_text().partition("prepared files: ")
    assert first_job.count("Training the tokenizer") == 1 and "each of 2 processes" in first_job
    assert rest.startswith("3\n")  # the lines, their hashes and their tokens


@pytest.mark.parametrize("objective", ["mlm", "mlm+nsp"])
def test_pretraining_on_two_ranks_equals_one(tmp_path, corpus, two, objective):
    pretrain_tiny(corpus, tmp_path, objective=objective, **FEW_SAMPLES)
    assert_same_run(tmp_path, two / objective)


def test_tagging_on_two_ranks_equals_one(tmp_path, encoder, tagged, two):
    tag_tiny(encoder, tagged, tmp_path, max_steps=8)
    assert_same_weights(two / "tagger", tmp_path, tolerance=2e-4)


def test_classifying_on_two_ranks_equals_one_and_counts_each_row_once(tmp_path, encoder, reviews, two):
    classify_tiny(encoder, reviews, tmp_path, test_file=[str(two / "test.csv")], **CLASSIFYING)
    assert_same_run(tmp_path, two / "classifier")

    def column(folder, file, name):
        return [row[name] for row in csv.DictReader((folder / file).read_text().splitlines())]

    assert column(two / "classifier", "per_class.csv", "support") == ["4", "7"]
    assert column(two / "classifier", "mistakes.csv", "row") == column(tmp_path, "mistakes.csv", "row") != []


def test_the_default_classifier_on_two_ranks_answers_as_on_one(tmp_path, encoder, reviews, two):
    classify_tiny(
        encoder, reviews, tmp_path, max_steps=None, per_device_train_batch_size=None, validation_split_percentage=20
    )
    texts = ["a splendid film", "the story was tiresome", "yes"]
    assert answers(two / "default", *texts) == [
        row | {"score": pytest.approx(row["score"], abs=1e-3)} for row in answers(tmp_path, *texts)
    ]


def test_a_signal_to_one_rank_saves_all_and_the_resume_is_exact(tmp_path, corpus, two):
    words = pretraining(corpus, tmp_path / "stopped", **LONG)
    launcher = start(*words, ranks=2)
    while not list((tmp_path / "stopped").glob("checkpoint-*")) and launcher.poll() is None:
        time.sleep(0.01)
    [second] = [child for child in psutil.Process(launcher.pid).children() if child.environ().get("RANK") == "1"]
    os.kill(second.pid, signal.SIGTERM)
    assert "Stopped and saved" in finish(launcher, status=1)
    assert "Resuming from" in finish(start("-m", "bert_hf", "pretrain", *words[1:], ranks=2))
    assert_same_weights(two / "long", tmp_path / "stopped")


def test_ranks_wait_out_a_slow_preparation_and_share_its_error(tmp_path):
    script = tmp_path / "slow.py"
    script.write_text(
        "import pathlib, time\n"
        "from bert_hf.errors import InputError\n"
        "from bert_hf.training.processes import Processes\n"
        "processes = Processes(timeout_seconds=8)\n"
        "def prepare():\n"
        "    time.sleep(10)  # longer than the launcher's own group would wait\n"
        "    raise InputError(f'bad row, met by rank {processes.rank}')\n"
        "try:\n"
        "    processes.in_turn(prepare)\n"
        "except InputError as error:\n"
        "    pathlib.Path(__file__).with_name(f'rank{processes.rank}').write_text(str(error))\n"
    )
    finish(start(script, ranks=2))
    for rank in (0, 1):  # each in a file of its own: what ranks print interleaves
        assert (tmp_path / f"rank{rank}").read_text() == "bad row, met by rank 0"


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("WORLD_SIZE", "2", "have not joined one group"),
        ("ACCELERATE_USE_FSDP", "true", "FSDP is not supported"),
        ("ACCELERATE_USE_DEEPSPEED", "true", "DeepSpeed is not supported"),
    ],
)
def test_launches_that_cannot_work_are_refused(tmp_path, corpus, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(InputError, match=message):
        pretrain_tiny(corpus, tmp_path)
