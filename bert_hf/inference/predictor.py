"""A trained model with its tokenizer: what `bert_hf.load` returns, and what `predict` and `evaluate` run on."""

import copy
import itertools
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, ClassVar, Literal

from transformers import PreTrainedTokenizerBase

from bert_hf.convert.int8 import with_int8_layers
from bert_hf.devices import fast_dtype, keeping_freed_memory
from bert_hf.errors import InputError, closing_logger
from bert_hf.files.own_files import OwnFiles
from bert_hf.files.reading import Source, cell_text, find_text_columns, open_table
from bert_hf.files.reading.cells import plain_cell
from bert_hf.files.reading.shard import column_batches
from bert_hf.files.writing import refuse_overwriting_inputs
from bert_hf.inference.operators import ReorderedWeights
from bert_hf.inference.runner import Runner

logger = logging.getLogger(__name__)
Columns = dict[str, list[Any]]
_CHECKED_CHARACTERS, _FEWEST_CHECKED = 10_000, 8  # of texts in fp32, so that the check costs under a second
_FEW_TEXTS = 16  # for so few, a thread and the allocator's setting cost more than they save


@dataclass(frozen=True)
class AnswerOptions:
    top_k: int | None = None
    threshold: float | None = None
    vectors: Literal["probabilities", "features"] | None = None  # each text's `prediction` is then that array

    def __post_init__(self) -> None:
        if self.top_k is not None and self.top_k < 1:
            raise InputError("--top_k must be at least 1.")
        if self.threshold is not None and not 0 <= self.threshold <= 1:
            raise InputError("--threshold is a probability, from 0 to 1.")

    def refuse_any(self, model: str) -> None:
        if self != AnswerOptions():
            raise InputError(f"--top_k and --threshold choose among classes, and this is {model}. Leave them out.")


