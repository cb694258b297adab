"""What a GPU would refuse."""

import torch

aten = torch.ops.aten
faults = []  # kept as well as raised, since the product goes on without graphs when a capture fails

_COPIES = {aten.copy_, aten._to_copy, aten._foreach_copy_}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


def fault(message):
    faults.append(message)
    raise RuntimeError(message)


def check_devices(operator, args, tensors):
    kind = operator.overloadpacket
    of_the_host = [tensor for tensor in tensors if tensor.is_cpu and tensor.ndim]  # a scalar may join in
    are_indices = kind in _INDEXING and args[0].is_cuda and not any(map(torch.is_floating_point, of_the_host))
    if of_the_host and any(tensor.is_cuda for tensor in tensors) and kind not in _COPIES and not are_indices:
        fault(f"{operator} was given tensors on two devices")
    if "mkldnn" in operator.name() or "onednn" in operator.name():
        fault(f"{operator} runs only on a CPU")
    if kind is aten.native_layer_norm and args[2] is not None and args[2].dtype != args[0].dtype:
        fault("a GPU's layer norm takes one dtype")


def check_capture(operator, args, tensors, target):
    """A graph holds the device's work alone, and cannot wait for a result."""
    if target == "cpu" or any(tensor.ndim and tensor.is_cpu for tensor in tensors):
        fault(f"{operator} involves the host within a capture")
    if operator.overloadpacket in _INDEXING:
        waits = any(index is not None and index.dtype == torch.bool for index in args[1])
    else:
        waits = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(operator.tags)
    if waits or operator.overloadpacket is aten._coalesce:
        fault(f"{operator} waits for the device within a capture")
