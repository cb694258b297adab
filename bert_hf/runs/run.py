"""A run's surroundings: its processes, its output folder, its precision, and the Hub."""

import json
import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Self

import torch

from bert_hf.arguments import RunArguments
from bert_hf.convert.loading import load_model, load_tokenizer
from bert_hf.devices import fast_dtype, keeping_freed_memory
from bert_hf.errors import InputError
from bert_hf.files.hashes import weights_digest
from bert_hf.files.writing import refuse_overwriting_inputs
from bert_hf.hub import push
from bert_hf.hub.card import CARD
from bert_hf.model import BertHFModel
from bert_hf.runs.folder import MODEL_FILES, RESULTS, RunFolder
from bert_hf.runs.identity import given_settings, own_settings, vocabulary_digest
from bert_hf.runs.process_state import process_left_as_found
from bert_hf.tasks.base import ADAPTED, Context
from bert_hf.tasks.choices import Choices
from bert_hf.training.arguments import check_options
from bert_hf.training.processes import Processes

logger = logging.getLogger(__name__)
_REPORTS = [CARD, "trainer_state.json", "loss.png"]


def _check_numbers(arguments: RunArguments) -> None:
    upper_limits = {"mlm_probability": 1, "validation_split_percentage": 100}
    for name, value in vars(arguments).items():
        if isinstance(value, bool) or not isinstance(value, (int, float)):
            continue
        if value == 0 and name in ("validation_split_percentage", "adapt_epochs", "min_frequency"):
            continue
        if not 0 < value < upper_limits.get(name, float("inf")):
            below = f" and below {upper_limits[name]}" if name in upper_limits else ""
            raise InputError(f"--{name} must be above 0{below}.")


class Run:
    """Used as a context. `reports` names the files that the job writes besides those of every run."""

    def __init__(self, arguments: RunArguments, reports: Sequence[str] = ()) -> None:
        if not arguments.output_dir:
            raise InputError("Say where the model should go, with --output_dir.")
        _check_numbers(arguments)
        check_options(arguments.training)
        self.arguments: Any = arguments
        self.training = dict(arguments.training)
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
        for flag, what in (("model_name_or_path", "model"), ("tokenizer_name", "tokenizer"), ("teacher", "teacher")):
            if name := getattr(self.arguments, flag, None):
                source = Path(name).expanduser().resolve()
                if source.is_dir() and {source, source.parent} & {self.path.resolve(), self.path.resolve() / ADAPTED}:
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
        return True

    def settle(self, arguments: RunArguments) -> None:
        """Makes the `context` for the task. A resumed run's own values take the place of those in `arguments`."""
        choices = Choices(self.start.choices)
        names = {field.name for field in fields(arguments)} - {"model_size"}
        earlier = {name: value for name, value in choices.values.items() if name in names and value is not None}
        self.arguments = replace(arguments, **earlier)
        choices.values |= own_settings(self.arguments)
        if smoothing := choices.values.get("label_smoothing_factor"):  # the one field of Trainer's that tasks read
            self.training["label_smoothing_factor"] = smoothing
        seed = choices.keep("seed", self.training.get("seed", 42))
        data_seed = choices.keep("data_seed", self.training.get("data_seed"))
        dtype = self._precision(choices)
        self.context = Context(
            arguments=self.arguments,
            training=self.training | {"seed": seed, "data_seed": data_seed},
            processes=self.processes,
            dtype=dtype,
            seed=seed,
            data_seed=seed if data_seed is None else data_seed,
            choices=choices,
            checkpoint=self.start.checkpoint,
            adapted=self.start.adapted,
        )

    def _starting_point(self) -> dict[str, str]:
        model_name, found = self.arguments.model_name_or_path, {}
        if model_name:
            found["starting weights"] = weights_digest(load_model(BertHFModel, model_name))
        if tokenizer_name := getattr(self.arguments, "tokenizer_name", None) or model_name:
            tokenizer = load_tokenizer(tokenizer_name, self.arguments.trust_remote_code)
            found["starting vocabulary"] = vocabulary_digest(tokenizer.get_vocab())
        return found

    def _refuse_other_checkpoint(self, asked: str) -> None:
        latest = self.start.checkpoint
        if asked.lower() not in ("none", "true") and not (latest and latest.resolve() == Path(asked).resolve()):
            raise InputError(
                "A run resumes by itself from the last checkpoint in --output_dir. To start a new run from "
                f"{asked}, pass it as --model_name_or_path in place of --resume_from_checkpoint."
            )

    def _precision(self, choices: Choices) -> torch.dtype:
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
        is_half = choices.keep("half_precision", self.processes.gather(fast != torch.float32)[0])
        return fast if is_half else torch.float32

    def claim(self) -> None:
        """Takes the output folder, once every mistake that can be found before training has been."""

        def claim() -> None:
            if self._pushes:  # or the user's README.md would go up as the new model's card
                self.folder.files.refuse_to_replace(_REPORTS)
            self.folder.claim(self.start, self._inputs, self.context.choices.values)

        self.processes.on_main(claim)
        self._exits.enter_context(keeping_freed_memory(self.processes.device))

    def conclude(self) -> dict[str, float]:
        """Pushes the finished model if that was asked for, and returns its results."""
        if self._pushes:
            url = self.processes.on_main(lambda: push.push(self.path, self._repo, **self._push_options))
            logger.info("Pushed to %s", url)
        return self.processes.on_main(lambda: json.loads((self.path / RESULTS).read_text()))
