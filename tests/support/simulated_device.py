"""The Torch device "sim", whose tensors hold real values in host memory and follow CUDA's rules.

Importing this module makes it the process's accelerator for good, so tests get it by --simulate.
It refuses to mix devices, and counts each wait for the device. It cannot show a GPU's own
arithmetic, streams, races or speed.
"""

import threading
import traceback
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import simulated_products

_setup_privateuseone_for_python_backend("sim")
torch.autograd.set_multithreading_enabled(False)
vars(torch.sim).update(
    _initialized=False,
    device=lambda device: nullcontext(),
    get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
    get_rng_state=lambda device=None: torch.get_rng_state(),
    mem_get_info=lambda device: (RULES.free_memory, 100),
    synchronize=lambda device=None: _wait("synchronize"),
    set_rng_state=lambda state, device=None: None,
)

DEVICE, HOST, aten = torch.device("sim", 0), torch.device("cpu"), torch.ops.aten
# Apple's GPUs have no float64. The free memory is in percent.
RULES = SimpleNamespace(has_float64=True, free_memory=90)
# The host must read a value to return from these, or to know the size of their result.
READS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "allclose"}
READS |= {"_unique2", "unique_consecutive", "_linalg_check_errors", "is_nonzero"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
FLOAT_PRODUCTS = {"mm", "addmm", "bmm", "mv", "dot"}
TAKE_NUMBERS = {f"{name}{end}" for name in ("add", "sub", "mul", "div") for end in ("", "_")}
_ON_HOST = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET, _logs = aten.set_.source_Storage_storage_offset, []
_stream = threading.RLock()  # A stream runs one kernel at a time, whichever thread queues it.


@contextmanager
def watching():
    """Yield a log. It counts the ``waits`` by kind and line, and the ``operators`` by name.

    Its ``steps`` are all that was queued, so calling them again is like replaying a CUDA graph.
    """
    _logs.append(SimpleNamespace(waits=Counter(), operators=Counter(), steps=[]))
    try:
        yield _logs[-1]
    finally:
        _logs.pop()


def queue(step):
    for log in _logs:
        log.steps.append(step)
    with _stream:
        return step()


def _wait(kind):
    for log in _logs:
        ours = [frame for frame in traceback.extract_stack() if "/anyquant" in frame.filename]
        lines = [f"{frame.filename.rpartition('/')[2]}:{frame.lineno}" for frame in ours[-3:]]
        log.waits[" ".join([kind, *lines])] += 1


def _is_here(value):
    return isinstance(value, torch.Tensor) and value.device.type == DEVICE.type


def _point_at(tensor, host):
    """Make a tensor of the device use the memory and the layout of a host tensor."""
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), DEVICE, memory.nbytes()
    )
    storage.memory = memory
    layout = host.storage_offset(), list(host.shape), list(host.stride())
    _SET.redispatch(_ON_HOST, tensor, storage, *layout)
    return tensor


def _device_view(host):
    if host.dtype == torch.float64 and not RULES.has_float64:
        raise TypeError("Cannot convert a tensor to float64, which this device lacks")
    return _point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _host_view(tensor):
    if not _is_here(tensor):
        return HOST if isinstance(tensor, torch.device) else tensor
    if (memory := getattr(tensor.untyped_storage(), "memory", None)) is None:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=HOST)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    host = torch.empty(0, dtype=tensor.dtype, device=HOST).set_(memory, *layout)
    return host._neg_view() if tensor.is_neg() else host


def _check(name, arguments, tensors, written):
    """Apply CUDA's rules: only a number, or an index, may come from the host."""
    foreign = [tensor for tensor in tensors if not _is_here(tensor)]
    if name in INDEXING and _is_here(arguments[0]):
        for index in filter(torch.is_tensor, arguments[1]):
            foreign = [tensor for tensor in foreign if tensor is not index]
            is_fill = name != "index" and not _is_here(arguments[2])  # CUDA fills under a mask.
            if not _is_here(index) or (index.dtype == torch.bool and not is_fill):
                _wait("read" if _is_here(index) else "upload")
    if any(t.ndim or name in ("cat", "stack") or any(t is w for w in written) for t in foreign):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
    if name in FLOAT_PRODUCTS and not arguments[-1].is_floating_point():
        raise NotImplementedError(f"{name} is not implemented for {arguments[-1].dtype}")
    if name in READS:
        _wait("read")
    for log in _logs:
        log.operators[name] += 1


