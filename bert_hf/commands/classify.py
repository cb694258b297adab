"""`bert-hf classify`: from labelled texts to a classifier."""

import copy
import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

from bert_hf.arguments import ClassifyArguments
from bert_hf.convert.loading import load_model
from bert_hf.data.collators import PackingCollator
from bert_hf.data.rows import TokenizedRows
from bert_hf.errors import InputError
from bert_hf.hub.card import classifier_text
from bert_hf.inference.scores import scored_split
from bert_hf.keywords import errors_naming
from bert_hf.model import BertHFForSequenceClassification, BertHFModel
from bert_hf.runs.fit import check_flags, fit
from bert_hf.runs.run import Results, Run
from bert_hf.tasks import memory
from bert_hf.tasks.classification import defaults, replay, scoring, teaching
from bert_hf.tasks.classification.calibration import Calibrator
from bert_hf.tasks.classification.data import LabelledData
from bert_hf.tasks.classification.metrics import METRICS
from bert_hf.tasks.classification.predictor import REPORT_FILES
from bert_hf.tasks.classification.probe import Probe, fit_probe
from bert_hf.tasks.classification.pseudo_labels import count_models, pseudo_label
from bert_hf.tasks.classification.reports import Scored
from bert_hf.tasks.classification.start import starting_classifier
from bert_hf.tasks.pretraining.adaptation import adapt
from bert_hf.training.evaluation import predict_logits
from bert_hf.training.objectives import LabelLoss
from bert_hf.training.trainer import PackedTrainer

logger = logging.getLogger(__name__)


@errors_naming(keywords=False)
def classify(arguments: ClassifyArguments, callbacks: list | None = None) -> Results:
    """Trains, or resumes, and returns what `all_results.json` holds.

    >>> classify(ClassifyArguments(model_name_or_path="encoder", train_file=["reviews.csv"], output_dir="out"))
    """
    if arguments.max_unlabelled_samples and not arguments.unlabelled_file:
        raise InputError("--max_unlabelled_samples needs --unlabelled_file.")
    with Run(arguments, callbacks, scoring.summarize, [*REPORT_FILES, memory.FILE]) as run:
        if not run.arguments.model_name_or_path:
            raise InputError("Name the encoder, such as --model_name_or_path google-bert/bert-base-uncased.")
        data = run.processes.in_turn(lambda: LabelledData(run.arguments))
        if run.recognize(data.fingerprints | teaching.fingerprint(run.arguments.teacher)):
            _train(run, data)
        return run.conclude()


