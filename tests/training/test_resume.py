"""Checkpoints, signals, and the output folder."""

import json
import os
import shutil
import signal

import pytest
import torch

from bert_hf.errors import InputError, RunStopped
from bert_hf.runs.folder import RunFolder
from bert_hf.training.fast.gradients import Gradients
from tests.support import TINY, assert_same_weights, classify_tiny, history, pretrain_tiny, weights
from tests.training.kill_trial import trial

RUN = {
    "config_overrides": f"{TINY},hidden_dropout_prob=0.1,attention_probs_dropout_prob=0.1",
    "objective": "mlm+nsp",
    "max_steps": 12,
    "max_train_samples": 36,  # five steps an epoch, the last one short
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
}


@pytest.fixture(scope="module")
def whole(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("whole")
    pretrain_tiny(corpus, folder, **RUN)
    return folder


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


@pytest.mark.parametrize(("step", "number", "workers"), [(7, signal.SIGTERM, 0), (5, signal.SIGINT, 2)])
def test_a_signal_saves_and_the_resume_is_exact(tmp_path, corpus, whole, at_batch, step, number, workers):
    at_batch(2 * step, lambda _: os.kill(os.getpid(), number))
    with pytest.raises(RunStopped, match=f"saved at step {step}"):
        pretrain_tiny(corpus, tmp_path, **RUN)
    assert checkpoints(tmp_path) == [f"checkpoint-{step}"] and not (tmp_path / "model.safetensors").exists()
    seen = at_batch(0)
    results = pretrain_tiny(corpus, tmp_path, **RUN, dataloader_num_workers=workers)
    assert results["train_loss"] == pytest.approx(json.loads((whole / "all_results.json").read_text())["train_loss"])
    assert len(seen) == 2 * (12 - step)
    assert_same_weights(tmp_path, whole)


@pytest.mark.parametrize("batch", [5, 30])  # within the adaptation, and within the classifier's second epoch
def test_a_classifier_resumes_in_either_stage(tmp_path, encoder, reviews, at_batch, batch):
    options = {"adapt_epochs": 0.5, "max_steps": 42, "metric_for_best_model": "loss", "greater_is_better": True}
    expected = classify_tiny(encoder, reviews, tmp_path / "whole", **options, learning_rate=3e-3)
    state = json.loads((tmp_path / "whole" / "trainer_state.json").read_text())
    losses = history(tmp_path / "whole", "eval_loss")
    assert state["best_metric"] == max(losses) > losses[-1]
    last = classify_tiny(
        encoder, reviews, tmp_path / "last", **options | {"greater_is_better": False}, learning_rate=3e-3
    )
    assert expected["eval_loss"] != last["eval_loss"]  # the chosen weights are the ones that are scored
    at_batch(batch)
    with pytest.raises(RunStopped):
        classify_tiny(encoder, reviews, tmp_path / "resumed", **options, learning_rate=3e-3)
    assert bool(checkpoints(tmp_path / "resumed" / "adapted")) == (batch == 5)
    classify_tiny(encoder, reviews, tmp_path / "resumed", **options, learning_rate=3e-3)
    assert_same_weights(tmp_path / "resumed", tmp_path / "whole")


@pytest.mark.parametrize("damaged", [False, True])
def test_resuming_from_the_last_step_or_past_a_damaged_checkpoint(tmp_path, corpus, whole, at_batch, damaged):
    pretrain_tiny(corpus, tmp_path, **RUN, save_steps=3)
    assert checkpoints(tmp_path) == ["checkpoint-12", "checkpoint-9"]
    record = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(record | {"finished": False}))
    if damaged:
        (tmp_path / "checkpoint-12" / "optimizer.pt").unlink()
    seen = at_batch(0)
    assert "eval_loss" in pretrain_tiny(corpus, tmp_path, **RUN, save_steps=3)
    assert len(seen) == 6 * damaged
    assert_same_weights(tmp_path, whole)


def test_kills_at_random_moments_lose_nothing(tmp_path):
    assert trial(tmp_path, kills=3, seed=0)["kills"] == 3  # it compares the weights after each


def test_checkpoints_follow_the_clock(tmp_path, corpus):
    pretrain_tiny(corpus, tmp_path, save_minutes=1e-9)
    assert checkpoints(tmp_path) == ["checkpoint-2", "checkpoint-3"]


def test_a_nan_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path, corpus, at_batch):
    at_batch(11, lambda gradients: gradients.trained[1].data.fill_(torch.nan))
    with pytest.raises(RunStopped, match=r"NaN\) at step 6.*checkpoint-4 is the last good"):
        pretrain_tiny(corpus, tmp_path, **RUN, save_steps=4, logging_steps=100)
    assert checkpoints(tmp_path) == ["checkpoint-4"] and not (tmp_path / "model.safetensors").exists()
    assert all(values.isfinite().all() for values in weights(tmp_path / "checkpoint-4").values())


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, corpus, whole, at_batch, monkeypatch):
    save = torch.save
    at_batch(11, lambda _: monkeypatch.setattr(torch, "save", lambda value, _: save(value, "/dev/full")))
    with pytest.raises(RunStopped, match="Is the disk full"):
        pretrain_tiny(corpus, tmp_path, **RUN, save_steps=4, save_total_limit=1)
    assert checkpoints(tmp_path) == ["checkpoint-4"] and not list(tmp_path.glob(".partial*"))
    monkeypatch.undo()
    pretrain_tiny(corpus, tmp_path, **RUN)
    assert_same_weights(tmp_path, whole)


