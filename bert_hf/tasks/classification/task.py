"""Classification as a task."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from transformers import EvalPrediction

from bert_hf.arguments import ClassifyArguments
from bert_hf.convert.loading import load_model
from bert_hf.data.classification import ClassifierTokenizer
from bert_hf.data.collators import PackingCollator
from bert_hf.data.coverage import Coverage
from bert_hf.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from bert_hf.errors import InputError, describe
from bert_hf.hub.card import CardText
from bert_hf.model import BertHFForSequenceClassification, BertHFModel
from bert_hf.tasks import defaults
from bert_hf.tasks.base import Context, Plan, Task
from bert_hf.tasks.classification.adaptation import plan_adaptation
from bert_hf.tasks.classification.data import LabelledData
from bert_hf.tasks.classification.predictor import REPORT_FILES, Classifier
from bert_hf.tasks.classification.start import ClassifierStart
from bert_hf.training.objectives import LabelLoss

if TYPE_CHECKING:  # the libraries behind the reports take a second to import, which `predict` must not pay
    from bert_hf.inference.reports import Scored
    from bert_hf.training.trainer import PackedTrainer

logger = logging.getLogger(__name__)

# By default, the first of each list chooses the best model.
_METRICS = {
    SINGLE_LABEL: ["f1", "accuracy", "loss"],
    MULTI_LABEL: ["micro_f1", "f1", "accuracy", "loss"],
    REGRESSION: ["rmse", "mae", "pearson", "spearman", "loss"],
}


class Classification(Task):
    model_class = BertHFForSequenceClassification
    predictor_class = Classifier
    report_files = REPORT_FILES

    _scored: "Scored | None" = None
    _eval_logits: np.ndarray | None = None  # of the latest evaluation

    def read(self, arguments: ClassifyArguments) -> dict[str, Any]:
        if not arguments.model_name_or_path:
            raise InputError("Name the encoder, such as --model_name_or_path google-bert/bert-base-uncased.")
        self.data = LabelledData(arguments)
        return self.data.fingerprints

    def plan(self, context: Context) -> tuple[Plan | None, Plan]:
        arguments, data, in_turn = context.arguments, self.data, context.processes.in_turn
        start = in_turn(lambda: ClassifierStart(context, data))
        self.model, self.arguments = start.model, arguments
        self.model.encoder.requires_grad_(not arguments.freeze_encoder)
        tokenize = ClassifierTokenizer(start.tokenizer, self.model.config)
        self.rows = in_turn(lambda: {key: tokenize.split(split) for key, split in data.splits.items()})
        self.data_report = data.report | Coverage.measure(start.tokenizer, data.sample).report()
        self.class_weights = context.choices.keep("weights of the classes", data.class_weights(arguments.class_weights))

        batch = defaults.fine_tuning_batch(len(self.rows["train"]))
        training = self._usual_training(context, batch) | context.training
        minutes, adaptation = arguments.max_minutes, None
        if arguments.adapt_epochs:
            adapting_minutes = None
            if minutes:  # shared out by epochs
                adapting_minutes = (
                    minutes * arguments.adapt_epochs / (arguments.adapt_epochs + training["num_train_epochs"])
                )
                minutes -= adapting_minutes
            if not context.checkpoint:
                adaptation = plan_adaptation(context, start, adapting_minutes)
        return adaptation, Plan(
            model=self.model,
            collator=PackingCollator(start.tokenizer),
            objective=LabelLoss(self.class_weights, training.get("label_smoothing_factor", 0)),
            train_rows=self.rows["train"],
            eval_rows=self.rows.get("eval"),
            compute_metrics=self._compute_metrics,
            metric_names=_METRICS[data.labels.problem_type],
            training=training,
            usual_batch=batch,
            muon=bool(arguments.muon),
            minutes=minutes,
            initialize=self._take_adapted_encoder if arguments.adapt_epochs else None,
        )

    def _usual_training(self, context: Context, batch: int) -> dict[str, Any]:
        config, frozen = self.model.config, context.arguments.freeze_encoder
        if context.training.get("label_smoothing_factor") and config.problem_type != SINGLE_LABEL:
            raise InputError("--label_smoothing_factor applies only where each text has one class.")
        return {
            **defaults.FINE_TUNING,
            "learning_rate": defaults.FROZEN_ENCODER_RATE if frozen else defaults.fine_tuning_rate(config),
            "num_train_epochs": defaults.fine_tuning_epochs(len(self.rows["train"]), batch),
            "metric_for_best_model": _METRICS[config.problem_type][0],
            "eval_strategy": "steps" if "eval_steps" in context.training else "epoch",
        }

    def _take_adapted_encoder(self, folder: Path) -> None:
        self.model.encoder.load_state_dict(load_model(BertHFModel, folder).state_dict())

    def _compute_metrics(self, found: EvalPrediction) -> dict[str, float]:
        from bert_hf.inference import metrics

        self._eval_logits = found.predictions
        return metrics.score(
            found.predictions, found.label_ids, self.data.labels.problem_type, self.data.training.labels
        )

    def announce(self) -> None:
        for merge in self.data.labels.merges:
            logger.info("%s", merge)
        logger.info("Data  %s", describe(self.data_report | {"max_seq_length": self.model.config.max_seq_length}))
        if self.class_weights and not self.arguments.class_weights:
            weights = zip(self.data.labels.names, self.class_weights, strict=True)
            rare = {name: weight for name, weight in weights if weight > 1}
            logger.info("Rare classes weigh more, unless you pass --class_weights none:  %s", describe(rare))

    def conclude(self, trainer: "PackedTrainer", results: dict[str, float]) -> dict[str, float]:
        """The reports are on the test data if there is any, and else on validation."""
        from bert_hf.inference.reports import Scored

        key = next((key for key in ("test", "eval") if key in self.rows), None)
        if key is None:
            return {}
        evaluated_at = [entry["step"] for entry in trainer.state.log_history if "eval_loss" in entry]
        logits = self._eval_logits
        if key == "test" or logits is None or evaluated_at[-1] != trainer.final_step:
            logits = trainer.predict(self.rows[key]).predictions
        self._scored = Scored(self.model, self.data.splits[key], logits)
        found = self._scored.metrics(self.data.training.labels, "test_") if key == "test" else {}
        return found | ({"learned_nothing": True} if self._scored.is_no_better_than_guessing() else {})

    def write_reports(self, folder: Path) -> None:
        if self._scored:
            self._scored.explain(folder)

    def card_text(self) -> CardText:
        config = self.model.config
        example = '"A text to classify."'
        if len(config.text_columns) == 2:
            example = '{"text": "The first text.", "text_pair": "The second text."}'
        labels = [] if config.problem_type == REGRESSION else self.data.labels.names
        return CardText("Text classifier", "text-classification", example, labels)
