"""The encoders that a run compares: those that the user names, or else a short list of our own."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from huggingface_hub import is_offline_mode, snapshot_download, try_to_load_from_cache

from bert_hf.convert.loading import load_tokenizer
from bert_hf.data.coverage import Coverage
from bert_hf.errors import InputError

logger = logging.getLogger(__name__)

MINILM = "sentence-transformers/all-MiniLM-L6-v2"  # Apache-2.0
E5 = "intfloat/e5-small-v2"  # MIT
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"  # Apache-2.0
_MEGABYTES = {E5: 133, MINILM: 91, MULTILINGUAL: 471}
_MOST_CLASSES_FOR_E5 = 10
_TOKENIZER_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json"]
_MODEL_FILES = [*_TOKENIZER_FILES, "model.safetensors"]
_FILES_ON_USE = ["sentence_bert_config.json", "README.md"]


def default_encoders(texts: list[str], classes: int | None, compares: bool = True) -> list[str]:
    """Those within reach that suit a sample of the `texts`. The first is taken where the labels cannot tell.

    Of the two English encoders, e5 is the better at a few broad classes, such as moods, and MiniLM at many fine ones.
    The multilingual one leads if it spells the texts in a tenth fewer tokens, and is otherwise not downloaded.
    """
    names = [E5, MINILM] if classes and classes <= _MOST_CLASSES_FOR_E5 else [MINILM, E5]
    english = min(_cost(name, texts) for name in names)
    if _cost(MULTILINGUAL, texts) < 0.9 * english or english == float("inf"):
        names.insert(0, MULTILINGUAL)
    if not (found := list(islice(filter(cached_folder, names), None if compares else 1))):
        raise InputError(
            f"No encoder is named, and none of the usual ones is cached or within reach. Run `hf download {names[0]}` "
            "where there is a connection, or give a folder as --model_name_or_path."
        )
    return found


def _cost(name: str, texts: list[str]) -> float:
    """The tokens that the encoder needs for the texts. Each character that it does not know counts as two."""
    if not (folder := cached_folder(name, _TOKENIZER_FILES, ())):
        return float("inf")
    coverage = Coverage.measure(load_tokenizer(folder), texts)
    return coverage.tokens + 2 * sum(map(len, coverage.unknown))


def cached_folder(name: str, needed: Sequence[str] = _MODEL_FILES, wanted: Sequence[str] = _FILES_ON_USE) -> str | None:
    """Where one of these encoders is, once it has been downloaded; None if that fails.

    It is read from there. By its name, transformers would ask the Hub about each file, for minutes if there is no
    connection.
    """

    def cached(file: str) -> Path | None:
        found = Path(name, file) if Path(name).is_dir() else try_to_load_from_cache(name, file)
        return Path(found) if isinstance(found, str | Path) and Path(found).is_file() else None

    if not all(map(cached, [*needed, *wanted])) and name in _MEGABYTES and not is_offline_mode():
        is_large = "model.safetensors" in needed and not cached("model.safetensors")
        logger.info("Downloading %s (%s)", name, f"{_MEGABYTES[name]} MB" if is_large else "a few small files")
        with suppress(Exception):  # the client's transport errors share no base class across its versions
            snapshot_download(name, allow_patterns=[*needed, *wanted])
    if all(map(cached, needed)):
        return str(cached(needed[0])).removesuffix(needed[0])
    if wanted:
        logger.info("%s is neither cached nor within reach, so it is left out.", name)
    return None
