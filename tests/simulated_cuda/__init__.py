"""A CUDA device for a machine that has none, so that the GPU's code is run by every test run.

Its tensors say `cuda:0`, so torch's own CUDA autocast and the product's own branches apply. Their memory is the
host's, and the CPU does their arithmetic. It refuses what a GPU refuses: tensors on two devices in one operation,
operators that only a CPU has, inputs that flash attention cannot take, and waiting for the device within a graph.

It has no Triton, real kernels, streams or NCCL, and says nothing of speed.

    pytest -p tests.simulated_cuda.plugin -m gpu
"""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

_SOURCE = Path(__file__).with_name("driver.cpp")


def can_be_built():
    return sys.platform == "linux" and shutil.which("g++") is not None


def install(capability=(8, 0)):
    """For the rest of this process. From capability 8.0, the device has bf16 and flash attention."""
    assert "torch" not in sys.modules, "torch has already found that there is no GPU"
    driver = ctypes.CDLL(_built_driver())
    import torch  # noqa: F401 (it registers its own device guard, which is replaced next)

    driver.replace_device_guard()
    from tests.simulated_cuda import runtime

    runtime.install(capability)


def _built_driver():
    key = hashlib.sha256(_SOURCE.read_bytes() + f"{sys.prefix} {importlib.metadata.version('torch')}".encode())
    library = _SOURCE.parents[2] / "build" / f"simulated-cuda-{key.hexdigest()[:16]}.so"
    if not library.exists():
        torch = Path(importlib.util.find_spec("torch").origin).parent
        library.parent.mkdir(exist_ok=True)
        linking = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib,--no-as-needed", "-lc10", "-ltorch_cpu"]
        unfinished = library.with_suffix(".unfinished")
        command = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{torch}/include", _SOURCE, "-o", unfinished]
        subprocess.run([*command, *linking], check=True)
        unfinished.replace(library)
    return str(library)
