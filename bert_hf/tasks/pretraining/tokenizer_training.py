"""Training a tokenizer on the user's text."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow.compute as pc
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from bert_hf.data.long_lines import in_groups
from bert_hf.errors import InputError
from bert_hf.files.cache import cached_file, digest, rows_per_batch

logger = logging.getLogger(__name__)

SAMPLE_BYTES = 50_000_000
Batches = Callable[[], Iterator[list[str]]]

# Each in the order of its ids.
_BERT_TOKENS = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
_ROBERTA_TOKENS = {"cls": "<s>", "pad": "<pad>", "sep": "</s>", "unk": "<unk>", "mask": "<mask>"}
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]

# Vowel signs, accents and the two joiners belong to the character before them.
_MARKS = r"\p{M}\x{200C}\x{200D}"
# A run without spaces is cut into words of this length: the time to split a word grows faster than its length.
_LONGEST_WORD = 100
_LONGEST_TOKEN = 32  # or a small corpus without spaces would become one token a line
_COVERED_SHARE = 0.9999  # of the text; the characters that make it up come before any longer token


@dataclass(frozen=True)
class TokenizerSettings:
    kind: str  # "lossless", "wordpiece" or "bpe"
    vocab_size: int
    lowercase: bool = True
    min_frequency: int = 2
    limit_alphabet: int | None = None


def train_tokenizer(
    texts: datasets.Dataset, fingerprint: str, chosen: np.ndarray, settings: TokenizerSettings, seed: int
) -> PreTrainedTokenizerFast:
    """Trains on the rows where `chosen` is true, or on a seeded sample of them that has about SAMPLE_BYTES."""
    _refuse_impossible(settings)
    train = {"lossless": _train_lossless, "wordpiece": _train_wordpiece, "bpe": _train_byte_level}[settings.kind]

    def write(path: Path) -> None:
        path.write_text(train(_sampled_batches(texts, chosen, seed), settings).to_str(), "utf-8")

    path = cached_file(f"{digest(fingerprint, chosen.tobytes(), settings, seed)}.json", write)
    special_tokens = _ROBERTA_TOKENS if settings.kind == "bpe" else _BERT_TOKENS
    roles = {f"{role}_token": token for role, token in special_tokens.items()}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_file(str(path)), **roles)


def _refuse_impossible(settings: TokenizerSettings) -> None:
    fewest = len(_BERT_TOKENS) + (1 if settings.kind == "wordpiece" else len(_BYTE_TOKENS))
    if settings.vocab_size < fewest:
        mend = "" if settings.kind == "wordpiece" else ", which has all 256 bytes. --tokenizer_type wordpiece has not"
        raise InputError(f"--vocab_size must be at least {fewest} for the {settings.kind} tokenizer{mend}.")
    if settings.kind == "bpe" and settings.limit_alphabet:
        raise InputError("Byte-level BPE keeps all 256 bytes. Leave out --limit_alphabet.")


def _sampled_batches(texts: datasets.Dataset, chosen: np.ndarray, seed: int) -> Batches:
    column = texts.data.column("text")
    size = int(pc.binary_length(column).to_numpy()[chosen].sum())
    if size > SAMPLE_BYTES:
        rows = np.random.default_rng(seed).permutation(np.flatnonzero(chosen))
        chosen = np.zeros_like(chosen)
        chosen[rows[: max(1, len(rows) * SAMPLE_BYTES // size)]] = True
    logger.info("Training the tokenizer on %.1f of %.1f MB of text", min(size, SAMPLE_BYTES) / 1e6, size / 1e6)
    step = rows_per_batch(texts)

    def batches() -> Iterator[list[str]]:
        for start in range(0, len(column), step):
            lines = column.slice(start, step).filter(chosen[start : start + step]).to_pylist()
            yield from (parts for _, parts in in_groups(lines))

    return batches


def _train_lossless(batches: Batches, settings: TokenizerSettings) -> Tokenizer:
    """BPE over characters. A token holds the space before it, and a character with no token is spelled in bytes."""
    letters, signs = r"[\p{L}\p{N}" + _MARKS + "]", r"[^ \p{L}\p{N}]"
    word = "|".join(f" ?{kind}{{1,{_LONGEST_WORD}}}[{_MARKS}]{{0,8}}" for kind in (letters, signs))

    def build(model: models.BPE) -> Tokenizer:
        tokenizer = Tokenizer(model)
        plain_spaces = normalizers.Replace(Regex(r"[^\S ]"), " ")
        tokenizer.normalizer = normalizers.Sequence([plain_spaces, *_normalizing_steps(settings)])
        # The first word gets a space too, so that it is the same token as anywhere else. What `word` does not match,
        # and is removed, is a space that stands before another or at the end.
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Metaspace(" ", prepend_scheme="first", split=False),
                pre_tokenizers.Split(Regex(word), "removed", invert=True),
            ]
        )
        return tokenizer

    learner, reserved = build(models.BPE()), [*_BERT_TOKENS.values(), *_BYTE_TOKENS]
    counts = _character_counts(batches, learner)
    counts[" "] = max(counts.values(), default=1)
    entries = {character: [character] for character in counts}
    alphabet, spare = _choose_alphabet(counts, entries, settings.vocab_size - len(reserved), settings)
    trainer = trainers.BpeTrainer(
        special_tokens=reserved, max_token_length=_LONGEST_TOKEN, **_options(settings, alphabet)
    )
    learner.train_from_iterator(batches(), trainer)

    merges = [tuple(pair) for pair in json.loads(learner.to_str())["model"]["merges"]]
    vocabulary = _filled_up(learner.get_vocab(), [entries[character] for character in spare], settings.vocab_size)
    tokenizer = build(models.BPE(vocabulary, merges, unk_token="[UNK]", byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)])
    return _framed_like_bert(tokenizer)


def _train_wordpiece(batches: Batches, settings: TokenizerSettings) -> Tokenizer:
    def build(vocabulary: dict[str, int]) -> Tokenizer:
        tokenizer = Tokenizer(
            models.WordPiece(vocabulary, unk_token="[UNK]", max_input_chars_per_word=2 * _LONGEST_WORD)
        )
        # BERT's own cleaning also deletes the zero-width space and joiners, which tell words apart in many scripts.
        invisible = normalizers.Replace(Regex(r"[\p{Cc}\p{Cf}&&[^\s\x{200B}-\x{200D}]]"), "")
        spaced_ideographs = normalizers.BertNormalizer(clean_text=False, strip_accents=False, lowercase=False)
        tokenizer.normalizer = normalizers.Sequence([invisible, *_normalizing_steps(settings), spaced_ideographs])
        long_run = pre_tokenizers.Split(Regex(rf"\G.{{{_LONGEST_WORD}}}[{_MARKS}]{{0,8}}"), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.BertPreTokenizer(), long_run])
        return tokenizer

    learner, reserved = build({}), list(_BERT_TOKENS.values())
    counts = _character_counts(batches, learner)

    def entries_of(character: str) -> list[str]:
        words = learner.pre_tokenizer.pre_tokenize_str(learner.normalizer.normalize_str(f"x{character}"))
        return [character, f"##{character}"] if len(words) == 1 else [character]

    entries = {character: entries_of(character) for character in counts}
    alphabet, spare = _choose_alphabet(counts, entries, settings.vocab_size - len(reserved), settings)
    # The trainer numbers ## pieces in hash order and breaks ties by number. Listing them first makes it repeatable.
    inside_words = [entry for character in sorted(alphabet) for entry in entries[character][1:]]
    trainer = trainers.WordPieceTrainer(special_tokens=reserved + inside_words, **_options(settings, alphabet))
    learner.train_from_iterator(batches(), trainer)

    tokenizer = build(_filled_up(learner.get_vocab(), [entries[character] for character in spare], settings.vocab_size))
    tokenizer.decoder = decoders.WordPiece()
    return _framed_like_bert(tokenizer)


def _train_byte_level(batches: Batches, settings: TokenizerSettings) -> Tokenizer:
    """RoBERTa's tokenizer, except that its words do not end at a mark."""
    letters = r"[\p{L}" + _MARKS + "]"
    runs = [f" ?{kind}{{1,{_LONGEST_WORD}}}[{_MARKS}]{{0,8}}" for kind in (letters, r"\p{N}", r"[^\s\p{L}\p{N}]")]
    word = "|".join(["'(?:[stmd]|re|ve|ll)", *runs, r"\s+(?!\S)", r"\s+"])
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Sequence(_normalizing_steps(settings))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(word), "isolated"), to_bytes])
    options = _options(settings, pre_tokenizers.ByteLevel.alphabet())
    trainer = trainers.BpeTrainer(special_tokens=_special_tokens(_ROBERTA_TOKENS), **options)
    tokenizer.train_from_iterator(batches(), trainer)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _normalizing_steps(settings: TokenizerSettings) -> list[normalizers.Normalizer]:
    if not settings.lowercase:
        return [normalizers.NFC()]
    # Lower-casing alone would leave Turkish İ with a second dot, and end a Greek word in σ.
    second_dot = normalizers.Replace(Regex("\u0307(?<=i\u0307)"), "")
    final_sigma = normalizers.Replace(Regex(r"Σ(?<=[\p{L}\p{M}]Σ)(?![\p{L}\p{M}])"), "ς")
    return [final_sigma, normalizers.Lowercase(), second_dot, normalizers.NFC()]


