"""One run of a job: its processes, its output folder, its precision, its stored steps, and the Hub.

A job opens a `Run`, reads its data, and asks `recognize` whether there is work left. If so it works through its steps,
and ends with `finish`. In either case `conclude` comes last.
"""

import json
import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase, TrainerState

from bert_hf.arguments import RunArguments
from bert_hf.convert.loading import load_model, load_tokenizer
from bert_hf.devices import fast_dtype, keeping_freed_memory
from bert_hf.errors import InputError, closing_logger
from bert_hf.files.own_files import weights_digest
from bert_hf.files.writing import refuse_overwriting_inputs
from bert_hf.hub import push
from bert_hf.hub.card import CARD, CardText, Summary, write_card
from bert_hf.inference.plots import plot_losses
from bert_hf.inference.runner import Runner
from bert_hf.model import BertHFModel
from bert_hf.recipes import with_recipe
from bert_hf.runs.folder import MODEL_FILES, RESULTS, WEIGHTS, RunFolder
from bert_hf.runs.identity import Choices, given_settings, own_settings, vocabulary_digest
from bert_hf.runs.process_state import process_left_as_found
from bert_hf.training.arguments import check_options
from bert_hf.training.processes import Processes
from bert_hf.training.trainer import PackedTrainer

logger = logging.getLogger(__name__)
_REPORTS = [CARD, "trainer_state.json", "loss.png"]
_ARRAYS = "arrays.npz"
_KEPT_STEPS = ["adapted"]  # a model of use in itself. Other steps go when the run has finished
_SAVING_FLAGS = {"save_steps", "save_strategy", "save_total_limit"}  # whoever sets one wants the checkpoints
NOTHING_HELD_OUT = "Nothing is held out, so nothing is validated. --validation_file gives data for that."
Results = dict[str, Any]  # what all_results.json holds


def _check_numbers(arguments: RunArguments) -> None:
    upper_limits = {"mlm_probability": 1, "validation_split_percentage": 100}
    for name, value in vars(arguments).items():
        if isinstance(value, bool) or not isinstance(value, (int, float)):
            continue
        if value == 0 and name in (
            "validation_split_percentage",
            "adapt_epochs",
            "min_frequency",
            "max_unlabelled_samples",
        ):
            continue
        if not 0 < value < upper_limits.get(name, float("inf")):
            below = f" and below {upper_limits[name]}" if name in upper_limits else ""
            raise InputError(f"--{name} must be above 0{below}.")


@dataclass
class Trained:
    """A model with its tokenizer. One that needed no training has neither `state` nor `figures`."""

    model: Any
    tokenizer: PreTrainedTokenizerBase
    state: TrainerState | None = None
    figures: Results = field(default_factory=dict)

    @classmethod
    def by(cls, trainer: PackedTrainer) -> "Trained":
        return cls(trainer.model, trainer.processing_class, trainer.state, trainer.training_figures)

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)


