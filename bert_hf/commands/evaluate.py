"""`bert-hf evaluate`: a saved model's results on held-out data."""

from bert_hf.arguments import EvaluateArguments
from bert_hf.errors import InputError
from bert_hf.tasks.registry import open_predictor


def evaluate(arguments: EvaluateArguments) -> dict[str, float]:
    """The `test_*` metrics.

    >>> evaluate(EvaluateArguments(model_name_or_path="classifier", test_file=["test.csv"]))
    """
    if not arguments.test_file:
        raise InputError("Name the held-out data, with --test_file.")
    source = arguments.split_source(arguments.test_file, "test")
    source.origins()  # a missing file is reported before the model is loaded
    return open_predictor(arguments).evaluate(source, arguments)
