from dataclasses import replace

import numpy as np
import pytest
import torch

from bert_hf.arguments import PredictArguments
from bert_hf.commands.predict import predict
from bert_hf.data.packing import Packer
from bert_hf.devices import to_device
from bert_hf.errors import RunStopped
from bert_hf.inference.operators import private_operators
from bert_hf.model import BertHFForPreTraining, BertHFModel
from bert_hf.training.fast.gradients import Gradients
from bert_hf.training.fast.graphs import Replayer
from bert_hf.training.objectives import Joint, MaskedTokenLoss, NextSentenceLoss
from tests.support import (
    TINY,
    assert_same_weights,
    classify_tiny,
    history,
    pretrain_tiny,
    random_samples,
    tag_tiny,
    tiny_model,
)

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)
ON_GPU = {"use_cpu": False, "logging_steps": 1, "max_steps": 24}


def gradients_of(
    graphs, layout="modern", dtype=torch.float32, loss=None, accumulate=False, compiled=False, longest=40, **config
):
    model = tiny_model(BertHFForPreTraining, layout, next_sentence_head=True, **config).to(CUDA).train()
    replayer = Replayer(CUDA, graphs)
    gradients = Gradients(
        model,
        Joint(loss or MaskedTokenLoss(), NextSentenceLoss()),
        dtype,
        replayer,
        accumulate=accumulate,
        compiled=compiled,
    )
    torch.manual_seed(1)
    seen = []
    for step in range(12):
        lengths = np.random.default_rng(step % 6).integers(5, longest, 8 + 8 * (step % 3))
        batch = Packer(0, longest, "gpu", target_share=0.3)(random_samples(lengths, step))
        gradients.add(batch | {"counts": np.array([50.0 + step, 8], np.float32)})
        seen.append(gradients.flat.clone())
    return torch.stack(seen), gradients


