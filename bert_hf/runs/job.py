"""A whole training job, for any task: from the flags to a saved model and its results."""

import json
import logging
from dataclasses import replace
from pathlib import Path

from bert_hf.arguments import RunArguments
from bert_hf.hub.card import write_card
from bert_hf.inference.plots import plot_losses
from bert_hf.keywords import errors_naming
from bert_hf.recipes import with_recipe
from bert_hf.runs.folder import ADAPTED, RESULTS
from bert_hf.runs.run import Run
from bert_hf.runs.stage import Stage
from bert_hf.tasks.base import Task

logger = logging.getLogger(__name__)


@errors_naming(keywords=False)
def run_job(task: Task, arguments: RunArguments, callbacks: list | None = None) -> dict[str, float]:
    """Trains, or resumes, and returns what `all_results.json` holds. `callbacks` go to the main stage's trainer."""
    task.check(arguments)
    # The default recipe comes in only after a resumed run has been recognised, since a new release may change it.
    has_own_recipe = arguments.recipe not in (None, task.default_recipe)
    arguments = with_recipe(arguments if has_own_recipe else replace(arguments, recipe=None))
    with Run(arguments, task.report_files) as run:
        if run.recognize(run.processes.in_turn(lambda: task.read(arguments))):
            run.settle(arguments if has_own_recipe else with_recipe(replace(arguments, recipe=task.default_recipe)))
            _train(run, task, callbacks)
        return run.conclude()


def _train(run: Run, task: Task, callbacks: list | None) -> None:
    preparing_plan, plan = task.plan(run.context)
    preparing = preparing_plan and Stage(run, preparing_plan, prepares=True)
    stage = Stage(run, plan)
    run.claim()
    task.announce()
    if preparing and run.start.adapted != run.path / ADAPTED:  # unless an earlier start has finished that stage
        _prepare(run, preparing)
    del preparing, preparing_plan  # frees that model
    trainer, results = stage.train(run.start.checkpoint, callbacks)
    results |= task.conclude(trainer, results)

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
        )

    run.processes.on_main(lambda: run.folder.finish(write))
    logger.info("Saved the model in %s", run.path)


def _prepare(run: Run, stage: Stage) -> None:
    logger.info("Adapting the encoder to the training texts")
    trainer, _ = stage.train(run.start.adapted)
    run.processes.on_main(lambda: run.folder.finish_adapting(trainer.write_model))
