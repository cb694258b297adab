"""The tokenizers that we train lose no text, and those that we take over read it as they did."""

import random
import re
import unicodedata

import datasets
import numpy as np
import pytest
from tokenizers import AddedToken
from transformers import AutoTokenizer

from bert_hf.data.long_lines import ends_of
from bert_hf.data.tokenizer import portable_copy, text_backend
from bert_hf.files.cache import digest
from bert_hf.tasks.pretraining.tokenizer_training import TokenizerSettings, train_tokenizer
from tests.support import CASES, ROOT

KINDS = ["lossless", "wordpiece", "bpe"]
# Latin with accents and marks, Greek, Cyrillic, Hebrew, Arabic, Devanagari, Tamil, Thai, Tibetan, Hangul jamo,
# Ethiopic, Khmer, punctuation with the joiners, blocks, kana, ideographs, Hangul, private use and emoji.
BLOCKS = [
    (0x0, 0x7F), (0x41, 0x7B), (0x80, 0x250), (0x300, 0x370), (0x391, 0x3CF), (0x400, 0x460), (0x591, 0x5EB),
    (0x600, 0x700), (0x900, 0x980), (0xB80, 0xC00), (0xE01, 0xE5C), (0xF00, 0xFD0), (0x1100, 0x1200), (0x1200, 0x1380),
    (0x1780, 0x17EA), (0x2000, 0x2070), (0x2580, 0x2590), (0x3041, 0x3100), (0x4E00, 0xA000), (0xAC00, 0xD7A4),
    (0xE000, 0xE100), (0x1F300, 0x1F650),
]  # fmt: skip
PIECES = [" ", " ", "  ", "\n", "\t", "[MASK]", "[UNK]", "<0x41>", "👩‍👩‍👧", "🇳🇬", "❤️", "İ", "\ufffd", "\ufeff"]


def trained(lines, kind, vocab_size=2000, **settings):
    if not isinstance(lines, list):
        lines = lines.read_text("utf-8").splitlines()
    texts, settings = datasets.Dataset.from_dict({"text": lines}), TokenizerSettings(kind, vocab_size, **settings)
    return train_tokenizer(texts, digest(lines), np.ones(len(lines), bool), settings, seed=0)


def any_text(rng):
    def run():
        codes = range(*rng.choice(BLOCKS))
        return "".join(map(chr, rng.choices(codes, k=rng.choice([1, 2, 5, 9, 101, 450]))))

    return "".join(run() if rng.random() < 0.6 else rng.choice(PIECES) for _ in range(rng.randint(0, 12)))


def normalised(text, lowercase):
    """What the docs state: composed, lower-cased if asked, and with single plain spaces."""
    if lowercase:
        text = "".join(letter.lower() for letter in text).replace("i\u0307", "i")
    return re.sub(r"[^\S\x1c-\x1f]+", " ", unicodedata.normalize("NFC", text)).strip(" ")


@pytest.mark.parametrize("lowercase", [True, False])
@pytest.mark.parametrize("seen", ["english", "everything"])
def test_the_default_tokenizer_returns_any_text(seen, lowercase):
    rng = random.Random(0)
    corpus = ROOT / "bert_hf/sample/film_talk.txt" if seen == "english" else [any_text(rng) for _ in range(200)]
    tokenizer = trained(corpus, "lossless", lowercase=lowercase)
    backend = text_backend(tokenizer)
    for text in (any_text(rng) for _ in range(500)):
        ids = backend.encode(text, add_special_tokens=False).ids
        assert not set(ids) & set(tokenizer.all_special_ids)
        assert not ids or tokenizer.convert_ids_to_tokens(ids[0]).startswith(" ")
        returned, expected = tokenizer.decode(ids), normalised(text, lowercase)
        if lowercase:  # a capital sigma becomes one of two letters, by its place
            returned, expected = returned.replace("ς", "σ"), expected.replace("ς", "σ")
        assert returned == expected


def test_the_default_tokenizer_has_berts_names_and_one_token_for_a_word_anywhere():
    tokenizer = trained(ROOT / "bert_hf/sample/film_talk.txt", "lossless")
    assert tokenizer.convert_ids_to_tokens(range(5)) == ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    assert tokenizer.tokenize("The film was [MASK].") == [" the", " film", " was", " [MASK]", "."]
    assert tokenizer.encode("\n [MASK]  Film \n") == [2, 4, tokenizer.convert_tokens_to_ids(" film"), 3]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["dna.txt", "thai.txt", "many_characters.txt", "hindi.txt", "persian.txt"])
