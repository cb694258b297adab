"""A loss that keeps in each token's state what that token says about its document's subject."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bert_hf.data.ragged import IGNORED
from bert_hf.model.kernels import apply_linear
from bert_hf.model.packed import group_means, token_owners
from bert_hf.training.objectives.base import AuxiliaryObjective, Batch

_TOPICS, _PAIRS = 64, 32768
_WEIGHT = 2.0  # beside MLM. More helps a classifier a little, and raises the MLM loss by over 0.1


class BagOfWordsLoss(AuxiliaryObjective):
    """From its mean state, through the MLM decoder, a sample must predict each of its masked tokens."""

    names = ("bag_loss",)

    def counts(self, batch: dict[str, np.ndarray]) -> dict[str, float]:
        return {"bag_loss": float(np.count_nonzero(batch["labels"] != IGNORED))}

    def sums(self, model: Any, batch: Batch, states: Tensor) -> dict[str, Tensor]:
        (owners, is_real), targets = token_owners(batch), batch["labels"][0]
        means = functional.layer_norm(group_means(states, owners, is_real, len(batch["starts"])), states.shape[-1:])
        log_probabilities = apply_linear(model.mlm.decoder, means).float().log_softmax(-1)  # [samples, vocabulary]
        places = owners[batch["target_positions"]] * log_probabilities.shape[1] + targets.clamp(min=0)
        return {"bag_loss": -(log_probabilities.flatten().index_select(0, places) * (targets != IGNORED)).sum()}


class Topics(nn.Module):
    """What each token, and each common pair of neighbouring tokens, adds to a text's topics. It starts empty.

    The tables are parameters that are never trained, so that they are checkpointed and sent to every process.
    """

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.vocabulary, self.no_term = vocabulary, vocabulary + _PAIRS
        self.pairs = nn.Parameter(torch.full((_PAIRS,), -1), requires_grad=False)  # their keys, sorted
        # A row for each token, then one for each pair, and last one of zeros for all other pairs.
        self.vectors = nn.Parameter(torch.zeros(self.no_term + 1, _TOPICS), requires_grad=False)

    def pair_keys(self, ids: Tensor) -> Tensor:
        """A number for each token together with the one before it."""
        return ids.roll(1) * self.vocabulary + ids

    def pair_terms(self, ids: Tensor) -> Tensor:
        """For each token, the row of the pair that it ends."""
        keys = self.pair_keys(ids)
        places = torch.searchsorted(self.pairs, keys).clamp(max=_PAIRS - 1)
        return torch.where(self.pairs[places] == keys, self.vocabulary + places, self.no_term)

    def forward(self, ids: Tensor) -> Tensor:
        """[tokens, topics], for flat `ids`."""
        return self.vectors[ids] + self.vectors[self.pair_terms(ids)]


class TopicLoss(AuxiliaryObjective):
    """A linear map of each unmasked token's state must give its topics. A text's mean state then holds the text's.

    Args:
        topics: They are read only once training starts.
        width: The encoder's hidden size.
    """

    names = ("topic_loss",)

    def __init__(self, topics: Topics, width: int) -> None:
        super().__init__()
        self.topics = topics
        self.to_topics = nn.Linear(width, _TOPICS, bias=False)
        nn.init.zeros_(self.to_topics.weight)  # a random map's first errors would drown those of MLM

    def counts(self, batch: dict[str, np.ndarray]) -> dict[str, float]:
        return {"topic_loss": float(batch["lengths"].sum() - np.count_nonzero(batch["labels"] != IGNORED))}

    def sums(self, model: Any, batch: Batch, states: Tensor) -> dict[str, Tensor]:
        shown, places, targets = batch["input_ids"].flatten(), batch["target_positions"], batch["labels"][0]
        is_target = targets != IGNORED
        unmasked = shown.index_add(0, places, (targets - shown[places]) * is_target)
        (owners, is_real), weights = token_owners(batch), is_target.float()
        # Only samples with a target count, so that a run with nothing to predict still shows by its loss of 0.
        has_targets = weights.new_zeros(len(batch["starts"])).index_add(0, owners[places], weights) > 0
        counted = is_real.float().index_add(0, places, -weights) * has_targets[owners]
        errors = (self.to_topics(states).float() - self.topics(unmasked)).square().sum(1)
        return {"topic_loss": _WEIGHT * (errors * counted).sum()}
