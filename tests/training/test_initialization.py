import numpy as np
import pytest
import torch

from bert_hf.model import BertHFForPreTraining
from bert_hf.model.layers import rotations
from bert_hf.tasks.pretraining.initialization import initialize_from_text, word_vectors
from tests.support import pretrain_tiny, tiny_model, weights


def grammar(tokens=30_000):
    """Tokens 5-14, 15-24 and 25-34 are three parts of speech, which follow each other in turn."""
    return 5 + np.arange(tokens) % 3 * 10 + np.random.default_rng(0).integers(0, 10, tokens)


def test_tokens_with_like_neighbours_get_like_vectors():
    torch.manual_seed(0)
    vectors = word_vectors(grammar(), 50, 16)
    likeness = vectors[5:35] @ vectors[5:35].T / 16
    same = torch.arange(30)[:, None] // 10 == torch.arange(30) // 10
    assert likeness[same].min() > 0.5 and likeness[~same].max() < 0
    assert not vectors[:5].any() and not vectors[35:].any()


@pytest.mark.parametrize("seed", range(12))
def test_any_text_gives_finite_vectors_that_rounding_hardly_moves(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    tokens, width = rng.zipf(1.5, rng.choice([1, 2, 30, 5000])).clip(max=299), int(rng.choice([2, 32, 512]))
    torch.manual_seed(0)
    vectors = word_vectors(tokens, 300, width)
    normalize = torch.nn.functional.normalize
    monkeypatch.setattr("torch.nn.functional.normalize", lambda *a, **k: normalize(*a, **k) * (1 + 2e-7))
    torch.manual_seed(0)
    assert vectors.isfinite().all()
    torch.testing.assert_close(word_vectors(tokens, 300, width), vectors, atol=0.02, rtol=0)


def test_the_first_heads_look_at_their_neighbours_and_the_rest_are_left():
    model = tiny_model(BertHFForPreTraining, hidden_size=512, num_attention_heads=8, initializer_range=0.02)
    initialize_from_text(model, grammar(), np.full(50, 3.0))
    positions = torch.arange(40)
    states = model.encoder.embeddings(model.encoder.embeddings.tokens(torch.from_numpy(grammar(40))), positions, None)
    query, key, _ = model.encoder.layers[0].project(states, rotations(positions, 64, model.config.rope_base))
    shares = (torch.einsum("qhd,khd->hqk", query, key) / 8).softmax(-1)
    by_offset = torch.stack([shares.diagonal(offset, 1, 2).mean(1) for offset in range(-4, 5)], 1)
    assert (by_offset[:4].argmax(1) - 4).tolist() == [-1, 1, -2, 2]
    assert by_offset[:4].sum(1).min() > 0.9 and by_offset[4:].max() < 0.05


def test_held_out_text_and_other_recipes_play_no_part(tmp_path, corpus):
    still = {"learning_rate": 0, "max_steps": 1}
    for name, text in (("a", "the film was splendid\n" * 50), ("b", "yes yes dreadful music\n" * 50)):
        (tmp_path / f"{name}.txt").write_text(text)
        pretrain_tiny(corpus, tmp_path / name, validation_file=[str(tmp_path / f"{name}.txt")], **still)
    torch.testing.assert_close(weights(tmp_path / "a"), weights(tmp_path / "b"), rtol=0, atol=0)
    assert weights(tmp_path / "a")["mlm.decoder.bias"].std() > 0.5
    for name, options in (("bert", {"recipe": "bert"}), ("random", {"initialization": "random"})):
        pretrain_tiny(corpus, tmp_path / name, **options, **still)
        assert not weights(tmp_path / name)["mlm.decoder.bias"].any()
