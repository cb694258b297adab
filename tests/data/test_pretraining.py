"""Tokenizer, masks and pairs, from a file to drawn samples."""

import unicodedata

import numpy as np
import pytest

from bert_hf.arguments import PretrainArguments
from bert_hf.data.ragged import IGNORED
from bert_hf.errors import InputError
from bert_hf.runs.identity import Choices
from bert_hf.tasks.pretraining.data import Corpora, PretrainingData
from bert_hf.tasks.pretraining.start import choose_tokenizer
from tests.support import CASES, finish, start


def prepare(path, length=32, seed=0, **flags):
    usual = {"tokenizer_type": "wordpiece", "validation_split_percentage": 0}
    usual["vocab_size"] = 70 if flags.get("tokenizer_type", "wordpiece") == "wordpiece" else 290
    arguments = PretrainArguments(train_file=[str(path)], **usual | flags)
    texts = Corpora(arguments)
    texts.split(arguments.validation_split_percentage, 0, Choices())
    tokenizer = choose_tokenizer(arguments, texts, "tiny", 0)
    return tokenizer, PretrainingData(arguments, texts, tokenizer, length, seed)


def write(tmp_path, text):
    (tmp_path / "text.txt").write_text(text, "utf-8")
    return tmp_path / "text.txt"


def trained_on(data, epoch=0, seed=0):
    return data.collator.draw(data.training, np.arange(len(data.training)), seed, epoch)


def held_out(data):
    return data.collator.for_evaluation().draw(data.validation, np.arange(len(data.validation)), 0, 0)


def unmasked(samples):
    ids = np.where(samples.targets == IGNORED, samples.input_ids, samples.targets)
    return [row.tolist() for row in np.split(ids, samples.lengths.cumsum()[:-1])]


@pytest.mark.parametrize("kind", ["wordpiece", "bpe"])
def test_whole_words_are_masked_80_10_10(corpus, kind):
    tokenizer, data = prepare(corpus, 200, tokenizer_type=kind, whole_word_mask=True, mlm_probability=0.3)
    draws = [trained_on(data, epoch) for epoch in range(20)]
    inputs, targets = (np.concatenate([getattr(part, name) for part in draws]) for name in ("input_ids", "targets"))
    chosen, ids = targets != IGNORED, np.where(targets == IGNORED, inputs, targets)
    special = np.isin(ids, tokenizer.all_special_ids)
    pieces = tokenizer.convert_ids_to_tokens(ids.tolist())
    continues = np.array([p.startswith("##") if kind == "wordpiece" else p[0] not in "Ġ." for p in pieces])
    continues &= ~special & ~np.roll(special, 1)
    assert continues.mean() > 0.2 and (chosen == np.roll(chosen, 1))[continues].all()
    assert not chosen[special].any() and chosen[~special].mean() == pytest.approx(0.3, abs=0.01)
    hidden, kept = inputs[chosen] == tokenizer.mask_token_id, inputs[chosen] == targets[chosen]
    assert (hidden.mean(), kept.mean()) == pytest.approx((0.8, 0.1), abs=0.012)
    assert not np.isin(inputs[chosen][~hidden], tokenizer.all_special_ids).any()


def test_draws_depend_on_seed_epoch_and_row_alone(corpus):
    data = prepare(corpus, objective="mlm+nsp")[1]
    whole = trained_on(data, epoch=3)
    singly = [data.collator.draw(data.training, np.array([index]), 0, 3) for index in range(len(data.training))]
    assert np.array_equal(whole.input_ids, np.concatenate([part.input_ids for part in singly]))
    for other in (trained_on(data, epoch=4), trained_on(data, epoch=3, seed=1)):
        assert not np.array_equal(whole.next_sentence_labels, other.next_sentence_labels)


