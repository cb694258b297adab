"""The GPU tests, on the simulated device. It takes over the process that it is in, so it gets one of its own."""

import re

import pytest

from tests import simulated_cuda
from tests.support import finish, start


@pytest.mark.skipif(not simulated_cuda.can_be_built(), reason="the simulated device needs Linux and g++")
def test_the_gpu_tests_pass_and_planted_faults_are_caught():
    files = ["tests/gpu", "tests/simulated_cuda/planted_faults.py"]
    output = finish(start("-m", "pytest", "-q", "-p", "tests.simulated_cuda.plugin", "-m", "gpu", *files), seconds=900)
    passed, skipped = map(int, re.search(r"(\d+) passed, (\d+) skipped", output).groups())
    assert passed > 30 and skipped == 3, output  # those three need a real GPU
