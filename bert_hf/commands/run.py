"""What the two training commands share: the processes, the output folder, and the Hub."""

import json
import logging
import os
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
import xxhash
from transformers.utils import logging as transformers_logging

from bert_hf.arguments import RunArguments
from bert_hf.data.cache import digest
from bert_hf.errors import InputError
from bert_hf.hub import push
from bert_hf.hub.card import write_card
from bert_hf.training.checkpoints import whole_checkpoints
from bert_hf.training.device import fast_dtype, keep_freed_memory
from bert_hf.training.folder import RunFolder
from bert_hf.training.options import check_options
from bert_hf.training.plots import plot_losses
from bert_hf.training.processes import Processes
from bert_hf.training.trainer import PackedTrainer

logger = logging.getLogger(__name__)
T = TypeVar("T")

# Arguments that may change between a run and its resume. Data and models count by their contents, not their names.
_NOT_OF_THE_IDENTITY = {
    "train_file", "validation_file", "test_file", "dataset_name", "dataset_config_name", "encoding", "column_names",
    "text_column_names", "label_column_name", "model_name_or_path", "tokenizer_name", "recipe", "output_dir",
    "save_minutes", "cuda_graphs", "overwrite", "trust_remote_code", "training", "model_size", "config_overrides",
}  # fmt: skip


def weights_digest(model: torch.nn.Module) -> str:
    state = xxhash.xxh3_64()
    for values in model.state_dict().values():
        state.update(values.contiguous().numpy())
    return state.hexdigest()


def _check_numbers(arguments: RunArguments) -> None:
    ranges = {"mlm_probability": 1, "validation_split_percentage": 100}
    for name, value in asdict(arguments).items():
        if isinstance(value, bool) or not isinstance(value, (int, float)):
            continue
        may_be_zero = name in ("validation_split_percentage", "adapt_epochs", "min_frequency")
        if not (0 < value < ranges.get(name, float("inf")) or value == 0 and may_be_zero):
            raise InputError(f"--{name} must be above 0{f' and below {ranges[name]}' if name in ranges else ''}.")


class Run:
    def __init__(self, arguments: RunArguments) -> None:
        if not arguments.output_dir:
            raise InputError("Say where the model should go, with --output_dir.")
        _check_numbers(arguments)
        check_options(arguments.training)
        self.arguments, self.training = arguments, dict(arguments.training)
        self.path = Path(arguments.output_dir).expanduser()
        if arguments.model_name_or_path:
            source = Path(arguments.model_name_or_path).expanduser().resolve()
            if source.is_dir() and self.path.resolve() in (source, source.parent):
                raise InputError(f"--output_dir holds the model to start from, {source}. Choose another --output_dir.")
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
        self.seed = self.training.get("seed", 42)
        self.data_seed = self.seed if self.training.get("data_seed") is None else self.training["data_seed"]
        launch = self.training.get("use_cpu", False), self.training.get("ddp_backend")
        self.processes = Processes(*launch, self.training.get("ddp_timeout", 1800))
        self.device = self.processes.device
        self.folder = RunFolder(self.path, arguments.overwrite, digest(replace(arguments, training=self.training)))
        self.choices: dict[str, Any] = {}

    def __enter__(self) -> Self:
        transformers_logging.disable_progress_bar()  # those of loading and saving weights
        try:
            self._earlier_choices = self.processes.on_main(self.folder.open)
            self.processes.together(self._check_folder)
            if self._pushes:
                self._repo = self.processes.on_main(
                    lambda: push.check_access(self._repo, self.path, **self._push_options)
                )
            self.dtype = self._precision()
        except BaseException:
            self.folder.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.folder.close()

    def _check_folder(self) -> None:
        if not self.path.is_dir():
            raise InputError(f"Process {self.processes.rank} cannot see {self.path}: all nodes must share that folder.")
        asked = str(self.training.pop("resume_from_checkpoint", None))
        latest = [path.resolve() for path in whole_checkpoints(self.path)[-1:]]
        if asked.lower() not in ("none", "true") and Path(asked).resolve() not in latest:
            raise InputError(
                "A run resumes by itself from the last checkpoint in --output_dir. To start a new run from "
                f"{asked}, pass it as --model_name_or_path in place of --resume_from_checkpoint."
            )

    def _precision(self) -> torch.dtype:
        bf16, fp16 = self.training.pop("bf16", None), self.training.pop("fp16", None)
        if bf16 is None and fp16 is None and (launched := os.environ.get("ACCELERATE_MIXED_PRECISION")) != "no":
            bf16, fp16 = launched == "bf16" or None, launched == "fp16" or None
        fast = fast_dtype(self.device)
        if bf16 and fp16 or fp16 and self.device.type != "cuda" or bf16 and fast == torch.float16:
            raise InputError(f"This device trains in {fast} or torch.float32. Leave out --bf16 and --fp16.")
        if bf16 or fp16:
            return torch.bfloat16 if bf16 else torch.float16
        if (fp16 if fast == torch.float16 else bf16) is False:
            return torch.float32
        # A resume keeps full precision if it began so; half precision takes the form that this device is fast at.
        return fast if self.choose("half_precision", fast != torch.float32) else torch.float32

    def choose(self, name: str, value: T) -> T:
        """`value` for a new run. A resume, perhaps on another device, repeats what the run chose at its start."""
        self.choices[name] = self.processes.gather(self._earlier_choices.get(name, value))[0]
        return self.choices[name]

    def claim(self, identity: dict[str, Any]) -> bool:
        """Takes the output folder, or refuses if another run holds it. Returns whether there is training left to do."""
        own = {name: value for name, value in asdict(self.arguments).items() if name not in _NOT_OF_THE_IDENTITY}
        finished = self.processes.on_main(lambda: self.folder.claim(own | identity, self.choices))
        if finished:
            logger.info("%s already holds this run's finished model. --overwrite trains it again.", self.path)
        else:
            keep_freed_memory(self.device)
        return not finished

    def save(
        self,
        trainer: PackedTrainer,
        results: dict[str, float],
        card: dict[str, Any],
        write_more: Callable[[Path], None] | None = None,
    ) -> None:
        def write(folder: Path) -> None:
            trainer.save_model(str(folder))
            trainer.state.save_to_json(str(folder / "trainer_state.json"))
            (folder / "all_results.json").write_text(json.dumps(results | card["data"], indent=2))
            plot_losses(trainer.state.log_history, folder / "loss.png")
            if write_more:
                write_more(folder)
            arguments = self.arguments
            write_card(
                folder,
                base_model=arguments.model_name_or_path,
                recipe=arguments.recipe,
                dataset_name=arguments.dataset_name,
                metrics=results,
                **card,
            )

        self.processes.on_main(lambda: self.folder.finish(write))
        logger.info("Saved the model in %s", self.path)

    def conclude(self) -> dict[str, float]:
        """Pushes the finished model if that was asked for, and returns its results."""
        if self._pushes:
            url = self.processes.on_main(lambda: push.push(self.path, self._repo, **self._push_options))
            logger.info("Pushed to %s", url)
        return self.processes.on_main(lambda: json.loads((self.path / "all_results.json").read_text()))
