"""`bert-hf classify`: from labelled texts to a classifier."""

from bert_hf.arguments import ClassifyArguments
from bert_hf.runs.job import run_job
from bert_hf.tasks.classification.task import Classification


def classify(arguments: ClassifyArguments, callbacks: list | None = None) -> dict[str, float]:
    """Returns what `all_results.json` holds.

    >>> classify(ClassifyArguments(model_name_or_path="encoder", train_file=["reviews.csv"], output_dir="out"))
    """
    return run_job(Classification(), arguments, callbacks)
