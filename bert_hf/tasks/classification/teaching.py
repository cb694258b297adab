"""Learning from another classifier's answers: a large one's (--teacher), or one trained first on the labels alone."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import torch
from transformers import PreTrainedTokenizerBase

from bert_hf.convert.configs import has_stock_class
from bert_hf.convert.loading import load_config, load_tokenizer
from bert_hf.convert.padded import open_model
from bert_hf.data.cache import cached_file, digest
from bert_hf.data.classification import ClassifierTokenizer, Split, sample_lengths
from bert_hf.data.collators import PackingCollator
from bert_hf.data.labels import REGRESSION, SINGLE_LABEL, Labels
from bert_hf.data.ragged import RaggedColumn, Samples, positions_in, starts_of
from bert_hf.data.randomness import draw, row_keys
from bert_hf.data.rows import Rows, TokenizedRows
from bert_hf.errors import InputError
from bert_hf.files.hashes import weights_digest
from bert_hf.files.reading import Examples
from bert_hf.inference.baseline import WordCountModel
from bert_hf.inference.calibration import Calibration
from bert_hf.inference.decisions import probabilities
from bert_hf.model import BertHFConfig, BertHFForSequenceClassification
from bert_hf.tasks import defaults
from bert_hf.tasks.base import Context
from bert_hf.tasks.classification import guesses
from bert_hf.tasks.classification.data import LabelledData
from bert_hf.tasks.classification.predictor import Classifier

if TYPE_CHECKING:
    from bert_hf.training.trainer import PackedTrainer

_OWN_TEACHER = "teacher"  # its folder, within the run's
_LABELLED_SHARE, _MOST_REPEATS = 0.25, 10  # the labelled rows are repeated up to this share of the unlabelled ones
_DROPPED_SHARE = 0.1


def lessons_for(
    context: Context,
    data: LabelledData,
    rows: dict[str, TokenizedRows],
    tokenizer: PreTrainedTokenizerBase,
    config: BertHFConfig,
) -> "Lessons | None":
    """None for a run that learns from its labels alone. `rows` has the labelled splits, tokenized."""
    arguments, tokenize = context.arguments, ClassifierTokenizer(tokenizer, config)
    if not arguments.teacher and not arguments.unlabelled_file:
        return None
    if arguments.teacher:
        _teachers_numbers(arguments.teacher, data.labels, len(config.text_columns or ()))

    def most(texts: Examples) -> int | None:
        if arguments.max_unlabelled_samples or arguments.teacher:
            return arguments.max_unlabelled_samples
        longest = config.longest_input or 0
        lengths = sample_lengths(texts.dataset, np.arange(len(texts.dataset)), tokenizer, longest).clip(max=longest)
        return int(min(defaults.SELF_TRAINING_ROWS, defaults.SELF_TRAINING_TOKENS / lengths.mean()))

    data.choose_unlabelled(most, context.data_seed, context.choices)
    teacher = Teacher(arguments.teacher or str(Path(arguments.output_dir, _OWN_TEACHER).expanduser()), context, data)
    unlabelled = tokenize.split(data.unlabelled) if data.unlabelled else None
    return Lessons(teacher, rows, unlabelled, len(tokenizer))


def _teachers_numbers(name: str, labels: Labels, columns: int) -> list[int]:
    """For each of the student's labels, the teacher's number for it."""
    config = load_config(name)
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
    """A classifier that is opened only once its answers are needed, since it may be trained until then."""

    def __init__(self, name: str, context: Context, data: LabelledData) -> None:
        self.name, self.context, self.data = name, context, data

    @property
    def threshold(self) -> float:
        return load_config(self.name).threshold

    def logits(self, split: Split) -> np.ndarray:
        """In the order of the student's labels. They are cached, so that a resume does not ask again."""
        order = _teachers_numbers(self.name, self.data.labels, len(split.examples.text_columns))
        context = self.context

        def write(path: Path) -> None:
            with path.open("wb") as file:
                np.save(file, classifier().read(split, classifier().model.classify_packed, context.dtype))

        def cached() -> np.ndarray:
            key = digest(self._identity, context.dtype, split.examples.fingerprint, split.rows.tobytes())
            return np.load(cached_file(f"{key}.npy", write))

        classifier = cache(self.open)
        return context.processes.on_main(cached)[:, order]

    @cached_property
    def _identity(self) -> str:
        model = open_model(BertHFForSequenceClassification, self.name)
        return digest(weights_digest(model), model.config.to_json_string())

    def open(self) -> Classifier:
        model = open_model(BertHFForSequenceClassification, self.name, device=str(self.context.processes.device))
        return Classifier(model, load_tokenizer(self.name))


