"""Giving a model another tokenizer. Each row of its embeddings follows its token."""

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from bert_hf.data.tokenizer import spellings, text_backend


@torch.no_grad()
def change_vocabulary(model: PreTrainedModel, old: PreTrainedTokenizerBase, new: PreTrainedTokenizerBase) -> None:
    """A token that both have keeps its row. A new one starts as the mean of its old pieces, or else at random."""
    old_ids, new_ids = old.get_vocab(), new.get_vocab()
    if old_ids == new_ids:
        return
    if old_ids.items() <= new_ids.items():  # tokens were only added
        kept, size = len(old), max(len(new), model.config.vocab_size)
        sources = _old_pieces(old, new, range(kept, len(new)))
    else:
        kept, size = 0, len(new)
        sources = _old_pieces(old, new, range(len(new)))

    def by_token() -> list[Tensor]:
        decoder = model.get_output_embeddings()
        return [model.get_input_embeddings().weight, *(decoder.parameters() if decoder else ())]

    # The same generator for each table, since the decoder's may be the embeddings' own.
    rows = [_new_rows(table[: len(old)], sources, torch.Generator().manual_seed(0)) for table in by_token()]
    with torch.random.fork_rng(devices=[]):
        model.resize_token_embeddings(size, mean_resizing=False)
    for table, new_rows in zip(by_token(), rows, strict=True):
        table[kept : len(new)] = new_rows
    if model.config.backbone is not None:
        model.config.backbone = model.config.backbone | {"vocab_size": size}


def _old_pieces(old: PreTrainedTokenizerBase, new: PreTrainedTokenizerBase, tokens: range) -> list[list[int]]:
    """For each of the new tokenizer's `tokens`, the old ids that spell the same; none if the old one cannot."""
    roles = {
        new.convert_tokens_to_ids(token): old.convert_tokens_to_ids(old.special_tokens_map[role])
        for role, token in new.special_tokens_map.items()
        if role in old.special_tokens_map
    }
    backend, old_spellings, new_spellings = text_backend(old), spellings(old), spellings(new)
    by_spelling = {spelling: token for token, spelling in enumerate(old_spellings) if "\ufffd" not in spelling}
    word = backend.encode("a", add_special_tokens=False).ids

    def pieces(token: int) -> list[int]:
        spelling = new_spellings[token]
        if token in roles:
            return [roles[token]]
        if spelling and spelling in by_spelling:
            return [by_spelling[spelling]]
        if "\ufffd" in spelling:  # a part of a character's bytes, which only a tokenizer of the same kind has
            same = backend.token_to_id(new.convert_ids_to_tokens(token))
            return [] if same is None else [same]
        # After another word, so that a tokenizer does not take the token for the start of a text.
        ids = backend.encode(f"a{spelling}", add_special_tokens=False).ids
        ids = ids[len(word) :] if ids[: len(word)] == word else backend.encode(spelling, add_special_tokens=False).ids
        return [] if old.unk_token_id in ids else ids

    return [pieces(token) for token in tokens]


def _new_rows(table: Tensor, sources: list[list[int]], generator: torch.Generator) -> Tensor:
    """[len(sources), ...]. Random rows have the mean and spread of the old ones, so that they can be told apart."""
    rows = table.mean(0) + table.std(0) * torch.randn(len(sources), *table.shape[1:], generator=generator)
    for row, pieces in enumerate(sources):
        if pieces:
            rows[row] = table[pieces].mean(0)
    return rows
