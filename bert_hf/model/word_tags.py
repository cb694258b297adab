"""From a tagger's logits for tokens to whole words and whole entities, with nothing to go by but the token ids.

Everything here is flat, [tokens, ...]: texts stand one after another, with special tokens or padding between them.
There is no loop whose length hangs on the input, so all of it goes into an ONNX graph.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .configuration_bert_hf import BertHFConfig
from .word_path import hashed

CONTINUES, STARTS, CASE_MARK, BOUNDARY = range(4)  # what a token is to its word. A boundary is a word of its own
AFFIX_LENGTHS = (2, 3, 4)
# The columns of the table. All but the first are hashes, and only the shape has case.
_KIND, _FORM, _SHAPE, _PREFIXES, _SUFFIXES, _COLUMNS = 0, 1, 2, slice(3, 6), slice(6, 9), 9
_REACH = 24  # words to each side that can overrule a word's own tag
_NEVER, _LOWEST = -1e4, -50.0  # a logit while decoding, and in the result


class Spelling(nn.Module):
    """What each token of the vocabulary looks like."""

    def __init__(self, config: BertHFConfig) -> None:
        super().__init__()
        self.table = nn.Buffer(torch.zeros(config.vocab_size, _COLUMNS, dtype=torch.int32))

    def forward(self, input_ids: Tensor, mask: Tensor | None = None) -> "WholeWords":
        rows = self.table[input_ids].long()
        return WholeWords(rows, rows[:, _KIND] if mask is None else torch.where(mask != 0, rows[:, _KIND], BOUNDARY))


class WholeWords:
    """There are as many places for words as there are tokens. The spare ones count as boundaries."""

    def __init__(self, rows: Tensor, kinds: Tensor) -> None:
        self._rows, self._kinds = rows, kinds
        self._tokens = torch.arange(kinds.shape[0], device=kinds.device)
        after_a_boundary = functional.pad(kinds, (1, 0), value=BOUNDARY)[:-1] == BOUNDARY
        self.is_first = (kinds == STARTS) | (kinds == BOUNDARY) | after_a_boundary  # [tokens]
        self.of_token = self.is_first.long().cumsum(0) - 1  # [tokens]: the word that each belongs to
        self.first = self._sum(self._tokens * self.is_first)  # [words]: the first token of each
        self.is_boundary = self._sum((kinds != BOUNDARY).long()) == 0  # [words]

    def _sum(self, of_tokens: Tensor) -> Tensor:
        return torch.zeros_like(of_tokens).scatter_add(0, self.of_token, of_tokens)

    def terms(self) -> Tensor:
        """[words, 25]: what the word path knows of each word and of its neighbours, as hashes."""
        rows, is_text = self._rows, self._kinds != CASE_MARK
        places = self._tokens - self.first[self.of_token] + 1
        first, last = rows[self.first], rows[self.first + (self._sum(is_text.long()) - 1).clamp(min=0)]
        is_word = ~self.is_boundary
        form = self._sum(hashed(rows[:, _FORM] * places.clamp(max=64), places) * is_text) % 2**29 * is_word
        shape = hashed(first[:, _SHAPE] + self._sum(rows[:, _FORM] * ~is_text) % 2**29, last[:, _SHAPE]) * is_word
        ending = last[:, _SUFFIXES][:, 1] * is_word

        def near(values: Tensor, offset: int) -> Tensor:
            """Those of the words `offset` further on, and 0 past the ends and past a boundary."""
            if abs(offset) == 2:
                return near(near(values, offset // 2) * is_word, offset // 2)
            return functional.pad(values, (1, 1))[1 + offset :][: values.shape[0]]

        columns = [near(values, offset) for values in (form, shape) for offset in range(-2, 3)]
        columns += [first[:, _FORM], last[:, _FORM], *first[:, _PREFIXES].unbind(1), *last[:, _SUFFIXES].unbind(1)]
        before, after = hashed(near(shape, -1), shape), hashed(shape, near(shape, 1))
        columns += [before, after, hashed(before, after), near(ending, -1), near(ending, 1)]
        columns += [hashed(near(form, -1), form), hashed(form, near(form, 1))]
        return hashed(torch.stack(columns, 1), torch.arange(len(columns), device=form.device))

    def decode(self, logits: Tensor, config: BertHFConfig) -> Tensor:
        """Each token gets its word's logits, such that each token's likeliest tag is that of the best whole answer."""
        of_words = logits.float()[self.first]
        if not config.strict_bio:
            return of_words[self.of_token]
        names = config.label_names
        of_tokens = best_sequences(of_words, self.is_boundary, names)[self.of_token]
        # After a word's first token, B-PER has become I-PER.
        begin, inside = _partners(names, "I", "B", logits.device), _partners(names, "B", "I", logits.device)
        later = torch.maximum(of_tokens, of_tokens[:, begin])
        later = torch.where(inside != torch.arange(len(names), device=logits.device), _NEVER, later)
        return torch.where(self.is_first[:, None], of_tokens, later).clamp(min=_LOWEST)


def _partners(names: list[str], role: str, other: str, device: torch.device) -> Tensor:
    """[tags]: for each tag with this role, the one of its type with the other role; for any other tag, itself."""
    numbers = {name: number for number, name in enumerate(names)}
    found = [numbers.get(other + name[1:], own) if name[:1] == role else own for own, name in enumerate(names)]
    return torch.tensor(found, device=device)


def best_sequences(logits: Tensor, is_boundary: Tensor, names: list[str]) -> Tensor:
    """[words, tags]: the score of the best sequence with that tag at that word, where each entity starts with a B.

    These are Viterbi's scores from the left and from the right. Each pass carries them a word further, for all at once.
    """
    begin, inside = _partners(names, "I", "B", logits.device), _partners(names, "B", "I", logits.device)
    needs_a_start = begin != torch.arange(len(names), device=logits.device)
    at_a_boundary = torch.tensor([0 if name == "O" else _NEVER for name in names], device=logits.device)
    logits = torch.where(is_boundary[:, None], at_a_boundary, logits)
    left, right = torch.zeros_like(logits), torch.zeros_like(logits)
    for _ in range(_REACH):
        ending, starting = logits + left, logits + right
        ending = torch.maximum(ending, ending[:, begin]) - ending.amax(1, keepdim=True)
        fresh = torch.where(needs_a_start, _NEVER, starting).amax(1, keepdim=True)
        new_left = torch.cat([at_a_boundary[None], ending])[:-1] * needs_a_start
        new_right = functional.pad((starting[:, inside] - fresh).clamp(min=0), (0, 0, 0, 1))[1:]
        if not torch.compiler.is_exporting() and torch.equal(left, new_left) and torch.equal(right, new_right):
            break
        left, right = new_left, new_right
    scores = logits + left + right
    return scores - scores.amax(1, keepdim=True)
