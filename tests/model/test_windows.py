"""Long texts in windows: packed, padded and one window at a time all give one answer."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig, pipeline

import bert_hf
from bert_hf.arguments import ExportArguments
from bert_hf.commands.export import export
from bert_hf.data.packing import Packer, split_into_windows
from bert_hf.data.ragged import Samples, flatten
from bert_hf.errors import InputError
from bert_hf.model import BertHFForSequenceClassification
from tests.hub.models import wrapped
from tests.support import TINY, classify_tiny, pretrain_tiny, tiny_model, write_rows

CLS, SEP = 2, 3


def texts_of(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [[CLS, *rng.integers(5, 50, length).tolist(), SEP] for length in lengths]


def windows_of(text, window):
    split, _ = split_into_windows(Samples(*flatten([text])), window)
    return np.split(split.input_ids, split.lengths.cumsum()[:-1])


def test_windows_hold_each_token_once_and_are_of_even_size():
    rng = np.random.default_rng(0)
    for text in texts_of(rng.integers(0, 200, 200)):
        windows = windows_of(text, window := int(rng.integers(8, 60)))
        assert [token for part in windows for token in part[1:-1]] == text[1:-1]
        assert all(part[0] == CLS and part[-1] == SEP for part in windows)
        sizes = list(map(len, windows))
        assert max(sizes) <= min(window, min(sizes) + 1) and (len(sizes) - 1) * (window - 2) < max(1, len(text) - 2)


@pytest.mark.parametrize("pooling", ["last4_mean", "last4", "mean", "cls"])
@pytest.mark.parametrize("layout", ["modern", "learned", "backbone"])
def test_packed_and_padded_agree_with_the_windows_one_by_one(layout, pooling):
    fields = {"pooling": pooling, "max_seq_length": 12, "truncation": "windows", "max_windows": 5}
    if layout == "backbone":
        model = wrapped(BertHFForSequenceClassification, "electra", **fields)
    else:
        model = tiny_model(BertHFForSequenceClassification, layout, max_position_embeddings=12, **fields)
    texts = texts_of([0, 3, 10, 11, 20, 37, 50])
    ids = torch.tensor([[0] * (52 - len(text)) + text for text in texts])  # padded on the left
    padded = model(ids, (ids > 0).long()).logits
    for packing in ["padded"] if layout == "backbone" else ["cpu", "gpu"]:
        batch = Packer(0, 52, packing)(Samples(*flatten(texts), window=12))
        assert_close(model.classify_packed({k: torch.from_numpy(v) for k, v in batch.items()}), padded)
    if layout == "learned":  # with no norm after pooling, the head is linear in the windows
        parts = torch.tensor(np.array(windows_of(texts[-1], 12)), dtype=torch.long)
        assert_close(model(parts).logits.mean(0), padded[-1])


def test_a_gpu_batchs_shapes_do_not_follow_the_number_of_windows():
    packer, batches = Packer(0, 1022, "gpu"), [texts_of(lengths) for lengths in ([1020, 505], [510, 505])]
    first, second = (packer(Samples(*flatten(texts), window=512)) for texts in batches)
    assert len(first["boundaries"]) - len(first["input_ids"]) == len(second["boundaries"]) - len(second["input_ids"])


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    """The word that decides stands in the middle, where no cut keeps it."""
    rows = [
        {
            "text": f"{'film ' * (30 + n % 7)}{['dreadful ', 'splendid '][n % 2] * 6}{'story ' * 40}{n // 2}",
            "label": n % 2,
        }
        for n in range(300)
    ]
    return write_rows(tmp_path_factory.mktemp("documents") / "rows.jsonl", rows), [row["text"] for row in rows]


@pytest.fixture(scope="module")
def windowed(tmp_path_factory, encoder, documents):
    """A classifier's folder, some texts, and its scores for them."""
    (file, texts), folder = documents, str(tmp_path_factory.mktemp("windowed"))
    assert classify_tiny(encoder, file, folder)["eval_accuracy"] == 1
    texts = [*texts[:3], "splendid", " ".join(texts[:40])]  # the last is past the cap
    return folder, texts, [row["score"] for row in bert_hf.load(folder).predict(texts)]


def test_windows_are_the_default_for_long_texts_and_serve_in_a_pipeline(tmp_path, encoder, documents, windowed):
    folder, texts, scores = windowed
    # A word path reads the middle either way.
    whole, cut = (
        classify_tiny(encoder, documents[0], tmp_path / str(length), max_seq_length=length, word_path=False)
        for length in (None, 32)
    )
    assert whole["eval_accuracy"] == 1 and cut["eval_accuracy"] < 0.8
    assert AutoConfig.from_pretrained(folder).truncation == "windows"
    piped = pipeline("text-classification", folder, device="cpu")
    assert [row["score"] for row in piped(texts, batch_size=3)] == pytest.approx(scores, abs=1e-4)


def test_an_onnx_graph_makes_the_same_windows(tmp_path, windowed, onnxruntime):
    folder, texts, scores = windowed
    export(ExportArguments(model_name_or_path=folder, output_dir=str(tmp_path), format="onnx"))
    session, tokenizer = onnxruntime.InferenceSession(tmp_path / "model.onnx"), bert_hf.load(folder).tokenizer
    for chosen in (slice(None), slice(3, 4)):
        [logits] = session.run(None, dict(tokenizer(texts[chosen], padding=True, return_tensors="np")))
        assert torch.tensor(logits).softmax(1).amax(1).tolist() == pytest.approx(scores[chosen], abs=1e-4)


def test_an_encoder_with_learned_positions_reads_texts_that_are_longer_than_it(tmp_path, corpus, documents):
    pretrain_tiny(corpus, tmp_path / "encoder", config_overrides=f"{TINY},position_embedding_type=learned")
    classify_tiny(tmp_path / "encoder", documents[0], tmp_path / "out")
    model = bert_hf.load(tmp_path / "out")
    texts = [f"{'film ' * 38}{word * 6}{'story ' * 39}" for word in ("dreadful ", "splendid ")]
    assert len(model.tokenizer(texts[0]).input_ids) > 2 * model.model.config.max_position_embeddings
    assert [row["prediction"] for row in model.predict(texts)] == ["0", "1"]


def test_flags_that_windows_cannot_honour_are_refused(tmp_path, encoder, documents):
    with pytest.raises(InputError, match="--max_windows needs --truncation windows"):
        classify_tiny(encoder, documents[0], tmp_path, truncation="head", max_windows=2)
    pairs = [{"sentence1": f"a film {n}", "sentence2": "a story", "label": n % 2} for n in range(20)]
    with pytest.raises(InputError, match="must see each other"):
        classify_tiny(encoder, write_rows(tmp_path / "p.jsonl", pairs), tmp_path / "out", truncation="windows")
