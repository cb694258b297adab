"""Whole jobs on a GPU."""

import random

import pytest
import torch
import transformers

import bert_hf
from bert_hf.arguments import PredictArguments
from bert_hf.commands.predict import predict
from bert_hf.errors import RunStopped
from tests.commands.test_classify import on_new_reviews
from tests.support import (
    BAD,
    FILLER,
    GOOD,
    TINY,
    assert_same_weights,
    classify_tiny,
    history,
    pretrain_tiny,
    tag_tiny,
)

pytestmark = pytest.mark.gpu
ON_GPU = {"use_cpu": False, "logging_steps": 1, "max_steps": 24}


@pytest.fixture
def captures(monkeypatch):
    """The graphs captured from now on, of all trainers."""
    graph, found = torch.cuda.graph, []
    monkeypatch.setattr(torch.cuda, "graph", lambda *args, **kwargs: found.append(1) or graph(*args, **kwargs))
    return found


def labelled(count, longest, seed=0):
    """Three words of each text give its label away."""
    rng = random.Random(seed)

    def text(words):
        return " ".join(rng.choices(FILLER, k=rng.randint(1, longest)) + rng.choices(words, k=3))

    return [(text(GOOD), "good") if number % 2 else (text(BAD), "bad") for number in range(count)]


def assert_answers_as_on_the_cpu(folder, texts):
    on_gpu, on_cpu = (bert_hf.load(folder, use_cpu=cpu) for cpu in (False, True))
    assert on_gpu.model.device.type == "cuda"
    for found, expected in zip(on_gpu.predict(texts), on_cpu.predict(texts), strict=True):
        assert found["prediction"] == expected["prediction"]
        assert found["score"] == pytest.approx(expected["score"], abs=1e-4)


def test_a_classifier_is_updated_with_a_new_class(tmp_path, encoder):
    bert_hf.classify(labelled(60, 5), model_name_or_path=encoder, output_dir=tmp_path / "first", max_steps=4)
    rows = [(f"music music music {word}", "music") for word in FILLER] * 4
    model = bert_hf.classify(rows, model_name_or_path=tmp_path / "first", output_dir=tmp_path / "second")
    texts, labels = zip(*labelled(4, 5), rows[0], strict=True)
    assert tuple(row["prediction"] for row in model.predict(list(texts))) == labels


def test_rows_are_suggested_and_encoders_compared(tmp_path, encoder):
    rows = labelled(90, 9)
    todo = bert_hf.suggest([*rows[:40], *((text, None) for text, _ in rows[40:])], count=9, model_name_or_path=encoder)
    assert len(todo) == 9 and set(todo["suggested_label"]) <= {"good", "bad"}
    model = bert_hf.classify(rows, model_name_or_path=[encoder, encoder], output_dir=tmp_path, max_seq_length=8)
    assert model.model.words is not None and model.embed(["a film"]).shape == (1, 64)
    assert_answers_as_on_the_cpu(tmp_path, [text for text, _ in rows[:5]])


def test_pretraining_with_its_defaults_learns(tmp_path, corpus, captures):
    encoder = bert_hf.pretrain(corpus, output_dir=tmp_path, config_overrides=TINY, max_steps=20, logging_steps=5)
    assert history(tmp_path, "mlm_loss")[-1] < history(tmp_path, "mlm_loss")[0] and 2 <= len(captures) <= 8
    assert encoder.metrics["eval_mlm_loss"] < 4
    assert_answers_as_on_the_cpu(tmp_path, ["the [MASK] was splendid"])


def test_long_texts_of_mixed_length_are_classified_in_windows_with_few_captures(tmp_path, encoder, captures):
    options = {"truncation": "windows", "max_seq_length": 288, "num_train_epochs": 2}
    model = bert_hf.classify(labelled(240, 500), model_name_or_path=encoder, output_dir=tmp_path, **options)
    assert model.metrics["train_steps"] == 28 and 2 <= len(captures) <= 9
    assert_answers_as_on_the_cpu(tmp_path, ["a splendid film", "the story " * 900 + "dreadful"])


def test_self_training_with_its_defaults_learns(tmp_path, encoder):
    unlabelled = [text for text, _ in labelled(40, 8, seed=1)]
    model = bert_hf.classify(
        labelled(24, 8), unlabelled_file=unlabelled, model_name_or_path=encoder, output_dir=tmp_path
    )
    assert model.evaluate(labelled(40, 8, seed=2))["test_accuracy"] >= 0.9
    half = bert_hf.load(tmp_path, dtype="bfloat16").predict(unlabelled)
    assert [row["score"] for row in half] == pytest.approx(
        [row["score"] for row in model.predict(unlabelled)], abs=0.05
    )


def test_tagging_with_its_defaults_learns(tmp_path, encoder):
    sentences = [text.split() for text, _ in labelled(100, 8)]
    rows = [(words, ["B-BAD" if word in BAD else "O" for word in words]) for words in sentences]
    assert bert_hf.tag(rows, model_name_or_path=encoder, output_dir=tmp_path).metrics["eval_f1"] > 0.9
    assert_answers_as_on_the_cpu(tmp_path, ["the film was dreadful and " * 30])


