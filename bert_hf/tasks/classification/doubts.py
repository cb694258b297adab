"""Labels that may be wrong: those that the probe, which has not seen them, finds least likely."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from bert_hf.data.splits import subset
from bert_hf.files.writing import write_table
from bert_hf.model import BertHFConfig
from bert_hf.model.losses import label_losses
from bert_hf.runs.run import Run
from bert_hf.tasks.classification.calibration import Calibrator
from bert_hf.tasks.classification.data import LabelledData
from bert_hf.tasks.classification.decisions import in_users_units
from bert_hf.tasks.classification.defaults import affordable_rows
from bert_hf.tasks.classification.labels import REGRESSION
from bert_hf.tasks.classification.probe import WORD_UNIT, Probe
from bert_hf.tasks.classification.reports import Scored
from bert_hf.tasks.classification.start import Candidate
from bert_hf.tasks.classification.words import fit_words, word_logits
from bert_hf.tasks.word_weights import WordWeights
from bert_hf.training.evaluation import predict_features

FILE = "doubtful_labels.csv"
_FEWEST_ROWS = 20
_MOST_TOKENS = 500_000  # of rows beyond the probe's own, which cost a pass through the encoder
_SHARE_OF_VALUES = 0.05


def check_other_rows(run: Run, data: LabelledData, start: Candidate, probe: Probe) -> dict[str, np.ndarray]:
    """The probe's `logits` for `rows` of the training file that it was not fitted on. The encoder is still frozen."""
    config, rows = start.model.config, start.training
    unprobed = np.setdiff1d(np.arange(len(rows.input_ids)), probe.rows)
    most = min(affordable_rows(run, config, rows), len(rows), int(_MOST_TOKENS / rows.lengths.mean()))
    most = 0 if run.arguments.max_minutes else most
    others = replace(rows, numbers=subset(unprobed, most, run.data_seed))
    if not len(others):
        return {"rows": others.numbers, "logits": probe.logits[:0]}
    outputs = probe.head(predict_features(run.runner(start.model, shared=False), others, start.tokenizer))
    outputs += probe.weights[0] * word_logits(WordWeights.of(start.model), others, config)
    if probe.weights[1]:
        words = fit_words(replace(rows, numbers=probe.rows), start.tokenizer, config, data.weights)
        outputs += WORD_UNIT * probe.weights[1] * word_logits(words, others, config)
    return {"rows": others.numbers, "logits": in_users_units(outputs, config)}


def write_doubts(folder: Path, config: BertHFConfig, probe: Probe, rows: np.ndarray, logits: np.ndarray) -> None:
    """`rows` and `logits` are what `check_other_rows` returned."""
    split = replace(probe.split, rows=np.append(probe.split.rows, rows))
    if len(split.rows) < _FEWEST_ROWS:
        return
    logits = np.concatenate([probe.logits, logits]).astype(np.float32)
    calibration = Calibrator(config.problem_type != REGRESSION).fit(logits, split.labels)
    scored = Scored(config, split, calibration.logits(logits), calibration.threshold)
    losses = label_losses(config, torch.from_numpy(scored.logits), torch.from_numpy(split.labels)).numpy()
    order = np.argsort(-losses, kind="stable")
    order = order[(scored.decisions != split.labels).reshape(len(order), -1).any(1)[order]]
    if config.problem_type == REGRESSION:  # where every answer is a little off
        order = order[: round(_SHARE_OF_VALUES * len(losses))]
    table = {"likelier_label" if name == "prediction" else name: cells for name, cells in scored.rows(order).items()}
    write_table(folder / FILE, [table])
