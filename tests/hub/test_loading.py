import json
import logging

import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import (
    AutoModel,
    AutoModelForMaskedLM,
    AutoModelForPreTraining,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

from bert_hf.convert.loading import load_config, load_model, load_tokenizer
from bert_hf.errors import InputError
from bert_hf.model import BertHFForPreTraining, BertHFForSequenceClassification, BertHFModel
from tests.hub.models import BACKBONES, packed, padded, stock, tokenizer
from tests.support import classify_tiny

FAMILIES = ["bert", "roberta", "xlm-roberta", "distilbert", "modernbert"]


@torch.no_grad()
def largest_differences(encoder, reference):
    """Over every layer of a padded batch, and over the last one of the same samples packed."""
    batch = padded(encoder.config)
    real = batch["attention_mask"].bool()
    expected = reference(**batch, output_hidden_states=True).hidden_states
    actual = encoder(**batch, output_hidden_states=True).hidden_states
    [in_one_row] = encoder.read_packed(packed(batch), None)
    by_layer = [(ours - theirs)[real].abs().max().item() for ours, theirs in zip(actual, expected, strict=True)]
    return max(by_layer), (in_one_row - expected[-1][real]).abs().max().item()


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, edit):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(edit(weights), folder / "model.safetensors")


@pytest.fixture
def bert(tmp_path):
    model = stock(AutoModelForPreTraining, "bert")
    model.save_pretrained(tmp_path)
    return model


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_its_stock_states_and_logits(family, tied, tmp_path):
    reference = stock(AutoModelForMaskedLM, family, tie_word_embeddings=tied)
    reference.save_pretrained(tmp_path)
    model = load_model(BertHFForPreTraining, tmp_path)
    assert model.config.backbone is None
    assert model.config.max_position_embeddings == (46 if "roberta" in family else 48)
    assert model.config.local_layers == ([1, 2] if family == "modernbert" else None)
    assert (model.mlm.decoder.weight is model.encoder.embeddings.tokens.weight) == tied
    assert max(largest_differences(model.encoder, reference.base_model)) < 1e-4
    batch = padded(model.config, [model.config.max_position_embeddings])
    assert_close(model(**batch).prediction_logits, reference(**batch).logits, atol=1e-4, rtol=0)


@pytest.mark.download
@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base", "distilbert/distilbert-base-uncased"]
)
def test_the_real_models_give_their_stock_states(name):
    encoder = load_model(BertHFModel, name)
    differences = largest_differences(encoder, AutoModel.from_pretrained(name))
    print(name, "padded, packed:", differences)
    assert encoder.config.max_position_embeddings == 512
    assert max(differences) < 1e-4


def test_bert_keeps_its_nsp_head_and_its_old_norm_names_load(bert, tmp_path):
    def old_name(name):
        return name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")

    edit_weights(tmp_path, lambda weights: {old_name(name): tensor for name, tensor in weights.items()})
    model = load_model(BertHFForPreTraining, tmp_path, next_sentence_head=True)
    batch = padded(model.config)
    assert_close(model(**batch).seq_relationship_logits, bert(**batch).seq_relationship_logits)


@pytest.mark.parametrize("form", ["shards", "pickle", "half"])
def test_other_forms_of_weights_load_as_fp32(form, tmp_path):
    reference = stock(AutoModel, "bert").to(torch.bfloat16 if form == "half" else torch.float32)
    reference.save_pretrained(tmp_path, max_shard_size="5KB" if form == "shards" else "1GB")
    if form == "pickle":
        (tmp_path / "model.safetensors").unlink()
        torch.save(reference.state_dict(), tmp_path / "pytorch_model.bin")
    assert max(largest_differences(load_model(BertHFModel, tmp_path), reference.float())) < 1e-4


def test_weights_do_not_follow_their_file(bert, tmp_path):
    model = load_model(BertHFModel, tmp_path)
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes((tmp_path / "model.safetensors").stat().st_size))
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert max(largest_differences(model, bert.bert)) < 1e-4


def test_a_new_mlm_head_follows_the_seed_and_is_reported(tmp_path, caplog):
    stock(AutoModel, "roberta").save_pretrained(tmp_path)
    heads = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        with caplog.at_level(logging.INFO, "bert_hf"):
            heads.append(load_model(BertHFForPreTraining, tmp_path).mlm)
    assert torch.equal(heads[0].dense.weight, heads[1].dense.weight)
    assert not torch.equal(heads[0].dense.weight, heads[2].dense.weight)
    assert heads[0].norm.weight.eq(1).all() and heads[0].decoder.bias.eq(0).all()
    assert torch.equal(heads[0].decoder.weight, load_model(BertHFModel, tmp_path).embeddings.tokens.weight)
    assert caplog.text.count("no masked-token head") == 3
    with pytest.raises(InputError, match="lacks .* mlm"):
        load_model(BertHFForPreTraining, tmp_path, new_head=False)


