"""Tiny models and runs. Heavy imports wait inside the functions, so that the readers' tests start at once."""

import csv
import io
import json
import os
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

ROOT = Path(__file__).parent.parent
CASES = ROOT / "tests" / "cases"
GOOD, BAD = ["wonderful", "splendid"], ["dreadful", "tiresome"]
FILLER = ["the", "a", "film", "story", "actor", "scene", "perché", "città", "unbelievably", "was", "seemed", "and"]
FILLER += ["quite", "ending", "music", "yes"]
TINY = "hidden_size=32,num_hidden_layers=2,num_attention_heads=2"
CLASSIC = {"pre_norm": False, "gated_feed_forward": False, "use_bias": True, "type_vocab_size": 2}
LAYOUTS = {
    "modern": {},
    "windowed": {"local_layers": [1], "local_window": 2},
    "learned": {**CLASSIC, "position_embedding_type": "learned"},
    "sinusoidal": {**CLASSIC, "position_embedding_type": "sinusoidal"},
}


def _arguments(kind, options):
    """Options that are not ours go to Trainer. Runs are in fp32 on the CPU unless a test says otherwise."""
    options = {"use_cpu": True, "bf16": False, "per_device_train_batch_size": 8, **options}
    ours = {field.name for field in fields(kind)}
    training = {name: value for name, value in options.items() if name not in ours and value is not None}
    return kind(**{name: value for name, value in options.items() if name in ours}, training=training)


def pretrain_tiny(corpus, folder, **options):
    from bert_hf.arguments import PretrainArguments
    from bert_hf.commands.pretrain import pretrain

    new = {} if "model_name_or_path" in options else {"config_overrides": TINY, "vocab_size": 350}
    usual = {"train_file": [str(corpus)], "output_dir": str(folder), "max_seq_length": 32, "max_steps": 4, **new}
    return pretrain(_arguments(PretrainArguments, usual | options))


def classify_tiny(encoder, file, folder, **options):
    from bert_hf.arguments import ClassifyArguments
    from bert_hf.commands.classify import classify

    usual = {"model_name_or_path": str(encoder), "train_file": [str(file)], "output_dir": str(folder), "max_steps": 4}
    return classify(_arguments(ClassifyArguments, usual | options))


def tag_tiny(encoder, file, folder, **options):
    from bert_hf.arguments import TagArguments
    from bert_hf.commands.tag import tag

    usual = {"model_name_or_path": str(encoder), "train_file": [str(file)], "output_dir": str(folder), "max_steps": 4}
    return tag(_arguments(TagArguments, usual | options))


def answers(folder, *texts):
    from bert_hf.arguments import PredictArguments
    from bert_hf.commands.predict import predict

    return predict(PredictArguments(model_name_or_path=str(folder), text=list(texts), use_cpu=True))


def tagged_sentence(rng):
    pairs = []
    for _ in range(rng.randint(1, 3)):
        pairs += [(word, "O") for word in rng.choices([*FILLER, ","], k=rng.randint(1, 4))]
        pairs += rng.choice([[(GOOD[0], "B-GOOD"), (GOOD[1], "I-GOOD")], [(BAD[0], "B-BAD")], []])
    return [*pairs, (".", "O")]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def tiny_model(kind, layout="modern", **changes):
    import torch

    from bert_hf.model import BertHFConfig

    torch.manual_seed(0)
    shape = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 48}
    usual = {"vocab_size": 50, "initializer_range": 0.2, "sep_token_id": 3, **shape, **LAYOUTS[layout]}
    return kind(BertHFConfig(**usual | changes)).eval()


def random_samples(lengths, seed=0):
    """Pairs with MLM targets and NSP labels."""
    import numpy as np

    from bert_hf.data.ragged import IGNORED, Samples

    rng, lengths = np.random.default_rng(seed), np.array(lengths)
    ids = rng.integers(5, 50, lengths.sum())
    targets = np.where(rng.random(len(ids)) < 0.3, rng.integers(5, 50, len(ids)), IGNORED)
    return Samples(ids, lengths, (lengths + 1) // 2, targets, next_sentence_labels=rng.integers(0, 2, len(lengths)))


def weights(folder):
    from safetensors.torch import load

    return load((Path(folder) / "model.safetensors").read_bytes())


def assert_same_weights(first, second, tolerance=0.0):
    import torch

    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=tolerance)


def history(folder, key):
    entries = json.loads((Path(folder) / "trainer_state.json").read_text())["log_history"]
    return [entry[key] for entry in entries if key in entry]


def start(*words, ranks=1, **environment):
    """Python with these arguments, on the CPU; with several `ranks`, through `accelerate launch`."""
    launcher = []
    if ranks > 1:
        launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", ranks]
        launcher += ["--main_process_ip", "127.0.0.1", "--main_process_port", _free_port()]
        environment |= {"ACCELERATE_USE_CPU": "1", "GLOO_SOCKET_IFNAME": "lo"}
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"} | environment
    line = [sys.executable, *map(str, launcher), *map(str, words)]
    return subprocess.Popen(
        line, cwd=ROOT, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def finish(process, status=0, seconds=240):
    output = process.communicate(timeout=seconds)[0]
    assert (process.returncode == 0) == (status == 0), output
    return output


def _free_port():
    import socket

    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _json_lines(record):
    return lambda rows: "\n".join(json.dumps(record(*row)) for row in rows)


def _regions(text, spans):
    return [{"start": start, "end": end, "text": text[start:end], "labels": [kind]} for start, end, kind in spans]


def _label_studio_csv(rows):
    written = io.StringIO()
    cells = [(1, json.dumps(_regions(*row)) if row[1] else "", row[0]) for row in rows]
    csv.writer(written).writerows([("annotation_id", "label", "text"), *cells])
    return written.getvalue()


def _label_studio_task(text, spans):
    results = [{"value": value, "type": "labels"} for value in _regions(text, spans)] + [{"type": "relation"}]
    guess = {"result": [{"value": {"start": 0, "end": 1, "labels": ["GUESS"]}}]}
    return {
        "annotations": [{"result": results, "was_cancelled": False}],
        "predictions": [guess],
        "data": {"text": text},
    }


# Each writes (text, [(start, end, label), ...]) rows as that tool does.
SPAN_EXPORTS = {
    "doccano.jsonl": _json_lines(lambda text, spans: {"id": 1, "text": text, "label": spans, "Comments": []}),
    "doccano_relations.jsonl": _json_lines(
        lambda text, spans: {
            "text": text,
            "entities": [{"id": 1, "label": kind, "start_offset": a, "end_offset": b} for a, b, kind in spans],
            "relations": [],
        }
    ),
    "prodigy.jsonl": _json_lines(
        lambda text, spans: {
            "text": text,
            "tokens": [{"text": text, "start": 0, "end": len(text), "id": 0}],
            "spans": [{"start": start, "end": end, "label": kind} for start, end, kind in spans],
            "answer": "accept",
        }
    ),
    "label_studio_min.json": lambda rows: json.dumps(
        [{"text": row[0], "annotation_id": 1} | ({"label": _regions(*row)} if row[1] else {}) for row in rows]
    ),
    "label_studio.json": lambda rows: json.dumps([_label_studio_task(*row) for row in rows]),
    "label_studio.csv": _label_studio_csv,
}
