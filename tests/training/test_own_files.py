"""A command touches no file that is not its own, and notices when one of its own is damaged."""

import json
import os
import random
import shutil
import stat
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from accelerate.state import PartialState

from bert_hf.arguments import EvaluateArguments, ExportArguments, PredictArguments
from bert_hf.commands.evaluate import evaluate
from bert_hf.commands.export import export
from bert_hf.commands.predict import predict
from bert_hf.errors import InputError, RunStopped, WriteError
from bert_hf.model import kernels
from bert_hf.tasks.fine_tuning import tuning_settings
from tests.support import TINY, assert_same_weights, classify_tiny, pretrain_tiny


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    return dict.fromkeys(names, b"mine")


def test_no_command_writes_over_its_input(tmp_path, encoder, reviews):
    model = tmp_path / "model"
    classify_tiny(encoder, reviews, model, test_file=[reviews])
    before, mistakes = contents(model), str(model / "mistakes.csv")
    with pytest.raises(InputError, match="mistakes.csv.*input"):
        evaluate(EvaluateArguments(model_name_or_path=str(model), test_file=[mistakes], output_dir=str(model)))
    for flag in ("train_file", "validation_file", "test_file"):
        with pytest.raises(InputError, match="mistakes.csv.*input"):
            classify_tiny(encoder, reviews, model, overwrite=True, **{flag: [mistakes]})
    with pytest.raises(InputError, match="config.json.*input"):
        predict(PredictArguments(model_name_or_path=str(model), text=["a"], output_file=str(model / "config.json")))
    with pytest.raises(InputError, match="holds the tokenizer to start from"):
        pretrain_tiny(reviews, model, tokenizer_name=str(model), vocab_size=None, overwrite=True)
    assert contents(model) == before


def test_evaluate_replaces_its_own_reports_and_no_others(tmp_path, encoder, reviews):
    classify_tiny(encoder, reviews, tmp_path / "model")
    flags = {"model_name_or_path": str(tmp_path / "model"), "test_file": [reviews], "output_dir": str(tmp_path / "o")}
    assert evaluate(EvaluateArguments(**flags)) == evaluate(EvaluateArguments(**flags))
    mine = put(tmp_path / "o", "mistakes.csv")
    with pytest.raises(InputError, match="holds mistakes.csv, which bert-hf did not write, or which has changed"):
        evaluate(EvaluateArguments(**flags))
    assert mine.items() <= contents(tmp_path / "o").items()


def test_overwrite_leaves_the_users_files(tmp_path, encoder, reviews):
    mine = put(tmp_path, "adapted/notes.txt", "mistakes.csv", "checkpoint-500/model.safetensors", "checkpoint-2/a")
    classify_tiny(encoder, reviews, tmp_path, overwrite=True, adapt_epochs=0.2, save_steps=2)
    assert (tmp_path / "checkpoint-2.1").is_dir() and (tmp_path / "mistakes.bert-hf.csv").exists()
    kept = shutil.copytree(tmp_path / "checkpoint-4", tmp_path / "checkpoint-4000")
    mine |= put(tmp_path, "README.md") | {f"{kept.name}/{name}": data for name, data in contents(kept).items()}

    classify_tiny(encoder, reviews, tmp_path, overwrite=True, seed=1)
    assert mine.items() <= contents(tmp_path).items() and "bert-hf" in (tmp_path / "README.bert-hf.md").read_text()
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == [f"checkpoint-{n}" for n in (2, 4000, 500)]
    assert [path.name for path in (tmp_path / "adapted").iterdir()] == ["notes.txt"]


def test_a_model_that_is_not_ours_is_never_replaced(tmp_path, corpus):
    mine = put(tmp_path, "model.safetensors", "config.json")
    with pytest.raises(InputError, match="model.safetensors, config.json, which bert-hf did not write"):
        pretrain_tiny(corpus, tmp_path, overwrite=True)
    assert mine.items() <= contents(tmp_path).items()


def test_a_resume_leaves_a_readme_that_was_added(tmp_path, corpus, at_batch):
    at_batch(2)
    with pytest.raises(RunStopped):
        pretrain_tiny(corpus, tmp_path)
    mine = put(tmp_path, "README.md")
    assert pretrain_tiny(corpus, tmp_path)["train_steps"] == 4 and mine.items() <= contents(tmp_path).items()


def test_an_edited_export_is_not_replaced(tmp_path, encoder):
    arguments = ExportArguments(model_name_or_path=encoder, output_dir=str(tmp_path), overwrite=True)
    export(arguments)
    put(tmp_path, "README.md")
    with pytest.raises(InputError, match="not an earlier export's"):
        export(arguments)


