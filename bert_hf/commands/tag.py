"""`bert-hf tag`: from tagged words to a tagger."""

import logging
from pathlib import Path

from bert_hf.arguments import TagArguments
from bert_hf.data.collators import PackingCollator
from bert_hf.data.coverage import Coverage
from bert_hf.errors import InputError, describe
from bert_hf.hub.card import Summary, tagger_text
from bert_hf.inference.scores import prefixed, score_table, scored_split, without_intervals
from bert_hf.keywords import errors_naming
from bert_hf.runs.fit import check_flags, fit
from bert_hf.runs.run import NOTHING_HELD_OUT, Results, Run, Trained
from bert_hf.tasks import memory
from bert_hf.tasks.fine_tuning import lines_on_seen_rows, mark_if_chosen, rows_scored
from bert_hf.tasks.tagging.sentences import REPORT_FILES
from bert_hf.tasks.tagging.start import TaggedData, starting_tagger, tagging_settings
from bert_hf.tasks.tagging.tags import Tags
from bert_hf.tasks.tagging.words import WordTokenizer
from bert_hf.training.evaluation import predict_logits
from bert_hf.training.objectives import TagLoss

logger = logging.getLogger(__name__)


@errors_naming(keywords=False)
def tag(arguments: TagArguments, callbacks: list | None = None) -> Results:
    """Trains, or resumes, and returns what `all_results.json` holds.

    >>> tag(TagArguments(model_name_or_path="encoder", train_file=["train.conll"], output_dir="tagger"))
    """
    with Run(arguments, callbacks, _summarize, [*REPORT_FILES, memory.FILE]) as run:
        if not run.arguments.model_name_or_path:
            raise InputError("Name the encoder, such as --model_name_or_path google-bert/bert-base-cased.")
        data = run.processes.in_turn(lambda: TaggedData(run.arguments))
        if run.recognize(data.fingerprints):
            _train(run, data)
        return run.conclude()


def _train(run: Run, data: TaggedData) -> None:
    # 1. The splits, the model to start from, and each split's windows of tokens.
    run.processes.in_turn(lambda: data.split(run))
    model, tokenizer = run.processes.in_turn(lambda: starting_tagger(run, data))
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
    logger.info("Data  %s", describe(report | {"tags": len(tags.names), "max_seq_length": length}))
    logger.info("It starts  %s", " ".join(map("/".join, first_words)))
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

    # 4. The scores, beside those of remembering each word's tag.
    scores, answers = trainer.training_figures | mark_if_chosen(run), {}
    for split in sorted(splits.keys() & {"eval", "test"}):
        sentences, logits = splits[split], predict_logits(run.runner(model), rows[split], tokenizer)
        answers[split] = sentences.answers(logits)
        scores |= prefixed(split, sentences.loss(logits) | sentences.score(answers[split]))
        scores |= prefixed(f"{split}_baseline", sentences.score(sentences.remembered_from(splits["train"])))

    def write_reports(folder: Path) -> None:
        memory.write(folder, seen=data.seen)
        if split := scored_split(report):
            splits[split].explain(answers[split], folder)

    run.finish(Trained.by(trainer), scores, report, tagger_text(model.config), write_reports)


def _summarize(results: Results) -> Summary:
    if (split := scored_split(results)) is None:
        return Summary(lines_on_seen_rows(results))
    models = {split: "this model", f"{split}_baseline": "each word's commonest tag"}
    metrics = {"precision": "precision", "recall": "recall", "f1": "F1", "accuracy": "accuracy"}
    lines = score_table(results, rows_scored(results, split), models, metrics) + lines_on_seen_rows(results)
    metric = "f1" if f"{split}_f1" in results else "accuracy"
    remark = (
        "This model does no better than remembering each word's commonest tag. Try more epochs, more data, or an "
        "encoder that knows this language or field."
    )
    return Summary(lines, [remark] if results[f"{split}_{metric}"] <= results[f"{split}_baseline_{metric}"] else [])
