"""Stores what a user of the imported bert-hf would have on disk: two models, their answers, and two killed runs.

Run it once for each format version, with the release that writes that format first on the path:

    PYTHONPATH=RELEASE python tests/stored/store.py tests/stored/format_N
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SMALL = "--use_cpu --bf16 false"
ENCODER = "--config_overrides hidden_size=64,num_hidden_layers=2"
ON_ENCODER = "--model_name_or_path encoder"
MODELS = {
    "encoder": f"pretrain --train_file film_talk.txt {ENCODER} --num_train_epochs 30 {SMALL}",
    "classifier": f"classify {ON_ENCODER} --train_file reviews.csv --num_train_epochs 8 {SMALL}",
}
# Their data has repeated documents and a rare class, which is where one release's hold-out differs from another's.
KILLED = {
    "killed_pretrain": f"pretrain --train_file film_talk.txt repeats.txt {ENCODER} --max_steps 60 {SMALL} --overwrite",
    "killed_classify": f"classify {ON_ENCODER} --train_file reviews.csv rare.csv --max_steps 60 {SMALL}",
}
TEXTS = {
    "encoder": ["The film was [MASK].", "Did you [MASK] the ending?", "Perché [MASK] 映画 İyi"],
    "classifier": [
        "A wonderful, moving film.",
        " The plot was dull. ",
        "Perché [SEP] 映画 İyi",
        "so good " * 200 + "awful",
    ],
}


def start(words, **options):
    return subprocess.Popen([sys.executable, "-m", "bert_hf", *words], **options)


def output(words):
    process = start(words, stdout=subprocess.PIPE)
    printed = process.communicate()[0]
    assert process.returncode == 0
    return json.loads(printed)


def store():
    import bert_hf

    for name in ("film_talk.txt", "reviews.csv"):
        shutil.copy(Path(bert_hf.__file__).parent / "sample" / name, name)
    Path("repeats.txt").write_text("\n\n".join(Path("film_talk.txt").read_text().split("\n\n")[:40]) + "\n")
    Path("rare.csv").write_text(
        Path("reviews.csv").read_text().splitlines()[0]
        + "\nHalf of it works.,mixed\nSome of it works.,mixed\nA part of it works.,mixed\n"
    )
    expected = {}
    for name, command in MODELS.items():
        results = output([*command.split(), "--output_dir", name])
        answers = output(["predict", "--model_name_or_path", name, "--text", *TEXTS[name]])
        expected[name] = {"command": command, "results": results, "answers": answers}
    for name, command in KILLED.items():
        command += " --save_steps 30"
        with tempfile.TemporaryDirectory() as uninterrupted:
            expected[name] = {"command": command, "results": output([*command.split(), "--output_dir", uninterrupted])}
        process = start([*command.split(), "--output_dir", name])
        while not Path(name, "checkpoint-30").exists():
            time.sleep(0.001)
        process.kill()
        process.wait()
    for lock in Path().glob("*/.lock"):
        lock.unlink()
    Path("expected.json").write_text(json.dumps(expected, indent=2, ensure_ascii=False) + "\n", "utf-8")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(exist_ok=True)
    os.chdir(sys.argv[1])
    store()
