"""A whole training job, for any task: from the flags to a saved model and its results."""

import json
import logging
import shutil
from dataclasses import replace
from pathlib import Path

from bert_hf.arguments import RunArguments
from bert_hf.errors import closing_logger
from bert_hf.hub.card import write_card
from bert_hf.inference.plots import plot_losses
from bert_hf.keywords import errors_naming
from bert_hf.recipes import with_recipe
from bert_hf.runs.folder import RESULTS
from bert_hf.runs.run import Run
from bert_hf.runs.stage import Stage
from bert_hf.tasks.base import ADAPTED, Plan, Task

logger = logging.getLogger(__name__)


@errors_naming(keywords=False)
def run_job(task: Task, arguments: RunArguments, callbacks: list | None = None) -> dict[str, float]:
    """Trains, or resumes, and returns what `all_results.json` holds. `callbacks` go to the main stage's trainer."""
    run, results = _run(task, arguments, callbacks)
    if run.processes.is_main:
        for line in task.closing_lines(results):
            closing_logger.info("%s", line)
        for remark in task.remarks(results):
            closing_logger.warning("%s", remark)
    return results


def _run(task: Task, arguments: RunArguments, callbacks: list | None = None) -> tuple[Run, dict[str, float]]:
    task.check(arguments)
    task.has_callbacks = bool(callbacks)
    # The default recipe comes in only after a resumed run has been recognised, since a new release may change it.
    has_own_recipe = arguments.recipe not in (None, task.default_recipe)
    arguments = with_recipe(arguments if has_own_recipe else replace(arguments, recipe=None))
    with Run(arguments, task.report_files) as run:
        if run.recognize(run.processes.in_turn(lambda: task.read(arguments))):
            run.settle(arguments if has_own_recipe else with_recipe(replace(arguments, recipe=task.default_recipe)))
            _train(run, task, callbacks)
        return run, run.conclude()


def _train(run: Run, task: Task, callbacks: list | None) -> None:
    *earlier, stage = (Stage(run, plan) for plan in task.plan(run.context))
    run.claim()
    task.announce()
    results: dict[str, float] = {}
    while earlier:  # each is let go when it is over, with its model
        results |= _train_earlier_stage(run, earlier.pop(0))
    _prepare(stage.plan)
    trainer, found = stage.train(run.start.checkpoint, callbacks)
    results = found | {name: value for name, value in results.items() if name not in found}

    def write(folder: Path) -> None:
        trainer.write_model(folder)
        trainer.state.save_to_json(str(folder / "trainer_state.json"))
        (folder / RESULTS).write_text(json.dumps(results | task.data_report, indent=2))
        plot_losses(trainer.state.log_history, folder / "loss.png")
        task.write_reports(folder)
        write_card(
            folder,
            task.card_text(),
            base_model=run.arguments.model_name_or_path,
            recipe=run.arguments.recipe,
            dataset_name=run.arguments.dataset_name,
            data=task.data_report,
            settings=stage.summary,
            metrics=results,
            remarks=task.remarks(results),
        )

    run.processes.on_main(lambda: run.folder.finish(write))
    logger.info("Saved the model in %s", run.path)


def _prepare(plan: Plan) -> None:
    if plan.needs:
        logger.info("First, a run in %s", plan.needs[1].output_dir)
        _run(*plan.needs)
    if plan.prepare:
        plan.prepare()


def _train_earlier_stage(run: Run, stage: Stage) -> dict[str, float]:
    _prepare(stage.plan)
    if stage.plan.role == "trial":
        logger.info("A trial, which is scored on held-out rows. The model itself then learns from all rows.")
        try:
            return stage.train(None)[1]
        finally:
            shutil.rmtree(stage.args.output_dir, ignore_errors=True)
    if run.start.adapted != run.path / ADAPTED:  # unless an earlier start has finished it
        logger.info("Adapting the encoder to the training texts")
        trainer, _ = stage.train(run.start.adapted)
        run.processes.on_main(lambda: run.folder.finish_adapting(trainer.write_model))
    return {}
