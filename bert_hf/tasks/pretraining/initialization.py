"""A better start than noise for a new encoder. Only weights are set, so the model stays what it would have been.

From noise, a run spends its first millions of tokens on learning how common each token is, which tokens are alike, and
that a token's neighbours matter. Counting gives the first two in seconds, and the third can be written down.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bert_hf.model import BertHFForPreTraining
from bert_hf.model.layers import Block, angles
from bert_hf.tasks.pretraining.data import PretrainingData
from bert_hf.tasks.topics import COUNTED_TOKENS, fit_topics, main_directions
from bert_hf.training.objectives import Topics

_OFFSETS = (-1, 1, -2, 2)
_MOST_WORDS, _MOST_CONTEXTS = 32768, 512  # the commonest tokens that get a vector, and that count as neighbours
_LOGIT_SPREAD = 0.8  # of the untrained decoder, which sets the size of the embeddings
_NOISE = 0.5  # beside a word vector of size 1; it tells apart tokens that have the same neighbours
_TOPIC_WEIGHT = 0.4  # beside a word vector of size 1. Telling tokens have long topic vectors, and "the" a short one
_COMMON = 0.5  # a part that all embeddings share. With no biases, nothing else lets a head ignore what a token is
_PEAK_SCORE = 8.0
_SLOWEST_TURN = 0.12  # radians a position; slower rotations cannot tell neighbours apart


def initialize(model: BertHFForPreTraining, data: PretrainingData, topics: Topics | None, from_text: bool) -> None:
    """Finds the `topics`, if the run trains on any; and with `from_text`, sets the model's weights."""
    tokens, documents = data.corpus.running_text(COUNTED_TOKENS)
    with torch.random.fork_rng(devices=[]):
        if topics:
            fit_topics(topics, tokens, documents)
        if from_text:
            of_tokens = topics.vectors[: model.config.vocab_size] if topics else None
            initialize_from_text(model, tokens, data.frequency_losses, of_tokens)


@torch.no_grad()
def initialize_from_text(
    model: BertHFForPreTraining, tokens: np.ndarray, frequency_losses: np.ndarray, topics: Tensor | None = None
) -> None:
    """`tokens` is running training text, flat; `frequency_losses` has -log of each token's frequency.

    `topics`, [vocabulary, any], also makes tokens alike that occur in the same documents.
    """
    table, decoder = model.encoder.embeddings.tokens.weight, model.mlm.decoder
    vocabulary, width = table.shape
    common = torch.tensor([1.0, -1.0]).repeat(width // 2)  # of mean 0, so that the norms pass it on
    embeddings = word_vectors(tokens, vocabulary, width) + _NOISE * torch.randn(vocabulary, width)
    if topics is not None:
        embeddings += _TOPIC_WEIGHT * topics @ torch.randn(topics.shape[1], width)
    embeddings -= (embeddings @ common / width)[:, None] * common
    embeddings = functional.normalize(embeddings) + _COMMON * common / width**0.5
    for weight in (table, decoder.weight):
        weight.copy_(_LOGIT_SPREAD * embeddings)
    decoder.bias.copy_(torch.from_numpy(frequency_losses.mean() - frequency_losses))
    if model.config.position_embedding_type == "rotary":
        _aim_heads_at_neighbours(model, common * (1 + _COMMON**2) ** 0.5 / _COMMON / width)


def word_vectors(tokens: np.ndarray, vocabulary: int, width: int) -> Tensor:
    """[vocabulary, width], of mean square 1: alike for tokens with like neighbours, and 0 for those not counted."""
    frequencies = np.bincount(tokens, minlength=vocabulary)
    by_frequency = np.argsort(-frequencies, kind="stable")
    words = by_frequency[: min(np.count_nonzero(frequencies), _MOST_WORDS)]
    profiles = functional.normalize(_associations(by_frequency.argsort()[tokens], len(words)))
    profiles -= profiles.mean(0)

    shape = profiles.shape[1], min(width, len(words))
    reduced = profiles @ main_directions(lambda directions: profiles.T @ (profiles @ directions), *shape, rounds=3)
    variances, axes = torch.linalg.eigh(reduced.T @ reduced)
    evened = reduced @ (axes * variances.clamp(min=1e-3) ** -0.25) @ axes.T  # halfway to equal variances
    spread = torch.linalg.qr(torch.randn(width, len(axes))).Q.T
    vectors = torch.zeros(vocabulary, width)
    vectors[torch.from_numpy(words)] = functional.normalize(evened @ spread, eps=1e-3) * width**0.5
    return vectors


def _associations(ranks: np.ndarray, words: int) -> Tensor:
    """[words, offsets * contexts]: positive pointwise mutual information. In `ranks`, 0 is the commonest token."""
    contexts = min(words, _MOST_CONTEXTS) + 1  # the last stands for all rarer tokens
    cells, neighbours = ranks.clip(max=words) * contexts, ranks.clip(max=contexts - 1)
    parts = []
    for offset in _OFFSETS:
        pairs = np.bincount(cells + np.roll(neighbours, -offset), minlength=(words + 1) * contexts)
        counts = torch.from_numpy(pairs).view(-1, contexts)[:words].float()
        expected = counts.sum(1, keepdim=True) * (counts.sum(0) / counts.sum())
        parts.append((counts / expected.clamp(min=1e-12)).clamp_(min=1).log_() / abs(offset) ** 0.5)
    return torch.cat(parts, 1)


def _aim_heads_at_neighbours(model: BertHFForPreTraining, reads_one: Tensor) -> None:
    """Each layer's first heads get a constant query and key, turned so that their score peaks at one offset each.

    Half of the heads at least stay as they are: with none that sees the whole text, NSP and classifiers learn slowly.
    `reads_one` [hidden] gives 1 on any normalised embedding.
    """
    heads = model.config.num_attention_heads
    size = model.config.hidden_size // heads
    turns = angles(torch.tensor(1), size, model.config.rope_base)
    turns = turns[turns > _SLOWEST_TURN, None]
    row = reads_one * (_PEAK_SCORE * size**0.5 / len(turns)) ** 0.5
    for layer in (module for module in model.modules() if isinstance(module, Block)):
        queries, keys, _ = layer.qkv.weight.view(3, heads, 2, size // 2, -1)[:, :, :, : len(turns)]
        for query, key, offset in zip(queries, keys, _OFFSETS[: heads // 2], strict=False):
            query += torch.stack(((turns * offset).cos(), (turns * offset).sin())) * row
            key[0] += row
