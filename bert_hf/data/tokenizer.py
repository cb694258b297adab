"""Training a tokenizer, and adopting an existing one."""

import logging
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import datasets
import numpy as np
import pyarrow.compute as pc
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from bert_hf.data.cache import cache_path, digest, rows_per_batch
from bert_hf.data.long_lines import in_groups
from bert_hf.errors import InputError

logger = logging.getLogger(__name__)

SAMPLE_BYTES = 50_000_000
_SPECIAL_TOKENS = {  # in the order of their ids
    "wordpiece": {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"},
    "bpe": {"cls": "<s>", "pad": "<pad>", "sep": "</s>", "unk": "<unk>", "mask": "<mask>"},
}
Batches = Callable[[], Iterator[list[str]]]


@dataclass(frozen=True)
class TokenizerSettings:
    kind: str
    vocab_size: int
    lowercase: bool = True
    min_frequency: int = 2
    limit_alphabet: int | None = None


def train_tokenizer(
    texts: datasets.Dataset, fingerprint: str, chosen: np.ndarray, settings: TokenizerSettings, seed: int
) -> PreTrainedTokenizerFast:
    """Trains on the rows where `chosen` is true, or on a seeded sample of them that has about SAMPLE_BYTES."""
    path = cache_path(f"{digest(fingerprint, chosen.tobytes(), settings, seed)}.json")
    if not path.exists():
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

        trained = (_train_wordpiece if settings.kind == "wordpiece" else _train_bpe)(batches, settings)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            trained.save(f"{scratch}/tokenizer.json")
            Path(scratch, "tokenizer.json").replace(path)
    roles = {f"{role}_token": token for role, token in _SPECIAL_TOKENS[settings.kind].items()}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_file(str(path)), **roles)


def _train_wordpiece(batches: Batches, settings: TokenizerSettings) -> Tokenizer:
    specials = list(_SPECIAL_TOKENS["wordpiece"].values())

    def build(vocabulary: dict[str, int]) -> Tokenizer:
        tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
        cleaner = normalizers.BertNormalizer(lowercase=settings.lowercase, strip_accents=False)
        tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), cleaner])
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        return tokenizer

    learner = build({})
    # Each character can take two entries, with and without ##; at least a third of the vocabulary is left for words.
    alphabet = _commonest_characters(batches, learner)[: settings.limit_alphabet or settings.vocab_size // 3]
    inside_words = [
        f"##{character}"
        for character in sorted(alphabet)
        if len(learner.pre_tokenizer.pre_tokenize_str(learner.normalizer.normalize_str(f"x{character}"))) == 1
    ]
    # The trainer numbers ## pieces in hash order and breaks ties by number. Listing them first makes it repeatable.
    trainer = trainers.WordPieceTrainer(
        vocab_size=settings.vocab_size,
        min_frequency=settings.min_frequency,
        special_tokens=specials + inside_words,
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    learner.train_from_iterator(batches(), trainer)

    tokenizer = build(learner.get_vocab())
    tokenizer.add_special_tokens(specials)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[(token, specials.index(token)) for token in ("[CLS]", "[SEP]")],
    )
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def _commonest_characters(batches: Batches, tokenizer: Tokenizer) -> list[str]:
    by_code = np.zeros(0x110000, np.int64)
    for texts in batches():
        seen = np.bincount(np.frombuffer("".join(texts).encode("utf-32-le"), np.uint32))
        by_code[: len(seen)] += seen
    counts: Counter[str] = Counter()
    for code in np.flatnonzero(by_code).tolist():
        for character in "".join(tokenizer.normalizer.normalize_str(chr(code)).split()):
            counts[character] += int(by_code[code])
    return sorted(counts, key=lambda character: (-counts[character], character))


def _train_bpe(batches: Batches, settings: TokenizerSettings) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), *[normalizers.Lowercase()] * settings.lowercase])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    # A word's token includes the space before it, so the mask that stands for it must swallow that space.
    specials = [AddedToken(token, special=True, lstrip=token == "<mask>") for token in _SPECIAL_TOKENS["bpe"].values()]
    trainer = trainers.BpeTrainer(
        vocab_size=settings.vocab_size,
        min_frequency=settings.min_frequency,
        special_tokens=specials,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(batches(), trainer)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def adopt(tokenizer: PreTrainedTokenizerBase, strip: bool = False, **options: object) -> PreTrainedTokenizerFast:
    """The same tokenizer in the class that saves and loads it unchanged.

    It composes accents, and with `strip` drops spaces around a text, as the file reader does.
    """
    backend = text_encoder(tokenizer)
    backend.encode_special_tokens = False
    wanted = [normalizers.NFC(), *[normalizers.Strip()] * strip]
    if missing := [step for step in wanted if f"{type(step).__name__}(" not in repr(backend.normalizer)]:
        own = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([*missing, *own])
    added = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    roles = {role: added.get(token, token) for role, token in tokenizer.special_tokens_map.items()}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **roles, **options)


def text_encoder(tokenizer: PreTrainedTokenizerBase) -> Tokenizer:
    """A copy of the backend for users' texts: it neither pads nor cuts, and a literal "[SEP]" stays text."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(f"{tokenizer.name_or_path} has no fast tokenizer (tokenizer.json). Choose another one.")
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_padding()
    backend.no_truncation()
    backend.encode_special_tokens = True
    return backend


def pair_separators(tokenizer: PreTrainedTokenizerBase) -> int:
    """How many separators stand between the texts of a pair. Refuses a tokenizer that frames texts unlike BERT."""
    encoder = text_encoder(tokenizer)
    word = encoder.encode("a", add_special_tokens=False).ids
    first, last = tokenizer.cls_token_id, tokenizer.sep_token_id
    for count in (1, 2):
        framed = encoder.encode("a", "a").ids == [first, *word, *[last] * count, *word, last]
        if framed and tokenizer.pad_token_id is not None:
            return count
    raise InputError(
        "The tokenizer must have a padding token and frame a pair as [CLS] a [SEP] b [SEP], as BERT's and RoBERTa's "
        "do. Choose another model or --tokenizer_name."
    )
