"""The collators on ordinary tokenized rows, with a stock Trainer and through `Dataset.map`."""

import datasets
import numpy as np
import pytest
import torch
from transformers import DataCollatorForTokenClassification, DataCollatorWithPadding, Trainer, TrainingArguments

from bert_hf import (
    BertHFForMaskedLM,
    BertHFForPreTraining,
    BertHFForSequenceClassification,
    BertHFModel,
    InputError,
    MaskingCollator,
    PackingCollator,
)
from tests.data.test_tokenizers import trained
from tests.support import LAYOUTS, ROOT, tiny_model

SGD = {"optim": "sgd", "learning_rate": 0.1, "max_steps": 5, "use_cpu": True, "save_strategy": "no", "logging_steps": 1}


def model_for(kind, layout="modern", **changes):
    return tiny_model(kind, layout, vocab_size=350, **changes)


def model_inputs(dataset):
    return dataset.remove_columns("text").to_list()


@pytest.mark.parametrize("task", ["classes", "masks"])
def test_a_stock_trainer_learns_the_same_packed_as_padded(tmp_path, tokenizer, lines, labelled, task):
    kind, rows, padding = BertHFForSequenceClassification, labelled, DataCollatorWithPadding(tokenizer)
    if task == "masks":
        rows = lines.map(MaskingCollator(tokenizer, 0.3).mask, batched=True, with_indices=True)
        kind, padding = BertHFForMaskedLM, DataCollatorForTokenClassification(tokenizer)  # which pads `labels`
    seen = []
    for collator in (padding, PackingCollator(tokenizer)):
        trainer = Trainer(model_for(kind), TrainingArguments(tmp_path, **SGD), collator, rows)
        trainer.train()
        found = trainer.predict(rows.select(range(21)))
        real = found.label_ids != -100
        order = np.argsort(found.predictions[real][:, 0])
        seen.append(([entry["loss"] for entry in trainer.state.log_history[:5]], found.predictions[real][order]))
    np.testing.assert_allclose(seen[1][0], seen[0][0], rtol=1e-4)
    np.testing.assert_allclose(seen[1][1], seen[0][1], atol=1e-3)


def test_only_masked_tokens_get_logits_and_masks_follow_torchs_seed(tokenizer, lines):
    collator, rows = MaskingCollator(tokenizer, 0.3), model_inputs(lines)
    torch.manual_seed(0)
    batch, second = collator(rows), collator(rows)
    torch.manual_seed(0)
    assert batch["input_ids"].equal(collator(rows)["input_ids"]) and not batch["input_ids"].equal(second["input_ids"])
    tokens = sum(len(row["input_ids"]) for row in rows)
    assert batch["input_ids"].numel() < 1.1 * tokens
    assert (batch["labels"] != -100).sum() == pytest.approx(0.3 * (tokens - 2 * len(rows)), rel=0.1)
    assert model_for(BertHFForMaskedLM)(**batch).logits.shape == (*batch["labels"].shape, 350)


def test_masks_through_map_depend_on_the_row_alone_and_ignore_padding(tokenizer, lines):
    collator = MaskingCollator(tokenizer, 0.3)
    padded = lines.map(lambda rows: tokenizer(rows["text"], padding="max_length", truncation=True), batched=True)
    first, second = (
        rows.map(collator.mask, batched=True, with_indices=True, batch_size=size)
        for rows, size in ((lines, 999), (padded, 7))
    )
    assert first.to_list() == second.to_list()
    for before, after in zip(lines, first, strict=True):
        assert (
            np.where(np.array(after["labels"]) == -100, after["input_ids"], after["labels"]).tolist()
            == before["input_ids"]
        )
    assert (
        first["labels"][:]
        != lines.map(collator.mask, batched=True, with_indices=True, fn_kwargs={"seed": 1})["labels"][:]
    )


