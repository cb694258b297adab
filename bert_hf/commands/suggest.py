"""`bert-hf suggest`: the rows of a sheet that are best labelled next."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bert_hf.arguments import SuggestArguments
from bert_hf.data.splits import random_sample, subset
from bert_hf.devices import fast_dtype
from bert_hf.errors import InputError, closing_logger
from bert_hf.files.cache import cache_folder, digest, read_arrays, write_arrays
from bert_hf.files.reading import Source, cell_text, open_table
from bert_hf.files.reading.shard import PICKED, SHEET_ROW, SUGGESTED_LABEL
from bert_hf.files.writing import refuse_overwriting_inputs, write_table
from bert_hf.inference.predictor import Columns
from bert_hf.inference.scores import Scores, prefixed, shown
from bert_hf.tasks.classification import metrics
from bert_hf.tasks.classification.decisions import answers, has_label
from bert_hf.tasks.classification.embedding import Embedder
from bert_hf.tasks.classification.labels import MULTI_LABEL
from bert_hf.tasks.classification.sheet import Sheet
from bert_hf.tasks.classification.suggestions import Guesser, choose, fit_guesser
from bert_hf.tasks.encoders import cached_folder, default_encoders

logger = logging.getLogger(__name__)
_RANDOM_SHARE = 0.1
_FEW_ROWS, _FEWEST_SCORED = 5, 10


@dataclass
class Round:
    numbers: list[int]  # of the rows to label, in their files
    cells: Columns  # their own, with a column for the label
    added: Columns
    report: Scores


def suggest(arguments: SuggestArguments) -> Scores:
    """Writes the rows to `output_file`, and returns the round's figures.

    >>> suggest(SuggestArguments(train_file=["sheet.xlsx"], count=100, output_file="round1.xlsx"))
    """
    if not arguments.output_file:
        raise InputError("Say where the rows to label should go, with --output_file.")
    path = Path(arguments.output_file).expanduser()
    refuse_overwriting_inputs([path], arguments.train_file or ())
    sheet = Sheet(arguments)
    _refuse_overwriting_labels(path, sheet)
    found = next_round(arguments, sheet)
    _refuse_overwriting_labels(path, sheet)  # a first round can take minutes
    write_table(path, [{SHEET_ROW: found.numbers} | found.cells | found.added])
    closing_logger.info(
        "Fill in the column %s of %s. Then give that file beside the others, as one more --train_file.",
        ", ".join(sheet.label_columns),
        path,
    )
    return found.report


def next_round(arguments: SuggestArguments, sheet: Sheet) -> Round:
    if arguments.count < 1:
        raise InputError("--count must be at least 1.")
    is_labelled = np.isin(np.arange(len(sheet.ids)), sheet.labelled)
    if is_labelled.all():
        raise InputError("Every text has a label already. Train on them with `bert-hf classify`.")

    # 1. A quick classifier on a frozen encoder. By default it is the one that this sheet's earlier rounds had.
    folder = cache_folder(f"rounds-{digest(np.sort(sheet.ids).tobytes())}")
    earlier = list(filter(None, map(read_arrays, sorted(folder.glob("*.npz")))))
    names = arguments.named_models or [str(found["usual"]) for found in earlier if str(found["usual"])][:1]
    sample = sheet.texts(subset(np.arange(len(sheet.ids)), 500, seed=0))[0]
    names = names or default_encoders([text[:1000] for text in sample], len(sheet.labels.names) or None, compares=False)
    device = torch.device("cuda" if torch.cuda.is_available() and not arguments.use_cpu else "cpu")
    fields = {
        "pooling": "mean",
        "problem_type": sheet.labels.problem_type,
        "id2label": dict(enumerate(sheet.labels.names)) or None,
    }
    sources = arguments.named_models or [cached_folder(name) or name for name in names]
    embedders = [Embedder(name, device, fast_dtype(device), arguments.trust_remote_code, **fields) for name in sources]
    guesser = fit_guesser(sheet, embedders, arguments.seed)
    logger.info(
        "%s of %s different texts have a label in %s. The encoder is %s.",
        f"{is_labelled.sum():,}",
        f"{len(is_labelled):,}",
        sheet.label_columns,
        names[embedders.index(guesser.embedder)],
    )

    # 2. The rows: some at random, to score by, and the rest for what they will teach.
    drawn, upcoming = random_sample(sheet.ids, is_labelled)
    at_random = upcoming[: round(_RANDOM_SHARE * arguments.count)]
    among = np.setdiff1d(np.flatnonzero(~is_labelled), at_random)
    is_multi_label = sheet.labels.problem_type == MULTI_LABEL
    chosen = choose(
        guesser, among, arguments.count - len(at_random), len(sheet.labelled) > 0, is_multi_label, arguments.seed
    )
    rows = np.sort(np.append(at_random, chosen))

    # 3. The guesses, and whether more labels are still worth their time.
    guesses, scores = _guesses(guesser, len(is_labelled))
    report = {
        "texts": len(is_labelled),
        "labelled": int(is_labelled.sum()),
        "suggested": len(rows),
        "at_random": len(at_random),
    }
    report |= _movement(sheet, guesses, earlier) | _few_rows(sheet) | _random_scores(sheet, guesser, drawn)
    record = {
        "labelled": sheet.ids[is_labelled],
        "guesses": guesses[sheet.ids.argsort()],
        "usual": "" if arguments.named_models else names[0],
    }
    write_arrays(folder / f"{digest(np.sort(record['labelled']).tobytes())}.npz", record)
    numbers, cells = sheet.rows(rows)
    added = {
        SUGGESTED_LABEL: [guess or None for guess in guesses[rows].tolist()],
        "new_score" if "score" in map(str.lower, cells) else "score": [scores[row] for row in rows],
        PICKED: np.where(np.isin(rows, at_random), "random", "chosen").tolist(),
    }
    return Round(numbers, cells, added, report)


def _guesses(guesser: Guesser, count: int) -> tuple[np.ndarray, list[Any]]:
    """Each text's label, as one would type it, and its probability. Of several labels, that of the least sure."""
    if guesser.logits is None:
        return np.full(count, ""), [None] * count
    config = guesser.embedder.model.config
    found = answers(guesser.logits, config, threshold=guesser.threshold if config.problem_type == MULTI_LABEL else None)
    if config.problem_type != MULTI_LABEL:
        return np.array(found["prediction"]), found["score"]
    return np.array(list(map("|".join, found["prediction"]))), [min(row, default=None) for row in found["score"]]