class Run:
    """Used as a context.

    Args:
        arguments: The command's flags.
        callbacks: The user's, for the trainer of the run's own model.
        summarize: Puts the results into words, for the screen and the card.
        reports: The files that the job writes besides those of every run.
        default_recipe: It comes in only once a resumed run has been recognised, since a new release may change it.
    """

    def __init__(
        self,
        arguments: RunArguments,
        callbacks: list | None,
        summarize: Callable[[Results], Summary],
        reports: Sequence[str] = (),
        default_recipe: str | None = None,
    ) -> None:
        self._late_recipe = default_recipe if arguments.recipe in (None, default_recipe) else None
        arguments = with_recipe(replace(arguments, recipe=None) if self._late_recipe else arguments)
        if not arguments.output_dir:
            raise InputError("Say where the model should go, with --output_dir.")
        _check_numbers(arguments)
        check_options(arguments.training)
        self.arguments: Any = arguments
        self.training = dict(arguments.training)  # the fields of TrainingArguments that the user set
        self.callbacks, self._summarize = callbacks or [], summarize
        self.base_model = next(iter(arguments.named_models), None)  # a job that has several sets the one it chose
        self.seconds_spent = 0.0  # on work that counts against the time budget of the next model
        self.settings: dict[str, Any] = {}  # of the latest training, for the card
        self.path = Path(arguments.output_dir).expanduser()
        self.folder = RunFolder(self.path, arguments.overwrite, [*_REPORTS, *reports])
        self._refuse_writing_over_inputs()
        # Taken out here, so that Trainer neither pushes nor ever holds the token.
        hub = {name: self.training.pop(name) for name in list(self.training) if "hub" in name.split("_")}
        self._pushes, self._repo = hub.get("push_to_hub", False), hub.get("hub_model_id")
        self._push_options: dict[str, Any] = {
            "token": hub.get("hub_token"),
            "private": hub.get("hub_private_repo"),
            "revision": hub.get("hub_revision"),
            "overwrite": arguments.overwrite,
        }
        if self._pushes and hub.get("hub_strategy", "end") != "end":
            logger.info("Whatever --hub_strategy says, only the finished model is pushed: checkpoints stay here.")

    def _refuse_writing_over_inputs(self) -> None:
        others = [
            (flag.removesuffix("_name"), getattr(self.arguments, flag, None)) for flag in ("tokenizer_name", "teacher")
        ]
        for what, name in [("model", name) for name in self.arguments.named_models] + others:
            if name:
                source = Path(name).expanduser().resolve()
                own_folders = {self.path.resolve() / step for step in ("", "teacher", *_KEPT_STEPS)}
                if source.is_dir() and {source, source.parent} & own_folders:
                    raise InputError(f"--output_dir holds the {what} to start from, {source}. Choose another one.")
        given = (files or () for flag, files in vars(self.arguments).items() if flag.endswith("_file"))
        outputs = [self.path / name for name in (*self.folder.reports, RESULTS, *MODEL_FILES)]
        refuse_overwriting_inputs(outputs, [name for names in given for name in names], self.path)

    def __enter__(self) -> Self:
        with ExitStack() as context:
            context.enter_context(process_left_as_found())
            launch = self.training.get("use_cpu", False), self.training.get("ddp_backend")
            self.processes = Processes(*launch, self.training.get("ddp_timeout", 1800))
            context.callback(self.folder.close)
            self.processes.on_main(self.folder.open)
            self.processes.together(self._check_folder)
            if self._pushes:
                self._repo = self.processes.on_main(
                    lambda: push.check_access(self._repo, self.path, **self._push_options)
                )
            self._exits = context.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    def _check_folder(self) -> None:
        if not self.path.is_dir():
            raise InputError(f"Process {self.processes.rank} cannot see {self.path}: all nodes must share that folder.")

    def recognize(self, contents: dict[str, Any]) -> bool:
        """Compares the command with the folder's run, and returns whether there is training left to do.

        `contents` has the data's fingerprints.
        """
        arguments = self.arguments
        contents = contents | self.processes.on_main(self._starting_point)
        self._inputs = {name: value for name, value in contents.items() if value is not None}
        self._inputs |= given_settings(arguments, self.processes.count)
        self.start = self.processes.on_main(lambda: self.folder.recognize(self._inputs))
        if self.start.finished:
            logger.info("%s already holds this run's finished model. --overwrite trains it again.", self.path)
            return False
        self._refuse_other_checkpoint(str(self.training.pop("resume_from_checkpoint", None)))
        self._settle()
        return True

    def _settle(self) -> None:
        """A resumed run's own values take the place of the flags' and the recipe's."""
        self.choices = choices = Choices(self.start.choices)
        arguments = self.arguments
        if self._late_recipe:
            arguments = with_recipe(replace(arguments, recipe=self._late_recipe))
        names = {field.name for field in fields(arguments)} - {"model_size"}
        earlier = {name: value for name, value in choices.values.items() if name in names and value is not None}
        self.arguments = replace(arguments, **earlier)
        choices.values |= own_settings(self.arguments)
        if smoothing := choices.values.get("label_smoothing_factor"):  # the one field of Trainer's that losses read
            self.training["label_smoothing_factor"] = smoothing
        self.seed = choices.keep("seed", self.training.get("seed", 42))
        data_seed = choices.keep("data_seed", self.training.get("data_seed"))
        self.data_seed = self.seed if data_seed is None else data_seed
        self.training |= {"seed": self.seed, "data_seed": data_seed}
        self.dtype = self._precision()

    def choose_for_device[T](self, name: str, value: T) -> T:
        """A choice that depends on the device. The main process makes it for all."""
        return self.choices.keep(name, self.processes.gather(value)[0])

    def _starting_point(self) -> dict[str, str | None]:
        models, own = self.arguments.named_models, getattr(self.arguments, "tokenizer_name", None)
        tokenizers = (load_tokenizer(name, self.arguments.trust_remote_code) for name in ([own] if own else models))
        return {
            "starting_weights": "+".join(weights_digest(load_model(BertHFModel, name)) for name in models) or None,
            "starting_vocabulary": "+".join(vocabulary_digest(found.get_vocab()) for found in tokenizers) or None,
        }

    def _refuse_other_checkpoint(self, asked: str) -> None:
        latest = self.start.checkpoint
        if asked.lower() not in ("none", "true") and not (latest and latest.resolve() == Path(asked).resolve()):
            raise InputError(
                "A run resumes by itself from the last checkpoint in --output_dir. To start a new run from "
                f"{asked}, pass it as --model_name_or_path in place of --resume_from_checkpoint."
            )

    def _precision(self) -> torch.dtype:
        bf16, fp16 = self.training.pop("bf16", None), self.training.pop("fp16", None)
        launched = os.environ.pop("ACCELERATE_MIXED_PRECISION", None)  # settled here, and put back after the run
        if bf16 is None and fp16 is None:
            bf16, fp16 = launched == "bf16" or None, launched == "fp16" or None
        device = self.processes.device
        fast = fast_dtype(device)
        if bf16 and fp16 or fp16 and device.type != "cuda" or bf16 and fast == torch.float16:
            raise InputError(f"This device trains in {fast} or torch.float32. Leave out --bf16 and --fp16.")
        if bf16 or fp16:
            return torch.bfloat16 if bf16 else torch.float16
        if (fp16 if fast == torch.float16 else bf16) is False:
            return torch.float32
        # A resume keeps full precision if it began so; half precision takes the form that this device is fast at.
        is_half = self.choose_for_device("half_precision", fast != torch.float32)
        return fast if is_half else torch.float32

    def claim(self) -> None:
        """Takes the output folder, once every mistake that can be found before training has been."""

        def claim() -> None:
            if self._pushes:  # or the user's README.md would go up as the new model's card
                self.folder.files.refuse_to_replace(_REPORTS)
            self.folder.claim(self.start, self._inputs, self.choices.values)

        self.processes.on_main(claim)
        self._exits.enter_context(keeping_freed_memory(self.processes.device))

    def step(self, name: str, make: Callable[[], dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        """The arrays that an earlier attempt stored. If there are none, the main process makes and stores them."""

        def stored_or_made() -> dict[str, np.ndarray]:
            if self.folder.begin_step(name, _ARRAYS):
                arrays: dict[str, Any] = make()
                self.folder.finish_step(name, _ARRAYS, lambda folder: np.savez(folder / _ARRAYS, **arrays))
            with np.load(self.path / name / _ARRAYS) as stored:
                return dict(stored)

        return self.processes.on_main(stored_or_made)

    def model_step(self, name: str, train: Callable[[], Trained]) -> Path:
        """The same for a model, which all processes train. Returns its folder. `train` gives `name` to `fit`."""
        if self.processes.on_main(lambda: self.folder.begin_step(name, WEIGHTS)):
            trained = train()
            self.processes.on_main(lambda: self.folder.finish_step(name, WEIGHTS, trained.save))
        return self.path / name

    def timed[T](self, work: Callable[[], T]) -> T:
        """Counts `work` as training time of the next model."""
        started = time.monotonic()
        result = work()
        self.seconds_spent += self.processes.gather(time.monotonic() - started)[0]
        return result

    def runner(self, model: Any, shared: bool = True) -> Runner:
        """For `predict_logits` and the like. Within a step's `make`, the work cannot be `shared` among processes."""
        team, batch_size = self.processes if shared else None, self.training.get("per_device_eval_batch_size")
        shows_progress = not self.processes.rank and not self.training.get("disable_tqdm")
        return Runner(model.to(self.processes.device), self.dtype, team, batch_size, shows_progress=shows_progress)

    def finish(
        self,
        trained: Trained,
        scores: Results,
        data_report: Results,
        card: CardText,
        write_reports: Callable[[Path], None] = lambda _: None,
    ) -> None:
        """Writes the model, its results, the job's reports and the card: all of them, or none."""

        def write(folder: Path) -> None:
            trained.save(folder)
            (folder / RESULTS).write_text(json.dumps(scores | data_report, indent=2))
            if trained.state:
                trained.state.save_to_json(str(folder / "trainer_state.json"))
                plot_losses(trained.state.log_history, folder / "loss.png")
            write_reports(folder)
            write_card(
                folder,
                card,
                base_model=self.base_model,
                recipe=self.arguments.recipe,
                dataset_name=self.arguments.dataset_name,
                data=data_report,
                settings=self.settings,
                metrics=scores,
                summary=self._summarize(scores | data_report),
            )

        keeps_checkpoints = bool(_SAVING_FLAGS & self.training.keys() or self.arguments.save_minutes)
        self.processes.on_main(lambda: self.folder.finish(write, _KEPT_STEPS, keeps_checkpoints))
        logger.info("Saved the model in %s", self.path)

    def conclude(self) -> Results:
        """Pushes the finished model if that was asked for, says how it did, and returns its results."""
        if self._pushes:
            url = self.processes.on_main(lambda: push.push(self.path, self._repo, **self._push_options))
            logger.info("Pushed to %s", url)
        results = self.processes.on_main(lambda: json.loads((self.path / RESULTS).read_text()))
        if self.processes.is_main:
            summary = self._summarize(results)
            for line in summary.lines:
                closing_logger.info("%s", line)
            for remark in summary.remarks:
                closing_logger.warning("%s", remark)
        return results
