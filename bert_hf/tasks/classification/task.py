"""Classification as a task."""

import copy
import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch

from bert_hf.arguments import ClassifyArguments
from bert_hf.convert.loading import load_model
from bert_hf.convert.padded import OnnxModel, open_model
from bert_hf.data.classification import ClassifierTokenizer
from bert_hf.data.collators import PackingCollator
from bert_hf.data.coverage import Coverage
from bert_hf.data.labels import SINGLE_LABEL
from bert_hf.data.rows import TokenizedRows
from bert_hf.errors import InputError, describe
from bert_hf.files.hashes import weights_digest
from bert_hf.hub.card import CardText, classifier_text
from bert_hf.model import BertHFForSequenceClassification, BertHFModel
from bert_hf.tasks import defaults
from bert_hf.tasks.base import ADAPTED, NOTHING_HELD_OUT, Context, Plan, Task
from bert_hf.tasks.classification import summary
from bert_hf.tasks.classification.adaptation import plan_adaptation
from bert_hf.tasks.classification.data import LabelledData
from bert_hf.tasks.classification.head import fit_head_on_rows
from bert_hf.tasks.classification.predictor import REPORT_FILES, Classifier
from bert_hf.tasks.classification.start import ClassifierStart
from bert_hf.training.objectives import LabelLoss

if TYPE_CHECKING:  # scikit-learn and Trainer take seconds to import, which `predict` must not pay
    from bert_hf.tasks.classification.teaching import Lessons
    from bert_hf.training.trainer import PackedTrainer

logger = logging.getLogger(__name__)


