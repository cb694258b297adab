"""PackedTrainer takes Trainer's arguments and honours them."""

import inspect

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional
from transformers import DataCollatorWithPadding, EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments

import bert_hf
from bert_hf import (
    BertHFForMaskedLM,
    BertHFForSequenceClassification,
    InputError,
    MaskingCollator,
    Objective,
    PackedTrainer,
    PackedTrainingArguments,
    PackingCollator,
)
from bert_hf.training.trainer_hooks import check_hooks
from tests.python.test_collators import model_for
from tests.support import classify_tiny, history, pretrain_tiny, weights

USUAL = {"use_cpu": True, "save_strategy": "no", "logging_steps": 1, "max_steps": 5, "learning_rate": 1e-2}


def classifier(tmp_path, tokenizer, rows, kind=PackedTrainer, args=(), **others):
    collator = PackingCollator(tokenizer) if kind is PackedTrainer else DataCollatorWithPadding(tokenizer)
    others = {"model": model_for(BertHFForSequenceClassification), "eval_dataset": rows} | others
    return kind(
        args=TrainingArguments(tmp_path, **USUAL | dict(args)), data_collator=collator, train_dataset=rows, **others
    )


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def accuracy(found):
    return {"accuracy": (found.predictions.argmax(-1) == found.label_ids).mean()}


def test_the_signature_is_trainers():
    ours, theirs = (list(inspect.signature(kind.__init__).parameters) for kind in (PackedTrainer, Trainer))
    assert ours == [*theirs, "objective"]


def focal_loss(outputs, labels, num_items_in_batch=None):
    each = functional.cross_entropy(outputs.logits, labels, reduction="none")
    return (each * (1 - (-each).exp())).sum() / (num_items_in_batch or len(labels))


@pytest.mark.parametrize(
    ("args", "others"),
    [
        ({"weight_decay": 0.1, "max_grad_norm": 0.5, "gradient_accumulation_steps": 2, "adam_epsilon": 1e-4}, {}),
        ({"label_smoothing_factor": 0.3, "optim": "sgd"}, {}),
        ({"optim": "sgd", "gradient_accumulation_steps": 2}, {"compute_loss_func": focal_loss}),
        ({}, {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 0.3, "momentum": 0.9})}),
    ],
)
def test_it_trains_as_a_stock_trainer_does(tmp_path, tokenizer, labelled, args, others):
    args = args | {"train_sampling_strategy": "sequential"}
    ours, theirs = (
        classifier(tmp_path, tokenizer, labelled, kind, args, **others) for kind in (PackedTrainer, Trainer)
    )
    ours.train()
    theirs.train()
    assert losses(ours) == pytest.approx(losses(theirs), abs=2e-4)
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), atol=2e-4, rtol=0)


def test_label_smoothing_reaches_both_jobs(tmp_path, corpus, encoder, reviews):
    jobs = {
        "pretrain": lambda *a, **k: pretrain_tiny(corpus, *a, **k),
        "classify": lambda *a, **k: classify_tiny(encoder, reviews, *a, fit_head=False, **k),  # from the same weights
    }
    for name, job in jobs.items():
        first = {}
        for factor in (0.0, 0.25, 0.5):
            job(tmp_path / f"{name}{factor}", label_smoothing_factor=factor, logging_steps=1, max_steps=1)
            [first[factor]] = history(tmp_path / f"{name}{factor}", "loss")
        # The loss moves in a straight line from the targets' towards that of all answers alike.
        assert abs(first[0.5] - first[0.0]) > 1e-3
        assert first[0.25] == pytest.approx((first[0.0] + first[0.5]) / 2, abs=1e-5)


def test_evaluate_and_predict_read_the_data_that_they_are_given(tmp_path, tokenizer, labelled):
    ours, theirs = (
        classifier(tmp_path, tokenizer, labelled, kind, compute_metrics=accuracy) for kind in (PackedTrainer, Trainer)
    )
    few = labelled.select(range(16))
    for data in (None, few, {"few": few, "all": labelled}):
        found, expected = ours.evaluate(data), theirs.evaluate(data)
        names = [name for name in expected if name.endswith(("loss", "accuracy"))]
        assert [found[name] for name in names] == pytest.approx([expected[name] for name in names], abs=1e-5)
    found, expected = ours.predict(few), theirs.predict(few)
    np.testing.assert_allclose(found.predictions, expected.predictions, atol=1e-4)
    assert found.label_ids.tolist() == few["label"][:] and "test_accuracy" in found.metrics
    unlabelled = ours.predict(few.remove_columns("label"))
    assert unlabelled.label_ids is None and np.array_equal(unlabelled.predictions, found.predictions)


def test_a_model_that_cuts_its_input_gets_rows_cut_by_its_rule(tmp_path, tokenizer, labelled):
    cutting = {"model": model_for(BertHFForSequenceClassification, max_seq_length=8)}
    ours, theirs = (classifier(tmp_path, tokenizer, labelled, kind, **cutting) for kind in (PackedTrainer, Trainer))
    np.testing.assert_allclose(ours.predict(labelled).predictions, theirs.predict(labelled).predictions, atol=1e-4)


