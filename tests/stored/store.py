"""Stores what a user of the imported bert-hf would have on disk: models, their answers, and runs that were killed.

Run it once for each format version, with the release that writes that format first on the path:

    PYTHONPATH=RELEASE python tests/stored/store.py tests/stored/format_N
"""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SMALL = "--use_cpu --bf16 false"
ENCODER = "--config_overrides hidden_size=32,num_hidden_layers=2,num_attention_heads=2 --vocab_size 500"
ON_ENCODER = f"--model_name_or_path encoder {SMALL}"
MODELS = {
    "encoder": f"pretrain --train_file film_talk.txt {ENCODER} --num_train_epochs 30 {SMALL}",
    "classifier": f"classify {ON_ENCODER} --train_file reviews.csv --truncation windows --max_seq_length 16",
    "multi_label": f"classify {ON_ENCODER} --train_file aspects.jsonl",
    "tagger": f"tag {ON_ENCODER} --train_file words.conll",
}
# Their data has repeated documents and a rare class, which is where one release's hold-out differs from another's.
SELF_TRAINING = f"classify {ON_ENCODER} --train_file few.csv --unlabelled_file repeats.txt"
KILLED = {
    "killed_pretrain": f"pretrain --train_file film_talk.txt repeats.txt {ENCODER} --max_steps 60 {SMALL} --overwrite",
    "killed_classify": f"classify {ON_ENCODER} --train_file reviews.csv rare.csv --max_steps 60",
    "killed_few_labels": f"classify {ON_ENCODER} --train_file few.csv",
    "killed_adapting": f"classify {ON_ENCODER} --train_file reviews.csv --adapt_epochs 8",
    "killed_teacher": SELF_TRAINING,
    "killed_student": SELF_TRAINING,
    "killed_tag": f"tag {ON_ENCODER} --train_file words.conll --max_steps 60",
}
KILLED_WITHIN = {"killed_adapting": "adapted", "killed_teacher": "teacher"}  # a folder of the run's
REVIEWS = ["A wonderful, moving film.", " The plot was dull. ", "Perché [SEP] 映画 İyi", "so good " * 200 + "awful"]
TEXTS = {
    "encoder": ["The film was [MASK].", "Did you [MASK] the ending?", "Perché [MASK] 映画 İyi"],
    "classifier": REVIEWS,
    "multi_label": [*REVIEWS, "The acting was great, and so was the music."],
    "tagger": ["The plot was dull, and the acting was great.", "Perché 映画 İyi", "I liked the music a lot. " * 40],
}
ASPECTS = {"story": ("plot", "story", "script", "ending"), "craft": ("acting", "cast", "music", "film")}


def start(words, **options):
    return subprocess.Popen([sys.executable, "-m", "bert_hf", *words], **options)


def output(words):
    process = start(words, stdout=subprocess.PIPE)
    printed = process.communicate()[0]
    assert process.returncode == 0
    return json.loads(printed)


def write_data():
    import bert_hf

    for name in ("film_talk.txt", "reviews.csv"):
        shutil.copy(Path(bert_hf.__file__).parent / "sample" / name, name)
    Path("repeats.txt").write_text("\n\n".join(Path("film_talk.txt").read_text().split("\n\n")[:40]) + "\n")
    header, *lines = Path("reviews.csv").read_text().splitlines()
    Path("rare.csv").write_text(
        f"{header}\nHalf of it works.,mixed\nSome of it works.,mixed\nA part of it works.,mixed\n"
    )
    Path("few.csv").write_text("\n".join([header, *lines[:120]]) + "\n")

    kinds = {word: kind for kind, words in ASPECTS.items() for word in words}
    with Path("aspects.jsonl").open("w") as aspects, Path("words.conll").open("w") as conll:
        for text, sentiment in csv.reader(lines):
            words = re.findall(r"\w+|\S", text)
            labels = sorted({sentiment, *(kinds[word] for word in words if word in kinds)})
            print(json.dumps({"text": text, "labels": labels}), file=aspects)
            print(
                *(f"{word} B-{kinds[word]}" if word in kinds else f"{word} O" for word in words),
                "",
                sep="\n",
                file=conll,
            )


def store():
    write_data()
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
        while not Path(name, KILLED_WITHIN.get(name, ""), "checkpoint-30").exists():
            assert process.poll() is None
            time.sleep(0.001)
        process.kill()
        process.wait()
    for lock in Path().glob("**/.lock"):
        lock.unlink()
    Path("expected.json").write_text(json.dumps(expected, indent=2, ensure_ascii=False) + "\n", "utf-8")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(exist_ok=True)
    os.chdir(sys.argv[1])
    store()
