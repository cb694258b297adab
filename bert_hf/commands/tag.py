"""`bert-hf tag`: from words with tags to a tagger."""

from bert_hf.arguments import TagArguments
from bert_hf.runs.job import run_job
from bert_hf.tasks.tagging.task import Tagging


def tag(arguments: TagArguments, callbacks: list | None = None) -> dict[str, float]:
    """Returns what `all_results.json` holds.

    >>> tag(TagArguments(model_name_or_path="encoder", train_file=["train.conll"], output_dir="out"))
    """
    return run_job(Tagging(), arguments, callbacks)
