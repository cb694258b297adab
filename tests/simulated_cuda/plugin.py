"""Runs the GPU tests on the simulated device: `pytest -p tests.simulated_cuda.plugin -m gpu`."""

import os

import pytest

from tests import simulated_cuda

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_HUB_OFFLINE"] = "1"
simulated_cuda.install()


@pytest.fixture(autouse=True)
def no_fault_is_passed_over(request):
    from tests.simulated_cuda.rules import faults

    if mark := request.node.get_closest_marker("real_gpu"):
        pytest.skip(f"the simulated device has no {mark.args[0]}")
    faults.clear()
    yield
    assert bool(faults) == bool(request.node.get_closest_marker("planted_fault")), faults
