"""`bert-hf classify`: from labelled texts to a classifier."""

import copy
import logging
from functools import partial
from pathlib import Path

from bert_hf.arguments import ClassifyArguments
from bert_hf.convert.loading import load_model
from bert_hf.data.collators import PackingCollator
from bert_hf.data.rows import TokenizedRows
from bert_hf.hub.card import classifier_text
from bert_hf.inference.scores import scored_split
from bert_hf.keywords import errors_naming
from bert_hf.model import BertHFForSequenceClassification, BertHFModel
from bert_hf.runs.fit import check_flags, fit
from bert_hf.runs.run import Results, Run, Trained
from bert_hf.tasks import memory
from bert_hf.tasks.classification import defaults, doubts, replay, scoring, teaching
from bert_hf.tasks.classification.calibration import Calibrator
from bert_hf.tasks.classification.data import LabelledData
from bert_hf.tasks.classification.finishing import Finisher
from bert_hf.tasks.classification.metrics import METRICS
from bert_hf.tasks.classification.predictor import REPORT_FILES
from bert_hf.tasks.classification.probe import Probe, choose_encoder, fit_probe
from bert_hf.tasks.classification.pseudo_labels import pseudo_label
from bert_hf.tasks.classification.reports import Scored
from bert_hf.tasks.classification.start import starting_classifiers
from bert_hf.tasks.classification.topic_model import ask_topics
from bert_hf.tasks.pretraining.adaptation import adapt
from bert_hf.training.evaluation import predict_logits
from bert_hf.training.objectives import LabelLoss

logger = logging.getLogger(__name__)


@errors_naming(keywords=False)
def classify(arguments: ClassifyArguments, callbacks: list | None = None) -> Results:
    """Trains, or resumes, and returns what `all_results.json` holds.

    >>> classify(ClassifyArguments(train_file=["reviews.csv"], output_dir="out"))
    """
    with Run(arguments, callbacks, scoring.summarize, [*REPORT_FILES, doubts.FILE, memory.FILE]) as run:
        data = run.processes.in_turn(lambda: LabelledData(run.arguments))
        if run.recognize(data.fingerprints | teaching.fingerprint(run.arguments.teacher)):
            _train(run, data)
        return run.conclude()