@pytest.mark.parametrize("static", [False, True])
def test_masks_change_between_epochs_unless_they_are_static(tmp_path, tokenizer, lines, at_batch, static):
    collator, rows = MaskingCollator(tokenizer, 0.3), lines.select(range(8))
    rows = rows.map(collator.mask, batched=True, with_indices=True) if static else rows
    args = TrainingArguments(tmp_path, **USUAL | {"max_steps": 3, "train_sampling_strategy": "sequential"})
    seen = at_batch(0)
    PackedTrainer(model_for(BertHFForMaskedLM), args, collator, rows).train()
    assert len({batch["input_ids"].tobytes() for batch in seen}) == (1 if static else 3)


def test_the_command_too_masks_each_epoch_anew(tmp_path, corpus, at_batch):
    seen = at_batch(0)
    pretrain_tiny(corpus, tmp_path, max_train_samples=8, max_steps=3, train_sampling_strategy="sequential")
    assert len({batch["input_ids"].tobytes() for batch in seen}) == 3


def test_mlm_metrics_get_the_masked_tokens_in_order(tmp_path, tokenizer, lines):
    masked = lines.map(MaskingCollator(tokenizer).mask, batched=True, with_indices=True)
    trainer = PackedTrainer(
        model_for(BertHFForMaskedLM),
        TrainingArguments(tmp_path, **USUAL),
        processing_class=tokenizer,
        compute_metrics=lambda found: {"hits": (found.predictions == found.label_ids).mean()},
        preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
    )
    found = trainer.predict(masked)
    assert found.label_ids.tolist() == [label for row in masked["labels"] for label in row if label != -100]
    assert found.metrics["test_hits"] == pytest.approx(found.metrics["test_mlm_accuracy"])


def test_early_stopping_ends_the_run_and_the_best_weights_return(tmp_path, tokenizer, labelled):
    flipped = labelled.map(lambda row: {"label": 1 - row["label"]})  # so that learning makes validation worse
    steps = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 10, "save_steps": 10, "max_steps": 300}
    args = steps | {"load_best_model_at_end": True}
    trainer = classifier(
        tmp_path, tokenizer, labelled, args=args, eval_dataset=flipped, callbacks=[EarlyStoppingCallback(2)]
    )
    trainer.train()
    scores = {entry["step"]: entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry}
    best = min(scores, key=scores.get)
    assert trainer.state.global_step == best + 20 < 300
    assert trainer.evaluate()["eval_loss"] == pytest.approx(scores[best])


def test_callbacks_see_the_events_that_trainer_gives_them(tmp_path, tokenizer, labelled):
    class Noting(TrainerCallback):
        def __init__(self):
            self.events = []
            for name in (
                name for name in vars(TrainerCallback) if name.startswith("on_") and name != "on_prediction_step"
            ):
                setattr(
                    self, name, lambda args, state, *_, name=name, **__: self.events.append((name, state.global_step))
                )

    args = {"max_steps": -1, "num_train_epochs": 2, "eval_strategy": "epoch", "save_strategy": "epoch"}
    ours, theirs = Noting(), Noting()
    for kind, callback in ((PackedTrainer, ours), (Trainer, theirs)):
        classifier(
            tmp_path / kind.__name__, tokenizer, labelled.select(range(24)), kind, args, callbacks=[callback]
        ).train()
    assert ours.events == theirs.events


def test_tensorboard_gets_the_losses(tmp_path, tokenizer, labelled):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    trainer = classifier(tmp_path, tokenizer, labelled, args={"report_to": "tensorboard"})
    trainer.train()
    [events] = tmp_path.rglob("events.out.*")
    logged = EventAccumulator(str(events)).Reload().Scalars("train/loss")
    assert [event.value for event in logged] == pytest.approx(losses(trainer))


class Rescaled(Objective):
    """A classifier's loss, with a temperature that is learned beside it."""

    names = ("rescaled_loss",)

    def __init__(self):
        super().__init__()
        self.temperature = torch.nn.Parameter(torch.ones(1))

    def counts(self, batch):
        return {"rescaled_loss": len(batch["labels"])}

    def forward(self, model, batch):
        logits = model.classify_packed(batch) / self.temperature
        return {"rescaled_loss": functional.cross_entropy(logits, batch["labels"], reduction="sum")}


@pytest.mark.parametrize("optim", ["adamw_torch", "sgd"])
def test_an_objectives_own_weights_are_trained_and_resumed_but_not_saved(tmp_path, tokenizer, labelled, optim):
    args = {"save_strategy": "steps", "save_steps": 17, "max_steps": 20, "optim": optim}
    whole, resumed = (classifier(tmp_path, tokenizer, labelled, args=args, objective=Rescaled()) for _ in range(2))
    whole.train()
    resumed.train(resume_from_checkpoint=tmp_path / "checkpoint-17")
    assert whole.gradients.objective.temperature == resumed.gradients.objective.temperature != 1
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)
    whole.save_model()
    assert weights(tmp_path).keys() == whole.model.state_dict().keys() and "eval_rescaled_loss" in whole.evaluate()