def test_a_run_inside_its_data_folder_resumes(tmp_path, corpus, at_batch):
    shutil.copy(corpus, tmp_path)
    at_batch(2)
    with pytest.raises(RunStopped):
        pretrain_tiny(tmp_path, tmp_path / "out")
    seen = at_batch(0)
    pretrain_tiny(tmp_path, tmp_path / "out")
    assert len(seen) == 2


def test_a_resume_derives_nothing_again(tmp_path, corpus, encoder, reviews, at_batch, monkeypatch):
    jobs = {
        "pretrain": lambda folder: pretrain_tiny(corpus, folder, per_device_train_batch_size=None),
        "classify": lambda folder: classify_tiny(
            encoder, reviews, folder, max_steps=None, max_train_samples=8, freeze_encoder=False
        ),
    }
    for name, job in jobs.items():
        job(tmp_path / f"whole-{name}")
        at_batch(2)
        with pytest.raises(RunStopped):
            job(tmp_path / name)
    at_batch(0)
    # As a later release might have them.
    for name, value in {"pretraining_batch": 3, "pretraining_rate": 1.0}.items():
        monkeypatch.setattr(f"bert_hf.tasks.pretraining.defaults.{name}", lambda *_, value=value: value)
    others = {"learning_rate": 1.0, "global_batch": 3, "num_train_epochs": 1}
    monkeypatch.setattr(
        "bert_hf.tasks.classification.defaults.tuning_settings", lambda *given, **_: tuning_settings(*given, **others)
    )
    monkeypatch.setattr("bert_hf.recipes._read", lambda _: {"mlm_probability": 0.9})
    for name in ("defaults.shape", "start.train_tokenizer", "data.hold_out_documents"):
        monkeypatch.delattr(f"bert_hf.tasks.pretraining.{name}")
    for name in ("start.usual_length", "data.hold_out_stratified"):
        monkeypatch.delattr(f"bert_hf.tasks.classification.{name}")
    for name, job in jobs.items():
        job(tmp_path / name)
        assert_same_weights(tmp_path / name, tmp_path / f"whole-{name}")


def test_a_flag_that_is_left_out_makes_another_run(tmp_path, corpus):
    pretrain_tiny(corpus, tmp_path, learning_rate=0.1)
    with pytest.raises(InputError, match="learning_rate was 0.1, now unset"):
        pretrain_tiny(corpus, tmp_path)


def zero_the_second_half(path):
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt"])
def test_a_checkpoint_with_zeroed_bytes_is_passed_over(tmp_path, corpus, at_batch, name):
    pretrain_tiny(corpus, tmp_path / "whole", max_steps=6)
    at_batch(4)
    with pytest.raises(RunStopped):
        pretrain_tiny(corpus, tmp_path / "out", max_steps=6, save_steps=2)
    zero_the_second_half(tmp_path / "out" / "checkpoint-4" / name)
    seen = at_batch(0)
    pretrain_tiny(corpus, tmp_path / "out", max_steps=6, save_steps=2)
    assert len(seen) == 4
    assert_same_weights(tmp_path / "out", tmp_path / "whole")


