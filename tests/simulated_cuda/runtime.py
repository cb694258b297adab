"""Sends torch's operators, and the functions of `torch.cuda`, to the simulated device."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
import torch._dynamo  # as it is imported it lists the functions of torch.cuda, and wants the real ones
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.simulated_cuda import kernels, rules
from tests.simulated_cuda.graphs import Graph, capture
from tests.simulated_cuda.memory import CUDA, for_each_tensor, on_device, on_host, tensors_in, usage

properties = SimpleNamespace(name="Simulated", major=8, minor=0, multi_processor_count=40, total_memory=2**34)


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors, target = tensors_in((args, kwargs)), kwargs.get("device") and kwargs["device"].type
        if target != "cuda" and not any(tensor.is_cuda for tensor in tensors):
            if Graph.capturing and tensors:
                rules.fault(f"{operator} runs on the host within a capture, so a replay would leave it out")
            return operator(*args, **kwargs)
        if (operator.is_view or torch.Tag.inplace_view in operator.tags) and not args[0].is_sparse:
            return operator(*args, **kwargs)  # it reads no memory

        rules.check_devices(operator, args, tensors)
        hosts_args, hosts_kwargs = for_each_tensor(on_host, (args, kwargs))
        hosts_kwargs |= {"device": torch.device("cpu")} if target else {}
        if Graph.capturing:
            rules.check_capture(operator, args, tensors, target)
            result = Graph.capturing.record(operator, hosts_args, hosts_kwargs)
        else:
            result = kernels.run(operator, hosts_args, hosts_kwargs)
        if target == "cpu":
            return result
        # An operator that works in place returns the tensor that it was given.
        given = dict(zip(map(id, tensors_in((hosts_args, hosts_kwargs))), tensors, strict=True))
        return for_each_tensor(lambda found: given[id(found)] if id(found) in given else on_device(found), result)


class _Functions(TorchFunctionMode):
    """The calls that reach the driver without passing through an operator."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        if function is torch.Tensor.pin_memory:
            return args[0]
        if function in (torch.tensor, torch.as_tensor) and torch.device(kwargs.get("device") or "cpu").type == "cuda":
            if Graph.capturing:
                rules.fault("a value is copied from the host within a capture")
            return function(*args, **kwargs | {"device": "cpu"}).to(CUDA)
        if function is torch.Tensor.__repr__ and args[0].is_cuda:
            return repr(args[0].cpu())
        return function(*args, **kwargs)


class _Stream:
    """Also serves as its own event. Work is done by the time that it has been asked for."""

    device = CUDA

    def __init__(self, *_):
        pass

    def wait_stream(self, other):
        pass

    def record_event(self):
        return self

    def synchronize(self):
        pass


def _ignore(*_, **__):
    pass


def _reset_peak(*_):
    usage.peak = usage.now


def _limit_memory(fraction, *_):
    usage.limit = fraction * properties.total_memory


def install(capability):
    properties.major, properties.minor = capability
    generator = kernels.generator
    randomness = {
        "manual_seed": generator.manual_seed,
        "manual_seed_all": generator.manual_seed,
        "get_rng_state": lambda *_: generator.get_state(),
        "set_rng_state": lambda state, *_: generator.set_state(state),
    }
    without_effect = ["_lazy_init", "set_device", "set_stream", "synchronize", "empty_cache", "graph_pool_handle"]
    functions = {
        **randomness,
        **dict.fromkeys(without_effect, _ignore),
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_properties": lambda *_: properties,
        "get_device_name": lambda *_: properties.name,
        "get_device_capability": lambda *_, **__: (properties.major, properties.minor),
        "is_bf16_supported": lambda including_emulation=True: including_emulation or properties.major >= 8,
        **dict.fromkeys(["memory_allocated", "memory_reserved"], lambda *_: usage.now),
        **dict.fromkeys(["max_memory_allocated", "max_memory_reserved"], lambda *_: usage.peak),
        "reset_peak_memory_stats": _reset_peak,
        "set_per_process_memory_fraction": _limit_memory,
        **dict.fromkeys(["Stream", "current_stream"], _Stream),
        "stream": nullcontext,
        "CUDAGraph": Graph,
        "graph": capture,
        "is_current_stream_capturing": lambda: Graph.capturing is not None,
        "default_generators": [SimpleNamespace(graphsafe_set_state=_ignore, clone_state=_ignore)],
    }
    vars(torch.cuda).update(functions)
    vars(torch.cuda.random).update(randomness)

    # Asking whether a fused attention kernel suits its inputs reaches the driver, so only the plain one is left on.
    backends = torch.backends.cuda
    backends.is_flash_attention_available = lambda: True
    for switch in ("enable_flash_sdp", "enable_mem_efficient_sdp", "enable_cudnn_sdp"):
        getattr(backends, switch)(False)
        setattr(backends, switch, _ignore)

    # Pickling works on whole blocks of memory, which no operator sees.
    save, load = torch.save, torch.load
    torch.save = lambda values, *args, **kwargs: save(for_each_tensor(torch.Tensor.cpu, values), *args, **kwargs)
    torch.load = lambda *args, **kwargs: load(*args, **kwargs | {"map_location": "cpu"})

    torch.autograd.set_multithreading_enabled(False)  # a device's backward pass would run in a thread of its own
    _Functions().__enter__()
    _Operators().__enter__()
