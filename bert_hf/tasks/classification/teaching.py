"""Learning from soft labels: a probability for each class, from a --teacher or from self-training."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from transformers import PreTrainedTokenizerBase

from bert_hf.convert.configs import has_stock_class
from bert_hf.convert.loading import load_config, load_tokenizer
from bert_hf.convert.padded import OnnxModel, open_model
from bert_hf.data.collators import PackingCollator
from bert_hf.data.ragged import RaggedColumn, Samples, positions_in, starts_of
from bert_hf.data.randomness import draw, row_keys
from bert_hf.data.rows import Rows, TokenizedRows
from bert_hf.devices import HAS_AVX2
from bert_hf.errors import InputError
from bert_hf.files.own_files import weights_digest
from bert_hf.model import BertHFForSequenceClassification
from bert_hf.runs.run import Run
from bert_hf.tasks.classification.data import LabelledData
from bert_hf.tasks.classification.decisions import as_targets
from bert_hf.tasks.classification.labels import REGRESSION, SINGLE_LABEL, Labels
from bert_hf.tasks.classification.predictor import Classifier
from bert_hf.tasks.classification.rows import Split
from bert_hf.training.evaluation import predict_logits

_LABELLED_SHARE, _MOST_REPEATS = 0.25, 10  # the labelled rows are repeated up to this share of the unlabelled ones
_DROPPED_SHARE = 0.1


def fingerprint(teacher: str | None) -> dict[str, str]:
    """What a resume must not change."""
    if not teacher:
        return {}
    model = open_model(BertHFForSequenceClassification, teacher)
    if isinstance(model, OnnxModel):
        raise InputError(f"The teacher {teacher} is an ONNX export. Give the model that it came from.")
    return {"teacher": weights_digest(model)}


def teachers_numbers(name: str, data: LabelledData) -> list[int]:
    """For each of the student's labels, the teacher's number for it. Refuses a teacher for other data."""
    config, labels, columns = load_config(name), data.labels, len(data.training.examples.text_columns)
    theirs = [labels.key(label) for label in config.label_names]
    if config.problem_type not in (None, labels.problem_type):
        raise InputError(f"The teacher {name} is for {config.problem_type}, and the data for {labels.problem_type}.")
    if config.text_columns and len(config.text_columns) != columns:
        raise InputError(f"The teacher {name} reads {len(config.text_columns)} text(s) a row; the data has {columns}.")
    if labels.problem_type == REGRESSION:
        return [0]
    in_numbers = Labels(labels.problem_type, config.label_names).are_numbered_in(labels.names)
    theirs = list(map(str, range(len(theirs)))) if has_stock_class(config) and in_numbers else theirs
    if sorted(theirs) != sorted(map(labels.key, labels.names)):
        raise InputError(
            f"The teacher {name} has the labels {config.label_names[:20]}, and the data has {labels.names[:20]}. "
            "Write the data's labels as the teacher does."
        )
    return [theirs.index(labels.key(label)) for label in labels.names]


class Teacher:
    """A trained classifier with a tokenizer of its own, on one process."""

    def __init__(self, run: Run, name: str, data: LabelledData, in_int8: bool = False) -> None:
        self.classifier = Classifier(open_model(BertHFForSequenceClassification, name), load_tokenizer(name))
        self.order, self.threshold = teachers_numbers(name, data), self.classifier.model.config.threshold
        if in_int8:
            self.classifier.use_int8()
        self.runner = self.classifier.runner if in_int8 else run.runner(self.classifier.model, shared=False)

    def logits(self, split: Split) -> np.ndarray:
        """In the order of the student's labels."""
        logits = predict_logits(self.runner, self.classifier.to_rows.split(split), self.classifier.tokenizer)
        return logits[:, self.order]


def ask_teacher(run: Run, name: str, data: LabelledData) -> dict[str, np.ndarray]:
    """For `with_soft_labels`. A larger model's doubts about the labelled rows are worth learning too."""
    # There int8 is about twice as fast, with nearly the same answers.
    in_int8 = run.processes.device.type == "cpu" and HAS_AVX2
    teacher, splits = Teacher(run, name, data, in_int8), data.splits.keys() & {"train", "unlabelled"}
    return {split: as_targets(teacher.logits(data.splits[split]), data.labels.problem_type) for split in splits}


def with_soft_labels(
    data: LabelledData,
    rows: dict[str, TokenizedRows],
    train: np.ndarray | None = None,
    unlabelled: np.ndarray | None = None,
) -> TokenizedRows:
    """What a student trains on: the labelled rows, and then any unlabelled ones.

    Args:
        train: A teacher's targets for the labelled rows, which count as much as their labels.
        unlabelled: The targets of the unlabelled rows.
    """
    labelled, labels = rows["train"], data.training.targets
    parts = [labelled] if unlabelled is None else [labelled, rows["unlabelled"]]
    targets = np.zeros((sum(len(part.input_ids) for part in parts), len(data.labels.names)), np.float32)
    if data.labels.problem_type == SINGLE_LABEL:
        targets[np.arange(len(labels)), labels] = 1
    else:
        targets[: len(labels)] = labels.reshape(len(labels), -1)
    numbers = labelled.numbers
    if train is not None:
        targets[numbers] = (targets[numbers] + train) / 2
    if unlabelled is not None:
        others = len(labels) + parts[1].numbers
        targets[others] = unlabelled
        repeats = np.clip(round(_LABELLED_SHARE * len(others) / len(numbers)), 1, _MOST_REPEATS)
        numbers = np.append(np.tile(numbers, repeats), others)
    ids = RaggedColumn(pa.chunked_array([chunk for part in parts for chunk in part.input_ids.column.chunks]))
    of_pairs = [part.first_lengths for part in parts if part.first_lengths is not None]
    first_lengths = np.concatenate(of_pairs) if of_pairs else None
    return replace(labelled, input_ids=ids, numbers=numbers, first_lengths=first_lengths, labels=targets)


def noisy_collator(tokenizer: PreTrainedTokenizerBase, rows: TokenizedRows) -> PackingCollator:
    """For self-training. In a pair, a missing word may change the answer."""
    return DroppingCollator(tokenizer) if rows.first_lengths is None else PackingCollator(tokenizer)


@dataclass
class DroppingCollator(PackingCollator):
    """Drops some tokens of each text, so that a student must find more signs of a class than its teacher used."""

    def draw(self, rows: Rows, indices: np.ndarray, seed: int, epoch: int) -> Samples:
        samples = rows.take(indices)
        lengths, positions = samples.lengths, positions_in(samples.lengths)
        draws = draw(row_keys(seed, epoch, rows.numbers[indices]).repeat(lengths), positions)
        kept = (draws >= _DROPPED_SHARE * 2**64) | (positions == 0) | (positions == (lengths - 1).repeat(lengths))
        lengths = np.add.reduceat(kept, starts_of(lengths), dtype=np.int64)
        return replace(samples, input_ids=samples.input_ids[kept], lengths=lengths)

    def for_evaluation(self) -> PackingCollator:
        return PackingCollator(self.tokenizer)