def _train(run: Run, data: LabelledData) -> None:
    arguments, in_turn = run.arguments, run.processes.in_turn
    self_trains = bool(arguments.unlabelled_file) and not arguments.teacher

    # 1. The splits, the model to start from, and each split's tokens.
    model, tokenizer, has_new_head = in_turn(lambda: starting_classifier(run, data))
    config, collator = model.config, PackingCollator(tokenizer)
    rows = in_turn(lambda: data.tokenize(run, tokenizer, config))
    # A frozen encoder has not compared the texts of a pair, so there a head has nothing to be fitted on.
    fits_head = run.choices.keep("fit_head", has_new_head and len(config.text_columns) == 1)
    smoothing = run.training.get("label_smoothing_factor", 0)
    objective = LabelLoss(data.weights, smoothing, as_margins=not arguments.class_weights)
    # Rows of a few classes cannot calibrate the others.
    calibrator = Calibrator.of(run.choices.keep("calibrate", not data.replays), config, arguments.class_weights)

    # 2. Every mistake has been found by now, so the run takes its folder.
    settings = defaults.settings(run, config, rows["train"], fits_head)
    check_flags(run, model, rows["train"], settings, METRICS[config.problem_type])
    if arguments.teacher:
        teaching.teachers_numbers(arguments.teacher, data)
    run.claim()
    data.announce(config)
    rounds = [] if not self_trains else ["teacher", "student"] if data.has_few_labels else ["teacher"]
    minutes = defaults.minutes_by_step(arguments, settings["num_train_epochs"], rounds)

    # 3. With --adapt_epochs, more MLM on the training texts.
    if arguments.adapt_epochs:
        texts = data.training.examples, data.training.rows, tokenizer, config.max_seq_length
        adapted = run.model_step("adapted", lambda: adapt(run, *texts, minutes["adapted"]))
        model.encoder.load_state_dict(load_model(BertHFModel, adapted).state_dict())

    # 4. The probe: a linear model on the frozen encoder, cross-validated. It is the head that tuning starts from.
    probe = None
    if fits_head or self_trains or data.has_few_labels or data.replays:
        make_probe = partial(fit_probe, run, model, tokenizer, data, rows["train"], objective, has_new_head)
        probe = Probe(data.training, **run.timed(lambda: run.step("probe", make_probe)))
        if fits_head or data.replays:
            probe.set_head(model)
        if data.replays:
            logger.info("The data lacks some of the model's classes. The head keeps its earlier answers for those.")
            objective = replay.ReplayLoss(objective, probe.replayed_features, probe.replayed_labels)

    def tune(tuned: BertHFForSequenceClassification, on: TokenizedRows, step: str = "") -> PackedTrainer:
        """Only the run's own model is validated. An earlier one has no rows but the probe's to be calibrated by."""
        has_pseudo_labels = self_trains and on is not rows["train"]
        chosen = defaults.settings(run, config, on, fits_head, has_pseudo_labels) | {"max_minutes": minutes[step]}
        noisy = teaching.noisy_collator(tokenizer, on) if has_pseudo_labels else collator
        if not step:
            watched = scoring.validation(data, rows, calibrator)
            return fit(run, tuned, on, noisy, objective, chosen, **watched)
        logger.info("Training the %s, whose answers are the pseudo-labels of the next model", step)
        trainer = fit(run, tuned, on, noisy, objective, chosen | {"report_to": "none"}, step=step)
        calibrate_by_the_probe(tuned)
        return trainer

    def calibrate_by_the_probe(tuned: BertHFForSequenceClassification) -> None:
        assert probe is not None
        known = replace(rows["train"], numbers=probe.sample)
        probe.calibration_for(predict_logits(run.runner(tuned), known, tokenizer), calibrator).save_in(tuned)

    # 5. Soft labels, from a --teacher; or by self-training, from models that are trained here first.
    training_rows, teacher = rows["train"], arguments.teacher
    if teacher:
        soft_labels = run.step("soft_labels", lambda: teaching.ask_teacher(run, teacher, data))
        training_rows = teaching.with_soft_labels(data, rows, **soft_labels)
    if self_trains:
        assert probe is not None
        counted = run.step("count_models", lambda: count_models(data, rows, probe, len(tokenizer)))
        for step in rounds:
            folder = run.model_step(step, lambda: tune(copy.deepcopy(model), training_rows, step))  # noqa: B023
            pseudo_labels = run.step(f"{step}_labels", partial(pseudo_label, run, folder, rows["unlabelled"], counted))
            training_rows = teaching.with_soft_labels(data, rows, **pseudo_labels)
        teacher = str(run.path / "teacher")

    # 6. The model itself.
    trainer = tune(model, training_rows)

    # 7. Its calibration. Where labels are few it has learned from all of them, and the probe is scored in its place.
    scored: dict[str, Scored] = {}
    if probe and len(probe.labels):
        scored["eval" if data.has_few_labels else "probe"] = probe.scored(config, calibrator)
    if data.has_few_labels:
        calibrate_by_the_probe(model)
    elif held_out := data.splits.get("eval"):
        logits = predict_logits(run.runner(model), rows["eval"], tokenizer)
        calibration, cross_fitted = calibrator.cross_fit(logits, held_out.labels)
        calibration.save_in(model)
        scored["eval"] = Scored(config, held_out, cross_fitted, calibration.threshold)
    if test := data.splits.get("test"):
        logits = predict_logits(run.runner(model), rows["test"], tokenizer)
        scored["test"] = Scored(config, test, logits, config.threshold)

    # 8. The scores beside those of TF-IDF and the teacher, the reports, and the saved model with its memory.
    scores = run.processes.on_main(lambda: scoring.all_scores(run, data, scored, probe, teacher))

    def write_reports(folder: Path) -> None:
        earlier = data.memory if data.replays else {}
        remembered = replay.to_remember(run.runner(model, shared=False), rows["train"], tokenizer, earlier)
        memory.write(folder, seen=data.seen, **remembered)
        if split := scored_split(scores):
            scored[split].explain(folder)

    run.finish(trainer, trainer.training_figures | scores, data.report, classifier_text(config), write_reports)