def distance(first, second):
    return float((first - second).norm() / second.norm())


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("layout", ["modern", "sinusoidal"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_graph_equals_eager_with_dropout(layout, dtype, tolerance, accumulate):
    options = {"layout": layout, "dtype": dtype, "accumulate": accumulate, "hidden_dropout_prob": 0.1}
    replayed, gradients = gradients_of(True, **options)
    assert gradients.replayer.replays >= 3
    assert distance(replayed, gradients_of(False, **options)[0]) < tolerance


def test_wide_rows_replay_as_they_run_plainly():
    options = {"longest": 400, "dtype": torch.bfloat16, "initializer_range": 0.05}
    assert (
        distance(gradients_of(True, **options)[0], gradients_of(False, **options | {"dtype": torch.float32})[0]) < 0.03
    )
    replayed, gradients = gradients_of(True, attention_probs_dropout_prob=0.1, **options)
    assert gradients.replayer.replays >= 1
    assert distance(replayed, gradients_of(False, attention_probs_dropout_prob=0.1, **options)[0]) < 0.01


def test_compiled_equals_plain():
    compiled, gradients = gradients_of(True, compiled=True)
    assert gradients.compiled and gradients.replayer.replays >= 3
    assert distance(compiled, gradients_of(False)[0]) < 1e-3


def test_a_failed_capture_falls_back_with_one_line(caplog):
    class Waiting(MaskedTokenLoss):
        def sums(self, model, batch, states):
            sums = super().sums(model, batch, states)
            sums["mlm_loss"].item()  # waits for the device, which no capture allows
            return sums

    fallen_back, _ = gradients_of(True, loss=Waiting(), hidden_dropout_prob=0.1)
    assert caplog.text.count("capture failed") == 1
    assert distance(fallen_back, gradients_of(False, hidden_dropout_prob=0.1)[0]) < 1e-5


@pytest.mark.parametrize("layout", ["modern", "windowed"])
def test_long_rows_need_no_dense_mask(layout):
    model = tiny_model(BertHFModel, layout, initializer_range=0.05).to(CUDA)
    samples = replace(random_samples([8000, 5000, 2100, 700, 9]), targets=None)
    batch = to_device(Packer(0, 8000, "gpu")(samples), CUDA)
    real = batch["sample_ids"].flatten().nonzero()[:, 0]

    def states_and_gradient(half):
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=half), private_operators():
            [states] = model.read_packed(batch, real)
        states[:, 0].sum().backward()
        return states.detach(), model.layers[0].qkv.weight.grad

    states_and_gradient(True)
    torch.cuda.reset_peak_memory_stats()
    before, flash = torch.cuda.memory_allocated(), states_and_gradient(True)
    assert torch.cuda.max_memory_allocated() - before < 2 * 8000**2  # less than the mask alone would take
    for fast, exact in zip(flash, states_and_gradient(False), strict=True):
        assert distance(fast, exact) < 3e-2


@pytest.mark.parametrize("options", [{}, {"muon": False, "gradient_accumulation_steps": 2}, {"optim": "adamw_torch"}])
def test_whole_runs_agree_with_and_without_graphs(tmp_path, corpus, options):
    for name, graphs in (("graphs", True), ("plain", False)):
        pretrain_tiny(corpus, tmp_path / name, cuda_graphs=graphs, objective="mlm+nsp", **ON_GPU, **options)
    assert history(tmp_path / "graphs", "loss") == pytest.approx(history(tmp_path / "plain", "loss"), abs=2e-3)


@pytest.mark.parametrize("options", [{"fp16": True}, {"bf16": True}, {"bf16": True, "gradient_checkpointing": True}])
def test_half_precision_follows_full_precision(tmp_path, corpus, options):
    full = pretrain_tiny(corpus, tmp_path / "full", **ON_GPU)
    half = pretrain_tiny(corpus, tmp_path / "half", **ON_GPU, **options)
    assert half["eval_loss"] == pytest.approx(full["eval_loss"], abs=0.03)
    assert history(tmp_path / "half", "loss")[0] - half["eval_loss"] > 0.2


def test_resume(tmp_path, corpus):
    options = ON_GPU | {"save_steps": 13, "config_overrides": f"{TINY},hidden_dropout_prob=0.1", "muon": False}
    for name in ("whole", "resumed"):
        pretrain_tiny(corpus, tmp_path / name, **options)
    record = tmp_path / "resumed" / "run.json"
    record.write_text(record.read_text().replace('"finished": true', '"finished": false'))
    pretrain_tiny(corpus, tmp_path / "resumed", **options)
    assert_same_weights(tmp_path / "whole", tmp_path / "resumed", 1e-3)


@pytest.mark.parametrize("pooling", ["last4", "mean"])
def test_a_classifier_learns_and_predicts_as_on_the_cpu(tmp_path, encoder, reviews, pooling):
    options = ON_GPU | {"max_steps": 150, "learning_rate": 3e-3, "bf16": None, "pooling": pooling, "adapt_epochs": 1}
    assert classify_tiny(encoder, reviews, tmp_path, **options)["eval_accuracy"] == 1
    texts = {"model_name_or_path": str(tmp_path), "text": ["a splendid film", "the story " * 3000 + "dreadful"]}
    on_gpu, on_cpu = (predict(PredictArguments(**texts, use_cpu=cpu)) for cpu in (False, True))
    assert [row["score"] for row in on_gpu] == pytest.approx([row["score"] for row in on_cpu], abs=1e-4)


def test_running_out_of_memory_names_the_flags(tmp_path, corpus):
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 900e6
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.get_device_properties(0).total_memory)
    wide = {"config_overrides": f"{TINY},intermediate_size=200000", "muon": False, "per_device_train_batch_size": 160}
    try:
        with pytest.raises(RunStopped, match="batch_size 80 --gradient_accumulation_steps 2"):
            pretrain_tiny(corpus, tmp_path, **ON_GPU, **wide)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_tagger_trains_alike_with_and_without_graphs(tmp_path, encoder):
    file = tmp_path / "train.conll"
    file.write_text("\n\n".join("a O\n" * (n % 9) + "film O\n" * (n // 9) + "dreadful B-BAD" for n in range(90)))
    for graphs in (True, False):
        tag_tiny(encoder, file, tmp_path / str(graphs), cuda_graphs=graphs, **ON_GPU)
    assert history(tmp_path / "True", "loss") == pytest.approx(history(tmp_path / "False", "loss"), rel=1e-2)
