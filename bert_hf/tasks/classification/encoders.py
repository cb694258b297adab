"""The encoders that a run compares: those that the user names, or else a short list of our own."""

import logging
from itertools import islice

from huggingface_hub import is_offline_mode, try_to_load_from_cache

from bert_hf.convert.loading import load_tokenizer, model_file
from bert_hf.data.coverage import Coverage
from bert_hf.errors import InputError

logger = logging.getLogger(__name__)

MINILM = "sentence-transformers/all-MiniLM-L6-v2"  # Apache-2.0
E5 = "intfloat/e5-small-v2"  # MIT
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"  # Apache-2.0
_MEGABYTES = {E5: 133, MINILM: 91, MULTILINGUAL: 471}
_MOST_CLASSES_FOR_E5 = 10
_WEIGHTS = "model.safetensors"


def default_encoders(texts: list[str], classes: int | None, compares: bool = True) -> list[str]:
    """Those within reach that suit a sample of the `texts`. The first is taken where the labels cannot tell.

    Of the two English encoders, e5 is the better at a few broad classes, such as moods, and MiniLM at many fine ones.
    The multilingual one leads if it spells the texts in fewer tokens than they do, and is otherwise not downloaded.
    """
    names = [E5, MINILM] if classes and classes <= _MOST_CLASSES_FOR_E5 else [MINILM, E5]
    english = min(_cost(name, texts) for name in names)
    if _cost(MULTILINGUAL, texts) < english or english == float("inf"):
        names.insert(0, MULTILINGUAL)
    if not (found := list(islice(filter(_fetch, names), None if compares else 1))):
        raise InputError(
            f"No encoder is named, and none of the usual ones is cached or within reach. Run `hf download {names[0]}` "
            "where there is a connection, or give a folder as --model_name_or_path."
        )
    return found


def _cost(name: str, texts: list[str]) -> float:
    """The tokens that the encoder needs for the texts. Each character that it does not know counts as two."""
    try:
        coverage = Coverage.measure(load_tokenizer(name), texts)
    except InputError:  # offline
        return float("inf")
    return coverage.tokens + 2 * sum(map(len, coverage.unknown))


def _fetch(name: str) -> bool:
    if name in _MEGABYTES and not is_offline_mode() and not isinstance(try_to_load_from_cache(name, _WEIGHTS), str):
        logger.info("Downloading %s (%d MB)", name, _MEGABYTES[name])
    try:
        return bool(model_file(name, _WEIGHTS) and model_file(name, "config.json") and load_tokenizer(name))
    except (OSError, InputError):
        logger.info("%s is neither cached nor within reach, so it is left out.", name)
        return False