def _train(run: Run, data: LabelledData) -> None:
    arguments, in_turn = run.arguments, run.processes.in_turn

    # 1. The splits, and a classifier on each encoder that is in question. Among several, the probe chooses.
    candidates = in_turn(lambda: starting_classifiers(run, data))
    smoothing = run.training.get("label_smoothing_factor", 0)
    objective = LabelLoss(data.weights, smoothing, as_margins=not arguments.class_weights)
    start, compared = choose_encoder(run, data, candidates, objective)
    del candidates  # the others' weights would stay in memory
    model, tokenizer, config = start.model, start.tokenizer, start.model.config
    rows, collator = in_turn(lambda: data.tokenize(run, tokenizer, config)), PackingCollator(tokenizer)
    self_trains = "unlabelled" in rows and not arguments.teacher
    # A frozen encoder has not compared the texts of a pair, so there a head has nothing to be fitted on.
    fits_head = run.choices.keep("fit_head", start.has_new_head and len(config.text_columns) == 1)
    may_stay_frozen = defaults.may_stay_frozen(run, fits_head)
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
        texts = data.training.examples, data.training.rows, tokenizer, config
        adapted = run.model_step("adapted", lambda: adapt(run, *texts, minutes["adapted"]))
        model.encoder.load_state_dict(load_model(BertHFModel, adapted).state_dict())
        compared = None

    # 4. The probe: linear models on the frozen encoder, the words and the class names. Tuning starts from its head.
    probed = run.timed(lambda: run.step("probe", lambda: compared or fit_probe(run, data, [start], objective)))
    probe = Probe(data.training, **probed)
    checked = run.step("doubts", lambda: doubts.check_other_rows(run, data, start, probe))
    finisher = Finisher(run, data, rows, tokenizer, probe, objective, calibrator)
    if fits_head or data.replays:
        probe.head.set_in(model)
    if data.replays:
        logger.info("The data lacks some of the model's classes. The head keeps its earlier answers for those.")
        objective = replay.ReplayLoss(objective, probe.replayed_features, probe.replayed_labels)

    def tune(tuned: BertHFForSequenceClassification, on: TokenizedRows, step: str = "") -> Trained:
        """Only the run's own model is validated. An earlier one has no rows but the probe's to be calibrated by."""
        has_soft_labels = on is not rows["train"]
        if may_stay_frozen and not has_soft_labels and data.are_too_few_to_tune():
            return Trained(tuned, tokenizer)
        if fits_head and not defaults.freezes_encoder(run):
            probe.head_to_tune().set_in(tuned)
        chosen = defaults.settings(run, config, on, fits_head, self_trains and has_soft_labels)
        chosen |= {"max_minutes": minutes[step]} | ({"report_to": "none"} if step else {})
        noisy = teaching.noisy_collator(tokenizer, on) if self_trains and has_soft_labels else collator
        watched = {"step": step} if step else scoring.validation(data, rows, calibrator)
        return Trained.by(fit(run, tuned, on, noisy, objective, chosen, **watched))

    def teach(step: str, on: TokenizedRows) -> Trained:
        logger.info("Training the %s, whose answers are the pseudo-labels of the next model", step)
        trained = tune(copy.deepcopy(model), on, step)
        finisher.by_the_probe(trained.model, on)
        return trained

    # 5. Soft labels, from a --teacher; or by self-training, from models that are trained here first.
    training_rows, teacher = rows["train"], arguments.teacher
    if teacher:
        soft_labels = run.step("soft_labels", lambda: teaching.ask_teacher(run, teacher, data))
        training_rows = teaching.with_soft_labels(data, rows, **soft_labels)
    topics = run.step("topics", lambda: ask_topics(data, rows, probe, len(tokenizer))) if self_trains else {}
    for step in rounds:
        folder = run.model_step(step, partial(teach, step, training_rows))
        pseudo_labels = run.step(f"{step}_labels", partial(pseudo_label, run, folder, rows["unlabelled"], topics))
        training_rows, teacher = teaching.with_soft_labels(data, rows, **pseudo_labels), str(run.path / "teacher")

    # 6. The model itself.
    frozen = copy.deepcopy(model) if may_stay_frozen and "eval" in rows else None
    trained = tune(model, training_rows)

    # 7. Its word path and calibration. Where labels are few it has learned all, and the probe is scored in its place.
    scored, stays_frozen = dict[str, Scored](), trained.state is None
    if len(probe.labels):
        scored["eval" if data.has_few_labels else "probe"] = probe.scored(config, calibrator)
    if "eval" in rows:
        scored["eval"], lost = finisher.by_held_out_rows(model, training_rows, frozen if trained.state else None)
        stays_frozen |= lost
    else:
        finisher.by_the_probe(model, training_rows)
    if test := data.splits.get("test"):
        logits = predict_logits(run.runner(model), rows["test"], tokenizer)
        scored["test"] = Scored(config, test, logits, config.threshold)

    # 8. The scores beside those of the baselines and the teacher, the reports, and the saved model with its memory.
    scores = run.processes.on_main(lambda: scoring.all_scores(run, data, scored, probe, teacher))
    scores |= {"stayed_frozen": True} if stays_frozen else {}

    def write_reports(folder: Path) -> None:
        earlier = data.memory if data.replays else {}
        remembered = replay.to_remember(run.runner(model, shared=False), rows["train"], tokenizer, earlier)
        memory.write(folder, seen=data.seen, **remembered)
        doubts.write_doubts(folder, config, probe, **checked)
        if split := scored_split(scores):
            scored[split].explain(folder)

    run.finish(trained, trained.figures | scores, data.report, classifier_text(config), write_reports)
