"""CUDA graphs. As on a GPU, a replay runs no Python of the product's, and uses the memory that the capture used."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.simulated_cuda import kernels
from tests.simulated_cuda.memory import tensors_in


class Graph:
    capturing = None  # the graph that is being captured
    captured = []  # the sizes of all graphs so far, in operators

    def __init__(self):
        self.steps, self.overwritten = [], []

    def record(self, operator, args, kwargs):
        """The operator does run, since its result's shape is needed. What it writes over is put back afterwards."""
        for place, argument in enumerate(operator._schema.arguments):
            if argument.is_write:
                written = tensors_in(args[place] if place < len(args) else kwargs[argument.name])
                self.overwritten += [(tensor, tensor.clone()) for tensor in written]
        result = kernels.run(operator, args, kwargs)
        self.steps.append((operator, args, kwargs, tensors_in(result)))
        return result

    def replay(self):
        with _disable_current_modes(), torch.no_grad():
            for operator, args, kwargs, places in self.steps:
                for place, result in zip(places, tensors_in(kernels.run(operator, args, kwargs)), strict=True):
                    if place.is_sparse:
                        place._indices().copy_(result._indices())
                        place._values().copy_(result._values())
                    elif place.data_ptr() != result.data_ptr():
                        place.copy_(result)


@contextmanager
def capture(graph, *_, **__):
    random_state, Graph.capturing = kernels.generator.get_state(), graph
    try:
        yield
    finally:
        Graph.capturing = None
        Graph.captured.append(len(graph.steps))
        kernels.generator.set_state(random_state)
        with _disable_current_modes(), torch.no_grad():
            while graph.overwritten:
                tensor, earlier = graph.overwritten.pop()
                tensor.copy_(earlier)