@pytest.mark.parametrize("objective", ["mlm", "mlm+nsp"])
def test_static_masking_repeats_the_first_epoch(corpus, objective):
    first = trained_on(prepare(corpus, objective=objective)[1])
    later = trained_on(prepare(corpus, objective=objective, masking="static")[1], epoch=5)
    np.testing.assert_equal(vars(later), vars(first))


def test_evaluation_masks_ignore_the_runs_masking(corpus):
    plain = held_out(prepare(corpus, validation_split_percentage=50)[1])
    flags = {"seed": 9, "mlm_probability": 0.6, "whole_word_mask": True, "validation_split_percentage": 50}
    np.testing.assert_equal(vars(held_out(prepare(corpus, **flags)[1])), vars(plain))
    assert (plain.targets != IGNORED).sum() / (plain.lengths - 2).sum() == pytest.approx(0.15, abs=0.025)


def test_no_negative_is_the_true_reply_and_no_positive_crosses_documents(tmp_path):
    dialogs = {f"question {n}": "yes." if n % 4 else f"answer {n}" for n in range(200)}
    path = write(tmp_path, "\n\n".join(f"{question}\n{reply}" for question, reply in dialogs.items()))
    tokenizer, data = prepare(path, objective="mlm+nsp", vocab_size=500)
    assert len(data.training) == data.report["pairs"] == 200
    labels = []
    for epoch in range(5):
        samples = trained_on(data, epoch)
        for ids, first, label in zip(
            unmasked(samples), samples.first_lengths, samples.next_sentence_labels, strict=True
        ):
            question, reply = tokenizer.decode(ids[1 : first - 1]), tokenizer.decode(ids[first:-1])
            assert (reply.replace(" .", ".") == dialogs[question]) == (label == 0)
            labels.append(label)
    assert np.mean(labels) == pytest.approx(0.5, abs=0.05)


def test_nsp_on_documents_of_one_line_is_refused(tmp_path):
    with pytest.raises(InputError, match="NSP needs documents of two lines"):
        prepare(write(tmp_path, "one line\nanother line\n" + "long " * 99), objective="mlm+nsp")


def test_two_long_segments_both_survive(tmp_path):
    path = write(tmp_path, "left " * 100 + "\n" + "right " * 100 + "\n\nleft")
    tokenizer, data = prepare(path, 64, objective="mlm+nsp", long_pairs="truncate")
    [ids] = unmasked(trained_on(data))
    assert tokenizer.convert_ids_to_tokens(ids) == ["[CLS]", *["left"] * 31, "[SEP]", *["right"] * 30, "[SEP]"]
    assert [data.report[f"tokens_{part}"] for part in ("read", "kept", "dropped")] == [201, 61, 140]


@pytest.mark.parametrize("objective", ["mlm", "mlm+nsp"])
def test_long_lines_are_split_and_lose_nothing(tmp_path, objective):
    text = " ".join(f"w{n % 7}" for n in range(500))
    tokenizer, data = prepare(write(tmp_path, f"{text}\n\nw1\nw2"), objective=objective)
    assert (data.report["tokens_kept"], data.report["tokens_dropped"]) == (502, 0)
    rows = unmasked(trained_on(data))
    assert max(map(len, rows)) <= 32
    if objective == "mlm":
        assert tokenizer.decode([token for row in rows for token in row[1:-1]]) == f"{text} w1 w2"


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "lossless"])
def test_reading_a_line_in_parts_changes_no_token(corpus, kind, monkeypatch):
    whole = trained_on(prepare(corpus, tokenizer_type=kind, whole_word_mask=True)[1])
    monkeypatch.setattr("bert_hf.files.cache._VERSION", 0)
    monkeypatch.setattr("bert_hf.data.long_lines._PART_CHARACTERS", 20)
    monkeypatch.setattr("bert_hf.data.long_lines._GROUP_CHARACTERS", 50)
    np.testing.assert_equal(
        vars(trained_on(prepare(corpus, tokenizer_type=kind, whole_word_mask=True)[1])), vars(whole)
    )


