import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from bert_hf.data.packing import Packer
from bert_hf.data.ragged import IGNORED, starts_of
from bert_hf.devices import to_device
from bert_hf.model import BertHFConfig, BertHFForPreTraining, BertHFForSequenceClassification, BertHFModel
from bert_hf.model.kernels import dropout
from bert_hf.model.layers import sinusoids
from bert_hf.training.objectives import Joint, MaskedTokenLoss, NextSentenceLoss
from tests.support import LAYOUTS, random_samples, tiny_model

CPU = torch.device("cpu")
LENGTHS = [17, 3, 9, 24, 5, 5, 12]


def packed(samples, **options):
    return to_device(Packer(0, 24, **options)(samples), CPU)


def padded(samples):
    batch = packed(samples, layout="padded")
    return {name: batch[name] for name in ("input_ids", "attention_mask", "token_type_ids")}


@pytest.mark.parametrize("packing", ["anywhere", "cpu", "gpu"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_packed_and_sparse_equal_padded_and_dense(layout, packing, monkeypatch):
    monkeypatch.setattr("bert_hf.training.objectives.masked_tokens._CHUNK_LOGITS", {"cpu": 1})
    model = tiny_model(BertHFForPreTraining, layout, next_sentence_head=True)
    samples = random_samples(LENGTHS * 14)
    inputs, batch = padded(samples), packed(samples, layout=packing)
    labels = torch.full_like(inputs["input_ids"], IGNORED)
    labels[inputs["attention_mask"] > 0] = torch.from_numpy(samples.targets)
    dense = model(**inputs, labels=labels, next_sentence_label=batch["next_sentence_label"]).loss

    objective = Joint(MaskedTokenLoss(), NextSentenceLoss())
    counts = objective.counts({name: values.numpy() for name, values in batch.items()})
    sparse = sum(total / counts[name] for name, total in objective(model, batch).items())
    torch.testing.assert_close(model(**batch).loss, dense)
    assert batch["input_ids"].numel() < 0.6 * inputs["input_ids"].numel() and batch["labels"].numel() > 256
    torch.testing.assert_close(sparse, dense)
    weights = list(model.parameters())
    torch.testing.assert_close(torch.autograd.grad(sparse, weights), torch.autograd.grad(dense, weights))


@pytest.mark.parametrize("pooling", ["last4", "last4_mean", "cls", "mean"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_packed_classifier_equals_padded(layout, pooling):
    model = tiny_model(BertHFForSequenceClassification, layout, pooling=pooling, num_hidden_layers=5)
    samples = random_samples(LENGTHS)
    expected = model(**padded(samples)).logits
    torch.testing.assert_close(model.classify_packed(packed(samples)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_long_samples_lie_in_one_row_and_equal_padded(layout):
    model = tiny_model(BertHFForSequenceClassification, layout, pooling="mean")
    samples = random_samples([300, 3, 64, 257, 31])
    batch = packed(samples)
    assert batch["input_ids"].shape == (1, 704)
    ours, expected = model.classify_packed(batch), model(**padded(samples)).logits
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)
    gradients = [torch.autograd.grad(logits.square().sum(), model.parameters()) for logits in (ours, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_inference_equals_a_pass_with_gradients(layout):
    model, inputs = tiny_model(BertHFForPreTraining, layout), padded(random_samples(LENGTHS))
    with torch.inference_mode():
        inferred = model(**inputs).prediction_logits
    torch.testing.assert_close(inferred, model(**inputs).prediction_logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("layers", "read"), [(2, 2), (6, 4)])
def test_the_head_reads_the_last_four_first_states(layers, read):
    model = tiny_model(BertHFForSequenceClassification, "learned", num_hidden_layers=layers)
    output = model(**padded(random_samples(LENGTHS)), output_hidden_states=True)
    assert len(output.hidden_states) == layers + 1
    features = torch.cat([states[:, 0] for states in output.hidden_states[-read:]], -1)
    torch.testing.assert_close(output.logits, model.classifier(features))


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("longest", [30, 300])
def test_changing_one_packed_sample_moves_no_other(layout, half, longest):
    model, samples = tiny_model(BertHFModel, layout), random_samples([*LENGTHS, longest])
    changed = replace(samples, input_ids=samples.input_ids.copy())
    changed.input_ids[starts_of(samples.lengths)[1] + 1] = 4
    with torch.autocast("cpu", enabled=half):
        before, after = (model.read_packed(packed(part), None)[0] for part in (samples, changed))
    moved = packed(samples)["sample_ids"].flatten()[(before != after).any(1)]
    assert set(moved.tolist()) == {2}


def test_half_precision_attention_follows_full_precision():
    model, batch = tiny_model(BertHFModel, initializer_range=0.1), packed(random_samples(LENGTHS))
    with torch.autocast("cpu"):
        [half] = model.read_packed(batch, batch["starts"])
    torch.testing.assert_close(half.float(), model.read_packed(batch, batch["starts"])[0], atol=0.05, rtol=0)


def test_sinusoids_have_the_papers_frequencies():
    config = BertHFConfig(hidden_size=16, num_attention_heads=2)
    row = sinusoids(torch.tensor(7), config) / (config.initializer_range * 2**0.5)
    expected = [wave(7 / 10000 ** (2 * i / 16)) for i in range(8) for wave in (math.sin, math.cos)]
    assert row.tolist() == pytest.approx(expected, abs=1e-5)


def test_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = dropout(torch.ones(999, 301), 0.1)
    assert (dropped == 0).float().mean() == pytest.approx(0.1, abs=0.003)
    assert dropped.mean() == pytest.approx(1, abs=0.004)


def test_dropout_treats_each_place_alike_and_repeats_only_with_its_seed():
    torch.manual_seed(0)
    kept = torch.stack([dropout(torch.ones(200), 0.3) > 0 for _ in range(4000)]).float()
    assert (kept.mean(0) - 0.7).abs().max() < 0.035
    assert (torch.corrcoef(kept.T) - torch.eye(200)).abs().max() < 0.08
    assert len(kept.unique(dim=0)) > 3950
    torch.manual_seed(0)
    assert torch.equal(dropout(torch.ones(200), 0.3) > 0, kept[0] > 0)


def test_a_batch_with_no_target_has_a_finite_loss():
    model, samples = tiny_model(BertHFForPreTraining), random_samples([3])
    batch = packed(replace(samples, targets=np.full(3, IGNORED), labels=None))
    total = MaskedTokenLoss()(model, batch)["mlm_loss"]
    total.backward()
    assert total == 0 and all(not weight.grad.any() for weight in model.parameters())


def test_a_newer_format_is_refused():
    with pytest.raises(ValueError, match="upgrade bert-hf"):
        BertHFConfig(format_version=3)
