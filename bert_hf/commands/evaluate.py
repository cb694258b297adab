"""`bert-hf evaluate`: a saved model's results on held-out data."""

from bert_hf.arguments import EvaluateArguments
from bert_hf.errors import InputError, closing_logger
from bert_hf.inference.scores import score_table, shown
from bert_hf.tasks.registry import open_predictor
from bert_hf.wording import of_the_data


def evaluate(arguments: EvaluateArguments) -> dict[str, float]:
    """The `test_*` metrics.

    >>> evaluate(EvaluateArguments(model_name_or_path="classifier", test_file=["test.csv"]))
    """
    if not arguments.test_file:
        raise InputError("Name the held-out data, with --test_file.")
    source = arguments.split_source(arguments.test_file, "test")
    source.origins()  # a missing file is reported before the model is loaded
    predictor = open_predictor(arguments)
    predictor.runner.shows_progress = True
    results = predictor.evaluate(source, arguments)
    for line in summarize(results):
        closing_logger.info("%s", line)
    return results


def summarize(results: dict[str, float]) -> list[str]:
    rows = f"On {results['test_samples']:,} rows"
    if "test_mlm_loss" in results:
        right, loss = shown(results, "test_mlm_accuracy"), results["test_mlm_loss"]
        return [f"{rows}, {right} of the masked tokens are right, and the loss is {loss:.2f}."]
    lines = score_table(results, rows, {"test": "this model", "test_baseline": "one answer for all"})
    return list(filter(None, [*lines, of_the_data(results | {"test_samples": 0})]))