def test_an_old_classifier_gives_its_encoder_and_not_its_head(saved):
    old = load_model(BertHFForSequenceClassification, saved["classifier"], new_head=False)
    assert torch.equal(old.classifier.weight, load_file(saved["classifier"] / "model.safetensors")["classifier.weight"])
    assert old.config.max_seq_length == 20
    for labels in ("xy", "xyz"):
        new = load_model(BertHFForSequenceClassification, saved["classifier"], id2label=dict(enumerate(labels)))
        assert new.classifier.bias.tolist() == [0] * len(labels)
        assert new.config.max_seq_length is None and new.config.text_columns is None
        assert_close(new.encoder.state_dict(), old.encoder.state_dict(), rtol=0, atol=0)


def test_only_a_model_with_the_head_counts_as_a_classifier(saved, tmp_path):
    stock(AutoModelForTokenClassification, "bert").save_pretrained(tmp_path)
    for folder in (tmp_path, saved["modern"]):
        with pytest.raises(InputError, match="is not a classifier"):
            load_model(BertHFForSequenceClassification, folder, new_head=False)


@pytest.mark.parametrize(
    "model_type, changes, length",
    [
        ("deberta-v2", BACKBONES["deberta-v2"], 48),
        ("electra", {"embedding_size": 8}, 48),
        ("mpnet", {}, 46),
        ("modernbert", {"mlp_bias": True}, 48),
        ("bert", {"hidden_size": 18}, 48),
    ],
)
def test_a_backbone_trains_saves_and_reloads(model_type, changes, length, tmp_path):
    reference = stock(AutoModelForMaskedLM, model_type, **changes)
    reference.save_pretrained(tmp_path / "stock")
    edit_config(tmp_path / "stock", _name_or_path=str(tmp_path), vocab_file=str(tmp_path / "vocab.txt"))
    model = load_model(BertHFForSequenceClassification, tmp_path / "stock", id2label=dict(enumerate("abc")))
    assert model.config.backbone["model_type"] == model_type
    assert model.config.max_position_embeddings == length
    batch = padded(model.config, [length, 5])
    assert_close(model.encoder(**batch).last_hidden_state, reference.base_model(**batch).last_hidden_state)

    output = model(**batch, labels=torch.tensor([0, 2]))
    output.loss.backward()
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []

    model.save_pretrained(tmp_path / "ours")
    assert str(tmp_path) not in (tmp_path / "ours/config.json").read_text()
    assert load_file(tmp_path / "ours/model.safetensors").keys() == model.state_dict().keys()
    for reloaded in (
        load_model(BertHFForSequenceClassification, tmp_path / "ours", new_head=False),
        AutoModelForSequenceClassification.from_pretrained(tmp_path / "ours"),
    ):
        assert_close(reloaded(**batch).logits, output.logits)
    with pytest.raises(InputError, match="classification only"):
        load_model(BertHFForPreTraining, tmp_path / "stock")


@pytest.mark.parametrize("model_type", ["bert", "electra"])
@pytest.mark.parametrize("fault", ["missing", "reshaped", "surplus layer", "cut short"])
def test_an_encoder_weight_that_fails_to_load_is_an_error(model_type, fault, tmp_path):
    stock(AutoModel, model_type).save_pretrained(tmp_path)
    name = "encoder.layer.1.attention.self.key.weight"
    if fault == "missing":
        edit_weights(tmp_path, lambda weights: {key: tensor for key, tensor in weights.items() if key != name})
    elif fault == "reshaped":
        edit_weights(tmp_path, lambda weights: weights | {name: torch.zeros(3, 16)})
    elif fault == "surplus layer":
        edit_config(tmp_path, num_hidden_layers=1)
    else:
        (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(InputError, match="Cannot read the weights" if fault == "cut short" else r"layers?\.1\."):
        load_model(BertHFForSequenceClassification, tmp_path)


@pytest.mark.parametrize(
    "config, reason",
    [
        ({"model_type": "gpt2"}, "is a decoder"),
        ({"model_type": "bert", "is_decoder": True}, "is a decoder"),
        ({"model_type": "t5"}, "is an encoder-decoder"),
        ({"model_type": "vit"}, "not a text encoder"),
        ({"model_type": "novel"}, "does not know"),
        ({"model_type": "novel", "auto_map": {"AutoModel": "own.Model"}}, "own model code"),
        ({"model_type": "bert", "auto_map": {"AutoModel": "own.Model"}}, "own model code"),
        ({"model_type": "bert", "position_embedding_type": "relative_key"}, "relative_key"),
        ({"model_type": "bert", "hidden_size": "wide"}, "not valid"),
        ({"model_type": "bert-hf", "format_version": 99}, "upgrade bert-hf"),
        ({}, "no config.json with a model_type"),
    ],
)
def test_what_is_no_usable_encoder_is_refused(config, reason, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=reason):
        load_config(tmp_path)


def test_a_wrong_path_is_named(tmp_path):
    with pytest.raises(InputError, match="typo is neither a folder nor a Hub model"):
        load_config(tmp_path / "typo")
    with pytest.raises(InputError, match="Cannot load a tokenizer from .*typo"):
        load_tokenizer(tmp_path / "typo")


def test_a_folder_without_a_tokenizer_gives_no_empty_one(bert, tmp_path):
    with pytest.raises(InputError, match="tokenizer"):
        load_tokenizer(tmp_path)


def test_a_tokenizers_own_code_is_not_run_or_skipped_unasked(bert, tmp_path):
    tokenizer().save_pretrained(tmp_path)
    path = tmp_path / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"auto_map": {"AutoTokenizer": [None, "own.Own"]}}))
    (tmp_path / "own.py").write_text("raise SystemExit")
    with pytest.raises(InputError, match="--trust_remote_code"):
        load_tokenizer(tmp_path)


