"""A classifier's settings that follow the model and the data when the user leaves them open."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from bert_hf.arguments import ClassifyArguments
from bert_hf.data.rows import TokenizedRows
from bert_hf.errors import InputError
from bert_hf.model import BertHFConfig
from bert_hf.runs.identity import SHAPE_THE_WEIGHTS
from bert_hf.runs.run import Run
from bert_hf.tasks.classification.labels import SINGLE_LABEL
from bert_hf.tasks.classification.metrics import METRICS
from bert_hf.tasks.fine_tuning import fine_tuning_rate, tuning_settings
from bert_hf.training.fast.costs import flops_per_token

LONGEST_DOCUMENT = 2048  # tokens of one text that windows read
SELF_TRAINING_ROWS, SELF_TRAINING_TOKENS = 20_000, 2_000_000  # of unlabelled text; more adds time, and little else
_FROZEN_ENCODER_RATE = 2e-3
_SECONDS_OF_FLOPS = 1e12  # about ten, on a laptop
_OF_TRAINING = {"num_train_epochs", "per_device_train_batch_size", "gradient_accumulation_steps", *SHAPE_THE_WEIGHTS}
_OF_TRAINING -= {"seed", "data_seed"}
MOST_ROWS_LEFT_FROZEN = 200  # with so few, tuning lost more often than it gained, and no row can be spared to find out


def settings(
    run: Run, config: BertHFConfig, rows: TokenizedRows, head_is_fitted: bool, has_pseudo_labels: bool = False
) -> dict[str, Any]:
    """For `fit`."""
    if run.training.get("label_smoothing_factor") and config.problem_type != SINGLE_LABEL:
        raise InputError("--label_smoothing_factor applies only where each text has one class.")
    batch = 16 if len(rows) < 5000 else 32
    if run.choices.values["replays"]:  # the probe has fitted the head, and more steps cost the absent classes
        epochs = 1
    elif has_pseudo_labels:  # about 600 steps, or fewer where the texts are long
        epochs = np.clip(round(min(600 * batch / len(rows), SELF_TRAINING_TOKENS / rows.lengths.sum())), 1, 5)
    else:  # three epochs, or more for a small set. A random head needs more steps than one that starts trained
        steps, most = (200, 10) if head_is_fitted else (300, 20)
        epochs = np.clip(round(steps * batch / len(rows)), 3, most)
    rate = _FROZEN_ENCODER_RATE if run.arguments.freeze_encoder else fine_tuning_rate(config)
    metric = METRICS[config.problem_type][0]
    return tuning_settings(run, metric, learning_rate=rate, global_batch=batch, num_train_epochs=float(epochs))


def affordable_rows(run: Run, config: BertHFConfig, rows: TokenizedRows) -> int:
    """How many the frozen encoder reads in a ninth of the time that training will take, or else in seconds."""
    planned = settings(run, config, rows, run.choices.values["fit_head"])
    trained = len(rows) * planned["num_train_epochs"]
    if "max_steps" in planned:
        trained = planned["max_steps"] * planned.get("per_device_train_batch_size", planned["global_batch"])
    trained_in_seconds = _SECONDS_OF_FLOPS / flops_per_token(config) / rows.lengths.mean()
    return int(3 * max(trained / 9, trained_in_seconds))  # reading a row costs a third of training on it


def freezes_encoder(run: Run) -> bool:
    asked = run.arguments.freeze_encoder
    return run.choices.values["replays"] if asked is None else asked


def may_stay_frozen(run: Run, fits_head: bool) -> bool:
    """Whether it is left to the run to tune the encoder or not. A flag about training asks for training."""
    asks = run.training.keys() & _OF_TRAINING or run.callbacks or run.arguments.muon
    is_open = fits_head and not asks and run.arguments.freeze_encoder is None
    return run.choices.keep("may_stay_frozen", is_open)


def minutes_by_step(arguments: ClassifyArguments, epochs: float, rounds: Sequence[str]) -> dict[str, float | None]:
    """--max_minutes, shared out. Adapting gets its share by epochs, and a teacher half of what a student gets."""
    if not arguments.max_minutes:
        return defaultdict(lambda: None)
    adapting = arguments.max_minutes * (1 - epochs / (epochs + (arguments.adapt_epochs or 0)))
    shares = {step: 1 if step == "teacher" else 2 for step in (*rounds, "")}
    unit = (arguments.max_minutes - adapting) / sum(shares.values())
    return {"adapted": adapting, **{step: share * unit for step, share in shares.items()}}


def loses_much(lengths: np.ndarray, length: int) -> bool:
    """Whether cutting to `length` would take more than a fifth of the average text."""
    return bool((1 - length / lengths).clip(min=0).mean() > 0.2)


def are_few_labels(rows: int, classes: int) -> bool:
    """Whether a tenth of the rows is too few to score a model by, and would be missed in training."""
    return rows <= 200 or rows <= min(2000, 20 * classes)
