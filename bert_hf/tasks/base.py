"""What a task must provide, and what a run tells it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from bert_hf.data.collators import PackingCollator
from bert_hf.data.rows import Rows
from bert_hf.hub.card import CardText
from bert_hf.inference.predictor import Predictor
from bert_hf.tasks.choices import Choices
from bert_hf.training.objectives import Objective

if TYPE_CHECKING:  # `predict` must not pay for importing them
    from bert_hf.training.processes import Processes
    from bert_hf.training.trainer import PackedTrainer


@dataclass(kw_only=True)
class Context:
    """The run that a task plans for."""

    arguments: Any  # with the recipe's values, and a resumed run's own
    training: dict[str, Any]  # the fields of TrainingArguments that the user set
    processes: "Processes"
    dtype: torch.dtype
    seed: int
    data_seed: int
    choices: Choices
    checkpoint: Path | None  # that the main stage resumes from
    adapted: Path | None  # what the preparing stage has saved: a checkpoint, or its finished encoder

    def choose_for_device(self, name: str, value: Any) -> Any:
        """A choice that depends on the device. The main process makes it for all."""
        return self.choices.keep(name, self.processes.gather(value)[0])


@dataclass(kw_only=True)
class Plan:
    """One stage of training. The collator brings the tokenizer that is saved with the model."""

    model: Any
    collator: PackingCollator
    objective: Objective
    train_rows: Rows
    eval_rows: Rows | None = None
    compute_metrics: Callable | None = None
    metric_names: Sequence[str] = ()  # that evaluation gives, and that can choose the best model
    training: dict[str, Any] = field(default_factory=dict)  # of TrainingArguments: the defaults, then the user's
    usual_batch: int  # the global batch, unless the user sets one
    muon: bool = False
    minutes: float | None = None
    # Sets the first weights, on the main process alone, unless the stage resumes. It is given the preparing stage's
    # folder, and counts as training time.
    initialize: Callable[[Path], None] | None = None


class Task(ABC):
    """All that differs between jobs. A run calls `read`, `plan`, `conclude` and `write_reports`, in that order."""

    model_class: ClassVar[type]
    predictor_class: ClassVar[type[Predictor]]
    default_recipe: ClassVar[str | None] = None
    report_files: ClassVar[Sequence[str]] = ()  # that `write_reports` may write

    data_report: dict[str, float]  # counts of what was read, once `plan` has run

    def check(self, arguments: Any) -> None:  # noqa: B027 (a task may have nothing to check)
        """Refuses flags that contradict each other. They are the user's own, without a recipe's."""

    @abstractmethod
    def read(self, arguments: Any) -> dict[str, Any]:
        """Reads the data. Returns what a resume must not change besides the flags, such as its fingerprints."""

    @abstractmethod
    def plan(self, context: Context) -> tuple[Plan | None, Plan]:
        """A stage that prepares the encoder, if there is one to run, and the main stage."""

    @abstractmethod
    def announce(self) -> None:
        """Logs what was found and chosen, once the run is sure to start."""

    @abstractmethod
    def conclude(self, trainer: "PackedTrainer", results: dict[str, float]) -> dict[str, float]:
        """Results to add to those of training and validation, such as a test file's, or `learned_nothing`."""

    @abstractmethod
    def write_reports(self, folder: Path) -> None:
        """On the main process alone."""

    @abstractmethod
    def card_text(self) -> CardText: ...