def test_another_run_in_a_used_folder_is_refused_by_name(tmp_path, corpus, at_batch):
    at_batch(3)
    with pytest.raises(RunStopped):
        pretrain_tiny(corpus, tmp_path / "out", **RUN)
    edited = shutil.copy(corpus, tmp_path / "edited.txt")
    with edited.open("a") as file:
        file.write("\none more line")
    changes = {
        "corpus was": {"train_file": [str(edited)]},
        "vocab_size was 350, now 340": {"vocab_size": 340},
        "global_batch was 8, now 4": {"gradient_accumulation_steps": 1},
        "learning_rate was": {"learning_rate": 0.5},
    }
    for message, change in changes.items():
        with pytest.raises(InputError, match=message):
            pretrain_tiny(corpus, tmp_path / "out", **RUN | change)
    # The same global batch in other parts, from the same text under another name, is the same run.
    same = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
    seen = at_batch(0)
    pretrain_tiny(shutil.copy(corpus, tmp_path / "renamed.txt"), tmp_path / "out", **RUN | same)
    assert len(seen) == 10


def test_a_restart_with_overwrite_on_another_machine_still_resumes(tmp_path, corpus, at_batch, monkeypatch):
    options = {"overwrite": True, "per_device_train_batch_size": None, "max_steps": 6}
    at_batch(2)
    with pytest.raises(RunStopped):
        pretrain_tiny(corpus, tmp_path, **options)
    monkeypatch.setattr("bert_hf.tasks.pretraining.defaults.pretraining_batch", lambda *_: 64)
    seen = at_batch(0)
    pretrain_tiny(corpus, tmp_path, **options)
    assert len(seen) == 4


@pytest.mark.parametrize(
    ("size", "advice"),
    [(None, "with --gradient_accumulation_steps 6,"), (9, "size 3 --gradient_accumulation_steps 9,")],
)
def test_running_out_of_memory_advises_the_same_global_batch(tmp_path, corpus, at_batch, size, advice):
    def run_out(_):
        raise torch.OutOfMemoryError

    at_batch(1, run_out)
    with pytest.raises(RunStopped, match=advice):
        pretrain_tiny(corpus, tmp_path, per_device_train_batch_size=size, gradient_accumulation_steps=3)


def test_a_finished_model_is_replaced_only_when_asked(tmp_path, corpus, at_batch):
    first = pretrain_tiny(corpus, tmp_path, save_steps=2)
    (tmp_path / "notes.txt").write_text("mine")
    seen = at_batch(0)
    assert pretrain_tiny(corpus, tmp_path) == first and not seen
    with pytest.raises(InputError, match="a finished run with other settings.*seed was 42, now 1"):
        pretrain_tiny(corpus, tmp_path, seed=1)
    assert pretrain_tiny(corpus, tmp_path, seed=1, overwrite=True)["eval_loss"] != first["eval_loss"]
    assert not checkpoints(tmp_path) and (tmp_path / "notes.txt").read_text() == "mine"


def test_a_folder_with_other_files_of_our_names_or_another_run_is_refused(tmp_path, corpus):
    other = RunFolder(tmp_path, overwrite=False)
    other.open()
    with pytest.raises(InputError, match="Another run is using"):
        pretrain_tiny(corpus, tmp_path)
    other.close()
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(InputError, match="already holds README.md"):
        pretrain_tiny(corpus, tmp_path)
    assert (tmp_path / "README.md").read_text() == "mine"


@pytest.mark.parametrize("warmup", [0.1, 10_000])
def test_a_time_budget_fits_the_schedule_and_survives_a_resume(tmp_path, corpus, at_batch, monkeypatch, warmup):
    class Clock:
        """Each step takes a second, and the first 20, as if it compiled."""

        now = 0.0
        monotonic = classmethod(lambda cls: cls.now)

    def run(stop_at):
        seen = at_batch(stop_at)
        add = Gradients.add

        def ticking(self, *batch):
            Clock.now += 1 if seen or Clock.now else 20
            return add(self, *batch)

        monkeypatch.setattr(Gradients, "add", ticking)
        return pretrain_tiny(
            corpus, tmp_path, max_steps=None, max_minutes=2, learning_rate=1e-3, logging_steps=1, warmup_steps=warmup
        )

    for module in ("training.clock", "runs.run"):
        monkeypatch.setattr(f"bert_hf.{module}.time", Clock)
    with pytest.raises(RunStopped):
        run(stop_at=40)
    Clock.now += 9999  # the time between two starts does not count
    at_the_end, finish = [], RunFolder.finish
    monkeypatch.setattr(RunFolder, "finish", lambda *given: (at_the_end.extend(checkpoints(tmp_path)), finish(*given)))
    results = run(stop_at=0)
    rates = history(tmp_path, "learning_rate")
    assert (results["train_runtime"], results["train_steps"]) == (120, 101)
    assert at_the_end == ["checkpoint-101", "checkpoint-40"]  # over a minute's work is saved before the results
    assert not checkpoints(tmp_path)  # and nothing needs it after them
    assert 10 <= rates.index(max(rates)) <= 15 and max(rates) > 0.9e-3 and rates[-1] < 5e-5
