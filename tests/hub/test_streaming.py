"""Pretraining on a part of a Hub data set, read from a Hub of the test's own."""

import json
import shutil

import pytest

from bert_hf.errors import InputError
from tests.hub.loopback_hub import USER, Repo
from tests.support import FILLER, TINY, assert_same_weights, pretrain_tiny

SHARDS, ROWS = 40, 300


def shards(ending=""):
    def shard(number):
        texts = (f"{' '.join(FILLER[row % 7 :])} {number} {row}{ending}" for row in range(ROWS))
        return "".join(json.dumps({"id": row, "text": text}) + "\n" for row, text in enumerate(texts)).encode()

    return {f"train-{number:05}.jsonl": shard(number) for number in range(SHARDS)}


def test_a_run_reads_what_it_can_use_from_many_shards_and_resumes_exactly(hub, python, tmp_path, monkeypatch):
    hub.repos[f"{USER}/web"] = Repo(False, {"main": shards()})
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    command = ["-m", "bert_hf", "pretrain", "--dataset_name", f"{USER}/web", "--streaming", "--output_dir", "out"]
    command += ["--config_overrides", TINY, "--vocab_size", 350, "--max_seq_length", 32, "--bf16", False]
    command += ["--max_steps", 10, "--per_device_train_batch_size", 8, "--save_steps", 6]
    results = json.loads(python(*command).stdout)
    assert results["train_epochs"] < 1 and results["lines"] < SHARDS * ROWS / 20
    assert 16 <= len(hub.downloaded) <= 17  # `datasets` may look into the first, for its columns

    def back_to_the_checkpoint():
        record = tmp_path / "out" / "run.json"
        record.write_text(json.dumps(json.loads(record.read_text()) | {"finished": False}))
        shutil.rmtree(tmp_path / "out" / "checkpoint-10", ignore_errors=True)

    shutil.copytree(tmp_path / "out", tmp_path / "whole")
    back_to_the_checkpoint()
    hub.repos[f"{USER}/web"] = Repo(False, {"main": shards(" changed")})
    assert "Resuming from" in python(*command).stderr
    assert_same_weights(tmp_path / "out", tmp_path / "whole")

    back_to_the_checkpoint()
    shutil.rmtree(tmp_path / "cache")
    assert "has changed since this run began" in python(*command, check=False).stderr


def test_only_a_hub_data_set_streams(tmp_path, corpus):
    with pytest.raises(InputError, match="--dataset_name"):
        pretrain_tiny(corpus, tmp_path, streaming=True)
