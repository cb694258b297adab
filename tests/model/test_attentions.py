import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModel

import bert_hf.model
from bert_hf.convert.loading import load_model
from bert_hf.model import BertHFForSequenceClassification, BertHFModel
from bert_hf.model.configuration_bert_hf import AUTO_CLASSES
from bert_hf.training.arguments import CHECKPOINTING
from tests.hub.models import BACKBONES, padded, stock, wrapped
from tests.support import LAYOUTS, tiny_model


@pytest.mark.parametrize("name", AUTO_CLASSES.values())
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_class_gives_a_tensor_a_layer(layout, name):
    model = tiny_model(getattr(bert_hf.model, name), layout)
    batch = padded(model.config)
    plain, output = model(**batch), model(**batch, output_attentions=True)
    assert plain.attentions is None
    assert [layer.shape for layer in output.attentions] == [(3, 2, 19, 19)] * 3
    assert_close(output[0], plain[0], atol=1e-4, rtol=0)
    model.config.output_attentions = True
    assert_close(model(**batch, return_dict=False)[-1], output.attentions)


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "distilbert", "modernbert", *BACKBONES])
def test_attentions_equal_stocks_eager_ones(family, tmp_path):
    stock(AutoModel, family, **BACKBONES.get(family, {})).save_pretrained(tmp_path)
    model, reference = (
        load_model(BertHFModel, tmp_path),
        AutoModel.from_pretrained(tmp_path, attn_implementation="eager"),
    )
    batch = padded(model.config, [19, 12])
    expected = torch.stack(reference(**batch, output_attentions=True).attentions)  # [layers, rows, heads, 19, 19]
    found = torch.stack(model(**batch, output_attentions=True).attentions)
    assert_close(found[:, 0], expected[:, 0], atol=1e-5, rtol=0)
    assert_close(found[:, 1, :, :12], expected[:, 1, :, :12], atol=1e-5, rtol=0)
    left = {name: values[1:].roll(7, 1) for name, values in batch.items()}
    found = torch.stack(model(**left, output_attentions=True).attentions)
    assert_close(found[:, 0, :, 7:, 7:], expected[:, 1, :, :12, :12], atol=1e-5, rtol=0)


@pytest.mark.parametrize("implementation", [None, "eager", "sdpa"])
@pytest.mark.parametrize("encoder", ["modern", "electra", "deberta-v2"])
def test_the_config_asks_for_attentions_under_any_implementation(encoder, implementation, tmp_path):
    kind = BertHFForSequenceClassification
    source = (wrapped if encoder in BACKBONES else tiny_model)(kind, encoder)
    source.save_pretrained(tmp_path / "plain")
    model = kind.from_pretrained(tmp_path / "plain", attn_implementation=implementation, output_attentions=True)
    model.save_pretrained(tmp_path / "asking")
    batch = padded(model.config)
    expected = source(**batch, output_attentions=True).attentions
    assert len(expected) == model.config.num_hidden_layers
    for asking in (model, kind.from_pretrained(tmp_path / "asking")):
        assert_close(asking(**batch).attentions, expected)
    assert load_model(kind, tmp_path / "asking")(**batch).attentions is None


def test_a_backbone_goes_back_to_its_fused_attention():
    model = wrapped(BertHFModel, "electra")
    model(**padded(model.config), output_attentions=True)
    assert model.backbone.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("encoder", ["modern", "electra"])
def test_attentions_leave_checkpointed_gradients_as_they_are(encoder):
    model = (wrapped if encoder in BACKBONES else tiny_model)(BertHFForSequenceClassification, encoder).train()
    gradients = []
    for _ in range(2):
        torch.manual_seed(0)
        output = model(**padded(model.config), labels=torch.tensor([0, 1, 0]), output_attentions=True)
        gradients.append(torch.autograd.grad(output.loss, list(model.parameters())))
        assert len(output.attentions) == model.config.num_hidden_layers
        getattr(model, f"{CHECKPOINTING}_enable")()
    assert_close(*gradients)
