"""`bert-hf pretrain`: from raw text to a tokenizer and a pretrained encoder."""

from bert_hf.arguments import PretrainArguments
from bert_hf.runs.job import run_job
from bert_hf.tasks.pretraining.task import Pretraining


def pretrain(arguments: PretrainArguments, callbacks: list | None = None) -> dict[str, float]:
    """Returns what `all_results.json` holds.

    >>> pretrain(PretrainArguments(train_file=["corpus.txt"], output_dir="out", training={"num_train_epochs": 2}))
    """
    return run_job(Pretraining(), arguments, callbacks)
