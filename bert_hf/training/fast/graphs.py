"""Replaying work from CUDA graphs. A small batch spends most of its time launching kernels; a graph launches once."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bert_hf.devices import to_device

logger = logging.getLogger(__name__)

# Reads its inputs and lasting tensors, and leaves its results in lasting tensors. It must not wait for the device.
Work = Callable[[dict[str, Tensor]], None]
_MOST_GRAPHS = 16  # a shape that comes up after so many others is rare, and runs plainly
_ALIGNMENT = 16  # bytes; compiled kernels assume it of their inputs


class _Inputs:
    """A graph's inputs, side by side in one device buffer, so that one copy refills them all."""

    def __init__(self, arrays: dict[str, np.ndarray], device: torch.device) -> None:
        self.spans, size = [], 0
        for values in arrays.values():
            self.spans.append(slice(size, size + values.nbytes))
            size += values.nbytes + -values.nbytes % _ALIGNMENT
        self.buffer = torch.empty(size, dtype=torch.uint8, device=device)
        self.tensors = {
            name: self.buffer[span].view(torch.from_numpy(values).dtype).view(values.shape)
            for (name, values), span in zip(arrays.items(), self.spans, strict=True)
        }

    def fill(self, arrays: dict[str, np.ndarray]) -> None:
        # A fresh pinned block each time: the last one may still be waiting for its turn on the device.
        staging = torch.empty(len(self.buffer), dtype=torch.uint8, pin_memory=True)
        host = staging.numpy()
        for values, span in zip(arrays.values(), self.spans, strict=True):
            host[span] = values.reshape(-1).view(np.uint8)
        self.buffer.copy_(staging, non_blocking=True)


@dataclass
class _Captured:
    graph: torch.cuda.CUDAGraph
    inputs: _Inputs


class Replayer:
    """Runs work on a device, from one graph for each shape of input when `enabled`.

    A shape's first call runs plainly, as the real step and as the capture's warm-up at once. Capturing runs nothing,
    so gradients and the random state are just what plain steps would have left.
    """

    def __init__(self, device: torch.device, enabled: bool) -> None:
        self.device, self.enabled = device, enabled and device.type == "cuda"
        self.graphs: dict[tuple, _Captured] = {}
        self.replays = 0
        if self.enabled:
            self._stream = torch.cuda.Stream(device)
            self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Work, arrays: dict[str, np.ndarray]) -> None:
        key = (work, *[(name, values.shape) for name, values in arrays.items()])
        if captured := self.graphs.get(key):
            captured.inputs.fill(arrays)
            captured.graph.replay()
            self.replays += 1
        elif not self.enabled or len(self.graphs) >= _MOST_GRAPHS:
            work(to_device(arrays, self.device))
        else:
            self._run_and_capture(key, work, arrays)

    def release(self) -> None:
        """Frees the graphs and their memory. Any later work runs plainly."""
        self.enabled = False
        if self.graphs:
            torch.cuda.synchronize(self.device)
            self.graphs.clear()
            torch.cuda.empty_cache()

    def _run_and_capture(self, key: tuple, work: Work, arrays: dict[str, np.ndarray]) -> None:
        inputs = _Inputs(arrays, self.device)
        inputs.fill(arrays)
        try:
            self._run_on_capture_stream(work, inputs)
        except torch.OutOfMemoryError:
            if not self.graphs:
                raise
            fitted = False
        else:
            fitted = True
        if not fitted:  # tried again out here, where the error no longer holds the step's tensors
            logger.info("The CUDA graphs leave too little memory, so steps run plainly. So large a batch loses little.")
            self.release()
            work(inputs.tensors)
            return

        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.device)
        try:
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                work(inputs.tensors)
        except RuntimeError as error:
            logger.warning("CUDA graph capture failed, so steps run plainly: %s", str(error).splitlines()[0])
            # A capture that breaks off leaves its stream current and the random generator in capture mode.
            torch.cuda.set_stream(stream)
            generator = torch.cuda.default_generators[stream.device.index]
            generator.graphsafe_set_state(generator.clone_state())
            self.release()
        else:
            self.graphs[key] = _Captured(graph, inputs)

    def _run_on_capture_stream(self, work: Work, inputs: _Inputs) -> None:
        stream = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(stream)
        with torch.cuda.stream(self._stream):
            work(inputs.tensors)
        stream.wait_stream(self._stream)
