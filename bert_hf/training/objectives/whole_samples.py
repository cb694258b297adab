"""Losses on a sample's mean state, which is what a classifier reads. MLM alone asks nothing of it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bert_hf.data.ragged import IGNORED
from bert_hf.model.packed import group_means, token_owners
from bert_hf.training.objectives.base import Batch, StateObjective


class WholeSampleLoss(StateObjective):
    """From its mean state, a sample must guess the bag of its masked tokens, and the topics of its unmasked text.

    Args:
        topics: [vocabulary, topics], what each token adds to a text's topics. It is read when training starts.
        width: The encoder's hidden size.
    """

    names = ("bag_loss", "topic_loss")

    def __init__(self, topics: Tensor, width: int) -> None:
        super().__init__()
        self.topics = nn.Parameter(topics, requires_grad=False)  # a parameter, so that every process is sent it
        self.to_topics = nn.Linear(width, topics.shape[1])

    def counts(self, batch: dict[str, np.ndarray]) -> dict[str, float]:
        return {"bag_loss": float(np.count_nonzero(batch["labels"] != IGNORED)), "topic_loss": len(batch["starts"])}

    def positions(self, batch: Batch) -> None:
        return None

    def sums(self, model: Any, batch: Batch, states: Tensor) -> dict[str, Tensor]:
        (owners, is_real), samples = token_owners(batch), len(batch["starts"])
        means = functional.layer_norm(group_means(states, owners, is_real, samples), states.shape[-1:])
        places, targets = batch["target_positions"], batch["labels"][0]
        is_target, targets = targets != IGNORED, targets.clamp(min=0)

        chances = model.mlm.decoder(means).float().log_softmax(-1)  # [samples, vocabulary]
        of_targets = chances.flatten().index_select(0, owners[places] * chances.shape[1] + targets)

        shown = batch["input_ids"].flatten()
        unmasked = shown.index_add(0, places, (targets - shown[places]) * is_target)
        topics = group_means(self.topics[unmasked], owners, is_real, samples)
        likeness = torch.cosine_similarity(self.to_topics(means).float(), topics)
        # A sample with nothing masked has nothing to guess.
        is_masked = likeness.new_zeros(samples).index_add(0, owners[places], is_target.float()) > 0
        return {"bag_loss": -(of_targets * is_target).sum(), "topic_loss": ((1 - likeness) * is_masked).sum()}

    def score(
        self, model: Any, batch: Batch, states: Tensor, with_predictions: bool
    ) -> tuple[dict[str, Tensor], Batch]:
        """Nothing: `eval_loss` stays the loss of MLM, and so compares across recipes."""
        return {}, {}

    def metrics(self, sums: dict[str, float], counts: dict[str, float]) -> dict[str, float]:
        return {}