def _run(operator, *arguments, **keywords):
    name, schema = operator._schema.name.partition("::")[2], operator._schema.arguments
    given = dict(zip([formal.name for formal in schema], arguments, strict=False)) | keywords
    tensors = list(filter(torch.is_tensor, tree_leaves(given)))
    written = tree_leaves([given.get(formal.name) for formal in schema if formal.is_write])
    _check(name, arguments, tensors, written)
    views = {id(tensor): _host_view(tensor) for tensor in tensors}
    host = tree_map(lambda value: views.get(id(value), _host_view(value)), (arguments, keywords))
    own, keywords = list(host[0]), host[1]
    is_division = name == "div" and not keywords.get("rounding_mode") and _is_here(arguments[0])
    if is_division and not _is_here(arguments[1]) and own[0].dtype == torch.float32:
        # CUDA multiplies by the reciprocal of a divisor that is on the host.
        keywords.pop("rounding_mode", None)
        operator, own[1] = torch.mul, 1 / torch.tensor(float(own[1]), device=HOST)
    for at, (value, formal) in enumerate(zip(own, schema, strict=False)):
        is_wrapped = isinstance(value, int | float) and str(formal.type) == "Tensor"
        if is_wrapped and name not in TAKE_NUMBERS:
            own[at] = torch.tensor(value, dtype=torch.result_type(tensors[0], value), device=HOST)
    step = partial(simulated_products.OPERATORS.get(name, operator), *own, **keywords)
    results = step()
    for log in _logs:
        log.steps.append(partial(_repeat, step, results))
    for tensor in filter(_is_here, written):  # An output may have been resized.
        _point_at(tensor, views[id(tensor)]) if _has_moved(tensor, views[id(tensor)]) else None
    originals = {id(views[id(tensor)]): tensor for tensor in tensors}

    def on_device(value):
        if not torch.is_tensor(value):
            return value
        return originals[id(value)] if id(value) in originals else _device_view(value)

    return tree_map(on_device, results)


def _repeat(step, results):
    for result, again in zip(tree_leaves(results), tree_leaves(step()), strict=True):
        if torch.is_tensor(result) and result.data_ptr() != again.data_ptr():
            result.copy_(again)


def _has_moved(tensor, host):
    is_alike = (tensor.shape, tensor.stride()) == (host.shape, host.stride())
    return not is_alike or (host.numel() > 0 and tensor.data_ptr() != host.data_ptr())


def _copy(source, target, non_blocking=False):
    if _is_here(source) != _is_here(target) and source.numel():
        _wait("read" if _is_here(source) else "upload")
    queue(partial(_host_view(target).detach().copy_, _host_view(source).detach()))
    return target


def _allocate(factory, *layout, dtype=None, memory_format=None, **placement):
    options = {} if memory_format is None else {"memory_format": memory_format}
    host = factory(*layout, dtype=dtype, device=HOST, **options)
    host.untyped_storage().fill_(0xA5)  # Code that reads this memory too early then shows.
    for log in _logs:
        log.steps.append(host.numel)  # A graph keeps its memory.
    return _device_view(host)


def _convolution_backward(upstream, x, weight, *rest):
    parts = _run(aten.convolution_backward.default, upstream, x, weight, [len(weight)], *rest)
    return tuple(x.new_empty(0) if part is None else part for part in parts)


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    """Torch has no allocator for this device, which ``copy.deepcopy`` would ask for."""
    if storage.device != DEVICE:
        return clone(storage)
    memory = getattr(storage, "memory", torch.UntypedStorage()).clone()
    return _device_view(
        torch.empty(0, dtype=torch.uint8, device=HOST).set_(memory)
    ).untyped_storage()


torch.UntypedStorage.clone = _clone_storage
_VIEWS = "as_strided", "view", "_reshape_alias", "unfold"
_COMPOSITES = aten.cat.default, aten.index.Tensor
_COMPOSITES += aten.native_layer_norm.default, aten.native_group_norm.default
_KERNELS = {
    "empty.memory_format": partial(_allocate, torch.empty),
    "empty_strided": partial(_allocate, torch.empty_strided),
    "_copy_from": _copy,
    _SET: partial(_SET.redispatch, _ON_HOST),
    "resize_": lambda tensor, size, **_: _point_at(tensor, _host_view(tensor).resize_(size)),
    "convolution_overrideable": partial(_run, aten.convolution.default),
    "convolution_backward_overrideable": _convolution_backward,
    **{name: partial(getattr(aten, name).default.redispatch, _ON_HOST) for name in _VIEWS},
    **{operator: partial(_run, operator) for operator in _COMPOSITES},
}
_every_operator, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_every_operator.fallback(_run, "PrivateUse1")
for _name, _kernel in _KERNELS.items():
    _aten.impl(_name, _kernel, "PrivateUse1")
