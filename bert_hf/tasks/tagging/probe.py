"""Choosing a tagger's encoder: a linear model on each one's frozen states, cross-validated on a sample of the rows."""

import logging

import numpy as np
import torch
from sklearn.linear_model import Ridge
from torch import Tensor

from bert_hf.data.batches import Batches
from bert_hf.data.collators import PackingCollator
from bert_hf.data.ragged import IGNORED
from bert_hf.data.splits import FOLDS, out_of_fold
from bert_hf.inference.scores import shown
from bert_hf.model.packed import token_owners
from bert_hf.runs.run import Run
from bert_hf.tasks.tagging.sentences import Sentences
from bert_hf.tasks.tagging.start import Candidate, TaggedData
from bert_hf.tasks.tagging.tags import OUTSIDE
from bert_hf.tasks.tagging.words import WordTokenizer

logger = logging.getLogger(__name__)
_MOST_WORDS = 10_000
_LEAD = 0.03  # of the squared error, by which another encoder must beat the first. Less than that is often luck


def choose_encoder(run: Run, data: TaggedData, candidates: list[Candidate]) -> Candidate:
    chosen = candidates[0]
    if len(candidates) > 1:
        logger.info("Comparing %d encoders on your rows", len(candidates))
        rows = _sample(data, run.data_seed)
        errors = run.timed(
            lambda: run.processes.on_main(lambda: [_error(run, data, each, rows) for each in candidates])
        )
        chosen = candidates[int(np.argmin([errors[0] * (1 - _LEAD), *errors[1:]]))]
        reason = "it comes first, and no other is clearly better" if chosen is candidates[0] else "it is the best"
        logger.info("Going on with %s: %s.", chosen.name, reason)
    elif not run.arguments.named_models:
        logger.info("The encoder is %s.", chosen.name)
    return chosen


def _sample(data: TaggedData, seed: int) -> np.ndarray:
    """Training rows. Those with an entity tell the most, so they are taken first."""
    rows = np.random.default_rng(seed).permutation(data.training_rows)
    true = [data.true["train"][row] for row in rows]
    order = np.argsort([set(tags) == {OUTSIDE} for tags in true], kind="stable")
    sizes = np.array(list(map(len, true)))[order]
    return np.sort(rows[order][sizes.cumsum() - sizes < _MOST_WORDS])


def _error(run: Run, data: TaggedData, candidate: Candidate, rows: np.ndarray) -> float:
    """The squared error of the words' out-of-fold answers."""
    sentences = Sentences(data.files["train"], rows, [data.true["train"][row] for row in rows], data.tags)
    states = _states(run, candidate, sentences)
    first_tokens, of_tokens = sentences.tokenized.first_tokens, sentences.tokenized.words_of_tokens
    sums = np.zeros((len(first_tokens), states.shape[1]), np.float32)
    np.add.at(sums, of_tokens, states)
    features = np.hstack([states[first_tokens], sums / np.bincount(of_tokens, minlength=len(sums)).clip(1)[:, None]])
    features = (features - features.mean(0)) / (features.std(0) + 1e-6)
    true, has_tag = np.eye(len(data.tags.names))[sentences.token_tags[first_tokens]], sentences.is_counted[first_tokens]
    folds = sentences.sentence_of_tokens[first_tokens] * FOLDS // len(rows)

    def answer(known: np.ndarray, held: np.ndarray) -> np.ndarray:
        known = known & has_tag if (known & has_tag).any() else has_tag  # a single sentence has no other folds
        return Ridge(alpha=features.shape[1]).fit(features[known], true[known]).predict(features[held])

    found = out_of_fold(folds, true.shape[1], answer)
    scores = sentences.score(sentences.answers(found[of_tokens]))
    metric = "f1" if "f1" in scores else "accuracy"
    logger.info("  %s, frozen: cross-validated %s %s", candidate.name, metric, shown(scores, metric))
    return float(np.square(found - true)[has_tag].sum())


def _states(run: Run, candidate: Candidate, sentences: Sentences) -> np.ndarray:
    """[tokens, hidden]: the mean of the last four layers, each normalised."""
    runner, tokenizer = run.runner(candidate.model, shared=False), candidate.tokenizer
    encoder, config = runner.model.encoder, runner.model.config
    windows = sentences.tokenize(WordTokenizer(tokenizer, config.max_seq_length))

    def read(batch: dict[str, Tensor]) -> dict[str, Tensor]:
        positions = batch["target_positions"][batch["labels"][0] != IGNORED]
        layers = encoder(batch["input_ids"], batch["attention_mask"], output_hidden_states=True).hidden_states
        layers = [layer.flatten(0, 1)[positions] for layer in layers[-4:] if layer.shape == layers[-1].shape]
        states = torch.layer_norm(torch.stack(layers), layers[0].shape[-1:]).mean(0)
        return {"states": states, "indices": batch["indices"][token_owners(batch)[0][positions]]}

    found = runner.collect(Batches(windows, PackingCollator(tokenizer), "padded"), read)
    return found["states"][found["indices"].argsort(kind="stable")]