def test_a_literal_special_token_stays_text(tmp_path):
    tokenizer, data = prepare(write(tmp_path, "write [SEP] or [MASK] here\n" * 3))
    assert tokenizer.decode(unmasked(trained_on(data))[0]) == "[CLS] write [ sep ] or [ mask ] here [SEP]"


def test_accents_survive_and_the_last_line_counts(tmp_path):
    path = write(tmp_path, "si e\n" * 3000 + "Sì è Sì è ж")
    tokenizer, _ = prepare(path)
    assert tokenizer.tokenize(unicodedata.normalize("NFD", "Sì si È e ж")) == ["sì", "si", "è", "e", "ж"]
    bytewise, _ = prepare(path, tokenizer_type="bpe")
    assert bytewise.convert_ids_to_tokens(range(5)) == ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    assert (
        bytewise.decode(bytewise.encode("Perché è così, CITTÀ?"), skip_special_tokens=True) == "Perché è così, CITTÀ?"
    )


def test_the_tokenizer_never_sees_held_out_text(tmp_path):
    letters = "абвгдежзик"
    tokenizer, data = prepare(write(tmp_path, "\n".join(letters)), validation_split_percentage=30)
    assert sum(letter in tokenizer.get_vocab() for letter in letters) == len(data.training) == 7


def test_a_large_corpus_is_sampled_for_the_tokenizer(tmp_path, monkeypatch):
    monkeypatch.setattr("bert_hf.tasks.pretraining.tokenizer_training.SAMPLE_BYTES", 10)
    letters = "абвгдежзиклмнопрстуф"
    vocabulary = prepare(write(tmp_path, "\n".join(letters)), tokenizer_type="lossless")[0].get_vocab()
    assert sum(letter in vocabulary for letter in letters) == 5


def test_training_the_tokenizer_twice_gives_the_same_file(tmp_path):
    script = (
        "import hashlib; from tests.data.test_pretraining import prepare\n"
        "for kind, size in (('wordpiece', 600), ('bpe', 600), ('lossless', 600)):\n"
        "    tokenizer = prepare('bert_hf/sample/film_talk.txt', tokenizer_type=kind, vocab_size=size)[0]\n"
        "    print('hash', hashlib.sha1(tokenizer.backend_tokenizer.to_str().encode()).hexdigest())"
    )
    runs = [start("-c", script, HF_DATASETS_CACHE=str(tmp_path / name)) for name in "ab"]
    first, second = ([line for line in finish(run).splitlines() if line.startswith("hash")] for run in runs)
    assert len(first) == 3 and first == second


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "lossless"])
def test_the_lines_of_a_document_fill_a_sample(kind):
    flags = {"tokenizer_type": kind, "vocab_size": 400, "lowercase": False, "join_lines": True}
    tokenizer, data = prepare(CASES / "wrapped_book.txt", 64, **flags)
    paragraphs = [" ".join(text.split()) for text in (CASES / "wrapped_book.txt").read_text().split("\n\n")]
    ids = [tokenizer.encode(paragraph, add_special_tokens=False) for paragraph in paragraphs]
    expected = [tokens[start : start + 62] for tokens in ids for start in range(0, len(tokens), 62)]
    assert [row[1:-1] for row in unmasked(trained_on(data))] == expected
    assert data.training.lengths.mean() > 40


def test_joined_lines_never_cross_into_held_out_text(tmp_path):
    path = write(tmp_path, "first\n\n" + "\n".join(f"line {n}" for n in range(200)))
    tokenizer, data = prepare(path, 64, join_lines=True, validation_split_percentage=10, tokenizer_type="lossless")
    trained, held = (
        tokenizer.decode([token for row in unmasked(side) for token in row[1:-1]])
        for side in (trained_on(data), held_out(data))
    )
    assert trained.endswith("line 179") and held == " ".join(f"line {n}" for n in range(180, 200))
