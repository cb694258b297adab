"""A loss on a sample's mean state, which is what a classifier reads. MLM alone asks nothing of it."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional

from bert_hf.data.ragged import IGNORED
from bert_hf.model.kernels import apply_linear
from bert_hf.model.packed import group_means, token_owners
from bert_hf.training.objectives.base import AuxiliaryObjective, Batch


class BagOfWordsLoss(AuxiliaryObjective):
    """From its mean state, through the MLM decoder, a sample must guess each of its masked tokens."""

    names = ("bag_loss",)

    def counts(self, batch: dict[str, np.ndarray]) -> dict[str, float]:
        return {"bag_loss": float(np.count_nonzero(batch["labels"] != IGNORED))}

    def sums(self, model: Any, batch: Batch, states: Tensor) -> dict[str, Tensor]:
        (owners, is_real), targets = token_owners(batch), batch["labels"][0]
        means = functional.layer_norm(group_means(states, owners, is_real, len(batch["starts"])), states.shape[-1:])
        chances = apply_linear(model.mlm.decoder, means).float().log_softmax(-1)  # [samples, vocabulary]
        places = owners[batch["target_positions"]] * chances.shape[1] + targets.clamp(min=0)
        return {"bag_loss": -(chances.flatten().index_select(0, places) * (targets != IGNORED)).sum()}
