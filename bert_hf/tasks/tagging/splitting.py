"""A tagger's tokenizer splits text into words by itself, so raw text and a file's words give the same tokens.

Its words are at least as fine as a data set's: "£48.20" is four, with or without spaces between them. The model learns
from the tags which of them belong together. It knows each token by a row of a table of spellings.
"""

import json
import zlib
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import regex
import torch
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from bert_hf.data.tokenizer import portable_copy, spellings, text_backend
from bert_hf.files.reading.spans import LETTER_BY_LETTER, LINE_END, UNSPACED, word_pattern
from bert_hf.model import BertHFForTokenClassification
from bert_hf.model.configuration_bert_hf import FORMAT_VERSION
from bert_hf.model.word_tags import AFFIX_LENGTHS, BOUNDARY, CASE_MARK, CONTINUES, STARTS, Spelling

BREAK = "⏎"  # stands for a line's end or an emoji, which no entity crosses
_EMOJI = r"(?![©®™])[\p{Extended_Pictographic}\p{Emoji_Presentation}][\p{M}\p{Cf}]*"
# Where the encoder's tokenizer drops case, one of these follows each word like Ada, or like NATO and iPhone.
_IN_A_WORD = r"[\p{L}\p{N}\p{M}]"
_CASE_MARKS = {
    "⇧": rf"(?<!{_IN_A_WORD})\p{{Lu}}[\p{{Ll}}\p{{N}}\p{{M}}]*+(?!{_IN_A_WORD})\K",
    "⇪": rf"\p{{Lu}}{_IN_A_WORD}*+(?!⇧)\K",
}
# These get no space before them, since that is how an encoder knows them from running text. All other words get one.
_BARE = rf"[.,;:!?)\]%'/\-{LETTER_BY_LETTER}]"
_SPACE_TO_DROP = rf"\A[ ▁Ġ](?={_BARE})|\AĠ(?=[ã-é])"  # ã to é: the first byte of Han or kana, in byte-level BPE
_FIRST_BYTE = regex.compile("[ã-é]|<0xE[3-9]>")


def pattern_of(tokenizer: PreTrainedTokenizerBase) -> str | None:
    """How the tokenizer splits words, if `splitting_tokenizer` made it."""
    steps = tokenizer.backend_tokenizer.pre_tokenizer
    first, *_ = json.loads("{}" if steps is None else steps.__getstate__()).get("pretokenizers") or [{}]
    return first.get("pattern", {}).get("Regex") if BREAK in tokenizer.get_added_vocab() else None


def splitting_tokenizer(
    tokenizer: PreTrainedTokenizerBase, words: Sequence[str], of_entities: Sequence[str] | None
) -> PreTrainedTokenizerBase:
    """The same vocabulary, with up to three more tokens.

    Args:
        words: Those of the training data. Thai and its like are split into letters only if they are so there.
        of_entities: The words in entities, or None for plain tags. Unless one has an emoji, an emoji is a break.
    """
    if pattern_of(tokenizer):
        return tokenizer
    unspaced = list(filter(regex.compile(f"[{UNSPACED}]").match, words))
    are_letters = 2 * sum(bool(regex.fullmatch(r".\p{M}*", word)) for word in unspaced) > len(unspaced)
    pattern = word_pattern(LETTER_BY_LETTER + UNSPACED * are_letters)
    emoji_break = of_entities is not None and not regex.search(_EMOJI, " ".join(of_entities))
    # Trimming would take a word's first letter for the space that is put before it here.
    saved = text_backend(portable_copy(tokenizer)).to_str().replace('"trim_offsets":true', '"trim_offsets":false')
    backend = Tokenizer.from_str(saved)
    marks = _CASE_MARKS if backend.encode("Ab").ids == backend.encode("ab").ids else {}
    breaks = rf"(?:(?:{LINE_END}|{_EMOJI if emoji_break else LINE_END})\s*)+"
    steps: list[Any] = [normalizers.Replace(Regex(found), mark) for mark, found in ({BREAK: breaks} | marks).items()]
    backend.normalizer = normalizers.Sequence([*steps, backend.normalizer])
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "removed", invert=True),
            pre_tokenizers.Metaspace(" ", prepend_scheme="always", split=False),
            *([] if backend.pre_tokenizer is None else [backend.pre_tokenizer]),
            pre_tokenizers.Split(Regex(_SPACE_TO_DROP), "removed"),
        ]
    )
    backend.add_tokens([AddedToken(mark, normalized=True) for mark in (BREAK, *marks)])
    if marks and backend.decoder is not None:  # or `pipeline` would show them
        backend.decoder = decoders.Sequence([backend.decoder, decoders.Replace(Regex(f" ?[{''.join(marks)}]"), "")])
    return PreTrainedTokenizerFast(tokenizer_object=backend, **tokenizer.special_tokens_map)


def shape(word: str) -> str:
    """Xx for Ada, and d.d for 48.20."""
    kinds = ("X" if sign.isupper() else "x" if sign.isalpha() else "d" if sign.isdigit() else sign for sign in word)
    return "".join(kind for kind, _ in groupby(kinds))


@torch.no_grad()
def give_spelling(model: BertHFForTokenClassification, tokenizer: PreTrainedTokenizerBase) -> None:
    """Makes the model one that answers for whole words. Its encoder reads a break as it does a full stop."""
    model.config.update({"whole_words": True, "format_version": FORMAT_VERSION})
    model.spelling = Spelling(model.config)
    model.spelling.table[: len(tokenizer)] = _spelling_table(tokenizer)
    table = model.get_input_embeddings().weight
    table[tokenizer.convert_tokens_to_ids(BREAK)] = table[tokenizer.encode(".", add_special_tokens=False)[-1]]


def _spelling_table(tokenizer: PreTrainedTokenizerBase) -> torch.Tensor:
    tokens, added = tokenizer.convert_ids_to_tokens(range(len(tokenizer))), tokenizer.get_added_vocab()
    # To WordPiece, an unknown token is a whole word. Elsewhere it follows the space that starts one.
    is_whole = isinstance(tokenizer.backend_tokenizer.model, models.WordPiece)
    # An emoji that was given a token of its own is normalised to a break too, so a text's break may get its id.
    breaks = [token for token in added if tokenizer.backend_tokenizer.normalizer.normalize_str(token) == BREAK]
    kinds = dict.fromkeys([*tokenizer.all_special_tokens, BREAK, *breaks], BOUNDARY)
    kinds |= {tokenizer.unk_token: STARTS if is_whole else CONTINUES}
    kinds |= dict.fromkeys(_CASE_MARKS.keys() & added, CASE_MARK)
    starts_a_word = regex.compile(rf"\s|{_BARE}").match

    def row(token: str, spelled: str) -> list[int]:
        starts = starts_a_word(spelled) or spelled.startswith("\ufffd") and _FIRST_BYTE.match(token)
        kind = kinds.get(token, STARTS if starts else CONTINUES)
        text = token if kind == CASE_MARK or "\ufffd" in spelled else spelled.strip()
        lower = text.lower()
        parts = [lower, shape(text), *(lower[:n] for n in AFFIX_LENGTHS), *(lower[-n:] for n in AFFIX_LENGTHS)]
        return [kind, *(zlib.crc32(part.encode()) >> 3 for part in parts)]

    return torch.tensor(list(map(row, tokens, spellings(tokenizer))), dtype=torch.int32)
