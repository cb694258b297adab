"""How much of the user's text a tokenizer can read, measured on a sample."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import datasets
import numpy as np
import pyarrow as pa
from tokenizers import Encoding, Tokenizer
from transformers import AddedToken, PreTrainedTokenizerBase

from bert_hf.data.long_lines import ends_of
from bert_hf.data.splits import subset
from bert_hf.data.tokenizer import portable_copy, text_backend
from bert_hf.errors import InputError

logger = logging.getLogger(__name__)

_SAMPLED_ROWS, _SAMPLED_CHARACTERS = 20_000, 500_000
_FEWEST_CHARACTERS_OF_A_ROW = 1000
_FEWEST_SIGHTINGS = 3  # of a character that gets a token of its own
_MOST_UNKNOWN = 0.5


def sample_of_texts(dataset: datasets.Dataset, rows: np.ndarray) -> list[str]:
    """The start of a seeded choice of the given rows' texts."""
    mean_size = dataset.data.nbytes / len(dataset)
    count = min(_SAMPLED_ROWS, round(_SAMPLED_CHARACTERS / min(mean_size, _FEWEST_CHARACTERS_OF_A_ROW)))
    chosen = subset(rows, count, seed=0).tolist()
    longest = max(_FEWEST_CHARACTERS_OF_A_ROW, _SAMPLED_CHARACTERS // len(chosen))
    columns = [dataset.data.column(name) for name in ("text", "text_pair") if name in dataset.column_names]
    return [column[row].as_py()[:longest] for column in columns for row in chosen]


@dataclass
class Coverage:
    characters: int  # spaces aside
    words: int  # as spaces part them
    tokens: int
    unknown: list[str]  # the stretches of text that became the unknown token

    @classmethod
    def measure(cls, tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> "Coverage":
        return cls.of_backend(text_backend(tokenizer), tokenizer.unk_token_id, texts)

    @classmethod
    def of_backend(cls, backend: Tokenizer, unknown_id: int | None, texts: list[str]) -> "Coverage":
        encodings = backend.encode_batch(texts, add_special_tokens=False)
        unknown = [
            "".join(text[start:end].split())
            for text, encoding in zip(texts, encodings, strict=True)
            if unknown_id in encoding.ids
            for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
            if token == unknown_id
        ]
        words = [word for text in texts for word in text.split()]
        return cls(sum(map(len, words)), len(words), sum(map(len, encodings)), unknown)

    @property
    def unknown_share(self) -> float:
        """Of the characters, not the tokens: one unknown token can stand for a whole line."""
        return sum(map(len, self.unknown)) / max(1, self.characters)

    def report(self) -> dict[str, float]:
        return {"unknown_share": self.unknown_share, "tokens_per_word": self.tokens / max(1, self.words)}


_OWN_ENCODER = (
    "Choose an encoder that knows this script, such as FacebookAI/xlm-roberta-base, or pretrain your own on text like "
    "this with `bert-hf pretrain`, whose default tokenizer reads any text."
)


def refuse_unreadable(coverage: Coverage, mend: str = _OWN_ENCODER) -> None:
    if not coverage.tokens:
        raise InputError(f"The tokenizer erases all of the text, so there is nothing to learn from. {mend}")
    if coverage.unknown_share > _MOST_UNKNOWN:
        raise InputError(
            f"The tokenizer does not know {coverage.unknown_share:.0%} of the text, such as "
            f"{coverage.unknown[0][:30]!r}, so the model would not see it. {mend}"
        )


def with_missing_characters(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> PreTrainedTokenizerBase:
    """An existing tokenizer, with a token for each frequent character of `texts` that it lacks, such as an emoji.

    Only words that were unknown get other ids. Refuses if most of the text is unknown.
    """
    coverage = Coverage.measure(tokenizer, texts)
    refuse_unreadable(coverage)
    if coverage.tokens > 1.2 * coverage.characters:
        logger.warning("The tokenizer spells most of this text out in bytes, so expect little. %s", _OWN_ENCODER)
    normalizer, unknown = tokenizer.backend_tokenizer.normalizer, " ".join(coverage.unknown)
    counts = Counter(normalizer.normalize_str(unknown) if normalizer else unknown)
    frequent = [character for character, count in counts.most_common() if count >= _FEWEST_SIGHTINGS]
    missing = [
        character
        for character in frequent
        if tokenizer.unk_token_id in tokenizer.encode(character, add_special_tokens=False)
    ]
    if not missing:
        return tokenizer
    logger.info(
        "The tokenizer did not know %.2f%% of the text. %d frequent character(s) get a token each: %s",
        100 * coverage.unknown_share,
        len(missing),
        " ".join(missing[:40]),
    )
    extended = portable_copy(tokenizer)
    extended.add_tokens([AddedToken(character, normalized=True) for character in missing])
    return extended


def text_columns(table: pa.Table) -> list[list[str]]:
    return [table[name].to_pylist() for name in ("text", "text_pair") if name in table.column_names]


def sample_lengths(
    examples: datasets.Dataset, rows: np.ndarray, tokenizer: PreTrainedTokenizerBase, longest: int
) -> np.ndarray:
    """The token counts of up to 1,000 of the rows. They are exact up to `longest`."""
    columns = text_columns(examples.with_format("arrow")[subset(rows, 1000, seed=0).tolist()])
    return np.array([len(encoding) for encoding in encode_ends(text_backend(tokenizer), columns, longest)])


def encode_ends(backend: Tokenizer, columns: Sequence[list[str]], longest: int) -> list[Encoding]:
    columns = [[ends_of(text, longest, backend) for text in column] for column in columns]
    return backend.encode_batch_fast(columns[0] if len(columns) == 1 else list(zip(*columns, strict=True)))
