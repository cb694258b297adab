"""Making any fast tokenizer read users' texts the same way in training, in `predict` and once it is saved."""

import json
import unicodedata
from collections.abc import Sequence
from typing import Any

from tokenizers import Regex, Tokenizer, normalizers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from bert_hf.errors import InputError

# Text that is all spaces stays: a tokenizer normalises its own added tokens too, and ModernBERT has such tokens.
_SPACES_ROUND_A_TEXT = r"\A\s+(?=\S)|(?<=\S)\s+\z"


def portable_copy(tokenizer: PreTrainedTokenizerBase, trim: bool = False, **options: Any) -> PreTrainedTokenizerFast:
    """The same tokenizer, in the class that saves and loads it unchanged.

    Like the file reader, it composes accents, and with `trim` drops the spaces round a text. Only the tokens with a
    role, such as [SEP], stay special: a user's own, such as <buyer>, must be one token in a text as well.
    """
    backend = text_backend(tokenizer)
    trims = trim and backend.encode(" a a ").ids != backend.encode("a a").ids
    steps: list[Any] = [] if backend.normalizer is None else [backend.normalizer]
    if "NFC(" not in repr(backend.normalizer):
        steps.insert(0, normalizers.NFC())
    if trims:
        steps.insert(0, normalizers.Replace(Regex(_SPACES_ROUND_A_TEXT), ""))
    backend.normalizer = steps[0] if len(steps) == 1 else normalizers.Sequence(steps)

    saved = json.loads(backend.to_str())
    for token in saved["added_tokens"]:
        if token["content"] not in tokenizer.special_tokens_map.values():
            token["special"] = False
            # Otherwise the text is cut at this token first, and each part would lose its own spaces.
            token["normalized"] |= trims
    backend = Tokenizer.from_str(json.dumps(saved))
    added = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    roles = {role: added.get(token, token) for role, token in tokenizer.special_tokens_map.items()}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **roles, **options)


def text_backend(tokenizer: PreTrainedTokenizerBase) -> Tokenizer:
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
    word = tokenizer.encode("a", add_special_tokens=False)
    first, last = tokenizer.cls_token_id, tokenizer.sep_token_id
    for count in (1, 2):
        framed = tokenizer.encode("a", "a") == [first, *word, *[last] * count, *word, last]
        if framed and tokenizer.pad_token_id is not None:
            return count
    raise InputError(
        "The tokenizer must have a padding token and frame a pair as [CLS] a [SEP] b [SEP], as BERT's and RoBERTa's "
        "do. Choose another model or --tokenizer_name."
    )


def tokenizer_fields(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    """What a config must know of its tokenizer."""
    ids = {"pad_token_id": tokenizer.pad_token_id, "sep_token_id": tokenizer.sep_token_id}
    return ids | {"pair_separators": pair_separators(tokenizer)}


def spellings(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int] | None = None) -> list[str]:
    """What each token adds to a text: " film" starts a word and "ing" continues one, however the tokenizer marks it."""
    backend = tokenizer.backend_tokenizer
    before = tokenizer.encode("a", add_special_tokens=False)
    ids = range(len(tokenizer)) if ids is None else ids
    texts = backend.decode_batch([[*before, token] for token in ids], skip_special_tokens=False)
    start = len(backend.decode(before, skip_special_tokens=False))
    return [text[start:] for text in texts]


def is_in_a_word(character: str) -> bool:
    """A part of a character's bytes is spelled U+FFFD."""
    return bool(character) and (unicodedata.category(character)[0] in "LMN" or character in "\u200c\u200d\ufffd")
