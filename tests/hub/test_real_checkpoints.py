"""The whole of `classify` and `predict` on real Hub encoders, against the stock tokenizer and the stock encoder."""

import unicodedata

import pytest
import torch
import transformers

import bert_hf
from bert_hf.training.fast.gradients import Gradients
from tests.support import answers, classify_tiny, weights, write_rows

pytestmark = pytest.mark.download

TEXTS = [
    "Hello world",
    "café au lait, perché no?",
    "Two  spaces,   three,\ta tab and\n  a new line.",
    "Mail |||EMAIL_ADDRESS||| or <|endoftext|> now",
    "Привет, мир! 你好 🙂 नमस्ते",
    "It's 3.14; isn't it? (Yes.)",
    " Spaces round it, and a de\u0301composed accent.\n",
]


@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "google-bert/bert-base-multilingual-cased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "distilbert/distilbert-base-uncased",
        "answerdotai/ModernBERT-base",
    ],
)
def test_ids_and_outputs_are_stocks(tmp_path, monkeypatch, name):
    trained_on, add = [], Gradients.add

    def noting(self, batch, ends_step):
        ids = batch["input_ids"].ravel()
        trained_on.extend(
            ids[start:][:size].tolist() for start, size in zip(batch["starts"], batch["lengths"], strict=True)
        )
        return add(self, batch, ends_step)

    monkeypatch.setattr(Gradients, "add", noting)
    rows = [{"text": text, "label": number % 2} for number, text in enumerate(TEXTS)]
    # A frozen encoder is still the Hub's, so stock code can say what the saved classifier must answer.
    options = {"freeze_encoder": True, "pooling": "last4", "max_steps": 1, "validation_split_percentage": 0}
    classify_tiny(name, write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out", **options)

    tokenizer, stock = transformers.AutoTokenizer.from_pretrained(name), transformers.AutoModel.from_pretrained(name)
    expected_ids = [tokenizer.encode(unicodedata.normalize("NFC", text.strip())) for text in TEXTS]
    assert sorted(trained_on) == sorted(expected_ids)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(TEXTS)["input_ids"] == expected_ids

    saved, expected = weights(tmp_path / "out"), []
    for ids in expected_ids:
        with torch.no_grad():
            output = stock(torch.tensor([ids]), output_hidden_states=True)
        earlier = [layer[0, 0] for layer in output.hidden_states[-4:-1]]
        if stock.config.model_type == "modernbert":
            earlier = [torch.nn.functional.layer_norm(state, state.shape) for state in earlier]
        features = torch.cat([*earlier, output.last_hidden_state[0, 0]])
        score, label = (saved["classifier.weight"] @ features + saved["classifier.bias"]).softmax(0).max(0)
        expected.append((str(label.item()), pytest.approx(score.item(), abs=1e-4)))
    assert [(row["prediction"], row["score"]) for row in answers(tmp_path / "out", *TEXTS)] == expected
    piped = transformers.pipeline("text-classification", str(tmp_path / "out"), device="cpu")(TEXTS)
    assert [(row["label"], row["score"]) for row in piped] == expected


def test_a_real_tagger_finds_what_its_pipeline_finds():
    name, texts = "dslim/bert-base-NER", ["Ada Obi left Kano for the U.N. in New York.", "Nothing here, he said."]
    piped = transformers.pipeline("token-classification", model=name, aggregation_strategy="first")(texts)
    found = [
        [(part["label"], part["start"], part["end"]) for part in row["prediction"]]
        for row in bert_hf.load(name).predict(texts)
    ]
    assert found[0] and found == [[(part["entity_group"], part["start"], part["end"]) for part in row] for row in piped]