def test_nothing_seen_in_training_is_unknown(kind, name):
    lines = (CASES / name).read_text("utf-8").splitlines()
    tokenizer = trained(lines, kind, 8192, lowercase=False)
    for line, ids in zip(lines, tokenizer(lines, add_special_tokens=False)["input_ids"], strict=True):
        assert tokenizer.decode(ids).replace(" ", "") == line.replace(" ", "")


@pytest.mark.parametrize("kind", ["lossless", "wordpiece"])
def test_characters_are_kept_while_there_is_room(kind):
    text = (CASES / "many_characters.txt").read_text("utf-8")
    characters = set("".join(text.split()))
    assert characters <= trained(text.splitlines(), kind, len(characters) + 300).get_vocab().keys()
    assert len(trained(text.splitlines(), kind, 1000)) == 1000


def test_stray_characters_do_not_crowd_out_words():
    lines = (ROOT / "bert_hf/sample/film_talk.txt").read_text().splitlines() * 500
    strays = [chr(code) for code in range(0x4E00, 0x4E00 + 500)]
    assert trained(lines + strays, "lossless", 800).tokenize("the film was good") == [" the", " film", " was", " good"]


@pytest.mark.parametrize("kind", KINDS)
def test_marks_stay_with_their_letters(kind):
    lines = (CASES / "hindi.txt").read_text("utf-8").splitlines()
    tokenizer = trained(lines, kind)
    assert all(len(tokenizer.tokenize(line)) == len(line.split()) for line in lines)


@pytest.mark.parametrize("kind", KINDS)
def test_lower_casing_keeps_words_as_they_are_written(kind):
    turkish = trained(CASES / "turkish.txt", kind, lowercase=True)
    assert turkish.encode("İyi İZMİR") == turkish.encode("I\u0307yi izmir") == turkish.encode("iyi izmir")
    greek = trained(["ΟΔΟΣ ΣΟΦΟΣ"] * 3, kind, lowercase=True)
    assert greek.decode(greek.encode("ΟΔΟΣ ΣΟΦΟΣ", add_special_tokens=False)) == "οδος σοφος"
    persian = trained(CASES / "persian.txt", kind, lowercase=True)
    assert persian.encode("نامه\u200cای") != persian.encode("نام\u200cهای")


@pytest.mark.parametrize("trim", [False, True])
def test_a_copy_reads_as_the_original_with_its_added_tokens(tmp_path, trim):
    original = trained(ROOT / "bert_hf/sample/film_talk.txt", "bpe", lowercase=False)
    original.add_tokens([AddedToken(" " * count, normalized=True) for count in (2, 3, 4)])  # as ModernBERT has
    original.add_special_tokens({"extra_special_tokens": ["<buyer>"]})
    portable_copy(original, trim, split_special_tokens=trim).save_pretrained(tmp_path)
    saved = AutoTokenizer.from_pretrained(tmp_path)
    for text in ["Hello world", "café  au   lait", "said <buyer> to\n  <buyer>.", "<buyer>"]:
        assert saved.encode(text) == text_backend(saved).encode(text).ids == original.encode(text)
        assert (saved.encode(f" {text}\n") == original.encode(text)) == trim
    assert saved.sep_token_id not in text_backend(saved).encode("a </s> b", add_special_tokens=False).ids


@pytest.mark.parametrize("kind", KINDS)
def test_the_ends_of_a_long_text_keep_their_tokens(kind):
    words = (ROOT / "bert_hf/sample/film_talk.txt").read_text().split()
    backend, rng = text_backend(trained(ROOT / "bert_hf/sample/film_talk.txt", kind)), random.Random(0)
    for gap in (" ", " " * 40):
        text = gap.join(rng.choices(words, k=20_000))
        short = ends_of(text, 32, backend)
        whole, kept = (backend.encode(one).ids for one in (text, short))
        assert len(short) < len(text) / 20 and (kept[:33], kept[-33:]) == (whole[:33], whole[-33:])
