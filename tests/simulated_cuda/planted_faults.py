"""Mistakes that work on a CPU and fail on a GPU. The simulated device must catch each of them."""

import pytest
import torch

from bert_hf.model import attention
from bert_hf.training.objectives import MaskedTokenLoss
from tests.gpu.test_steps import distance, gradients_of
from tests.simulated_cuda.rules import faults

pytestmark = pytest.mark.gpu


class Scaled(MaskedTokenLoss):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def sums(self, model, batch, states):
        return {"mlm_loss": super().sums(model, batch, states)["mlm_loss"] * self.factor(batch)}


@pytest.mark.planted_fault
@pytest.mark.parametrize(
    ("factor", "message"),
    [
        (lambda batch: batch["lengths"].max().item(), "waits for the device"),
        (lambda batch: batch["lengths"][batch["lengths"] > 5].sum(), "waits for the device"),
        (lambda batch: torch.tensor(2.0, device="cuda"), "copied from the host"),
    ],
)
def test_waiting_within_a_graph_is_caught(factor, message):
    gradients_of(True, loss=Scaled(factor), num_hidden_layers=1)
    assert message in faults[0]


@pytest.mark.planted_fault
def test_a_tensor_left_on_the_host_is_caught():
    with pytest.raises(RuntimeError, match="two devices"):
        gradients_of(False, loss=Scaled(lambda batch: (batch["lengths"] - torch.arange(8)).sum()))


@pytest.mark.planted_fault
def test_flash_attention_past_its_limits_is_caught(monkeypatch):
    monkeypatch.setattr(attention, "_suits_flash_attention", lambda *_: True)
    with pytest.raises(RuntimeError, match="head size of 26"):
        gradients_of(False, dtype=torch.bfloat16, longest=400, hidden_size=52)


def test_a_python_value_that_a_graph_freezes_gives_other_gradients():
    def gradients(graphs):
        steps = iter(range(1, 100))
        return gradients_of(graphs, loss=Scaled(lambda _: next(steps)), num_hidden_layers=1)[0]

    assert distance(gradients(True), gradients(False)) > 0.1