def test_a_finished_run_without_its_weights_is_noticed(tmp_path, corpus):
    pretrain_tiny(corpus, tmp_path)
    before = (tmp_path / "model.safetensors").read_bytes()
    zero_the_second_half(tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="model.safetensors, which bert-hf did not write, or which has changed"):
        pretrain_tiny(corpus, tmp_path)
    (tmp_path / "model.safetensors").unlink()
    pretrain_tiny(corpus, tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, path.stat().st_size // 2), zero_the_second_half])
def test_a_damaged_cache_is_rebuilt(tmp_path, corpus, monkeypatch, damage):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    pretrain_tiny(corpus, tmp_path / "first")
    cached = [path for path in (tmp_path / "cache").rglob("*.*/*") if path.suffix in (".arrow", ".json")]
    assert len(cached) >= 4
    for path in cached:
        damage(path)
    pretrain_tiny(corpus, tmp_path / "second")
    assert_same_weights(tmp_path / "first", tmp_path / "second")


def test_every_file_follows_the_umask(tmp_path, corpus):
    before = os.umask(0o027)
    try:
        pretrain_tiny(corpus, tmp_path / "run", save_steps=2)
        export(ExportArguments(model_name_or_path=str(tmp_path / "run"), output_dir=str(tmp_path / "export")))
    finally:
        os.umask(before)
    files = [path for path in tmp_path.rglob("*") if path.is_file() and path.name != ".lock"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o640}


def test_write_errors_name_the_file_and_the_cause(tmp_path, encoder, corpus, monkeypatch):
    import resource
    import signal

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    pretrain_tiny(corpus, tmp_path / "first")
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
    try:
        with pytest.raises(WriteError, match=f"Cannot write {tmp_path / 'export'}: .*File too large"):
            export(ExportArguments(model_name_or_path=encoder, output_dir=str(tmp_path / "export")))
        with pytest.raises(WriteError, match=rf"Cannot write {tmp_path / 'cache'}.*\.arrow: .*File too large"):
            pretrain_tiny(corpus, tmp_path / "second", max_seq_length=16)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not (tmp_path / "export").exists()


def test_a_finished_run_leaves_the_process_as_it_found_it(tmp_path, corpus, monkeypatch):
    def state():
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return (
            generators,
            dict(os.environ),
            dict(PartialState._shared_state),
            torch.are_deterministic_algorithms_enabled(),
        )

    def is_mapped_by_itself():
        """glibc gives a large block a mapping of its own, outside the heap, unless it was told not to."""
        block = np.empty(2**28, np.uint8)
        heap = next(line for line in Path("/proc/self/maps").read_text().splitlines() if "[heap]" in line)
        return block.ctypes.data not in range(*(int(end, 16) for end in heap.split()[0].split("-")))

    pretrain_tiny(corpus, tmp_path / "imports")  # some libraries set variables as they are imported
    PartialState._reset_state()
    before = state()
    pretrain_tiny(corpus, tmp_path / "out", config_overrides=f"{TINY},hidden_dropout_prob=0.1", full_determinism=True)
    assert state() == before and is_mapped_by_itself() and kernels._long_mask.cache_info().currsize == 0


def test_a_notebook_gets_no_second_bar(tmp_path, corpus, monkeypatch):
    from transformers import TrainerCallback, trainer

    class NotebookBar(TrainerCallback):
        def on_train_begin(self, *_, **__):
            raise AssertionError("Trainer's own bar was started")

    monkeypatch.setattr(trainer, "DEFAULT_PROGRESS_CALLBACK", NotebookBar)
    assert pretrain_tiny(corpus, tmp_path, disable_tqdm=False)["train_steps"] == 4


def test_a_checkpoint_with_a_scaler_resumes_without_one(tmp_path, corpus, at_batch, monkeypatch):
    from transformers import Trainer

    def save_scaler(_, folder):
        torch.save(torch.amp.GradScaler("cpu").state_dict(), Path(folder) / "scaler.pt")

    monkeypatch.setattr(Trainer, "_save_scaler", save_scaler)
    at_batch(2)
    with pytest.raises(RunStopped):
        pretrain_tiny(corpus, tmp_path)
    assert "scaler.pt" in json.loads((tmp_path / "checkpoint-2" / "manifest.json").read_text())["files"]
    assert pretrain_tiny(corpus, tmp_path)["train_steps"] == 4


@pytest.fixture
def scaling(monkeypatch):
    """fp16's loss scaler, which otherwise only a GPU gets."""
    from accelerate import Accelerator

    create = Accelerator.__init__

    def with_scaler(self, *args, **kwargs):
        create(self, *args, **kwargs)
        self.scaler, self.native_amp = torch.amp.GradScaler("cpu"), True

    monkeypatch.setattr(Accelerator, "__init__", with_scaler)
    monkeypatch.setattr(Accelerator, "mixed_precision", "fp16")


def test_one_overflow_skips_its_step_and_many_stop_the_run(tmp_path, corpus, at_batch, scaling):
    def overflow(times):
        def arrange(gradients):
            left = iter(range(times))
            norm = gradients.model.encoder.final_norm
            norm.register_forward_hook(lambda _, __, states: states * (1 if next(left, None) is None else torch.inf))

        return arrange

    at_batch(3, overflow(1))
    results = pretrain_tiny(corpus, tmp_path / "once", max_steps=6, logging_steps=1)
    assert results["train_steps"] == 6 and np.isfinite([results["train_loss"], results["eval_loss"]]).all()
    at_batch(3, overflow(10**6))
    with pytest.raises(RunStopped, match="stopped being finite"):
        pretrain_tiny(corpus, tmp_path / "always", max_steps=200)


def test_a_process_with_no_samples_in_its_first_scaled_step_takes_the_step(tmp_path, corpus, scaling, monkeypatch):
    from bert_hf.training.fast.gradients import Gradients

    add, seen = Gradients.add, []
    monkeypatch.setattr(Gradients, "add", lambda self, batch, _: add(self, batch if seen or seen.append(1) else {}))
    assert pretrain_tiny(corpus, tmp_path)["train_steps"] == 4
