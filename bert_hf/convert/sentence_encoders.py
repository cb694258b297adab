"""What a sentence encoder's own files say about its use: the prefix of each text, and the length it was trained at."""

import json
import re
from pathlib import Path
from typing import Any

from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerBase

from bert_hf.convert.loading import model_file
from bert_hf.data.tokenizer import pair_separators
from bert_hf.errors import InputError

_SETTINGS = "sentence_bert_config.json"
# The e5 models name their prefix only in their cards.
_PREFIX_IN_A_CARD = re.compile(r'Each input text should start with "(query: )"')


def trained_length(name: str) -> int | None:
    return _read_json(name, _SETTINGS).get("max_seq_length")


def text_prefix(name: str) -> str:
    """The prompt for classifying, or else the default one. Empty for most encoders."""
    settings = _read_json(name, "config_sentence_transformers.json")
    prompts = settings.get("prompts") or {}
    for key in ("classification", "Classification", settings.get("default_prompt_name")):
        if prompts.get(key):
            return prompts[key]
    card = model_file(name, _SETTINGS) and model_file(name, "README.md")
    found = card and _PREFIX_IN_A_CARD.search(Path(card).read_text("utf-8", "replace"))
    return found[1] if found else ""


def set_prefix(tokenizer: PreTrainedTokenizerBase, prefix: str) -> None:
    """Puts `prefix` into the frame of a single text, after [CLS], so that every way of loading the model gives it."""
    opening = [tokenizer.cls_token_id, *tokenizer.encode(prefix.rstrip(), add_special_tokens=False)]
    parts = {"first": opening[:1], "opening": opening, "sep": [tokenizer.sep_token_id]}
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="opening $A sep",
        pair=f"first $A {'sep ' * pair_separators(tokenizer)}$B:1 sep:1",
        special_tokens=[
            {"id": part, "ids": ids, "tokens": tokenizer.convert_ids_to_tokens(ids)} for part, ids in parts.items()
        ],
    )


def _read_json(name: str, filename: str) -> dict[str, Any]:
    path = model_file(name, filename)
    try:
        return json.loads(Path(path).read_bytes()) if path else {}
    except ValueError as error:
        raise InputError(f"The {filename} of {name} is damaged ({error}). Copy or download it again.") from error
