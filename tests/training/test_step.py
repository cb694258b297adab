"""The loss, the gradient and the optimiser's step."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import TrainingArguments

from bert_hf.data.packing import Packer
from bert_hf.model import BertHFForPreTraining
from bert_hf.training.arguments import CHECKPOINTING
from bert_hf.training.fast.gradients import Gradients
from bert_hf.training.fast.graphs import Replayer
from bert_hf.training.fast.optimizer import FusedOptimizer, orthogonalize
from bert_hf.training.objectives import Joint, MaskedTokenLoss, NextSentenceLoss
from tests.support import assert_same_weights, classify_tiny, history, pretrain_tiny, random_samples, tiny_model

# Plain SGD with no clipping: the weights then show an error in the gradient's scale, which Adam would hide.
SGD = {"optim": "sgd", "learning_rate": 0.5, "max_grad_norm": 0, "warmup_steps": 0, "logging_steps": 1}


def gradients_of(dtype=torch.float32, checkpointing=False, compiled=False, ranks=1, **config):
    model = tiny_model(BertHFForPreTraining, next_sentence_head=True, **config).train()
    if checkpointing:
        getattr(model, f"{CHECKPOINTING}_enable")()
    gradients = Gradients(
        model,
        Joint(MaskedTokenLoss(), NextSentenceLoss()),
        dtype,
        Replayer(torch.device("cpu"), False),
        compiled=compiled,
        ranks=ranks,
    )
    gradients.add(Packer(0, 20)(random_samples([20, 7, 11])) | {"counts": np.array([11, 3], np.float32)})
    return gradients


@pytest.mark.parametrize("job", ["mlm", "mlm+nsp", "classifier"])
def test_accumulation_changes_neither_loss_nor_gradient(tmp_path, corpus, encoder, reviews, job):
    for size in (8, 4, 1):
        folder = tmp_path / str(size)
        options = SGD | {"per_device_train_batch_size": size, "gradient_accumulation_steps": 8 // size}
        if job == "mlm":  # unclipped, the topic loss would diverge at the usual rate
            options["learning_rate"] = 0.05
        if job == "classifier":
            classify_tiny(encoder, reviews, folder, max_train_samples=19, class_weights="good=3", **options)
        else:
            pretrain_tiny(corpus, folder, objective=job, max_train_samples=19, **options)
        assert history(folder, "loss") == pytest.approx(history(tmp_path / "8", "loss"), rel=1e-4)
        assert_same_weights(folder, tmp_path / "8", 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_activation_checkpointing_gives_the_same_gradient(dtype, monkeypatch):
    calls, mix = [], tiny_model(BertHFForPreTraining).encoder.layers[0].__class__.mix
    expected = gradients_of(dtype, hidden_dropout_prob=0.1).flat
    monkeypatch.setattr("bert_hf.model.layers.Block.mix", lambda *parts: calls.append(1) or mix(*parts))
    torch.testing.assert_close(gradients_of(dtype, checkpointing=True, hidden_dropout_prob=0.1).flat, expected)
    assert len(calls) == 6  # three layers, each computed twice


def test_half_precision_gradients_follow_full_precision():
    half, full = (gradients_of(dtype, initializer_range=0.05).flat for dtype in (torch.bfloat16, torch.float32))
    assert 0 < (half - full).norm() / full.norm() < 0.03


@pytest.mark.parametrize("layout", ["modern", "sinusoidal"])
def test_onednn_gives_the_gradients_of_torchs_own_products(layout, monkeypatch):
    found = []
    for prefers in (False, True):
        monkeypatch.setattr("bert_hf.model.kernels.PREFERS_ONEDNN", prefers)
        with torch.profiler.profile() as profile:
            found.append(gradients_of(layout=layout).flat)
        assert any(event.name == "mkldnn::_linear_pointwise" for event in profile.events()) == prefers
    assert (found[0] - found[1]).norm() < 1e-5 * found[0].norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_gradient_is_sent_once_complete_and_most_before_the_backward_pass_ends(dtype, monkeypatch):
    sent, in_backward = [], []

    def double(values, async_op):  # as a second rank with the same batch would
        sent.append(values.mul_(2).numel())
        in_backward.append(not torch.is_grad_enabled())
        return SimpleNamespace(wait=lambda: None)

    monkeypatch.setattr(torch.distributed, "all_reduce", double)
    summed = gradients_of(dtype, ranks=2).flat
    assert torch.equal(summed, 2 * gradients_of(dtype).flat)
    assert sum(sent) == len(summed) and sum(in_backward) > 3


def test_the_block_compiles_whole(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    compiled = gradients_of(compiled=True)
    assert compiled.compiled
    torch.testing.assert_close(compiled.flat, gradients_of().flat)
    assert gradients_of(compiled=True, hidden_dropout_prob=0.1).compiled


def test_a_failed_compile_falls_back_with_one_line(monkeypatch, caplog):
    def broken(graph, inputs):
        raise RuntimeError("no compiler here")

    compile_with = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile_with(function, backend=broken, **options))
    torch.testing.assert_close(gradients_of(compiled=True).flat, gradients_of().flat)
    assert caplog.text.count("Compiling failed") == 1


def test_more_layouts_than_torch_will_compile_fall_back(monkeypatch, caplog):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=2):
        assert gradients_of(compiled=True).compiled
        beyond = gradients_of(compiled=True, hidden_size=16)
    torch.compiler.reset()
    assert not beyond.compiled and caplog.text.count("Compiling failed") == 1
    torch.testing.assert_close(beyond.flat, gradients_of(hidden_size=16).flat)


def test_fused_adamw_equals_trainers_own_with_clipping_and_decay(tmp_path, corpus):
    options = {"max_grad_norm": 0.1, "weight_decay": 0.3, "learning_rate": 1e-2, "adam_epsilon": 1e-4}
    pretrain_tiny(corpus, tmp_path / "ours", muon=False, **options)
    pretrain_tiny(corpus, tmp_path / "theirs", optim="adamw_torch", **options)
    assert_same_weights(tmp_path / "ours", tmp_path / "theirs", 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_orthogonalizing_evens_out_any_spectrum_and_never_overshoots(dtype):
    torch.manual_seed(0)
    for rows, columns in [(2, 3), (8, 8), (96, 32), (32, 48)]:
        rank = min(rows, columns)
        left, right = (torch.linalg.qr(torch.randn(50, size, rank))[0] for size in (rows, columns))
        values = torch.arange(1.0, rank + 1) ** -(torch.rand(50, 1) * 10) * torch.randn(50, 1).mul(5).exp()
        result = orthogonalize(left * values[:, None] @ right.mT, dtype).float()
        found = (left.mT @ result @ right).diagonal(dim1=1, dim2=2)
        large = values > 0.02 * values.norm(dim=1, keepdim=True)
        assert found[large].min() > 0.7 and torch.linalg.svdvals(result).max() < 1.3
    assert not orthogonalize(torch.zeros(1, 4, 6), dtype).any()


def test_muon_follows_torchs_given_its_polynomial(tmp_path, monkeypatch):
    monkeypatch.setattr("bert_hf.training.fast.optimizer._ROUNDS", [((3.4445, -4.7750, 2.0315),) * 2] * 2)
    ours, theirs = gradients_of(), gradients_of()
    args = TrainingArguments(tmp_path, learning_rate=0.01, weight_decay=0.1, max_grad_norm=0, use_cpu=True)
    names = [name for name, weight in ours.model.named_parameters() if ".layers." in name and weight.ndim == 2]
    mine, reference = ([part.model.get_parameter(name) for name in names] for part in (ours, theirs))
    before = [weight.detach().clone() for weight in mine]
    optimizers = [
        FusedOptimizer(ours, args, [f"model.{name}" for name in names], muon=True),
        torch.optim.Muon(reference, lr=0.01, weight_decay=0.1, ns_steps=4, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(3):
        theirs.flat.copy_(ours.flat.normal_())
        for optimizer in optimizers:
            optimizer.step()
    for weight, expected, start in zip(mine, reference, before, strict=True):
        assert (weight - expected).norm() < 0.05 * (expected - start).norm()
