"""Serving a classifier on the CPU, beside `pipeline` and ONNX Runtime: many texts, and one at a time."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import inputs, quality
from benchmarks.jobs import Job, keep_freed_memory
from bert_hf.arguments import ExportArguments
from bert_hf.commands.export import export
from bert_hf.convert.int8 import HAS_FULL_RANGE
from bert_hf.tasks.classification.labels import Labels

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# The file, how many of its rows are read, and stock's batch size
_TEXTS = {
    "SST-2": ("sst2/dev.tsv*", 872, 16),
    "Banking77": ("banking77/test.csv*", 3080, 32),
    "IMDB": ("imdb/test.csv*", 2000, 1),
}
_LEAST_SECONDS = 12  # a shared CPU's speed changes from one second to the next
_ROUNDS, _SINGLE_TEXTS = 7, 100
Answer = Callable[[list[str]], list[int]]  # class numbers
Contenders = dict[str, tuple[str, Any, dict[str, str]]]  # the kind, the model and its options


def _ours(model: str, _: int, dtype: str = "float32") -> Answer:
    import bert_hf

    loaded = bert_hf.load(model, dtype=dtype, use_cpu=True)
    numbers = {name: number for number, name in enumerate(loaded.labels)}
    return lambda texts: [numbers[row["prediction"]] for row in loaded.predict(texts)]


def _in_order_of_length(answer: Answer) -> Answer:
    def sorted_answer(texts: list[str]) -> list[int]:
        order = np.argsort(list(map(len, texts)))
        return np.array(answer([texts[index] for index in order]))[order.argsort()].tolist()

    return sorted_answer


def _pipeline(model: str, batch: int) -> Answer:
    import transformers

    keep_freed_memory()
    piped = transformers.pipeline("text-classification", model, device="cpu", batch_size=batch, truncation=True)
    return _in_order_of_length(lambda texts: [piped.model.config.label2id[row["label"]] for row in piped(texts)])


def _onnx_runtime(folder: str, batch: int, file: str) -> Answer:
    import onnxruntime
    from tokenizers import Tokenizer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session, tokenizer = (
        onnxruntime.InferenceSession(Path(folder, file), options),
        Tokenizer.from_file(f"{folder}/tokenizer.json"),
    )
    tokenizer.enable_truncation(512)

    def answer(texts: list[str]) -> list[int]:
        rows, answers = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)], np.zeros(len(texts), int)
        for chosen in np.split(np.argsort(list(map(len, rows))), range(batch, len(rows), batch)):
            ids = np.array([rows[index] + [0] * (len(rows[chosen[-1]]) - len(rows[index])) for index in chosen])
            answers[chosen] = session.run(None, {"input_ids": ids, "attention_mask": np.sign(ids)})[0].argmax(1)
        return answers.tolist()

    return answer


def export_stock_onnx(name: str, folder: str) -> dict[str, float]:
    """As ONNX Runtime's guide to transformers has it: export, fuse, and quantise dynamically."""
    import onnx
    import transformers
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, attn_implementation="eager")
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    names, ids = ["input_ids", "attention_mask"], torch.ones(2, 7, dtype=torch.long)
    options = {"input_names": names, "dynamic_axes": dict.fromkeys(names, {0: "batch", 1: "length"})}
    # Only in the older exporter's graph does the optimiser find attention, and fuse it.
    torch.onnx.export(model, (ids, ids.tril(4)), f"{folder}/plain.onnx", dynamo=False, opset_version=17, **options)
    fused = optimize_model(f"{folder}/plain.onnx", "bert", model.config.n_heads, model.config.dim)
    fused.save_model_to_file(f"{folder}/fp32.onnx")
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    narrow = not HAS_FULL_RANGE
    quantize_dynamic(
        f"{folder}/fp32.onnx", f"{folder}/int8.onnx", per_channel=True, reduce_range=narrow, extra_options=options
    )
    return fused.get_fused_operator_statistics()