class Lessons:
    """What a student trains on: each labelled row, and then each unlabelled one, with a probability for each class."""

    def __init__(
        self, teacher: Teacher, rows: dict[str, TokenizedRows], unlabelled: TokenizedRows | None, vocabulary: int
    ) -> None:
        self.teacher, self.data, self.is_self_training = teacher, teacher.data, not teacher.context.arguments.teacher
        self.rows_by_split, self.unlabelled, self.vocabulary = rows, unlabelled, vocabulary
        self.labelled = labelled = rows["train"]
        parts = [labelled] if unlabelled is None else [labelled, unlabelled]
        self.first_unlabelled = len(labelled.input_ids)
        targets, self.problem_type = self.data.training.targets, self.data.labels.problem_type
        self.targets = np.zeros((sum(len(part.input_ids) for part in parts), len(self.data.labels.names)), np.float32)
        if self.problem_type == SINGLE_LABEL:
            self.targets[np.arange(len(targets)), targets] = 1
        else:
            self.targets[: len(targets)] = targets.reshape(len(targets), -1)
        chunks = [chunk for part in parts for chunk in part.input_ids.column.chunks]
        self.everything = replace(labelled, input_ids=RaggedColumn(pa.chunked_array(chunks)), labels=self.targets)
        if labelled.first_lengths is not None:
            self.everything.first_lengths = np.concatenate([part.first_lengths for part in parts])

    def rows(self, labelled: np.ndarray) -> TokenizedRows:
        """Those labelled rows, and the unlabelled ones. Their targets are right once `ask_teacher` has run."""
        if self.unlabelled is None:
            return replace(self.everything, numbers=labelled)
        repeats = np.clip(round(_LABELLED_SHARE * len(self.unlabelled) / len(labelled)), 1, _MOST_REPEATS)
        return replace(self.everything, numbers=np.append(np.tile(labelled, repeats), self._unlabelled_numbers))

    @cached_property
    def _unlabelled_numbers(self) -> np.ndarray:
        assert self.unlabelled is not None
        return self.first_unlabelled + self.unlabelled.numbers

    def collator(self, tokenizer: PreTrainedTokenizerBase) -> PackingCollator:
        """The student of a larger model reads what that read. In a pair, a missing word may change the answer."""
        drops = self.is_self_training and self.labelled.first_lengths is None
        return DroppingCollator(tokenizer) if drops else PackingCollator(tokenizer)

    def ask_teacher(self) -> None:
        teacher, data = self.teacher, self.data
        if self.is_self_training:
            self._guess(teacher.open(), Calibration())
            return
        rows = data.training.rows  # a larger model's doubts about these are worth learning too
        self.targets[rows] = (self.targets[rows] + self._as_targets(teacher.logits(data.training))) / 2
        if data.unlabelled:
            self.targets[self._unlabelled_numbers] = self._as_targets(teacher.logits(data.unlabelled))

    def ask_student(self, trainer: "PackedTrainer", calibration: Calibration) -> None:
        """A second round of self-training learns from the student of the first."""
        self._guess(Classifier(trainer.model, trainer.processing_class), calibration)

    def _as_targets(self, logits: np.ndarray) -> np.ndarray:
        return logits if self.problem_type == REGRESSION else probabilities(logits, self.problem_type)

    def _guess(self, classifier: Classifier, calibration: Calibration) -> None:
        context, data = self.teacher.context, self.data
        model = classifier.model.to(context.processes.device)

        def read(split: Split) -> tuple[np.ndarray, np.ndarray]:
            features = classifier.read(split, model.pool_packed, context.dtype)
            with torch.no_grad():
                logits = model.classify_pooled(torch.from_numpy(features).to(model.device)).cpu().numpy()
            return self._as_targets(calibration.logits(logits)), features

        def guess() -> np.ndarray:
            assert data.unlabelled is not None
            chances, features = read(data.unlabelled)
            if self.problem_type != SINGLE_LABEL:
                return chances
            if "eval" in data.splits:  # models of counts err elsewhere, and held-out rows tell how far to trust each
                held_out = data.splits["eval"]
                on_held_out, on_unlabelled = zip((read(held_out)[0], chances), *self._counted_chances, strict=True)
                chances = np.tensordot(guesses.mixing_shares(on_held_out, held_out.labels), on_unlabelled, 1)
            if chances.shape[1] >= guesses.FEWEST_CLASSES_FOR_NEIGHBOURS:
                chances = guesses.with_neighbours(chances, features)
            return guesses.sharpened(chances)

        self.targets[self._unlabelled_numbers] = context.processes.on_main(guess)

    @cached_property
    def _counted_chances(self) -> list[list[np.ndarray]]:
        """Of TF-IDF and of the topics, each for the held-out rows and for the unlabelled ones."""
        data, held_out, classes = self.data, self.data.splits["eval"], len(self.data.labels.names)
        assert data.unlabelled is not None and self.unlabelled is not None
        tfidf = WordCountModel(self.problem_type, classes, data.weights).fit_split(data.training)
        scores = [tfidf.scores_of_split(split) for split in (held_out, data.unlabelled)]
        calibration = Calibration.fit(scores[0], held_out.labels)
        topics = guesses.TopicModel(replace(self.unlabelled, numbers=data.all_unlabelled_rows), self.vocabulary)
        return [
            [self._as_targets(calibration.logits(found)) for found in scores],
            topics.chances(
                self.labelled, data.weights or [1.0] * classes, [self.rows_by_split["eval"], self.unlabelled]
            ),
        ]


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
