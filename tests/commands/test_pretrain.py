import json
import math

import pytest
import torch
from transformers import AutoConfig, pipeline

from bert_hf.arguments import PredictArguments
from bert_hf.commands.predict import predict
from bert_hf.errors import InputError
from tests.support import history, pretrain_tiny, weights


@pytest.mark.parametrize("recipe", ["modern", "bert", "cornell", "roberta"])
def test_each_recipe_trains_and_fills_masks(tmp_path, corpus, recipe):
    results = pretrain_tiny(corpus, tmp_path, recipe=recipe)
    assert ("eval_nsp_accuracy" in results) == (recipe in ("bert", "cornell"))
    assert results["eval_perplexity"] == pytest.approx(math.exp(results["eval_mlm_loss"]))
    assert results["eval_loss"] == pytest.approx(results["eval_mlm_loss"] + results.get("eval_nsp_loss", 0))
    assert AutoConfig.from_pretrained(tmp_path).pre_norm == (recipe == "modern")
    assert (tmp_path / "loss.png").stat().st_size and not list(tmp_path.rglob("*.bin"))

    fill = pipeline("fill-mask", str(tmp_path), device="cpu")
    text = f"the {fill.tokenizer.mask_token} was splendid"
    long = f"{'film ' * 99}{text} {fill.tokenizer.mask_token}"
    ours, several, none = predict(PredictArguments(model_name_or_path=str(tmp_path), text=[text, long, "no mask"]))
    theirs = fill(text)[0]
    assert (ours["prediction"], ours["score"]) == (
        theirs["token_str"].strip(),
        pytest.approx(theirs["score"], abs=1e-5),
    )
    assert len(several["prediction"]) == 2 and none["prediction"] is None


def test_the_cornell_schedule_is_the_transformer_papers(tmp_path, corpus):
    pretrain_tiny(corpus, tmp_path, recipe="cornell", logging_steps=1)
    assert history(tmp_path, "learning_rate") == pytest.approx([768**-0.5 * step * 10000**-1.5 for step in range(4)])


def test_trainers_word_for_no_step_limit_is_no_endless_run(tmp_path, corpus):
    assert pretrain_tiny(corpus, tmp_path, max_steps=-1, max_train_samples=8)["train_epochs"] == 40


def test_both_objectives_are_learned(tmp_path):
    # A random reply differs from the true one, so "no" marks a random reply nine times in ten.
    lines = ["ask " * 6 + "\n" + ("yes " if n % 10 else "no ") * 6 for n in range(1000)]
    (tmp_path / "text.txt").write_text("\n\n".join(lines))
    options = {"objective": "mlm+nsp", "max_steps": 250, "per_device_train_batch_size": 32, "learning_rate": 5e-3}
    options["validation_file"] = [str(tmp_path / "text.txt")]  # it has two distinct documents, so none to hold out
    results = pretrain_tiny(tmp_path / "text.txt", tmp_path / "out", **options)
    assert results["eval_unigram_loss"] == pytest.approx(1.2, abs=0.35)
    assert results["eval_mlm_loss"] < 0.4 and results["eval_nsp_accuracy"] > 0.8
    assert history(tmp_path / "out", "nsp_loss")[-1] < 0.5 < history(tmp_path / "out", "nsp_loss")[0]


@pytest.mark.parametrize("text", ["word", "one\ntwo\nthree\nfour\n" * 5])
def test_one_word_lines_in_batches_of_one_stay_finite(tmp_path, text):
    (tmp_path / "text.txt").write_text(text)
    options = {"per_device_train_batch_size": 1, "max_steps": 12, "logging_steps": 1}
    assert pretrain_tiny(tmp_path / "text.txt", tmp_path / "out", **options)["train_steps"] == 12
    assert all(map(math.isfinite, history(tmp_path / "out", "loss")))
    assert all(values.isfinite().all() for values in weights(tmp_path / "out").values())


def test_evaluation_does_not_depend_on_batches_or_workers(tmp_path, corpus):
    first = pretrain_tiny(corpus, tmp_path / "a", objective="mlm+nsp")
    other = {"per_device_eval_batch_size": 1, "dataloader_num_workers": 1}
    second = pretrain_tiny(corpus, tmp_path / "b", objective="mlm+nsp", **other)
    for name in ("eval_mlm_loss", "eval_nsp_loss", "eval_mlm_accuracy", "eval_unigram_loss"):
        assert second[name] == pytest.approx(first[name], rel=1e-5)


def test_continuing_starts_from_the_weights_and_keeps_the_tokenizer(tmp_path, corpus, encoder):
    pretrain_tiny(corpus, tmp_path, model_name_or_path=encoder, learning_rate=1e-7)
    torch.testing.assert_close(weights(tmp_path), weights(encoder), atol=1e-5, rtol=0)
    with open(f"{encoder}/tokenizer.json", "rb") as file:  # noqa: PTH123
        assert json.loads((tmp_path / "tokenizer.json").read_bytes()) == json.load(file)


def test_a_recipe_file_sets_defaults_that_flags_override(tmp_path, corpus):
    recipe = tmp_path / "mine.yaml"
    recipe.write_text("learning_rate: 1e-3\nweight_decay: 0.5\nsave_strategy: no\nconfig_overrides: {use_bias: true}\n")
    pretrain_tiny(corpus, tmp_path / "out", recipe=str(recipe), weight_decay=0.25)
    choices = json.loads((tmp_path / "out" / "run.json").read_text())["choices"]
    assert [choices[name] for name in ("learning_rate", "weight_decay", "config.use_bias")] == [1e-3, 0.25, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"config_overrides": "hiden_size=64"}, "with hidden_size"),
        ({"config_overrides": "hidden_size=big"}, "takes a value such as 512"),
        ({"config_overrides": "hidden_size=50,num_attention_heads=4"}, "even multiple"),
        ({"config_overrides": "num_hidden_layers=0"}, "num_hidden_layers"),
        ({"config_overrides": "hidden_act=jelly"}, "hidden_act"),
        ({"recipe": "bert", "max_seq_length": 513}, "past this model's 512 positions"),
        ({"recipe": "missing"}, "one of bert, cornell, modern, roberta"),
        ({"mlm_probability": 15}, "above 0 and below 1"),
        ({"auto_find_batch_size": True}, "would change the global batch"),
        ({"train_sampling_strategy": "group_by_length"}, "packing leaves no padding"),
        ({"deepspeed": "zero.json"}, "only plain data parallelism"),
        ({"tokenizer_name": "other"}, "--vocab_size is settled by --tokenizer_name"),
        ({"resume_from_checkpoint": "elsewhere"}, "resumes by itself"),
        ({"metric_for_best_model": "accuracy"}, "one of: loss, mlm_loss"),
        ({"report_to": "nowhere"}, "Check --report_to"),
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "Check --lr_scheduler_type"),
        ({"adam_beta2": 1.5}, "below 1"),
        ({"optim_args": "a=1"}, "only with --optim"),
        ({"do_train": False}, "this command trains"),
        ({"fp16": True}, "Leave out --bf16 and --fp16"),
    ],
)
def test_mistakes_are_named(tmp_path, corpus, options, message):
    with pytest.raises(InputError, match=message):
        pretrain_tiny(corpus, tmp_path, **options)
    assert not (tmp_path / "run.json").exists()
