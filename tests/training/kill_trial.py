"""Kills runs at random moments, and checks that each ends at the uninterrupted run's weights.

The long form: python -m tests.training.kill_trial 30
"""

import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

from tests.support import ROOT, TINY, classify_tiny, pretrain_tiny

_OPTIONS = {"save_steps": 2, "max_steps": 16, "gradient_accumulation_steps": 2}


def _run(job, folder, encoder):
    if job == "pretrain":
        dropout = {"config_overrides": f"{TINY},hidden_dropout_prob=0.1", "objective": "mlm+nsp"}
        pretrain_tiny(ROOT / "bert_hf/sample/film_talk.txt", folder, **dropout, **_OPTIONS)
    else:
        classify_tiny(encoder, ROOT / "bert_hf/sample/reviews.csv", folder, adapt_epochs=0.3, eval_steps=5, **_OPTIONS)


def trial(root, kills, seed):
    """Each kill hits a fresh run, of either job in turn. Processes start with the imports done, so kills hit work."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bert_hf.commands.pretrain", "bert_hf.commands.classify"])

    def run(job, folder, kill_after=None):
        process = context.Process(target=_run, args=(job, folder, root / "pretrain"))
        process.start()
        started = time.monotonic()
        process.join(kill_after)
        process.kill()
        process.join()
        assert process.exitcode == 0 or kill_after and process.exitcode == -9
        return time.monotonic() - started if process.exitcode == 0 else None

    rng, jobs = random.Random(seed), ["pretrain", "classify"]
    seconds = {job: run(job, root / job) for job in jobs}
    done = in_saves = 0
    while done < kills:
        job, folder = jobs[done % 2], Path(tempfile.mkdtemp(dir=root))
        if took := run(job, folder, rng.uniform(0.02, 1) * seconds[job]):  # it ended first: that was no kill
            seconds[job] = took
            continue
        done += 1
        in_saves += any(folder.rglob(".partial*"))
        run(job, folder)
        assert (folder / "model.safetensors").read_bytes() == (root / job / "model.safetensors").read_bytes(), folder
    return {"kills": done, "during a save": in_saves}


if __name__ == "__main__":
    print(trial(Path(tempfile.mkdtemp()), int(sys.argv[1]), seed=1), "and every run ended at the same weights")
