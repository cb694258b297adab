"""Judging a classifier: its metrics during training, and then its calibration and its scores beside its rivals'."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from transformers import EvalPrediction

from bert_hf.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from bert_hf.data.rows import TokenizedRows
from bert_hf.inference import metrics
from bert_hf.inference.baseline import WordCountModel
from bert_hf.inference.calibration import Calibration, best_cut
from bert_hf.inference.reports import Scored
from bert_hf.tasks.base import Context
from bert_hf.tasks.classification.data import LabelledData
from bert_hf.tasks.classification.teaching import Teacher

if TYPE_CHECKING:
    from bert_hf.training.trainer import PackedTrainer

# By default, the first of each list chooses the best model.
METRICS = {
    SINGLE_LABEL: ["f1", "accuracy", "loss"],
    MULTI_LABEL: ["micro_f1", "f1", "accuracy", "loss"],
    REGRESSION: ["rmse", "mae", "pearson", "spearman", "loss"],
}


class Assessment:
    """`rows` has the tokenized held-out splits. Where `data` has the split "all", a trial supplies the validation."""

    def __init__(
        self, context: Context, data: LabelledData, rows: dict[str, TokenizedRows], teacher: Teacher | None
    ) -> None:
        self.context, self.data, self.rows, self.teacher = context, data, rows, teacher
        self.problem_type, self.metric_names = data.labels.problem_type, METRICS[data.labels.problem_type]
        self.calibrates = context.choices.keep("calibrate", True) and self.problem_type != REGRESSION
        self.scored: Scored | None = None  # what the reports are on: the test rows, if there are any
        self.eval_logits: np.ndarray | None = None  # of the latest evaluation

    def calibration(self, logits: np.ndarray) -> Calibration:
        if not self.calibrates:
            return Calibration()
        # A user who weights labels has said which answers they want more of.
        keeps_answers = self.context.arguments.class_weights not in (None, "none")
        return Calibration.fit(logits, self.data.splits["eval"].labels, keeps_answers)

    def compute_metrics(self, found: EvalPrediction) -> dict[str, float]:
        self.eval_logits = logits = found.predictions
        # With several labels a row, each epoch is judged at the threshold that it would be saved with.
        fitted = self.calibration(logits) if self.problem_type == MULTI_LABEL else Calibration()
        return self._score(fitted.logits(logits), "eval", fitted.threshold)

    def _score(self, logits: np.ndarray, key: str, threshold: float = 0.5) -> dict[str, float]:
        labels = self.data.splits[key].labels
        return metrics.score(logits, labels, self.problem_type, self.data.training.labels, threshold)

    def conclude(self, trainer: "PackedTrainer", results: dict[str, float]) -> dict[str, float]:
        """Calibrates the trainer's model, and adds its final scores and its rivals' to `results`."""
        model, splits, known = trainer.model, self.data.splits, self.data.training.labels
        if "eval" in splits:
            logits = self._validation_logits(trainer)
            calibration = self.calibration(logits)
            calibration.save_in(model)
            self.scored = Scored(model.config, splits["eval"], calibration.logits(logits))
            found = self.scored.metrics(known, "eval_")
            results |= {name: value for name, value in found.items() if name == "eval_calibration_error"}
        if "test" in splits:
            self.scored = Scored(model.config, splits["test"], self._logits(trainer, "test"))
            results |= self.scored.metrics(known, "test_")
        if self.scored:
            results |= self.context.processes.on_main(self._score_tfidf)
            results |= self._score_teacher(self.teacher) if self.teacher else {}
            results |= {"learned_nothing": True} if self.scored.is_no_better_than_guessing() else {}
        return results

    def _logits(self, trainer: "PackedTrainer", key: str) -> np.ndarray:
        return trainer.predict(replace(self.rows[key], labels=None)).predictions  # with labels, it would score them

    def _validation_logits(self, trainer: "PackedTrainer") -> np.ndarray:
        """A trial's, or those of the weights that the model ends with. They serve again if they are the latest."""
        evaluated_at = [entry["step"] for entry in trainer.state.log_history if "eval_loss" in entry]
        if self.eval_logits is not None and ("all" in self.data.splits or evaluated_at[-1] == trainer.final_step):
            return self.eval_logits
        return self._logits(trainer, "eval")

    def _rivals_scores(self, rival: str, logits: np.ndarray, key: str, threshold: float = 0.5) -> dict[str, float]:
        found = self._score(logits, key, threshold)
        return {f"{key}_{rival}_{name}": found[name] for name in self.metric_names if name in found}

    def _score_teacher(self, teacher: Teacher) -> dict[str, float]:
        results: dict[str, float] = {}
        for key in self.rows:
            results |= self._rivals_scores("teacher", teacher.logits(self.data.splits[key]), key, teacher.threshold)
        return results

    def _score_tfidf(self) -> dict[str, float]:
        """It learns from the rows that the model learned from, and gets its threshold from the same held-out ones."""
        splits = self.data.splits
        baseline = WordCountModel(self.problem_type, len(self.data.labels.names), self.data.weights)
        baseline.fit_split(splits["train"])
        results: dict[str, float] = {}
        cut = 0.0
        for key in self.rows:
            if key == "test" and "all" in splits:
                baseline.fit_split(splits["all"])
            scores = baseline.scores_of_split(splits[key])
            if key == "eval" and self.problem_type == MULTI_LABEL:
                cut = best_cut(scores, splits[key].labels)
            results |= self._rivals_scores("tfidf", scores - cut, key)
        return results | {"tfidf_train_samples": baseline.rows}