@pytest.mark.parametrize("kind", ["lossless", "wordpiece", "bpe"])
def test_whole_words_are_found_from_the_ids_alone(kind):
    tokenizer = trained(ROOT / "bert_hf/sample/film_talk.txt", kind, 100 if kind == "wordpiece" else 300)
    encoded = tokenizer(["The wonderful, unbelievably boring story of 1999"] * 200)
    labels = np.array(MaskingCollator(tokenizer, 0.3, whole_word_mask=True).mask(encoded, range(200))["labels"]) != -100
    words = encoded.word_ids(0)
    for place in range(2, len(words) - 1):
        assert (labels[:, place] == labels[:, place - 1]).all() == (words[place] == words[place - 1])


def test_half_of_the_pairs_get_another_second_text(tokenizer):
    firsts = [f"the film {'was ' * (n % 5)}{n}" for n in range(300)]
    seconds = [f"and {n % 7} {'yes ' * (n % 7 % 4)}".strip() for n in range(300)]
    rows = datasets.Dataset.from_dict(dict(tokenizer(firsts, seconds)))
    collator = MaskingCollator(tokenizer, next_sentence=True)
    masked = rows.map(collator.mask, batched=True, with_indices=True)
    for row, first, second in zip(masked, firsts, seconds, strict=True):
        ids, types = (
            np.where(np.array(row["labels"]) == -100, row["input_ids"], row["labels"]),
            np.array(row["token_type_ids"]),
        )
        assert ids[types == 0][-1] == ids[-1] == tokenizer.sep_token_id and tokenizer.decode(ids[1:3]) == first[:8]
        assert (tokenizer.decode(ids[types == 1][:-1]) == second) == (row["next_sentence_label"] == 0)
    assert np.mean(masked["next_sentence_label"]) == pytest.approx(0.5, abs=0.1)

    output = model_for(BertHFForPreTraining, "learned", next_sentence_head=True)(**collator(rows.to_list()[:16]))
    assert output.seq_relationship_logits.shape == (16, 2) and output.loss.isfinite()
    with pytest.raises(ValueError, match="no NSP head"):
        model_for(BertHFForMaskedLM)(**collator(rows.to_list()[:16]))
    with pytest.raises(InputError, match="needs pairs"):
        collator([tokenizer("one text"), tokenizer("another")])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_samples_with_ids_do_not_see_each_other(layout):
    model, ids = (
        model_for(BertHFModel, layout),
        torch.randint(5, 50, (1, 9), generator=torch.Generator().manual_seed(0)),
    )
    together = model(ids, sample_ids=torch.tensor([[1, 1, 1, 2, 2, 2, 2, 0, 0]])).last_hidden_state
    apart = torch.cat([model(part).last_hidden_state for part in (ids[:, :3], ids[:, 3:7])], 1)
    torch.testing.assert_close(together[:, :7], apart, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("labels", "dtype", "shape"),
    [([0, 1], torch.int64, (2,)), ([0.5, 2.0], torch.float32, (2,)), ([[1, 0, 0], [0, 1, 1]], torch.float32, (2, 3))],
)
def test_each_kind_of_label_keeps_its_form(tokenizer, labels, dtype, shape):
    rows = [{"input_ids": torch.tensor([2, 9, 3]), "label": label} for label in labels]  # as long as the flags
    found = PackingCollator(tokenizer)(rows)["labels"]
    assert (found.dtype, found.shape, found.tolist()) == (dtype, shape, labels)


def test_what_a_packed_batch_cannot_do_is_refused(tokenizer, labelled):
    collator, model = PackingCollator(tokenizer), model_for(BertHFForSequenceClassification)
    batch = collator(model_inputs(labelled))
    with pytest.raises(ValueError, match="split by rows"):
        model(**{name: values.chunk(2)[1] for name, values in batch.items()})
    with pytest.raises(ValueError, match="Tokenize with truncation=True and max_length=8"):
        model_for(BertHFForSequenceClassification, max_seq_length=8)(**batch)
    with pytest.raises(ValueError, match="needs each packed sample's `starts`"):
        model(batch["input_ids"], sample_ids=batch["sample_ids"])
    with pytest.raises(ValueError, match="Use MaskingCollator"):
        model_for(BertHFForMaskedLM)(**batch)
    with pytest.raises(InputError, match="class_encode_column"):
        collator([{"input_ids": [2, 3], "label": "good"}])
    with pytest.raises(InputError, match="Tokenize it first"):
        collator([{"text": "a film"}])
