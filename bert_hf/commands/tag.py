"""`bert-hf tag`: from tagged words to a tagger."""

import logging
from pathlib import Path

from bert_hf.arguments import TagArguments
from bert_hf.data.collators import PackingCollator
from bert_hf.data.coverage import Coverage
from bert_hf.hub.card import Summary, tagger_text
from bert_hf.inference.scores import prefixed, score_table, scored_split, without_intervals
from bert_hf.keywords import errors_naming
from bert_hf.runs.fit import check_flags, fit
from bert_hf.runs.run import NOTHING_HELD_OUT, Results, Run, Trained
from bert_hf.tasks import memory
from bert_hf.tasks.fine_tuning import lines_on_seen_rows, mark_if_chosen, rows_scored
from bert_hf.tasks.tagging.baseline import crf_answers
from bert_hf.tasks.tagging.probe import choose_encoder
from bert_hf.tasks.tagging.sentences import REPORT_FILES, Sentences
from bert_hf.tasks.tagging.start import TaggedData, starting_taggers, tagging_settings, take_up
from bert_hf.tasks.tagging.tags import Tags
from bert_hf.tasks.tagging.word_path import add_words, fit_words, weigh
from bert_hf.tasks.tagging.words import WordTokenizer
from bert_hf.training.evaluation import predict_logits
from bert_hf.training.objectives import TagLoss
from bert_hf.wording import of_the_data

logger = logging.getLogger(__name__)


@errors_naming(keywords=False)
def tag(arguments: TagArguments, callbacks: list | None = None) -> Results:
    """Trains, or resumes, and returns what `all_results.json` holds.

    >>> tag(TagArguments(train_file=["train.conll"], output_dir="tagger"))
    """
    with Run(arguments, callbacks, _summarize, [*REPORT_FILES, memory.FILE]) as run:
        data = run.processes.in_turn(lambda: TaggedData(run.arguments))
        if run.recognize(data.fingerprints):
            _train(run, data)
        return run.conclude()


def _train(run: Run, data: TaggedData) -> None:
    # 1. The splits, and a tagger on each encoder that is in question. Among several, the probe chooses.
    run.processes.in_turn(lambda: data.split(run))
    start = choose_encoder(run, data, run.processes.in_turn(lambda: starting_taggers(run, data)))
    take_up(run, start)
    model, tokenizer = start.model, start.tokenizer
    tags, length = Tags(model.config.label_names, model.config.strict_bio), model.config.max_seq_length
    splits, tokenize = data.sentences(tags), WordTokenizer(tokenizer, length)
    rows = {split: sentences.tokenize(tokenize, split == "train") for split, sentences in splits.items()}
    report = data.report | Coverage.measure(tokenizer, data.sample).report()

    # 2. Every mistake has been found by now, so the run takes its folder.
    metric_names = ["f1", "precision", "recall", "accuracy", "loss"] if tags.mark_entities else ["accuracy", "loss"]
    settings = tagging_settings(run, model.config, len(rows["train"]), metric_names[0])
    check_flags(run, model, rows["train"], settings, metric_names)
    run.claim()
    first_words = zip(splits["train"].words[0][:12], splits["train"].true[0], strict=False)
    logger.info("%s", of_the_data(report))
    logger.info("It has %d tags, and starts:  %s", len(tags.names), " ".join(map("/".join, first_words)))
    watched = "selection" if "selection" in splits else "eval"
    if watched not in splits:
        logger.info(NOTHING_HELD_OUT)

    # 3. The training.
    trainer = fit(
        run,
        model,
        rows["train"],
        PackingCollator(tokenizer),
        TagLoss(run.training.get("label_smoothing_factor", 0)),
        settings,
        validation=rows.get(watched),
        compute_metrics=lambda found: without_intervals(
            splits[watched].score(splits[watched].answers(found.predictions))
        ),
    )

    scored: dict[str, Sentences] = {split: splits[split] for split in ("eval", "test") if split in splits}
    of_the_encoder = {split: predict_logits(run.runner(model), rows[split], tokenizer) for split in scored}

    # 4. The word path. The held-out rows give its weight, so each is answered by the weights of the other folds.
    logits = {}
    if model.spelling and run.arguments.word_path is not False:
        words = run.processes.on_main(lambda: fit_words(model, splits["train"]))
        mix = run.processes.on_main(lambda: weigh(model, words, scored.get("eval"), of_the_encoder.get("eval")))
        add_words(model, words, mix)
        logits = {"eval": mix.logits} if mix.logits is not None else {}

    # 5. The scores, beside those of the encoder alone and of a CRF.
    scores, answers = trainer.training_figures | mark_if_chosen(run) | {"baseline": "crf"}, {}
    of_a_crf = run.processes.on_main(lambda: crf_answers(splits["train"], list(scored.values())))
    for (split, sentences), baseline in zip(scored.items(), of_a_crf, strict=True):
        own = of_the_encoder[split]
        if split not in logits:
            logits[split] = sentences.tokenized.final_logits(model, own)
        answers[split] = sentences.answers(logits[split])
        scores |= prefixed(split, sentences.loss(own) | sentences.score(answers[split]))
        scores |= prefixed(f"{split}_baseline", sentences.score(baseline))
        if model.words:
            scores |= prefixed(f"{split}_encoder", sentences.score(sentences.answers(own)))

    def write_reports(folder: Path) -> None:
        memory.write(folder, seen=data.seen)
        if split := scored_split(report):
            splits[split].explain(answers[split], folder)

    run.finish(Trained.by(trainer), scores, report, tagger_text(model.config), write_reports)


def _summarize(results: Results) -> Summary:
    if (split := scored_split(results)) is None:
        return Summary(lines_on_seen_rows(results))
    baseline = "a CRF on spelling" if "baseline" in results else "each word's commonest tag"  # in an earlier release
    models = {split: "this model", f"{split}_encoder": "without its word path", f"{split}_baseline": baseline}
    lines = score_table(results, rows_scored(results, split), models) + lines_on_seen_rows(results)
    metric = "f1" if f"{split}_f1" in results else "accuracy"
    remark = (
        f"This model does worse than {baseline}. Try more epochs, more data, or an encoder that "
        "knows this language or field."
    )
    return Summary(lines, [remark] if results[f"{split}_{metric}"] < results[f"{split}_baseline_{metric}"] else [])
