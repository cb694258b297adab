"""Text that a tokenizer cannot read is reported, mended or refused, and a model's rows follow their tokens."""

import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer, pipeline

import bert_hf
from bert_hf.arguments import ExportArguments
from bert_hf.commands.export import export
from bert_hf.convert.loading import load_model
from bert_hf.errors import InputError
from bert_hf.model import BertHFForPreTraining
from tests.hub.models import stock
from tests.hub.models import tokenizer as stock_tokenizer
from tests.support import CASES, answers, classify_tiny, pretrain_tiny, weights, write_rows

TOKENS = "encoder.embeddings.tokens.weight"


@pytest.fixture(scope="module")
def wordpiece_encoder(tmp_path_factory):
    """It has seen English letters and digits alone."""
    folder = tmp_path_factory.mktemp("wordpiece")
    pretrain_tiny(CASES / "wrapped_book.txt", folder, tokenizer_type="wordpiece", vocab_size=200)
    return folder


@pytest.mark.parametrize("name", ["dna.txt", "thai.txt"])
def test_long_unspaced_runs_are_trained_on(tmp_path, name):
    results = pretrain_tiny(CASES / name, tmp_path)
    assert results["unknown_share"] == results["tokens_dropped"] == 0 and results["train_loss"] > 1
    assert results["tokens_per_word"] > 10


def test_a_run_with_nothing_to_predict_is_refused(tmp_path, wordpiece_encoder):
    with pytest.raises(InputError, match="does not know 100% of the text.*default tokenizer reads any text"):
        pretrain_tiny(CASES / "thai.txt", tmp_path, model_name_or_path=str(wordpiece_encoder))
    with pytest.raises(InputError, match="does not know .* of the text.*raise --vocab_size"):
        pretrain_tiny(CASES / "many_characters.txt", tmp_path, tokenizer_type="wordpiece", vocab_size=100)
    with pytest.raises(InputError, match="No token was masked"):
        pretrain_tiny(CASES / "hindi.txt", tmp_path, mlm_probability=1e-9)
    assert not (tmp_path / "model.safetensors").exists()


def test_text_in_another_script_is_refused_with_the_mend(tmp_path, wordpiece_encoder):
    rows = [{"text": f"хороший фильм номер {n}", "label": n % 2} for n in range(20)]
    with pytest.raises(InputError, match="does not know 9.% of the text, such as 'хороший'.*xlm-roberta"):
        classify_tiny(wordpiece_encoder, write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out")


@pytest.mark.parametrize("adapt_epochs", [None, 1])
def test_frequent_unknown_characters_get_tokens(tmp_path, wordpiece_encoder, caplog, adapt_epochs):
    caplog.set_level("INFO")
    options = {"max_steps": 150, "learning_rate": 3e-3, "adapt_epochs": adapt_epochs}
    results = classify_tiny(wordpiece_encoder, CASES / "emoji.csv", tmp_path, **options)
    assert results["eval_accuracy"] == 1 and results["unknown_share"] == 0 and "get a token each" in caplog.text
    before, after = (AutoTokenizer.from_pretrained(folder) for folder in (wordpiece_encoder, tmp_path))
    assert before.encode("my lamp was sturdy") == after.encode("my lamp was sturdy")
    texts = ["my lamp today 😀", "my lamp today🤬"]
    piped = pipeline("text-classification", str(tmp_path), device="cpu")(texts)
    assert [row["label"] for row in piped] == [row["prediction"] for row in answers(tmp_path, *texts)]
    assert [row["label"] for row in piped] == ["happy", "angry"]


@pytest.mark.parametrize("kind", ["wordpiece", "lossless", "bpe"])
def test_embeddings_follow_their_tokens_to_another_tokenizer(tmp_path, wordpiece_encoder, kind):
    corpus = tmp_path / "corpus.txt"
    corpus.write_text("".join(f"the lampchair was sturdy after {n} days\n" for n in range(50)))
    pretrain_tiny(corpus, tmp_path / "other", tokenizer_type=kind, max_steps=1)
    start = {"model_name_or_path": str(wordpiece_encoder), "tokenizer_name": str(tmp_path / "other")}
    pretrain_tiny(corpus, tmp_path / "out", **start, learning_rate=0.0, max_steps=1)

    old, new = (AutoTokenizer.from_pretrained(folder) for folder in (wordpiece_encoder, tmp_path / "out"))
    assert AutoModelForMaskedLM.from_pretrained(tmp_path / "out").config.vocab_size == len(new)
    for table in (TOKENS, "mlm.decoder.bias"):
        before, after = weights(wordpiece_encoder)[table], weights(tmp_path / "out")[table]
        for word in (" sturdy", " days", " lampchair"):
            [token] = new.encode(word, add_special_tokens=False)
            torch.testing.assert_close(after[token], before[old.encode(word, add_special_tokens=False)].mean(0))
        for role in ("cls_token_id", "sep_token_id", "mask_token_id"):
            assert torch.equal(after[getattr(new, role)], before[getattr(old, role)])


def test_a_users_special_token_is_one_token_everywhere(tmp_path, reviews):
    corpus = tmp_path / "corpus.txt"
    corpus.write_text("".join(f"<buyer> wrote {n}\n" for n in range(10)))
    pretrain_tiny(corpus, tmp_path / "first", max_steps=1)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "first")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<buyer>"]})
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    own = {"tokenizer_name": str(tmp_path / "tokenizer"), "vocab_size": None, "validation_split_percentage": 0}
    results = pretrain_tiny(corpus, tmp_path / "encoder", **own)
    assert results["tokens_read"] == sum(len(tokenizer.tokenize(line)) for line in corpus.read_text().splitlines())
    classify_tiny(tmp_path / "encoder", reviews, tmp_path / "classifier")
    for folder in ("encoder", "classifier"):
        assert AutoTokenizer.from_pretrained(tmp_path / folder).tokenize("<buyer> wrote") == ["<buyer>", " wrote"]


@pytest.mark.parametrize("family", ["xlm-roberta", "modernbert"])
def test_a_hub_model_is_cut_down_to_its_first_layers_and_a_vocabulary_of_your_own(tmp_path, corpus, family):
    source = stock(AutoModelForMaskedLM, family, num_hidden_layers=4)
    source.save_pretrained(tmp_path / "stock")
    stock_tokenizer(source.config.pad_token_id).save_pretrained(tmp_path / "stock")
    options = {"vocab_size": 330, "config_overrides": "num_hidden_layers=2", "learning_rate": 0.0}
    pretrain_tiny(corpus, tmp_path / "small", model_name_or_path=str(tmp_path / "stock"), **options)
    small, whole = bert_hf.load(tmp_path / "small"), load_model(BertHFForPreTraining, tmp_path / "stock")
    assert len(small.model.encoder.layers) == 2 and small.model.config.vocab_size == len(small.tokenizer) <= 330
    assert small.model.encoder.layers[1].qkv.weight.equal(whole.encoder.layers[1].qkv.weight)
    [word] = small.tokenizer.encode("film", add_special_tokens=False)
    pieces = stock_tokenizer(source.config.pad_token_id).encode("film", add_special_tokens=False)
    found, earlier = (model.get_input_embeddings().weight for model in (small.model, whole))
    torch.testing.assert_close(found[word], earlier[pieces].mean(0))
    export(ExportArguments(model_name_or_path=str(tmp_path / "small"), output_dir=str(tmp_path / "export")))
