"""What a pretraining run says of its encoder."""

import logging

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from bert_hf.data.rows import Rows
from bert_hf.hub.card import Summary
from bert_hf.inference.scores import Scores, shown, with_interval
from bert_hf.model import BertHFForPreTraining
from bert_hf.tasks.pretraining.data import PretrainingData
from bert_hf.training.trainer import PackedTrainer

logger = logging.getLogger(__name__)


def held_out_scores(trainer: PackedTrainer, data: PretrainingData) -> Scores:
    """Of the weights that the model ends with. They have usually been evaluated already."""
    if trainer.eval_dataset is None:
        return {}
    logged = (entry for entry in trainer.state.log_history if entry["step"] == trainer.final_step)
    found = next((entry for entry in logged if "eval_loss" in entry), None) or trainer.evaluate()
    scores = {
        name: found[name] for name in found if name.startswith("eval_") and not name.endswith(("_runtime", "_second"))
    }
    if data.collator.next_sentence:
        from bert_hf.tasks.pretraining.word_overlap import overlap_accuracy  # only NSP needs its libraries

        known, held_out = map(trainer.get_test_dataloader, (data.corpus, data.validation))
        if (accuracy := overlap_accuracy(known, held_out, data.frequency_losses)) is not None:
            scores["eval_overlap_accuracy"] = accuracy
    trials = dict.fromkeys(["eval_nsp_accuracy", "eval_overlap_accuracy"], len(data.validation))
    trials["eval_mlm_accuracy"] = scores.get("eval_masked_tokens", 0)
    for name in trials.keys() & scores.keys():
        scores |= with_interval(name, np.array([scores[name]]), trials[name])
    if scores.get("eval_mlm_loss", 0) >= scores.get("eval_unigram_loss", np.inf):
        scores["learned_nothing"] = True
    return scores


@torch.no_grad()
def log_filled_masks(model: BertHFForPreTraining, tokenizer: PreTrainedTokenizerBase, rows: Rows) -> None:
    """The model's predictions for the middle token of a few texts."""
    for index in np.unique(np.linspace(0, len(rows) - 1, 4).astype(int)):
        sample = rows.take(np.array([index]))
        ids = torch.tensor(sample.input_ids, dtype=torch.long)
        place = int(sample.lengths[0] if sample.first_lengths is None else sample.first_lengths[0]) // 2
        truth, ids[place] = int(ids[place]), tokenizer.mask_token_id
        states = model.encoder(ids[None].to(model.device)).last_hidden_state
        predicted = model.mlm(states[0, place]).topk(3).indices.tolist()
        logger.info(
            "%s\n    -> %s  (was: %s)",
            tokenizer.decode(ids[max(1, place - 10) : min(place + 10, len(ids) - 1)].tolist()),
            ", ".join(tokenizer.decode([token]).strip() for token in predicted),
            tokenizer.decode([truth]).strip(),
        )


def summarize(results: Scores) -> Summary:
    lines = [f"Trained on {results['train_tokens']:,} tokens in {results['train_runtime'] / 60:.1f} minutes."]
    if "eval_mlm_loss" in results:
        loss, baseline = results["eval_mlm_loss"], results["eval_unigram_loss"]
        lines.append(f"On held-out text, {shown(results, 'eval_mlm_accuracy')} of the masked tokens are right.")
        lines.append(f"The loss is {loss:.2f}; word frequencies alone score {baseline:.2f}.")
    if "eval_nsp_accuracy" in results:
        lines.append(f"Next-sentence prediction is right for {shown(results, 'eval_nsp_accuracy')} of the pairs.")
    if "eval_overlap_accuracy" in results:
        lines.append(f"The words that a pair's texts share give {shown(results, 'eval_overlap_accuracy')}.")
    remark = (
        "This model has learned nothing that the held-out text can show: it does no better than word frequencies. "
        "Check the data with `bert-hf inspect`, then try more text or a longer run."
    )
    return Summary(lines, [remark] if results.get("learned_nothing") else [])