class Predictor(ABC):
    """Each task has its own kind. `columns` names the one or two columns of text that the model reads."""

    model_class: ClassVar[type]
    gives_offsets = False  # into the texts, which must then be read just as they were written
    may_read_pairs = False  # the model does not say if it reads texts or pairs, so what it is given decides

    def __init__(self, model: Any, tokenizer: PreTrainedTokenizerBase) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.columns: list[str] = model.config.text_columns or ["text"]
        self.runner = Runner(model, reordered=ReorderedWeights())  # whose model gives the answers
        self.is_unchecked = False

    def use_int8(self) -> None:
        """The first texts are then answered in fp32 too, and the log says how many answers differ."""
        self.is_unchecked = True
        self.runner = Runner(with_int8_layers(self.model, self.tokenizer), fast_dtype(self.model.device))

    def _check_int8(self, texts: list[list[str]], found: list[Any], options: AnswerOptions) -> None:
        exact = copy.copy(self)  # other threads go on answering in int8 meanwhile
        exact.runner, self.is_unchecked = Runner(self.model), False
        count = max(_FEWEST_CHECKED, _CHECKED_CHARACTERS * len(found) // sum(map(len, chain(*texts))))
        step = -(-len(found) // count)
        expected = exact.answer(self.tokenize([column[::step] for column in texts]), options)["prediction"]
        logger.info("In int8, %s, on a sample of your first texts.", changes(expected, found[::step]))

    def say_if_cut(self, count: int) -> None:
        if count:
            message = "%d text(s) were longer than the %d tokens that this model reads, and were cut."
            closing_logger.warning(message, count, self.model.config.longest_input)

    def column_count(self, given: Sequence[Any] | None) -> int:
        """How many texts a row has, where the user has named or passed those in `given`."""
        return 2 if self.may_read_pairs and len(given or ()) == 2 else len(self.columns)

    def with_vectors(self, kind: str) -> "Predictor":
        """What answers with those `AnswerOptions.vectors`."""
        raise InputError(f"Only a classifier{' or a pretrained encoder' * (kind == 'features')} gives a text's {kind}.")

    def text_of(self, cell: Any) -> str:
        return cell_text(cell)

    @abstractmethod
    def tokenize(self, columns: Sequence[list[str]]) -> Any:
        """Texts, none of them empty, in the form that `answer` takes."""

    @abstractmethod
    def answer(self, tokenized: Any, options: AnswerOptions) -> Columns:
        """The `prediction` and `score` of each text."""

    @abstractmethod
    def evaluate(self, source: Source, arguments: Any) -> dict[str, float]:
        """The `test_*` metrics on held-out data. `arguments` are those of the `evaluate` command."""

    def answer_texts(self, items: Iterable[Any], options: AnswerOptions) -> Iterator[tuple[Columns, Columns]]:
        """Like `answer_table`, for texts; or for pairs, each as two texts or as a dict of `text` and `text_pair`."""
        first = list(islice(items := map(plain_cell, items), 1))
        columns = ["text", "text_pair"][: self.column_count(_parts(first[0]) if first else None)]

        def cells(item: Any, number: int) -> Sequence[Any]:
            if isinstance(item, Mapping):
                item = [
                    plain_cell(item[name]) for name in (columns if "text" in item else self.columns) if name in item
                ]
            item = item if isinstance(item, list | tuple) else [item]
            if len(item) != len(columns):
                wanted = "pairs of texts" if len(columns) == 2 else "single texts"
                raise InputError(f"This model reads {wanted}, and was given {len(item)} text(s) as item {number}.")
            if odd := [part for part in item if not isinstance(part, str | int | float | None)]:
                raise InputError(f"Item {number} holds {type(odd[0]).__name__}, not text. Give strings.")
            return item

        rows = map(cells, chain(first, items), itertools.count(1))
        return self._answer_batches(column_batches(columns, rows), columns, options)

    def answer_table(
        self, source: Source, named: Sequence[str] | None, options: AnswerOptions
    ) -> Iterator[tuple[Columns, Columns]]:
        """Each batch of rows, and its answers. `named` are the columns of text, if the user chose them."""
        source = replace(source, keeps_line_ends=self.gives_offsets)
        table = open_table(source, named or self.model.config.text_columns or ())
        columns = find_text_columns(table, named, self.columns, self.column_count(named))
        return self._answer_batches(table.batches(), columns, options)

    def _answer_batches(
        self, batches: Iterator[Columns], columns: list[str], options: AnswerOptions
    ) -> Iterator[tuple[Columns, Columns]]:
        """A row with no text keeps its place, and its answers are None."""

        def next_tokenized() -> tuple[Columns, list[int], list[list[str]], Any] | None:
            if (batch := next(batches, None)) is None:
                return None
            texts = [list(map(self.text_of, batch[column])) for column in columns]
            rows = [row for row, parts in enumerate(zip(*texts, strict=True)) if all(parts)]
            texts = [[column[row] for row in rows] for column in texts]
            return batch, rows, texts, self.tokenize(texts) if rows else None

        # The next batch is read and tokenized while the model works on this one.
        ready, cut = next_tokenized(), 0
        is_large = ready is not None and len(ready[1]) > _FEW_TEXTS
        with ThreadPoolExecutor(1) as ahead, keeping_freed_memory(self.model.device) if is_large else nullcontext():
            while ready:
                following = ahead.submit(next_tokenized).result if is_large else next_tokenized
                batch, rows, texts, tokenized = ready
                found = self.answer(tokenized, options) if rows else {"prediction": [], "score": []}
                if rows and self.is_unchecked and not options.vectors:
                    self._check_int8(texts, found["prediction"], options)
                by_row = {name: dict(zip(rows, values, strict=True)) for name, values in found.items()}
                count = len(batch[columns[0]])
                yield batch, {name: [values.get(row) for row in range(count)] for name, values in by_row.items()}
                ready, cut = following(), cut + getattr(tokenized, "cut", 0)
        self.say_if_cut(cut)


def report_folder(name: str | None, files: Sequence[str], source: Source) -> AbstractContextManager[Path | None]:
    """Where `evaluate` writes its `files`, if anywhere. What may not be replaced is refused now, before the work."""
    if not name:
        return nullcontext()
    reports = OwnFiles(Path(name).expanduser())
    refuse_overwriting_inputs([reports.folder / file for file in files], source.files, reports.folder)
    reports.refuse_to_replace(files)
    return reports.writing(files[0])


def changes(expected: list[Any], found: list[Any]) -> str:
    """How two models' predictions for the same texts differ, in words."""
    pairs = [pair for pair in zip(expected, found, strict=True) if pair != (None, None)]
    if pairs and isinstance(pairs[0][0], float):
        return f"{len(pairs):,} values changed by at most {max(abs(old - new) for old, new in pairs):.3g}"
    return f"{sum(old != new for old, new in pairs):,} of {len(pairs):,} answers changed"


def _parts(item: Any) -> Sequence[Any]:
    if isinstance(item, Mapping):
        return [item[name] for name in ("text", "text_pair") if name in item]
    return item if isinstance(item, list | tuple) else [item]


def as_rows(columns: Columns) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
