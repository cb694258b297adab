"""bert-hf beside stock transformers, on real text. Run `python -m benchmarks --help` in a checkout."""

import os

# A rehearsal takes a GPU's way through the benchmarks on the tests' simulated device, at a toy size. Its figures mean
# nothing. The device must be there before torch is imported, in each process.
REHEARSAL = bool(os.environ.get("REHEARSAL"))
if REHEARSAL:
    from tests import simulated_cuda

    simulated_cuda.install()
