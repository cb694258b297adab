"""What documents are about, by latent semantic analysis: tokens are alike if they stand in the same documents."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

TOPICS = 64


def topic_vectors(tokens: np.ndarray, documents: np.ndarray, vocabulary: int) -> Tensor:
    """[vocabulary, TOPICS]. Summed over a text's tokens, they give its topics; over all the text, about 0.

    `tokens` is running text, flat, and `documents` has the number of each token's document.
    """
    from sklearn.feature_extraction.text import TfidfTransformer  # `predict` must not pay for importing it

    counts = sparse.csr_matrix((np.ones(len(tokens), np.float32), (documents, tokens)), (documents[-1] + 1, vocabulary))
    weighting = TfidfTransformer(sublinear_tf=True).fit(counts)
    profiles = weighting.transform(counts)
    usual = torch.from_numpy(np.asarray(profiles.mean(0))[0])

    # The main directions, by subspace iteration. An SVD's signs would hang on rounding, and so on the thread count.
    directions = torch.randn(vocabulary, TOPICS)
    for _ in range(4):
        of_documents = profiles @ directions.numpy() - (usual @ directions).numpy()
        directions = torch.linalg.qr(torch.from_numpy(profiles.T @ of_documents) + 1e-3 * directions).Q
    vectors = directions * torch.from_numpy(weighting.idf_).float()[:, None]
    shares = torch.from_numpy(np.bincount(tokens, minlength=vocabulary) / len(tokens)).float()
    return (vectors - shares @ vectors) * (shares > 0)[:, None]
