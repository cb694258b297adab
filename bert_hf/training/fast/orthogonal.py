"""Muon's orthogonalisation, by four Newton-Schulz steps in two rounds."""

import torch
from torch import Tensor

from bert_hf.inference.operators import product

Quintic = tuple[float, float, float]  # maps a singular value x to a x + b x^3 + c x^5

# Each is the minimax fit to 1 over the range that the one before leaves (the method of Amsel et al., 2025), with 4% to
# spare at the top for rounding. Together they take all of [0.004, 1] to within 18% of 1.
_ROUNDS: list[tuple[Quintic, Quintic]] = [
    ((6.819, -17.494, 11.766), (3.945, -3.387, 0.762)),
    ((3.610, -2.981, 0.663), (2.367, -1.630, 0.368)),
]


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
