"""A text gives one answer, whether it comes as ids or as vectors, and whichever side its padding is on."""

import pytest
import torch
from torch.testing import assert_close

from bert_hf.arguments import ExportArguments
from bert_hf.commands.export import export
from bert_hf.model import BertHFForPreTraining, BertHFForSequenceClassification
from tests.hub.models import BACKBONES, padded, tokenizer, wrapped
from tests.support import LAYOUTS, tiny_model

ENCODERS = [*LAYOUTS, *BACKBONES]
CLOSE = {"atol": 1e-4, "rtol": 0}


def classifier(encoder, **changes):
    build = wrapped if encoder in BACKBONES else tiny_model
    return build(BertHFForSequenceClassification, encoder, **changes)


def texts(config):
    """A long pair, a short text and a long text, padded on the right."""
    batch = padded(config, (40, 7, 31))
    batch["input_ids"][[0, 0, 1, 2], [24, 39, 6, 30]] = config.sep_token_id
    batch["token_type_ids"] = torch.zeros_like(batch["input_ids"])
    batch["token_type_ids"][0, 25:] = 1
    return batch


def on_the_left(batch):
    gaps = (1 - batch["attention_mask"]).sum(1).tolist()
    return {
        name: torch.stack([row.roll(gap, 0) for row, gap in zip(values, gaps, strict=True)])
        for name, values in batch.items()
    }


def as_vectors(model, batch):
    others = {name: values for name, values in batch.items() if name != "input_ids"}
    return others | {"inputs_embeds": model.get_input_embeddings()(batch["input_ids"])}


@pytest.mark.parametrize("max_seq_length", [None, 16])
@pytest.mark.parametrize("pooling", ["last4", "mean"])
@pytest.mark.parametrize("encoder", ENCODERS)
def test_a_classifier_answers_alike_on_every_route(encoder, pooling, max_seq_length):
    model = classifier(encoder, pooling=pooling, max_seq_length=max_seq_length)
    right = texts(model.config)
    expected, left = model(**right).logits, on_the_left(right)
    positions = {"position_ids": torch.arange(40)[None] + (2 if encoder == "mpnet" else 0)}
    positioned_left = on_the_left(right | {"position_ids": positions["position_ids"].expand(3, -1)})
    for batch in (left, as_vectors(model, right), as_vectors(model, left), right | positions, positioned_left):
        assert_close(model(**batch).logits, expected, **CLOSE)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("pooling", ["cls", "last4"])
def test_a_head_on_first_tokens_spares_the_others_the_last_layer_unless_their_states_are_asked_for(layout, pooling):
    model, tokens = classifier(layout, pooling=pooling), []
    model.encoder.layers[-1].feed_forward_out.register_forward_hook(lambda _, __, states: tokens.append(len(states)))
    batch = texts(model.config)
    assert_close(model(**batch).logits, model(**batch, output_hidden_states=True).logits, **CLOSE)
    assert tokens == [3, 3 * 40]


@pytest.mark.parametrize("encoder", ENCODERS)
def test_states_stay_at_their_tokens_under_left_padding(encoder):
    model = classifier(encoder).encoder
    right = texts(model.config)
    left = on_the_left(right)
    found = [
        [layer[batch["attention_mask"] > 0] for layer in model(**batch, output_hidden_states=True).hidden_states]
        for batch in (left, right)
    ]
    assert_close(*found, **CLOSE)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pretraining_heads_answer_alike_on_every_route(layout):
    model = tiny_model(BertHFForPreTraining, layout, next_sentence_head=True)
    right = texts(model.config)
    expected, left = model(**right), on_the_left(right)
    for output in (model(**left), model(**as_vectors(model, left))):
        assert_close(output.seq_relationship_logits, expected.seq_relationship_logits, **CLOSE)
        logits = output.prediction_logits[left["attention_mask"] > 0]
        assert_close(logits, expected.prediction_logits[right["attention_mask"] > 0], **CLOSE)


def test_changed_vectors_are_cut_by_their_segments_or_ids_or_refused():
    model = classifier("learned", max_seq_length=16)
    batch = on_the_left(texts(model.config))
    vectors = as_vectors(model, batch)
    vectors["inputs_embeds"] = vectors["inputs_embeds"] * (1 + 1e-6)
    assert_close(model(**vectors).logits, model(**batch).logits, **CLOSE)
    del vectors["token_type_ids"], batch["token_type_ids"]
    with pytest.raises(ValueError, match="input_ids as well"):
        model(**vectors)
    expected = model(**batch).logits
    assert_close(model(**batch | vectors).logits, expected, **CLOSE)
    short = {name: values[1:2] for name, values in vectors.items()}
    assert_close(model(**short).logits, expected[1:2], **CLOSE)


def test_a_call_without_a_text_is_refused():
    with pytest.raises(ValueError, match="input_ids or inputs_embeds"):
        classifier("modern")(attention_mask=torch.ones(1, 3))


@pytest.mark.parametrize("encoder", ["learned", "electra"])
def test_an_onnx_graph_takes_left_padding(encoder, tmp_path, onnxruntime):
    model = classifier(encoder, vocab_size=80)
    model.save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    export(
        ExportArguments(model_name_or_path=str(tmp_path / "model"), output_dir=str(tmp_path / "onnx"), format="onnx")
    )
    right = texts(model.config)
    session = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx")
    [logits] = session.run(None, {name: values.numpy() for name, values in on_the_left(right).items()})
    assert_close(torch.from_numpy(logits), model(**right).logits, **CLOSE)
