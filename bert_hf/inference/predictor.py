"""A trained model with its tokenizer: what `bert_hf.load` returns, and what `predict` and `evaluate` run on."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

from transformers import PreTrainedTokenizerBase

from bert_hf.devices import keeping_freed_memory
from bert_hf.errors import InputError
from bert_hf.files.reading import Source, cell_text, find_text_columns, open_table
from bert_hf.files.reading.shard import column_batches

Columns = dict[str, list[Any]]
_FEW_TEXTS = 16  # for so few, setting the allocator and putting it back costs more than it saves


@dataclass(frozen=True)
class AnswerOptions:
    top_k: int | None = None
    threshold: float | None = None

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

    def __init__(self, model: Any, tokenizer: PreTrainedTokenizerBase) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.columns: list[str] = model.config.text_columns or ["text"]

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
        columns = ["text", "text_pair"][: len(self.columns)]

        def cells(item: Any) -> Sequence[Any]:
            if isinstance(item, Mapping):
                item = [item[name] for name in (columns if "text" in item else self.columns) if name in item]
            item = item if isinstance(item, list | tuple) else [item]
            if len(item) != len(columns):
                wanted = "pairs of texts" if len(columns) == 2 else "single texts"
                raise InputError(f"This model reads {wanted}, and was given {len(item)} text(s) as one item.")
            return item

        return self._answer_batches(column_batches(columns, map(cells, items)), columns, options)

    def answer_table(
        self, source: Source, named: Sequence[str] | None, options: AnswerOptions
    ) -> Iterator[tuple[Columns, Columns]]:
        """Each batch of rows, and its answers. `named` are the columns of text, if the user chose them."""
        table = open_table(source, named or self.model.config.text_columns or ())
        columns = find_text_columns(table, named, self.columns, len(self.columns))
        return self._answer_batches(table.batches(), columns, options)

    def _answer_batches(
        self, batches: Iterator[Columns], columns: list[str], options: AnswerOptions
    ) -> Iterator[tuple[Columns, Columns]]:
        """A row with no text keeps its place, and its answers are None."""

        def next_tokenized() -> tuple[Columns, list[int], Any] | None:
            if (batch := next(batches, None)) is None:
                return None
            texts = [list(map(cell_text, batch[column])) for column in columns]
            rows = [row for row, parts in enumerate(zip(*texts, strict=True)) if all(parts)]
            return batch, rows, self.tokenize([[column[row] for row in rows] for column in texts]) if rows else None

        # The next batch is read and tokenized while the model works on this one.
        ready = next_tokenized()
        is_large = ready is not None and len(ready[1]) > _FEW_TEXTS
        with ThreadPoolExecutor(1) as ahead, keeping_freed_memory(self.model.device) if is_large else nullcontext():
            while ready:
                waiting = ahead.submit(next_tokenized)
                batch, rows, tokenized = ready
                found = self.answer(tokenized, options) if rows else {"prediction": [], "score": []}
                by_row = {name: dict(zip(rows, values, strict=True)) for name, values in found.items()}
                count = len(batch[columns[0]])
                yield batch, {name: [values.get(row) for row in range(count)] for name, values in by_row.items()}
                ready = waiting.result()


def as_rows(columns: Columns) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
