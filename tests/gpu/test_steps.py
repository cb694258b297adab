"""Single steps on a GPU: graphs, compiling and kernels against the plain way."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from bert_hf.data.packing import Packer
from bert_hf.devices import to_device
from bert_hf.inference.operators import private_operators
from bert_hf.model import BertHFForPreTraining, BertHFForSequenceClassification, BertHFModel
from bert_hf.training.fast.gradients import Gradients
from bert_hf.training.fast.graphs import Replayer
from bert_hf.training.objectives import Joint, MaskedTokenLoss, NextSentenceLoss
from tests.support import random_samples, tiny_model

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)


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
        batch = Packer(0, longest, "graphs", target_share=0.3)(random_samples(lengths, step))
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


@pytest.mark.real_gpu("compiler")
def test_compiled_equals_plain():
    compiled, gradients = gradients_of(True, compiled=True)
    assert gradients.compiled and gradients.replayer.replays >= 3
    assert distance(compiled, gradients_of(False)[0]) < 1e-3


@pytest.mark.planted_fault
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
@pytest.mark.real_gpu("flash kernel that is quick enough for such rows")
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


@pytest.mark.parametrize("head_size", [26, 264])
def test_wide_rows_run_with_heads_that_flash_attention_cannot_take(head_size):
    options = {"longest": 260, "hidden_size": head_size, "num_attention_heads": 1, "num_hidden_layers": 1}
    options |= {"initializer_range": 0.02}
    assert distance(gradients_of(False, dtype=torch.bfloat16, **options)[0], gradients_of(False, **options)[0]) < 0.03


@torch.no_grad()
def test_mean_pooling_takes_memory_in_step_with_the_tokens():
    model = tiny_model(BertHFForSequenceClassification, pooling="last4_mean", num_hidden_layers=1).to(CUDA)

    def peak(samples):
        batch = to_device(Packer(0, 8, "gpu")(replace(random_samples([8] * samples), targets=None)), CUDA)
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        model.classify_packed(batch)
        return torch.cuda.max_memory_allocated() - before

    peak(16)  # cuBLAS takes its workspace
    assert peak(2048) < 4.2 * peak(512)


def test_a_larger_batch_drops_no_graph_and_rare_shapes_get_none():
    replayer, total = Replayer(CUDA, True), torch.zeros((), device=CUDA)

    def work(inputs):
        total.add_(inputs["ones"].sum())

    for size in [*range(1, 31)] * 2:
        replayer(work, {"ones": np.ones(size, np.float32)})
    assert (len(replayer.graphs), replayer.replays, total.item()) == (16, 16, 30 * 31)


def test_work_that_does_not_fit_beside_the_graphs_runs_plainly_from_then_on():
    replayer, total = Replayer(CUDA, True), torch.zeros((), device=CUDA)

    def work(inputs):
        if replayer.graphs and len(inputs["ones"]) == 5:
            raise torch.OutOfMemoryError
        total.add_(inputs["ones"].sum())

    for size in (1, 1, 5, 1, 1):
        replayer(work, {"ones": np.ones(size, np.float32)})
    assert (len(replayer.graphs), replayer.replays, total.item()) == (0, 1, 9)