def _movement(sheet: Sheet, guesses: np.ndarray, earlier: list[dict[str, np.ndarray]]) -> Scores:
    """Against the latest round whose labelled texts are all among today's."""
    now = sheet.ids[sheet.labelled]
    before = [found for found in earlier if len(found["labelled"]) < len(now) and np.isin(found["labelled"], now).all()]
    last = max(before, key=lambda found: len(found["labelled"]), default=None)
    if last is None or not (last["guesses"] != "").any():
        return {}
    order = sheet.ids.argsort()
    moved = float((last["guesses"] != guesses[order])[~np.isin(order, sheet.labelled)].mean())
    message = "The last %d labels changed the guess for %.1f%% of the unlabelled texts. Stop when that stays small."
    closing_logger.info(message, len(now) - len(last["labelled"]), 100 * moved)
    return {"moved": moved}


def _few_rows(sheet: Sheet) -> Scores:
    names = sheet.labels.names
    counts = has_label(sheet.targets, len(names)).sum(0)
    few = {
        names[number]: int(counts[number]) for number in np.argsort(counts, kind="stable") if counts[number] < _FEW_ROWS
    }
    if few and len(sheet.labelled):
        listed = ", ".join(f"{name} ({count})" for name, count in list(few.items())[:10])
        closing_logger.info("%d class(es) have fewer than %d rows, such as %s.", len(few), _FEW_ROWS, listed)
    return {"classes_with_few_rows": few}


def _random_scores(sheet: Sheet, guesser: Guesser, drawn: np.ndarray) -> Scores:
    if guesser.scored is None or guesser.out_of_fold is None:
        return {}
    is_random, kind = np.isin(sheet.labelled[guesser.scored], drawn), sheet.labels.problem_type
    if is_random.sum() < _FEWEST_SCORED:
        return {}
    scores = metrics.score(
        guesser.out_of_fold[is_random], sheet.targets[guesser.scored[is_random]], kind, guesser.threshold
    )
    metric = "micro_f1" if kind == MULTI_LABEL else "accuracy"
    message = "On the %d rows that were picked at random, the frozen encoder's cross-validated %s is %s."
    closing_logger.info(message, is_random.sum(), metric, shown(scores, metric))
    return prefixed(
        "random",
        {name: value for name, value in scores.items() if name.startswith(metric)} | {"samples": int(is_random.sum())},
    )


def _refuse_overwriting_labels(path: Path, sheet: Sheet) -> None:
    """Only an earlier suggestion whose column of labels is still empty may be replaced."""
    if not path.is_file():
        return
    try:
        table = open_table(Source((str(path),)))
        is_unused = table.has_suggestions and set(sheet.label_columns) <= set(table.columns)
        cells = (cell for batch in table.batches() for column in sheet.label_columns for cell in batch[column])
        if is_unused and not any(map(cell_text, cells)):
            return
    except InputError:
        pass
    raise InputError(
        f"{path} exists, and may have labels in it. Give it as a --train_file, and choose another --output_file."
    )
