"""Plain linear layers, the quick ways through them, and the operators that the package lends to the model."""

import gc
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune
from torch.testing import assert_close

from bert_hf.data.packing import Packer
from bert_hf.devices import to_device
from bert_hf.inference import operators
from bert_hf.model import BertHFForPreTraining, BertHFForSequenceClassification, BertHFModel, kernels
from tests.hub.models import padded
from tests.support import LAYOUTS, random_samples, tiny_model


@pytest.fixture
def onednn(monkeypatch):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    monkeypatch.setattr(kernels, "PREFERS_ONEDNN", True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [BertHFForPreTraining, BertHFForSequenceClassification])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_dynamic_quantisation_finds_every_linear_layer(layout, kind, onednn):
    model = tiny_model(kind, layout, initializer_range=0.05, next_sentence_head=True)
    quantised = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    assert not [name for name, module in quantised.named_modules() if isinstance(module, nn.Linear)]
    batch = padded(model.config)
    with torch.no_grad():
        expected = model(**batch)[0]
        for training in (False, True):
            assert 0 < (quantised.train(training)(**batch)[0] - expected).norm() < 0.05 * expected.norm()


def test_a_pruned_layer_trains_on_its_current_weight():
    model = tiny_model(BertHFModel).train()
    layer, batch = model.layers[0].feed_forward_in, padded(model.config)
    prune.l1_unstructured(layer, "weight", 0.5)
    layer.weight_orig.data *= 2
    assert_close(model(**batch)[0], model.eval()(**batch)[0])


@pytest.mark.parametrize("route", ["public", "lent", "absent"])
@pytest.mark.parametrize("shape", [(8,), (0, 8), (5, 8), (2, 3, 8)])
def test_a_linear_layer_infers_through_onednn_on_any_shape(shape, route, onednn, monkeypatch):
    layer, states, hooked = nn.Linear(8, 4), torch.randn(*shape[:-1], 16)[..., ::2], []
    layer.register_forward_hook(lambda module, inputs, output: hooked.append(output))
    if route == "absent":
        monkeypatch.setattr(torch.ops, "mkldnn", object())
    lending = nullcontext() if route == "public" else operators.private_operators()
    with torch.no_grad(), lending, torch.profiler.profile() as profile:
        result = kernels.apply_linear(layer, states)
    assert_close([result, *hooked], [states @ layer.weight.T + layer.bias] * 2)
    operator = "mkldnn::_linear_pointwise" if route == "lent" else "aten::mkldnn_linear"
    assert (operator in {event.name for event in profile.events()}) == bool(states.numel())
    assert kernels.LINEAR_KERNEL.get() is None


@pytest.mark.parametrize("tokens", [5, 500])
@pytest.mark.parametrize("for_answers", [False, True])
def test_with_avx2_alone_onednn_takes_only_a_few_tokens_on_weights_that_it_keeps(
    for_answers, tokens, onednn, monkeypatch
):
    monkeypatch.setattr(kernels, "PREFERS_ONEDNN", False)
    monkeypatch.setattr(operators, "HAS_AVX2", True)
    layer, states, kept = nn.Linear(8, 4), torch.randn(tokens, 8), operators.ReorderedWeights() if for_answers else None
    with torch.no_grad(), operators.private_operators(kept), torch.profiler.profile() as profile:
        result = kernels.apply_linear(layer, states)
    assert_close(result, layer(states))
    assert any("mkldnn" in event.name for event in profile.events()) == (for_answers and tokens == 5)


def test_a_product_is_the_same_in_any_layout(onednn):
    torch.manual_seed(0)
    for _ in range(40):
        rows, inner, columns = torch.randint(0, 30, (3,)).tolist()
        stack = [2] * int(torch.randint(2, ()))
        left, right = (
            torch.randn(*stack, a, b) if torch.rand(()) < 0.5 else torch.randn(*stack, b, a).mT
            for a, b in ((rows, inner), (inner, columns))
        )
        assert_close(operators.product(left, right), left @ right)


def test_flash_attention_runs_only_while_it_is_lent(monkeypatch):
    calls = []

    def stand_in(query, key, value, offsets, key_offsets, longest, key_longest, dropout_p, *flags, **window):
        calls.append((offsets.dtype, longest, dropout_p, window["window_size_left"], window["window_size_right"]))
        tokens = torch.arange(len(query))
        sample = torch.bucketize(tokens, offsets, right=True)
        near = (tokens[:, None] - tokens).abs() <= (window["window_size_left"] or longest)
        parts = (part.transpose(0, 1) for part in (query, key, value))
        return [functional.scaled_dot_product_attention(*parts, (sample[:, None] == sample) & near).transpose(0, 1)]

    monkeypatch.setattr("bert_hf.model.attention._suits_flash_attention", lambda *_: True)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", stand_in)
    model = tiny_model(BertHFModel, "windowed")
    batch = to_device(Packer(0, 300)(random_samples([300, 20])), torch.device("cpu"))
    expected = model.read_packed(batch, None)
    assert not calls
    with operators.private_operators():
        assert_close(model.read_packed(batch, None), expected, atol=1e-4, rtol=0)
    assert calls == [(torch.int32, 320, 0.0, window, window) for window in (None, 2, None)]


def test_dropout_masks_go_with_training_and_come_back_the_same():
    model = tiny_model(BertHFForSequenceClassification, hidden_dropout_prob=0.1)
    batch, logits = padded(model.config), []
    gc.collect()
    for _ in range(2):
        model.eval()
        assert kernels._long_mask.cache_info().currsize == 0
        torch.manual_seed(0)
        logits.append(model.train()(**batch).logits.detach())
        assert kernels._long_mask.cache_info().currsize == 1
    assert torch.equal(*logits)
    del model
    gc.collect()
    assert kernels._long_mask.cache_info().currsize == 0