def _options(settings: TokenizerSettings, alphabet: list[str]) -> dict[str, Any]:
    return {
        "vocab_size": settings.vocab_size,
        "min_frequency": settings.min_frequency,
        "initial_alphabet": alphabet,
        "limit_alphabet": len(alphabet),
        "show_progress": False,
    }


def _special_tokens(by_role: dict[str, str]) -> list[AddedToken]:
    """Where a word's token includes the space before it, the mask that stands for the word must swallow that space."""
    return [AddedToken(token, special=True, lstrip=role == "mask") for role, token in by_role.items()]


def _framed_like_bert(tokenizer: Tokenizer) -> Tokenizer:
    tokenizer.add_special_tokens(_special_tokens(_BERT_TOKENS))
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[(token, tokenizer.token_to_id(token)) for token in ("[CLS]", "[SEP]")],
    )
    return tokenizer


def _character_counts(batches: Batches, tokenizer: Tokenizer) -> Counter[str]:
    """How often each character other than a space occurs in the normalised text."""
    by_code = np.zeros(0x110000, np.int64)
    for texts in batches():
        seen = np.bincount(np.frombuffer("".join(texts).encode("utf-32-le"), np.uint32))
        by_code[: len(seen)] += seen
    counts: Counter[str] = Counter()
    for code in np.flatnonzero(by_code).tolist():
        # Alone and at the end of a word, since Σ is lower-cased by its place.
        alone, ending = (tokenizer.normalizer.normalize_str(before + chr(code)) for before in ("", "字"))
        for character in set("".join((alone + ending.replace("字", "", 1)).split())):
            counts[character] += int(by_code[code])
    return counts


def _choose_alphabet(
    counts: Counter[str], entries: dict[str, list[str]], room: int, settings: TokenizerSettings
) -> tuple[list[str], list[str]]:
    """The characters that are sure of a place, and those that get what room is left after training. Commonest first.

    `entries` has the tokens that each character needs. A web corpus has thousands of stray characters, which must not
    crowd out its words; a Chinese one has thousands that it cannot do without.
    """
    characters = sorted(counts, key=lambda character: (-counts[character], character))[: settings.limit_alphabet]
    places = np.cumsum([len(entries[character]) for character in characters])
    covered = np.cumsum([counts[character] for character in characters]) / max(1, counts.total())
    wanted = max(covered.searchsorted(_COVERED_SHARE) + 1, places.searchsorted(room // 3, "right"))
    sure = min(settings.limit_alphabet or wanted, places.searchsorted(room, "right"))
    return characters[:sure], characters[sure:]


def _filled_up(vocabulary: dict[str, int], spare_entries: list[list[str]], size: int) -> dict[str, int]:
    for entries in spare_entries:
        if len(vocabulary) + len(entries) <= size:
            for entry in entries:
                vocabulary.setdefault(entry, len(vocabulary))
    return vocabulary
