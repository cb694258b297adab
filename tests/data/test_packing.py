import numpy as np
import pytest

from bert_hf.data.batches import StepSampler
from bert_hf.data.packing import Packer
from bert_hf.data.ragged import IGNORED
from tests.support import random_samples


@pytest.mark.parametrize("layout", ["anywhere", "cpu", "gpu", "graphs"])
def test_every_token_and_target_is_laid_out_once(layout):
    rng = np.random.default_rng(0)
    for seed in range(60):
        longest = int(rng.choice([5, 64, 100, 700]))
        samples = random_samples(rng.integers(1, longest + 1, rng.integers(1, 40)), seed)
        batch = Packer(0, longest, layout, target_share=0.01)(samples)  # far fewer targets than there are
        slots = np.concatenate(
            [start + np.arange(size) for start, size in zip(batch["starts"], samples.lengths, strict=True)]
        )
        width = batch["input_ids"].shape[1]
        assert (batch["starts"] // width == (batch["starts"] + samples.lengths - 1) // width).all()
        assert (batch["input_ids"].flat[slots] == samples.input_ids).all()
        assert np.count_nonzero(batch["input_ids"]) == len(slots)
        assert not batch["position_ids"].flat[batch["starts"]].any()
        real, wanted = batch["labels"][0] != IGNORED, samples.targets != IGNORED
        assert (batch["target_positions"][real] == slots[wanted]).all()
        assert (batch["labels"][0][real] == samples.targets[wanted]).all()
        if "boundaries" in batch:
            assert set(batch["starts"]) | {batch["input_ids"].size} <= set(batch["boundaries"])


def test_a_run_has_few_shapes_and_little_padding():
    rng, packer = np.random.default_rng(0), Packer(0, 64, "graphs", target_share=0.3, spread=17)
    batches = [packer(random_samples(rng.integers(5, 65, 512), seed)) for seed in range(50)]
    assert len({(batch["input_ids"].shape, batch["labels"][0].shape) for batch in batches}) <= 5
    assert sum(batch["lengths"].sum() for batch in batches) > 0.95 * sum(batch["input_ids"].size for batch in batches)


@pytest.mark.parametrize("size", [16, 32, 256])
@pytest.mark.parametrize(("median", "longest"), [(12, 64), (30, 512), (200, 512), (300, 2048)])
def test_texts_of_mixed_length_need_few_graphs(size, median, longest):
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(np.log(median), 0.8, (100, size)).astype(int).clip(3, longest)
    packer = Packer(0, longest, "graphs", target_share=0.3, spread=lengths.std())
    shapes = {tuple(values.shape for values in packer(random_samples(batch)).values()) for batch in lengths}
    assert len(shapes) <= 8


@pytest.mark.parametrize(("accumulation", "ranks"), [(1, 2), (2, 1), (8, 1), (2, 3)])
def test_a_steps_samples_do_not_depend_on_how_they_are_dealt(accumulation, ranks):
    whole = [set(indices) for _, indices in StepSampler(samples=27, global_batch=8, seed=5)]
    dealt = [
        list(StepSampler(samples=27, global_batch=8, accumulation=accumulation, rank=rank, ranks=ranks, seed=5))
        for rank in range(ranks)
    ]
    for step, expected in enumerate(whole):
        parts = [indices for turns in dealt for _, indices in turns[step * accumulation :][:accumulation]]
        assert sorted(np.concatenate(parts)) == sorted(expected)
    assert set().union(*whole) == set(range(27))