class Classification(Task):
    """`for_a_student`: the run trains the teacher of a self-training one, and must keep its held-out rows unseen."""

    model_class = BertHFForSequenceClassification
    predictor_class = Classifier
    report_files = REPORT_FILES

    def __init__(self, for_a_student: bool = False) -> None:
        self.for_a_student = for_a_student

    def check(self, arguments: ClassifyArguments) -> None:
        if arguments.max_unlabelled_samples and not arguments.unlabelled_file:
            raise InputError("--max_unlabelled_samples needs --unlabelled_file.")

    def read(self, arguments: ClassifyArguments) -> dict[str, Any]:
        if not arguments.model_name_or_path:
            raise InputError("Name the encoder, such as --model_name_or_path google-bert/bert-base-uncased.")
        self.data = LabelledData(arguments)
        if not arguments.teacher:
            return self.data.fingerprints
        teacher = open_model(self.model_class, arguments.teacher)
        if isinstance(teacher, OnnxModel):
            raise InputError(f"The teacher {arguments.teacher} is an ONNX export. Give the model that it came from.")
        return self.data.fingerprints | {"teacher": weights_digest(teacher)}

    def plan(self, context: Context) -> list[Plan]:
        from bert_hf.tasks.classification.assessment import Assessment
        from bert_hf.tasks.classification.teaching import lessons_for

        arguments, data, keep, in_turn = context.arguments, self.data, context.choices.keep, context.processes.in_turn
        start = in_turn(lambda: ClassifierStart(context, data))
        self.context, self.model, self.tokenizer = context, start.model, start.tokenizer
        self.model.encoder.requires_grad_(not arguments.freeze_encoder)
        # A frozen encoder has not compared the texts of a pair, so a head has nothing to be fitted on.
        self.fits_head = keep("fit_head", start.has_new_head and len(self.model.config.text_columns) == 1)
        trial_model = self._trial_model(context) if keep("has a trial", self._wants_trial()) else None
        if trial_model:
            data.join_held_out_rows()
        tokenize = ClassifierTokenizer(start.tokenizer, self.model.config)
        self.rows = in_turn(lambda: {key: tokenize.split(split) for key, split in data.splits.items()})
        self.lessons: Lessons | None = in_turn(
            lambda: lessons_for(context, data, self.rows, start.tokenizer, self.model.config)
        )
        held_out = {key: rows for key, rows in self.rows.items() if key in ("eval", "test")}
        self.assessment = Assessment(context, data, held_out, self.lessons.teacher if self.lessons else None)
        self.data_report = data.report | Coverage.measure(start.tokenizer, data.sample).report()

        if trial_model:
            plans = [self._plan("trial", trial_model, "train"), self._plan("main", self.model, "all")]
        else:
            plans = [self._plan("main", self.model, "train")]
        main, minutes = plans[-1], None
        if main.minutes and arguments.adapt_epochs:  # shared out by epochs
            epochs = arguments.adapt_epochs + main.training["num_train_epochs"]
            minutes = main.minutes * arguments.adapt_epochs / epochs
            main.minutes -= minutes
        if self.lessons:
            plans[0].prepare = self.lessons.ask_teacher
            plans[0].needs = self._job_of_the_teacher(main) if self.lessons.is_self_training else None
        if arguments.adapt_epochs and not context.checkpoint:
            plans.insert(0, plan_adaptation(context, start, minutes))
        return plans

    def _job_of_the_teacher(self, main: Plan) -> tuple[Task, ClassifyArguments]:
        """The same command without the unlabelled texts. It takes a third of the minutes of `main`."""
        assert self.lessons is not None
        context, arguments = self.context, self.context.arguments
        minutes = main.minutes / 3 if main.minutes else None
        main.minutes = 2 * minutes if minutes else None
        training = context.training | {"report_to": "none"}
        training |= {"bf16": context.dtype == torch.bfloat16, "fp16": context.dtype == torch.float16}
        if "all" in self.rows:  # too few rows to choose an epoch by
            training |= {"eval_strategy": "no", "load_best_model_at_end": False}
        adapted = str(Path(arguments.output_dir, ADAPTED).expanduser())
        return Classification(for_a_student=True), replace(
            arguments,
            model_name_or_path=adapted if arguments.adapt_epochs else arguments.model_name_or_path,
            output_dir=self.lessons.teacher.name,
            overwrite=arguments.overwrite and not context.checkpoint,
            max_minutes=minutes,
            training=training,
            **dict.fromkeys(("unlabelled_file", "max_unlabelled_samples", "adapt_epochs", "recipe")),
        )

    def _wants_trial(self) -> bool:
        """With few labels, the held-out rows score a trial, and the model itself learns from all of them.

        Not where the user has said anything about validation, or has put a limit on the run.
        """
        arguments, data = self.context.arguments, self.data
        settled = ("validation_split_percentage", "max_train_samples", "max_eval_samples", "max_minutes")
        return (
            "eval" in data.splits
            and data.splits["eval"].examples is data.training.examples
            and defaults.has_few_labels(len(data.training.targets), len(data.labels.names))
            and all(getattr(arguments, name) is None for name in settled)
            and not any(word in name for name in self.context.training for word in ("eval", "best", "max_steps"))
            and not (self.has_callbacks or self.for_a_student or arguments.teacher)
        )

    def _trial_model(self, context: Context) -> BertHFForSequenceClassification:
        if not context.checkpoint:
            return copy.deepcopy(self.model)
        from_the_start = replace(context, checkpoint=None, adapted=context.checkpoint)  # with the run's own tokenizer
        model = context.processes.in_turn(lambda: ClassifierStart(from_the_start, self.data)).model
        model.encoder.requires_grad_(not context.arguments.freeze_encoder)
        return model

    def _plan(self, role: Literal["trial", "main"], model: BertHFForSequenceClassification, split: str) -> Plan:
        arguments, given, config = self.context.arguments, self.context.training, model.config
        if given.get("label_smoothing_factor") and config.problem_type != SINGLE_LABEL:
            raise InputError("--label_smoothing_factor applies only where each text has one class.")
        rows, collator = self.rows[split], PackingCollator(self.tokenizer)
        if self.lessons:
            rows, collator = self.lessons.rows(rows.numbers), self.lessons.collator(self.tokenizer)
        # A trial takes as many epochs as the model itself, so that its calibration holds for that too.
        final = self.rows.get("all", self.rows["train"])
        final = self.lessons.rows(final.numbers) if self.lessons else final
        batch = defaults.fine_tuning_batch(len(final))
        epochs = defaults.fine_tuning_epochs(len(final), batch, self.fits_head)
        if self.lessons and self.lessons.is_self_training:
            epochs = defaults.self_training_epochs(final.lengths, batch)
        rate = defaults.FROZEN_ENCODER_RATE if arguments.freeze_encoder else defaults.fine_tuning_rate(config)
        training = {
            **defaults.FINE_TUNING,
            "learning_rate": rate,
            "num_train_epochs": epochs,
            "metric_for_best_model": self.assessment.metric_names[0],
            "eval_strategy": "steps" if "eval_steps" in given else "epoch",
            **given,
        }
        if role == "trial":
            training |= {
                "eval_strategy": "no",
                "save_strategy": "no",
                "load_best_model_at_end": False,
                "report_to": "none",
            }
        smoothing = given.get("label_smoothing_factor", 0)
        objective = LabelLoss(self.data.weights, smoothing, as_margins=not arguments.class_weights)
        return Plan(
            role=role,
            model=model,
            collator=collator,
            objective=objective,
            train_rows=rows,
            eval_rows=self.rows.get("eval") if split == "train" else None,
            compute_metrics=self.assessment.compute_metrics,
            metric_names=self.assessment.metric_names,
            training=training,
            usual_batch=batch,
            muon=bool(arguments.muon),
            minutes=arguments.max_minutes,
            initialize=partial(self._initialize, model, self.rows[split], objective),
            conclude=self._conclude_trial if role == "trial" else self.assessment.conclude,
        )

    def _initialize(self, model: Any, rows: TokenizedRows, objective: LabelLoss, adapted: Path) -> None:
        if self.context.arguments.adapt_epochs:
            model.encoder.load_state_dict(load_model(BertHFModel, adapted).state_dict())
        if self.fits_head:
            fit_head_on_rows(model, rows, PackingCollator(self.tokenizer), objective, self.context)

    def _conclude_trial(self, trainer: "PackedTrainer", results: dict[str, float]) -> dict[str, float]:
        if self.lessons and self.assessment.eval_logits is not None:
            self.lessons.ask_student(trainer, self.assessment.calibration(self.assessment.eval_logits))
        return {name: value for name, value in results.items() if name.startswith("eval_")}

    def announce(self) -> None:
        config, data = self.model.config, self.data
        for merge in data.labels.merges:
            logger.info("%s", merge)
        reading = {"max_seq_length": config.max_seq_length, "truncation": config.truncation}
        reading |= {"max_windows": config.max_windows} if config.window else {}
        logger.info("Data  %s", describe(self.data_report | reading))
        if data.weights and not self.context.arguments.class_weights:
            rare = {name: weight for name, weight in zip(data.labels.names, data.weights, strict=True) if weight > 1}
            logger.info(
                "Rare classes are favoured by these factors, unless you pass --class_weights none:  %s", describe(rare)
            )
        if "eval" not in self.rows:
            logger.info(NOTHING_HELD_OUT)

    def write_reports(self, folder: Path) -> None:
        if self.assessment.scored:
            self.assessment.scored.explain(folder)

    def card_text(self) -> CardText:
        return classifier_text(self.model.config)

    def closing_lines(self, results: dict[str, float]) -> list[str]:
        return summary.closing_lines(results)

    def remarks(self, results: dict[str, float]) -> list[str]:
        return super().remarks(results) or summary.remarks(results)
