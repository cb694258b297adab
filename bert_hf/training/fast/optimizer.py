"""Clipping, AdamW and Muon as one piece of work that a CUDA graph can replay."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adamw import adamw
from transformers import TrainingArguments

from bert_hf.inference.operators import product
from bert_hf.model.layers import Block
from bert_hf.training.fast.gradients import Gradients

_MUON_MOMENTUM = 0.95
_NUMBERS_IN_CACHE = 2**21  # a CPU takes Muon's matrices a few at a time
Quintic = tuple[float, float, float]  # maps a singular value x to a x + b x^3 + c x^5

# Each is the minimax fit to 1 over the range that the one before leaves (the method of Amsel et al., 2025), with 4% to
# spare at the top for rounding. Together they take all of [0.004, 1] to within 18% of 1.
_ROUNDS: list[tuple[Quintic, Quintic]] = [
    ((6.819, -17.494, 11.766), (3.945, -3.387, 0.762)),
    ((3.610, -2.981, 0.663), (2.367, -1.630, 0.368)),
]


class FusedOptimizer(torch.optim.Optimizer):
    """AdamW on everything; or Muon on the blocks' matrices, batched by shape, and AdamW on the rest."""

    def __init__(self, gradients: Gradients, args: TrainingArguments, decayed_names: list[str], muon: bool) -> None:
        """`decayed_names` are names within `gradients`, which holds the model and the objective."""
        blocks = [module for module in gradients.modules() if isinstance(module, Block)]
        in_blocks = {weight for block in blocks for weight in block.parameters()}
        groups = defaultdict(list)
        for name, weight in gradients.named_parameters():
            if weight.requires_grad:
                muon_shape = weight.shape if muon and weight.ndim == 2 and weight in in_blocks else None
                groups[muon_shape, name in decayed_names].append(weight)
        super().__init__(
            [
                {"params": weights, "muon": shape is not None, "weight_decay": args.weight_decay if decayed else 0.0}
                for (shape, decayed), weights in groups.items()
            ],
            # "fused" makes load_state_dict put the step counts on the device.
            {"lr": args.learning_rate, "fused": True},
        )
        self.gradients, self.args = gradients, args
        self.gradient_norm = torch.zeros((), device=gradients.flat.device)

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        rates = np.array([group["lr"] for group in self.param_groups], np.float32)
        self.gradients.replayer(self._update, {"rates": rates})

    @torch.no_grad()
    def _update(self, inputs: dict[str, Tensor]) -> None:
        flat = self.gradients.flat
        torch.sqrt(flat @ flat, out=self.gradient_norm)
        excess = (self.gradient_norm / (self.args.max_grad_norm or torch.inf)).clamp(min=1)
        for group, rate in zip(self.param_groups, inputs["rates"], strict=True):
            (self._muon if group["muon"] else self._adamw)(group, rate, excess)

    def _adamw(self, group: dict[str, Any], rate: Tensor, excess: Tensor) -> None:
        weights = group["params"]
        for weight in weights:
            if not self.state[weight]:
                moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                self.state[weight] = {**moments, "step": weight.new_zeros(())}
        means, squares, steps = ([self.state[w][name] for w in weights] for name in ("exp_avg", "exp_avg_sq", "step"))
        adamw(
            weights, [weight.grad for weight in weights], means, squares, [], steps,
            fused=True, grad_scale=excess, amsgrad=False, maximize=False, lr=rate, weight_decay=group["weight_decay"],
            beta1=self.args.adam_beta1, beta2=self.args.adam_beta2, eps=self.args.adam_epsilon,
        )  # fmt: skip

    def _muon(self, group: dict[str, Any], rate: Tensor, excess: Tensor) -> None:
        weights = group["params"]
        state = self.state[weights[0]]  # the group's momenta are one tensor, kept under its first weight
        if not state:
            state["momentum"] = weights[0].new_zeros(len(weights), *weights[0].shape)
        at_once = len(weights) if weights[0].is_cuda else max(1, _NUMBERS_IN_CACHE // weights[0].numel())
        for start in range(0, len(weights), at_once):
            part = slice(start, start + at_once)
            self._muon_step(weights[part], state["momentum"][part], group["weight_decay"], rate, excess)

    def _muon_step(self, weights: list[Any], momentum: Tensor, decay: float, rate: Tensor, excess: Tensor) -> None:
        gradient = torch.stack([weight.grad for weight in weights]).div_(excess)
        momentum.lerp_(gradient, 1 - _MUON_MOMENTUM)
        direction = gradient.lerp_(momentum, _MUON_MOMENTUM)
        update = orthogonalize(direction, self.gradients.dtype)
        # This scale gives the update the size of a typical AdamW one, so that both share a learning rate.
        direction.copy_(update).mul_(rate * (0.2 * max(weights[0].shape) ** 0.5))
        if decay:
            torch._foreach_mul_(weights, 1 - rate * decay)
        torch._foreach_sub_(weights, direction.unbind())


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """[count, rows, columns], with each matrix's singular values pushed towards 1, computed in `dtype`.

    A round's two steps work on the small Gram matrix, and touch the large one once. Each step amplifies that matrix's
    rounding errors, so the second round makes it afresh.
    """
    tall = matrices.shape[1] > matrices.shape[2]
    # Scaled before the cast, since small gradients would underflow in fp16. From here on, all is within its range.
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-12)
    matrices = torch.div(matrices, norms, out=torch.empty_like(matrices, dtype=dtype))
    for first, second in _ROUNDS:
        gram = product(matrices.mT, matrices) if tall else product(matrices, matrices.mT)  # on the shorter side
        factor = _factor(gram, first)
        factor = product(_factor(product(product(factor, gram), factor.mT), second), factor)
        matrices = product(matrices, factor.mT) if tall else product(factor, matrices)
    return matrices


def _factor(gram: Tensor, quintic: Quintic) -> Tensor:
    linear, cubic, fifth = quintic
    factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=fifth)
    factor.diagonal(dim1=1, dim2=2).add_(linear)
    return factor
