"""What every export shares: a folder that is filled whole or not at all, its tokenizer and card, and the check."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import cached_file

from bert_hf.convert.configs import EXPORT_MARK, OF_TEXTS, head_of, input_names
from bert_hf.convert.loading import load_tokenizer
from bert_hf.errors import InputError
from bert_hf.files.atomic import unfinished_writes
from bert_hf.files.own_files import LIST_NAME, OwnFiles
from bert_hf.hub.card import CARD, PLOTS, with_usage, without_scores
from bert_hf.hub.push import model_files
from bert_hf.model import BertHFConfig

# Of an output's largest value. Rounding in fp32 stays far below it.
TOLERANCE = 1e-3

_SHORT = "Sì, perche\u0301 no? It's a GREAT film [SEP] </s> 映画"


@contextmanager
def staged(destination: Path, overwrite: bool) -> Iterator[Path]:
    """An empty folder, whose files move to `destination` if the block succeeds."""
    files, was_there = _earlier_export(destination, overwrite), destination.exists()
    try:
        # Nothing loads without config.json, so it goes first and comes last.
        with files.writing("config.json", SafetensorError, replace_all=True) as staging:
            yield staging
    finally:
        if not was_there:
            with suppress(OSError):  # unless it is empty
                destination.rmdir()


def _earlier_export(destination: Path, overwrite: bool) -> OwnFiles:
    files = OwnFiles(destination)
    present = {path.name for path in set(destination.glob("*")) - set(unfinished_writes(destination))} - {LIST_NAME}
    if not present:
        return files
    try:
        is_export = EXPORT_MARK.items() <= json.loads((destination / "config.json").read_bytes()).items()
    except (OSError, ValueError, AttributeError):
        is_export = False
    if is_export and not files.hashes:  # from a release that kept no list
        files.count_as_ours(path.name for path in model_files(destination))
    if not is_export or files.of_others(present):
        raise InputError(f"{destination} holds files that are not an earlier export's. Choose another --output_dir.")
    if not overwrite:
        raise InputError(f"{destination} holds an earlier export. Choose another --output_dir, or pass --overwrite.")
    return files


def takes_any_length(config: BertHFConfig) -> bool:
    return config.whole_words or head_of(config) == OF_TEXTS and config.max_seq_length is not None


def write_tokenizer(tokenizer: PreTrainedTokenizerBase, config: BertHFConfig, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_bytes()) | {"model_input_names": input_names(config)}
    if settings["tokenizer_class"] == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"  # the name that older releases know too
    if not takes_any_length(config):
        settings["model_max_length"] = min(tokenizer.model_max_length, config.max_position_embeddings)
    write_json(path, settings)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def copy_card(source: str, folder: Path, usage: str, keeps_scores: bool = True) -> None:
    """The source's card and plots, with the export's own section on use."""
    for name in (CARD, *(PLOTS if keeps_scores else ())):
        if path := cached_file(source, name, _raise_exceptions_for_missing_entries=False):
            shutil.copyfile(path, folder / name)
    card = (folder / CARD).read_text(encoding="utf-8") if (folder / CARD).exists() else ""
    (folder / CARD).write_text(with_usage(card if keeps_scores else without_scores(card), usage), encoding="utf-8")


@torch.no_grad()
def check(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    folder: Path,
    exported: Callable[[Mapping[str, Tensor]], Sequence[Tensor]],
    tokenizer_cuts: bool = False,
) -> float:
    """The largest difference between the source's outputs and the export's, on long and short texts and on pairs.

    With `tokenizer_cuts`, the export gets what its tokenizer's `truncation=True` leaves, and the source whole texts.
    """
    config = model.config
    # The long text overruns the limit only a few times: a tokenizer that cuts a pair builds every pair of overflows.
    limit = config.longest_input or min(config.max_position_embeddings, 256)
    long = " ".join(f"The film runs for {minutes} minutes." for minutes in range(limit // 3 + 1))
    options = {"padding": True, "return_tensors": "pt", "verbose": False}
    if not takes_any_length(config):
        options |= {"truncation": True, "max_length": limit}
    exported_tokenizer = load_tokenizer(folder)
    largest = 0.0
    for texts in ([[long, _SHORT, ""]], [[_SHORT, long], [long, long[::-1]]], [["a"], ["b"]]):
        batch = tokenizer(*texts, return_token_type_ids=True, **options)
        exported_batch = exported_tokenizer(*texts, **options)
        if not all(torch.equal(batch[name], exported_batch[name]) for name in input_names(config)):
            raise InputError("The exported tokenizer gives other token ids than the source's. Nothing was written.")
        if tokenizer_cuts:
            exported_batch = exported_tokenizer(*texts, truncation=True, **options)
        for expected, actual in zip(model(**batch).to_tuple(), exported(exported_batch), strict=True):
            if expected.dim() == 3:  # [rows, width, ...]: what stands at the padding means nothing
                expected, actual = (output[batch["attention_mask"].bool()] for output in (expected, actual))
            difference = (expected - actual).abs().max().item()
            if not difference <= TOLERANCE * max(expected.abs().max().item(), 0.1):
                raise InputError(
                    f"The export's outputs differ from the source's by {difference:.3g}. Nothing was written."
                )
            largest = max(largest, difference)
    return largest
