"""After tuning: the word path joins the model with its weight, and the scores are calibrated. All is folded in."""

from dataclasses import dataclass, replace

import numpy as np
from transformers import PreTrainedTokenizerBase

from bert_hf.data.rows import TokenizedRows
from bert_hf.data.splits import FOLDS
from bert_hf.model import BertHFForSequenceClassification
from bert_hf.runs.run import Run
from bert_hf.tasks.classification.calibration import Calibration, Calibrator
from bert_hf.tasks.classification.data import LabelledData
from bert_hf.tasks.classification.decisions import in_heads_units, in_users_units
from bert_hf.tasks.classification.labels import REGRESSION
from bert_hf.tasks.classification.mixing import mix
from bert_hf.tasks.classification.probe import WORD_UNIT, Probe
from bert_hf.tasks.classification.reports import Scored
from bert_hf.tasks.classification.words import fit_words, word_logits
from bert_hf.tasks.word_weights import WordWeights
from bert_hf.training.evaluation import predict_logits
from bert_hf.training.objectives import LabelLoss

Classifier = BertHFForSequenceClassification


@dataclass
class Finisher:
    run: Run
    data: LabelledData
    rows: dict[str, TokenizedRows]
    tokenizer: PreTrainedTokenizerBase
    probe: Probe
    objective: LabelLoss
    calibrator: Calibrator

    def by_the_probe(self, model: Classifier, trained_on: TokenizedRows) -> None:
        """For a model that has learned from every labelled row. The probe's folds give its weights."""
        probe, is_calibrated = self.probe, self.calibrator.is_on and len(self.probe.labels) > 0
        if is_calibrated or probe.weights[1]:
            matching = probe.matching(self._outputs(model, replace(self.rows["train"], numbers=probe.sample)))
            words = self._words(model, trained_on) if probe.weights[1] else WordWeights.none(model.config)
            self._join(model, matching, words, probe.weights[1])
        if is_calibrated:
            self.calibrator.fit(probe.logits, probe.labels).save_in(model)

    def by_held_out_rows(
        self, model: Classifier, trained_on: TokenizedRows, frozen: Classifier | None
    ) -> tuple[Scored, bool]:
        """Returns the answers for those rows, and whether the `frozen` model did better and took the other's place."""
        held_out, rows, config = self.data.splits["eval"], self.rows["eval"], model.config
        outputs = [self._outputs(rival, rows) for rival in (model, frozen) if rival is not None]
        logits, stays_frozen = in_users_units(outputs[0], config), False
        if (frozen is not None or self.data.uses_words) and not self.data.replays:
            words = self._words(model, trained_on)
            parts = [np.stack([found, WORD_UNIT * word_logits(words, rows, config)], -1) for found in outputs]
            # The words were worth more beside the frozen encoder than they are likely to be now.
            prior, folds = np.array([1, self.probe.weights[1] / 2]), np.arange(len(rows)) % FOLDS
            mixed = mix(parts, held_out.labels, folds, prior, self.objective, model)
            logits, stays_frozen = mixed.logits, mixed.chosen > 0
            if frozen is not None and stays_frozen:
                model.load_state_dict(frozen.state_dict())
            self._join(model, Calibration(float(mixed.weights[0])), words, mixed.weights[1])
            # The calibration must suit the weights that are saved, and the scores those of the other folds.
            saved = self.calibrator.fit(in_users_units(parts[mixed.chosen] @ mixed.weights, config), held_out.labels)
        else:
            saved = self.calibrator.fit(logits, held_out.labels)
        saved.save_in(model)
        calibration, logits = self.calibrator.cross_fit(logits, held_out.labels)
        return Scored(config, held_out, logits, calibration.threshold), stays_frozen

    def _join(self, model: Classifier, of_the_head: Calibration, words: WordWeights, weight: float) -> None:
        """With --calibrate false, the part that weighs more keeps its own size, and the other is sized to suit."""
        if not self.calibrator.is_on and model.config.problem_type != REGRESSION:
            larger = max(of_the_head.scale, float(weight))
            of_the_head, weight = Calibration(of_the_head.scale / larger), weight / larger
        shift = 0 if self.calibrator.keeps_answers else of_the_head.shift
        Calibration(of_the_head.scale, shift, model.config.threshold).save_in(model)
        words.add_to(model, WORD_UNIT * float(weight))

    def _outputs(self, model: Classifier, rows: TokenizedRows) -> np.ndarray:
        return in_heads_units(predict_logits(self.run.runner(model), rows, self.tokenizer), model.config)

    def _words(self, model: Classifier, trained_on: TokenizedRows) -> WordWeights:
        if not self.data.uses_words:
            return WordWeights.none(model.config)
        return self.run.processes.on_main(
            lambda: fit_words(trained_on, self.tokenizer, model.config, self.data.weights)
        )