def test_deberta_v3_loads_from_its_sentencepiece_model_alone(tmp_path, corpus, reviews):
    folder = tmp_path / "deberta"
    stock(AutoModel, "deberta-v2", **BACKBONES["deberta-v2"]).save_pretrained(folder)
    specials = {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}
    with (folder / "spm.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            input=corpus, model_writer=file, vocab_size=45, pad_id=0, bos_id=1, eos_id=2, unk_id=3, **specials
        )
    (folder / "tokenizer_config.json").write_text('{"do_lower_case": false, "vocab_type": "spm"}')
    text = "the story is splendid"
    expected = [1, *sentencepiece.SentencePieceProcessor(str(folder / "spm.model")).encode(text), 2]
    assert load_tokenizer(folder).encode(text) == expected
    assert transformers.AutoTokenizer.from_pretrained(folder).encode(text) == expected
    classify_tiny(folder, reviews, tmp_path / "classifier", max_steps=1)
    assert load_tokenizer(tmp_path / "classifier").encode(text) == expected


def save_without_model_type(model, folder, words=("the", "film")):
    model.save_pretrained(folder)
    fields = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in fields.items() if key not in ("model_type", "architectures")}
    (folder / "config.json").write_text(json.dumps(kept))
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]))


@pytest.mark.parametrize("auto_class", [AutoModel, AutoModelForPreTraining])
def test_bert_loads_without_a_model_type(auto_class, tmp_path):
    reference = stock(auto_class, "bert")
    save_without_model_type(reference, tmp_path)
    assert load_config(tmp_path).backbone is None
    assert max(largest_differences(load_model(BertHFModel, tmp_path), reference.base_model)) < 1e-4


@pytest.mark.parametrize(
    "words, settings, first", [((), None, 5), (("The",), None, 7), (("The",), '{"do_lower_case": true}', 5)]
)
def test_its_tokenizer_keeps_case_if_its_vocabulary_does(words, settings, first, tmp_path):
    save_without_model_type(stock(AutoModel, "bert"), tmp_path, ("the", "film", *words))
    if settings:
        (tmp_path / "tokenizer_config.json").write_text(settings)
    assert load_tokenizer(tmp_path).encode("The film") == [2, first, 6, 3]


@pytest.mark.parametrize("auto_class", [AutoModel, AutoModelForMaskedLM])
@pytest.mark.parametrize("model_type", ["roberta", "electra", "megatron-bert"])
def test_berts_relatives_are_not_taken_for_it(model_type, auto_class, tmp_path):
    save_without_model_type(stock(auto_class, model_type), tmp_path)
    with pytest.raises(InputError, match="no model_type, and the folder is not clearly BERT's"):
        load_config(tmp_path)


def test_a_slow_tokenizer_is_refused(tmp_path):
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="slow tokenizer, ByT5Tokenizer.* needs a fast one"):
        load_tokenizer(tmp_path)


def test_loading_is_silent_and_leaves_logging_as_it_was(bert, tmp_path, capfd):
    verbosity = transformers.logging.get_verbosity()
    capfd.readouterr()
    load_model(BertHFForSequenceClassification, tmp_path)
    assert capfd.readouterr() == ("", "")
    assert transformers.logging.get_verbosity() == verbosity
