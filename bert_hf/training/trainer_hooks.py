"""All that bert-hf needs of Trainer's private members. If a release of transformers changes one, it fails at once."""

import inspect
from functools import cache
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments

# Each method with the arguments that it takes.
_REPLACED = {
    "_save_checkpoint": ["model", "trial"],
    "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
    "_load_scaler": ["checkpoint"],
    "_clip_grad_norm": ["model"],
}
_CALLED = {name: ["output_dir"] for name in ("_save_rng_state", "_save_optimizer_and_scheduler", "_save_scaler")}


@cache
def check_hooks() -> None:
    """A method that Trainer no longer calls would otherwise be passed over in silence."""
    functions = (inspect.unwrap(member) for member in vars(Trainer).values() if inspect.isfunction(member))
    used = {name for function in functions for name in function.__code__.co_names}
    for name, arguments in (_REPLACED | _CALLED).items():
        if (
            name not in used & vars(Trainer).keys()
            or [*inspect.signature(vars(Trainer)[name]).parameters][1:] != arguments
        ):
            raise RuntimeError(
                f"bert-hf needs Trainer.{name}({', '.join(arguments)}), which transformers {transformers.__version__} "
                "has changed. Upgrade bert-hf, or install an earlier transformers."
            )


def use_one_gpu(args: TrainingArguments) -> None:
    """Without a launcher, Trainer would scale the batch and wrap the model for DataParallel."""
    args._n_gpu = 1
    assert args.n_gpu == 1


class HookedTrainer(Trainer):
    """Hands Trainer's private hooks on to the methods that a subclass defines."""

    def write_checkpoint(self) -> None:
        raise NotImplementedError

    def read_checkpoint(self, checkpoint: Path) -> None:
        """Before training resumes. Trainer reads its own state, the optimiser and the generators later."""
        raise NotImplementedError

    def norm_clipped_in_the_step(self) -> Tensor | None:
        """Where the optimiser's step will put the gradient's norm, if it clips by itself."""
        raise NotImplementedError

    def write_trainers_state(self, folder: Path) -> None:
        """Every process calls this: each has random generators of its own."""
        self._save_rng_state(str(folder))
        if self.is_world_process_zero():
            self._save_optimizer_and_scheduler(str(folder))
            self._save_scaler(str(folder))

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self.write_checkpoint()

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self.read_checkpoint(Path(resume_from_checkpoint))

    def _load_scaler(self, checkpoint: str | None) -> None:
        if self.accelerator.scaler is not None:  # a run that began in fp16 may go on where nothing is scaled
            super()._load_scaler(checkpoint)

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        norm = self.norm_clipped_in_the_step()
        if norm is None:
            return super()._clip_grad_norm(model)
        self.accelerator.unscale_gradients()
        return norm
