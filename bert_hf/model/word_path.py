"""The word path: a sparse linear layer over hashed terms of a text, added to a model's logits.

A classifier's terms are the tokens before any cut, and pairs of them; a tagger's are in word_tags.py. The weights are
buffers: they are fitted apart from the encoder, and training leaves them as they are.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .configuration_bert_hf import BertHFConfig

MOST_TOKENS = 16_384  # of one text, some thirty pages
_PRIME, _BASE = 2**29 - 3, 1_000_003  # of the hash. Four times the prime still fits in 32 bits
_IN_BOTH, _OVERLAP = 2, 3  # a term is 4 * hash + (0: in the first text alone; 1: in the second alone; or one of these)
_OVERLAP_WEIGHT = 3.0


def hashed(first: Any, second: Any) -> Any:
    """Takes NumPy arrays or tensors."""
    return ((first + 1) * _BASE + second + 1) % _PRIME


def token_terms(ids: Any) -> Any:
    """The terms of single tokens. Takes a NumPy array or a tensor."""
    return 4 * (ids + 1)


def text_terms(input_ids: Tensor, mask: Tensor, config: BertHFConfig) -> tuple[Tensor, Tensor]:
    """Each row's terms and their values, both [rows, places]. A term counts once, and spare places have the value 0."""
    is_real = mask.bool()
    if torch.compiler.is_exporting() or mask.shape[1] > MOST_TOKENS:  # for one short text, each operation counts
        is_real = is_real & (mask.long().cumsum(1) <= MOST_TOKENS)
    ids = torch.where(is_real, input_ids.long(), -1)
    # Each token stands twice: after -1, which gives its own term, and after the token before it.
    firsts, seconds = functional.pad(ids[:, :-1], (ids.shape[1] + 1, 0), value=-1), torch.cat([ids, ids], 1)
    terms, reads_pairs = 4 * hashed(firsts, seconds), len(config.text_columns or ()) == 2
    if reads_pairs:
        terms = terms + _shifted((ids == config.sep_token_id) * is_real.long()).cumsum(1).clamp(max=1).repeat(1, 2)
    terms = (terms * (seconds >= 0)).sort(1).values  # spare places come first, with the term 0
    before = _shifted(terms)
    counts = terms != before
    if not reads_pairs:
        return terms, counts * counts.sum(1, keepdim=True, dtype=torch.float32).clamp(min=1).rsqrt()

    # Once they are sorted, an n-gram that both texts have stands as 4 * hash and then 4 * hash + 1.
    last_of_its_kind = (terms != functional.pad(terms[:, 1:], (0, 1))) & (terms > 0)
    is_shared = counts & (terms == before + 1) & (terms % 4 == 1)
    is_first_of_shared = functional.pad(is_shared[:, 1:].long(), (0, 1)).bool()
    counts = torch.where(terms % 4 == 0, last_of_its_kind & ~is_first_of_shared, counts)
    total = counts.sum(1, keepdim=True).clamp(min=1).float()
    terms = functional.pad(torch.where(is_shared, terms - 1 + _IN_BOTH, terms), (0, 1), value=_OVERLAP)
    return terms, torch.cat([counts / total.sqrt(), _OVERLAP_WEIGHT * is_shared.sum(1, keepdim=True) / total], 1)


def _shifted(values: Tensor) -> Tensor:
    """[rows, width], one column to the right."""
    return functional.pad(values, (1, 0))[:, :-1]


class WordPath(nn.Module):
    def __init__(self, config: BertHFConfig) -> None:
        super().__init__()
        self.config = config
        self.terms = nn.Buffer(torch.zeros(config.word_terms, dtype=torch.int32))  # in ascending order
        self.weight = nn.Buffer(torch.zeros(config.word_terms, config.num_labels))

    def forward(self, input_ids: Tensor, mask: Tensor) -> Tensor:
        """A classifier's logits, [rows, labels]. The rows may be padded on either side."""
        return self.look_up(*text_terms(input_ids, mask, self.config))

    def look_up(self, terms: Tensor, values: Tensor | float = 1.0) -> Tensor:
        """[rows, labels], from [rows, terms]. A term that is not known adds nothing."""
        terms = terms.int()
        exports = torch.compiler.is_exporting()  # ONNX has neither searchsorted nor a quick embedding_bag
        places = self._bisect(terms) if exports else torch.searchsorted(self.terms, terms)
        places = places.clamp(max=len(self.terms) - 1)
        values = (values * (self.terms[places] == terms)).to(self.weight.dtype)
        if exports:
            return (values[:, None] @ self.weight[places])[:, 0]
        return functional.embedding_bag(places, self.weight, mode="sum", per_sample_weights=values)

    def _bisect(self, terms: Tensor) -> Tensor:
        """The place of the last known term that is no greater than each of `terms`."""
        places = torch.zeros_like(terms, dtype=torch.long)
        for bit in reversed(range(len(self.terms).bit_length())):
            further = (places + 2**bit).clamp(max=len(self.terms) - 1)
            places = torch.where(self.terms[further] <= terms, further, places)
        return places