def test_model_init_and_own_optimizers_are_used(tmp_path, tokenizer, labelled):
    fresh = classifier(
        tmp_path, tokenizer, labelled, model=None, model_init=lambda: model_for(BertHFForSequenceClassification)
    )
    assert fresh.train().training_loss == fresh.train().training_loss

    model = model_for(BertHFForSequenceClassification)
    head_only = torch.optim.SGD(model.classifier.parameters(), lr=0.1)
    classifier(tmp_path, tokenizer, labelled, model=model, optimizers=(head_only, None)).train()
    before = model_for(BertHFForSequenceClassification).state_dict()
    changed = {name for name, values in model.state_dict().items() if not values.equal(before[name])}
    assert changed == {"classifier.weight", "classifier.bias"}


def test_muon_and_a_time_budget_come_with_our_arguments(tmp_path, tokenizer, lines):
    args = PackedTrainingArguments(tmp_path, **USUAL | {"max_steps": 10**6}, muon=True, max_minutes=0.005)
    trainer = PackedTrainer(model_for(BertHFForMaskedLM), args, MaskingCollator(tokenizer), lines)
    assert trainer.train().global_step < 10**6 and any(group["muon"] for group in trainer.optimizer.param_groups)


def test_what_cannot_be_honoured_is_refused_by_its_keyword(tmp_path, tokenizer, labelled):
    with pytest.raises(InputError, match="^neftune_noise_alpha is not supported"):
        classifier(tmp_path, tokenizer, labelled, args={"neftune_noise_alpha": 5})
    with pytest.raises(InputError, match="MaskingCollator or a PackingCollator"):
        PackedTrainer(model_for(BertHFForMaskedLM), TrainingArguments(tmp_path), DataCollatorWithPadding(tokenizer))
    stock = transformers.BertForSequenceClassification(transformers.BertConfig(hidden_size=12, num_hidden_layers=1))
    with pytest.raises(InputError, match="cannot read packed batches.*bert_hf.load_model"):
        classifier(tmp_path, tokenizer, labelled, model=stock)
    with pytest.raises(InputError, match="have no labels"):
        classifier(tmp_path, tokenizer, labelled.remove_columns("label")).train()
    with pytest.raises(InputError, match="no whole checkpoint"):
        classifier(tmp_path, tokenizer, labelled).train(resume_from_checkpoint=True)


@pytest.mark.parametrize("change", ["renamed", "no longer called", "other arguments"])
def test_a_changed_hook_of_trainers_fails_at_once(monkeypatch, change):
    if change == "renamed":
        monkeypatch.delattr(Trainer, "_save_checkpoint")
    elif change == "no longer called":
        monkeypatch.setattr(Trainer, "_maybe_log_save_evaluate", lambda self: None)
    else:
        monkeypatch.setattr(Trainer, "_save_checkpoint", lambda self, model: None)
    with pytest.raises(RuntimeError, match=r"needs Trainer._save_checkpoint\(model, trial\)"):
        check_hooks.__wrapped__()


def test_the_sentiment_recipe_trains_as_it_says(tmp_path, encoder, at_batch):
    rows = [f"{'the film ' * 50}{n} was {'splendid,pos' if n % 2 else 'dreadful,neg'},x{n % 3}" for n in range(100)]
    (tmp_path / "rows.csv").write_text("\n".join(["review,sentiment,label", *rows]))
    seen, unset = at_batch(0), {"max_steps": None, "per_device_train_batch_size": None}
    results = classify_tiny(
        encoder, tmp_path / "rows.csv", tmp_path / "out", recipe="sentiment", logging_steps=1, **unset
    )
    assert [batch["lengths"].tolist() for batch in seen] == [[64] * 16] * 5 and results["eval_samples"] == 20
    assert history(tmp_path / "out", "learning_rate") == pytest.approx([2e-5, 1.6e-5, 1.2e-5, 0.8e-5, 0.4e-5])
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out")
    assert (config.pooling, config.label_column, config.num_labels) == ("last4", "sentiment", 2)


@pytest.mark.parametrize("several", [False, True])
def test_a_classifier_from_ones_own_script_loads_and_answers_as_pipeline(tmp_path, tokenizer, labelled, several):
    rows = (
        labelled.map(lambda row: {"labels": [float(row["label"]), 1.0]}, remove_columns="label")
        if several
        else labelled
    )
    trainer = classifier(tmp_path, tokenizer, rows)
    trainer.train()
    trainer.save_model()
    texts = ["a splendid film", "the film was " * 50 + "dreadful"]
    found = bert_hf.load(tmp_path).predict(texts)
    piped = transformers.pipeline("text-classification", str(tmp_path), device="cpu")(texts, truncation=True)
    assert [np.max(row["score"]) for row in found] == pytest.approx([row["score"] for row in piped], abs=1e-4)
    assert isinstance(found[0]["prediction"], list) == several