@pytest.mark.parametrize("family", ["bert", "electra"])
def test_a_stock_encoder_is_tuned_and_served_with_no_kernel_from_the_hub(
    tmp_path, encoder, reviews, family, monkeypatch
):
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder)
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
    config = transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer), **shape)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path / "stock")
    tokenizer.save_pretrained(tmp_path / "stock")

    def refuse(model, use_kernels, *_, **__):
        assert not use_kernels

    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", refuse)
    classify_tiny(tmp_path / "stock", reviews, tmp_path / "tuned", use_cpu=False)
    transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "tuned").cuda().train()
    for folder in ("stock", "tuned"):
        assert_answers_as_on_the_cpu(tmp_path / folder, ["a splendid film"])


def test_a_resume_draws_the_same_dropout(tmp_path, corpus, at_batch):
    options = ON_GPU | {"max_steps": 10, "config_overrides": f"{TINY},hidden_dropout_prob=0.3", "muon": False}
    pretrain_tiny(corpus, tmp_path / "whole", **options)
    at_batch(4)
    with pytest.raises(RunStopped):
        pretrain_tiny(corpus, tmp_path / "resumed", **options)
    pretrain_tiny(corpus, tmp_path / "resumed", **options)
    assert history(tmp_path / "resumed", "loss") == pytest.approx(history(tmp_path / "whole", "loss"), rel=1e-5)
    # A real GPU's kernels add in no fixed order.
    assert_same_weights(
        tmp_path / "whole", tmp_path / "resumed", 0 if torch.cuda.get_device_name() == "Simulated" else 1e-3
    )


def test_a_run_leaves_the_gpus_generator_as_it_found_it(tmp_path, corpus):
    torch.rand(3, device="cuda")
    before = torch.cuda.get_rng_state()
    pretrain_tiny(corpus, tmp_path, use_cpu=False)
    assert torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.parametrize("options", [{}, {"muon": False, "gradient_accumulation_steps": 2}, {"optim": "adamw_torch"}])
def test_whole_runs_agree_with_and_without_graphs(tmp_path, corpus, options):
    for name, graphs in (("graphs", True), ("plain", False)):
        pretrain_tiny(corpus, tmp_path / name, cuda_graphs=graphs, objective="mlm+nsp", **ON_GPU, **options)
    assert history(tmp_path / "graphs", "loss") == pytest.approx(history(tmp_path / "plain", "loss"), abs=2e-3)


@pytest.mark.parametrize("options", [{"fp16": True}, {"bf16": True}, {"bf16": True, "gradient_checkpointing": True}])
def test_half_precision_follows_full_precision(tmp_path, corpus, options):
    full = pretrain_tiny(corpus, tmp_path / "full", **ON_GPU)
    half = pretrain_tiny(corpus, tmp_path / "half", **ON_GPU, **options)
    assert half["eval_loss"] == pytest.approx(full["eval_loss"], abs=0.03)
    assert history(tmp_path / "half", "loss")[0] - half["eval_loss"] > 0.2


@pytest.mark.parametrize("pooling", ["last4", "mean"])
def test_a_classifier_learns_and_predicts_as_on_the_cpu(tmp_path, encoder, reviews, pooling):
    options = ON_GPU | {"max_steps": 150, "learning_rate": 3e-3, "bf16": None, "pooling": pooling, "adapt_epochs": 1}
    classify_tiny(encoder, reviews, tmp_path, **options)
    assert on_new_reviews(tmp_path) == 1
    texts = {"model_name_or_path": str(tmp_path), "text": ["a splendid film", "the story " * 3000 + "dreadful"]}
    on_gpu, on_cpu = (predict(PredictArguments(**texts, use_cpu=cpu)) for cpu in (False, True))
    assert [row["score"] for row in on_gpu] == pytest.approx([row["score"] for row in on_cpu], abs=1e-4)


def test_running_out_of_memory_names_the_flags(tmp_path, corpus):
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 900e6
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.get_device_properties(0).total_memory)
    wide = {"config_overrides": f"{TINY},intermediate_size=200000", "muon": False, "per_device_train_batch_size": 160}
    try:
        with pytest.raises(RunStopped, match="batch_size 80 --gradient_accumulation_steps 2"):
            pretrain_tiny(corpus, tmp_path, **ON_GPU, **wide)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_tagger_trains_alike_with_and_without_graphs(tmp_path, encoder):
    file = tmp_path / "train.conll"
    file.write_text("\n\n".join("a O\n" * (n % 9) + "film O\n" * (n // 9) + "dreadful B-BAD" for n in range(90)))
    for graphs in (True, False):
        tag_tiny(encoder, file, tmp_path / str(graphs), cuda_graphs=graphs, **ON_GPU)
    assert history(tmp_path / "True", "loss") == pytest.approx(history(tmp_path / "False", "loss"), rel=1e-2)
