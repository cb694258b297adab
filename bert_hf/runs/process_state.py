"""Training changes state that belongs to the whole process. In a notebook, that process goes on afterwards."""

import os
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import datasets
import numpy as np
import torch
from accelerate.state import AcceleratorState, GradientState, PartialState
from transformers.utils import is_in_notebook
from transformers.utils import logging as transformers_logging

from bert_hf.convert.loading import hidden_bar


@contextmanager
def process_left_as_found() -> Iterator[None]:
    """Puts back the random generators, the environment, torch's switches and accelerate's choice of device."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        # Asking for a GPU's generator would start CUDA, which a process that has not used it may not want.
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        undo.enter_context(torch.random.fork_rng(devices=gpus))
        undo.callback(_restore, os.environ, dict(os.environ))
        undo.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        cudnn = torch.backends.cudnn
        for switches, name in ((cudnn, "deterministic"), (cudnn, "benchmark"), (torch.backends, "fp32_precision")):
            undo.callback(setattr, switches, name, getattr(switches, name))
        undo.callback(transformers_logging.set_verbosity, transformers_logging.get_verbosity())
        # The bars of loading and saving weights would stand between the run's own lines.
        undo.callback(transformers_logging.set_tqdm_hook, transformers_logging.set_tqdm_hook(hidden_bar))
        if is_in_notebook() and datasets.is_progress_bar_enabled():  # there each bar stays, and one is enough
            datasets.disable_progress_bars()
            undo.callback(datasets.enable_progress_bars)
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:  # a launcher's processes stay joined for the next run
            # accelerate remembers the first device that it was given, and has no public way to forget it.
            for state in (PartialState, AcceleratorState, GradientState):
                undo.callback(_restore, state._shared_state, dict(state._shared_state))
                state._shared_state.clear()
        yield


def _restore(mapping: dict | os._Environ, earlier: dict) -> None:
    for key in mapping.keys() - earlier.keys():
        del mapping[key]
    mapping.update(earlier)
