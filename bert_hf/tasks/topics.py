"""What documents are about, by latent semantic analysis: terms are alike if they occur in the same documents.

A term is a token, or a common pair of neighbouring tokens, such as "not good".
"""

from collections.abc import Callable

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from bert_hf.training.objectives import Topics

COUNTED_TOKENS = 10_000_000  # of a corpus; counting them takes a few seconds
_FEWEST_DOCUMENTS = 20  # added to each term's count, so that chance does not make a rare term look telling


@torch.no_grad()
def fit_topics(topics: Topics, tokens: np.ndarray, documents: np.ndarray) -> None:
    """`tokens` is running text, flat, and `documents` has the number of each token's document.

    Over the terms of that text, the vectors have a mean of 0 and a mean square length of 1.
    """
    ids = torch.from_numpy(tokens).long()
    pairs, counts = np.unique(topics.pair_keys(ids).numpy(), return_counts=True)
    commonest = np.sort(pairs[np.argsort(-counts, kind="stable")[: len(topics.pairs)]])
    topics.pairs[len(topics.pairs) - len(commonest) :] = torch.from_numpy(commonest)

    terms, size = np.append(tokens, topics.pair_terms(ids).numpy()), len(topics.vectors)
    counted = terms != topics.no_term
    places = np.tile(documents, 2)[counted], terms[counted]
    has_term = sparse.csr_array((np.ones(counted.sum(), np.float32), places), (documents[-1] + 1, size)).sign()
    # One over the root, as in correspondence analysis. With TF-IDF's logarithm, the commonest words blur all topics.
    weights = (has_term.sum(0) + _FEWEST_DOCUMENTS) ** -0.5
    to_unit_length = sparse.diags_array((has_term @ weights**2) ** -0.5)
    profiles = to_unit_length @ has_term @ sparse.diags_array(weights)
    usual = profiles.mean(0)

    def spread_along(directions: Tensor) -> Tensor:
        of_documents = profiles @ directions.numpy() - usual @ directions.numpy()
        # The second part keeps the directions apart where there are fewer documents than topics.
        return torch.from_numpy(profiles.T @ of_documents) + 1e-3 * directions

    vectors = (
        main_directions(spread_along, size, topics.vectors.shape[1], rounds=4) * torch.from_numpy(weights)[:, None]
    )
    shares = torch.from_numpy(np.bincount(terms[counted], minlength=size) / counted.sum()).float()
    vectors = (vectors - shares @ vectors) * (shares > 0)[:, None]
    topics.vectors.copy_(vectors / (shares @ vectors.square().sum(1)).sqrt().clamp(min=1e-12))


def main_directions(spread_along: Callable[[Tensor], Tensor], size: int, count: int, rounds: int) -> Tensor:
    """[size, count]: where some data varies most. `spread_along` multiplies by its covariance.

    This is subspace iteration. An SVD's signs would hang on rounding, and so on the thread count.
    """
    directions = torch.randn(size, count)
    for _ in range(rounds):
        directions = torch.linalg.qr(spread_along(directions)).Q
    return directions
