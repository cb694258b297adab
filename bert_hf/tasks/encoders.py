"""The encoders that a run compares: those that the user names, or else a short list of our own."""

import logging
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path

from huggingface_hub import is_offline_mode, snapshot_download, try_to_load_from_cache
from tokenizers import Tokenizer

from bert_hf.data.coverage import Coverage
from bert_hf.errors import InputError, first_line
from bert_hf.runs.run import Run

logger = logging.getLogger(__name__)

MINILM = "sentence-transformers/all-MiniLM-L6-v2"  # Apache-2.0
E5 = "intfloat/e5-small-v2"  # MIT
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"  # Apache-2.0
ROBERTA = "distilbert/distilroberta-base"  # Apache-2.0
MULTILINGUAL_BERT = "distilbert/distilbert-base-multilingual-cased"  # Apache-2.0
_MEGABYTES = {E5: 133, MINILM: 91, MULTILINGUAL: 471, ROBERTA: 331, MULTILINGUAL_BERT: 542}
_MOST_CLASSES_FOR_E5 = 10
_MODEL_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
_FILES_ON_USE = ["README.md", "sentence_bert_config.json"]  # only sentence encoders have the second


def default_encoders(texts: list[str], classes: int | None, compares: bool = True) -> list[str]:
    """For a classifier. Of the English two, e5 is the better at a few broad classes, and MiniLM at many fine ones."""
    names = [E5, MINILM] if classes and classes <= _MOST_CLASSES_FOR_E5 else [MINILM, E5]
    return _within_reach(names, MULTILINGUAL, texts, compares)


def default_tagging_encoders(texts: list[str]) -> list[str]:
    return _within_reach([MINILM, ROBERTA], MULTILINGUAL_BERT, texts)


def _within_reach(names: list[str], multilingual: str, texts: list[str], compares: bool = True) -> list[str]:
    """The first is taken where the labels cannot tell.

    The multilingual one leads if it spells a sample of the `texts` in a tenth fewer tokens than the English `names`,
    and is otherwise not downloaded.
    """
    english = min(_cost(name, texts) for name in names)
    if _cost(multilingual, texts) < 0.9 * english or english == float("inf"):
        names = [multilingual, *names]
    if not (found := list(islice(filter(cached_folder, names), None if compares else 1))):
        raise InputError(
            f"No encoder is named, and none of the usual ones is cached or within reach. Run `hf download {names[0]}` "
            "where there is a connection, or give a folder as --model_name_or_path."
        )
    return found


def candidates[T](run: Run, defaults: Callable[[], list[str]], build: Callable[[str, str], T]) -> list[T]:
    """What `build` makes of each encoder in question, from its name and its files. A resumed run has just its own."""
    named, chosen = run.arguments.named_models, run.choices.values.get("encoder")
    # A folder's name may have changed, so the user's are known by their place in the list.
    names = named or defaults() if chosen is None else [named[chosen] if named else chosen]
    built, refusals = [], {}
    for name in names:
        try:
            built.append(build(name, name if named else cached_folder(name) or name))
        except InputError as error:
            refusals[name] = error
    if not built:
        raise refusals[names[0]]
    for name, refusal in refusals.items():
        logger.info("%s is left out. %s", name, refusal)
    return built


def record_choice(run: Run, name: str) -> None:
    named, run.base_model = run.arguments.named_models, name
    run.choices.keep("encoder", named.index(name) if named else name)


def _cost(name: str, texts: list[str]) -> float:
    """The tokens that the encoder needs for the texts. Each character that it does not know counts as two."""
    if not (folder := cached_folder(name, ["tokenizer.json"], ())):
        return float("inf")
    # transformers would take three seconds more over a multilingual vocabulary, which most runs need only here.
    backend = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
    backend.no_padding()
    backend.no_truncation()
    coverage = Coverage.of_backend(backend, backend.token_to_id("<unk>") or backend.token_to_id("[UNK]"), texts)
    return coverage.tokens + 2 * sum(map(len, coverage.unknown))


def cached_folder(name: str, needed: Sequence[str] = _MODEL_FILES, wanted: Sequence[str] = _FILES_ON_USE) -> str | None:
    """Where one of these encoders is, once it has been downloaded; None if that fails.

    It is read from there. By its name, transformers would ask the Hub about each file, for minutes if there is no
    connection.
    """

    def cached(file: str) -> Path | None:
        found = Path(name, file) if Path(name).is_dir() else try_to_load_from_cache(name, file)
        return Path(found) if isinstance(found, str | Path) and Path(found).is_file() else None

    if not all(map(cached, [*needed, *wanted[:1]])) and name in _MEGABYTES and not is_offline_mode():
        is_large = "model.safetensors" in needed and not cached("model.safetensors")
        logger.info("Downloading %s (%s)", name, f"{_MEGABYTES[name]} MB" if is_large else "a few small files")
        try:
            snapshot_download(name, allow_patterns=[*needed, *wanted])
        except Exception as error:  # the client's transport errors share no base class across its versions
            logger.warning("The download failed: %s", first_line(error))
    if all(map(cached, needed)):
        return str(cached(needed[0])).removesuffix(needed[0])
    if wanted:
        logger.info("%s is neither cached nor within reach, so it is left out.", name)
    return None
