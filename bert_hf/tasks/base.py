"""What a task must provide, and what a run tells it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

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

ADAPTED = "adapted"  # the folder, within a run's, of a stage that prepares the encoder
NOTHING_HELD_OUT = "Nothing is held out, so nothing is validated. --validation_file gives data for that."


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
    adapted: Path | None  # what the adaptation has saved: a checkpoint, or its finished encoder

    def choose_for_device(self, name: str, value: Any) -> Any:
        """A choice that depends on the device. The main process makes it for all."""
        return self.choices.keep(name, self.processes.gather(value)[0])


@dataclass(kw_only=True)
class Plan:
    """One stage of training. The collator brings the tokenizer that is saved with the model."""

    # adaptation: prepares the encoder, and saves it in a folder of its own
    # trial: is only scored. It saves nothing, so a resumed run repeats it
    role: Literal["adaptation", "trial", "main"] = "main"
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
    # A whole job that must have finished before this stage. It has a folder of its own, and resumes by itself.
    needs: tuple["Task", Any] | None = None
    prepare: Callable[[], None] | None = None  # runs next, on every process, also where the stage resumes
    # Sets the first weights, on the main process alone, unless the stage resumes. It is given the adaptation's
    # folder, and counts as training time.
    initialize: Callable[[Path], None] | None = None
    # Gets the trainer and its figures once the stage has ended, and returns what goes into the run's results.
    conclude: Callable[["PackedTrainer", dict[str, float]], dict[str, float]] | None = None


class Task(ABC):
    """All that differs between jobs. A run calls `read`, `plan` and `write_reports`, in that order."""

    model_class: ClassVar[type]
    predictor_class: ClassVar[type[Predictor]]
    default_recipe: ClassVar[str | None] = None
    report_files: ClassVar[Sequence[str]] = ()  # that `write_reports` may write

    has_callbacks = False  # of the user's, which may need the main stage to be validated
    data_report: dict[str, float]  # counts of what was read, once `plan` has run

    def check(self, arguments: Any) -> None:  # noqa: B027 (a task may have nothing to check)
        """Refuses flags that contradict each other. They are the user's own, without a recipe's."""

    @abstractmethod
    def read(self, arguments: Any) -> dict[str, Any]:
        """Reads the data. Returns what a resume must not change besides the flags, such as its fingerprints."""

    @abstractmethod
    def plan(self, context: Context) -> list[Plan]:
        """The stages in their order. The last is the main one."""

    @abstractmethod
    def announce(self) -> None:
        """Logs what was found and chosen, once the run is sure to start."""

    @abstractmethod
    def write_reports(self, folder: Path) -> None:
        """On the main process alone."""

    @abstractmethod
    def card_text(self) -> CardText: ...

    @abstractmethod
    def closing_lines(self, results: dict[str, float]) -> list[str]:
        """The results at a glance. For a run that had already finished, `plan` has not been called."""

    def remarks(self, results: dict[str, float]) -> list[str]:
        """What a user must not miss. It stands last on the screen, and first in the card."""
        if not results.get("learned_nothing"):
            return []
        return [
            "This model has learned nothing that the held-out data can show: it does no better than its baseline, or "
            "than guessing. Check the data with `bert-hf inspect`, then try more data, a longer run or another encoder."
        ]