def _answerer(name: str, kind: str, model: str, options: dict[str, str]) -> Answer:
    return {"ours": _ours, "pipeline": _pipeline, "onnx": _onnx_runtime}[kind](model, _TEXTS[name][2], **options)


def _labelled_texts(data: str, name: str) -> tuple[list[str], np.ndarray]:
    pattern, count, _ = _TEXTS[name]
    found = quality.examples(inputs.Paths(Path(data), Path()), pattern)
    rows = np.random.default_rng(0).permutation(len(found.dataset))[:count]
    return found.dataset.select(rows)["text"][:], Labels.fit(found).encode(found)[rows]


def serve(data: str, name: str, contender: list) -> dict[str, float]:
    """Texts a second and accuracy on the data `name`, with tokenizing, once warm."""
    answer, (texts, labels) = _answerer(name, *contender), _labelled_texts(data, name)
    answer(texts[:2])
    start, passes = time.perf_counter(), 0
    while time.perf_counter() - start < _LEAST_SECONDS:
        right, passes = np.equal(answer(texts), labels), passes + 1
    return {"texts_per_second": passes * len(texts) / (time.perf_counter() - start), "accuracy": float(right.mean())}


def serve_one_at_a_time(data: str, name: str, contenders: Contenders) -> dict[str, float]:
    """Each contender's milliseconds a text, in its median round. They take turns, so the CPU's moods hit all alike."""
    answers = {title: _answerer(name, *contender) for title, contender in contenders.items()}
    texts = _labelled_texts(data, name)[0][:_SINGLE_TEXTS]
    rounds = [[_milliseconds_each(answer, texts) for answer in answers.values()] for _ in range(_ROUNDS)]
    return dict(zip(answers, np.median(rounds, 0).tolist(), strict=True))


def _milliseconds_each(answer: Answer, texts: list[str]) -> float:
    start = time.perf_counter()
    for text in texts:
        answer([text])
    return 1000 * (time.perf_counter() - start) / len(texts)


def stock_onnx(paths: inputs.Paths, model: str) -> Path:
    folder = paths.work / f"onnx-{Path(model).name}"
    if not (folder / "int8.onnx").exists():
        Job(paths.work, "export stock", export_stock_onnx, name=model, folder=folder).result()
    return folder


def our_onnx(paths: inputs.Paths, model: Any) -> Path:
    folder = paths.work / f"our-onnx-{Path(model).name}"
    if not folder.exists():
        export(ExportArguments(model_name_or_path=str(model), format="onnx", quantize="int8", output_dir=str(folder)))
    return folder


def compare(paths: inputs.Paths, name: str, contenders: Contenders) -> dict[str, Any]:
    table, call = {}, {"data": paths.data, "name": name}
    for title, contender in contenders.items():
        table[title] = Job(paths.work, title, serve, contender=contender, **call).result()
        table[title].pop("process_seconds", None)
    if name != "IMDB":
        each = Job(paths.work, "one at a time", serve_one_at_a_time, contenders=contenders, **call).result()
        table = {title: found | {"ms_for_one_text": each[title]} for title, found in table.items()}
    return table


def run(paths: inputs.Paths, part: str) -> dict[str, Any]:
    """`part` is short or long."""
    stock = stock_onnx(paths, MODEL)
    contenders: Contenders = {
        "ONNX Runtime, int8": ("onnx", stock, {"file": "int8.onnx"}),
        "bert-hf, int8": ("ours", MODEL, {"dtype": "int8"}),
        "ONNX Runtime, fp32": ("onnx", stock, {"file": "fp32.onnx"}),
        "bert-hf, fp32": ("ours", MODEL, {}),
    }
    if part == "long":  # `pipeline` is slower than ONNX Runtime, and would take ten minutes to show it again
        return {"Serving, IMDB": compare(paths, "IMDB", contenders)}
    contenders["bert-hf, its int8 export"] = "ours", our_onnx(paths, MODEL), {}
    contenders["pipeline"] = "pipeline", MODEL, {}
    return {"Serving, SST-2": compare(paths, "SST-2", contenders)}
