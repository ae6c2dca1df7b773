"""A pretend GPU, which shows what CPU tensors cannot: mixed devices, waits hidden in copies and indexing, copies from
pageable memory, TF32, and indices out of range, which on CUDA end the process's use of the device.

Its tensors wrap CPU tensors, and the host build of the kernels serves them. Registering a device with torch cannot be
undone, so only a run with SOLVER_PRETEND_GPU=1 imports this.
"""

import contextlib
import functools
import re
import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from solver import _cuda
from tests.cuda import host

_setup_privateuseone_for_python_backend("pretend")
DEVICE, aten = torch.device("pretend", 0), torch.ops.aten
FACTORIES = [aten.empty.memory_format, aten.empty_strided.default, aten.linspace.default, aten.eye.default, aten.eye.m]
FACTORIES += [aten.arange.default, aten.arange.start, aten.arange.start_step]
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
READING = {"_local_scalar_dense", "nonzero", "equal", "allclose", "masked_select", "bincount", "_linalg_check_errors"}
PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}
state = SimpleNamespace(sync_debug_mode="default", device_asserts=[])


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=DEVICE, **layout)
        tensor.inner = inner
        return tensor

    def __repr__(self):
        return f"DeviceTensor({self.inner})"

    def data_ptr(self):
        return self.inner.data_ptr()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert a device's tensor to numpy")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return run(op, *args, **(kwargs or {}))


def on_host(x):
    return isinstance(x, torch.Tensor) and not isinstance(x, DeviceTensor)


def pinned(tensor, device):
    tensor.pretend_pinned = True
    return tensor


def is_pinned(tensor):
    return hasattr(tensor, "pretend_pinned")


def to_tf32(x):
    """With 10 bits of the mantissa's 23."""
    return (x.contiguous().view(torch.int32) & -(1 << 13)).view(x.dtype) if x.dtype is torch.float32 else x


def waits(name, args, kwargs, to_host):
    """Whether CUDA would make the host wait. Raises where it would refuse the operands' devices."""
    if name == "_to_copy":
        return on_host(args[0]) != to_host and (to_host or not (kwargs.get("non_blocking") and is_pinned(args[0])))
    if name == "copy_":
        return on_host(args[0]) != on_host(args[1]) and not (any(args[2:]) and is_pinned(args[1]))
    indices = ()
    if name in INDEXING and not on_host(args[0]):
        indices, args = [index for index in args[1] if index is not None], args[2:]
    if any(on_host(x) and x.ndim for x in tree_leaves((args, kwargs))):
        raise RuntimeError(f"{name} expected all tensors to be on the same device")
    return name in READING or any(on_host(index) or index.dtype == torch.bool for index in indices)


def run(op, *args, **kwargs):
    name, to_host = op.overloadpacket.__name__, (kwargs.get("device") or DEVICE).type == "cpu"
    if waits(name, args, kwargs, to_host) and state.sync_debug_mode == "warn":
        warnings.warn(f"called a synchronizing operation, {name}", stacklevel=2)
    inner_args, inner_kwargs = tree_map_only(DeviceTensor, lambda x: x.inner, (args, kwargs))
    if name in PRODUCTS and torch.backends.cuda.matmul.fp32_precision == "tf32":
        inner_args = (*inner_args[:-2], *map(to_tf32, inner_args[-2:]))
    try:
        result = op(*inner_args, **inner_kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
    except (IndexError, RuntimeError) as error:
        if re.search(r"index.* out of (bounds|range)", str(error), re.IGNORECASE):
            state.device_asserts.append(f"{name}: {error}")
        raise
    if to_host or (name == "copy_" and on_host(args[0])):
        return result
    return return_and_correct_aliasing(op, args, kwargs, tree_map_only(torch.Tensor, DeviceTensor, result))


def make(op, *args, **kwargs):
    return DeviceTensor(op(*args, **kwargs | {"device": "cpu"}))


@contextlib.contextmanager
def queue(device):
    with mock.patch.object(DeviceTensor, "is_cpu", True):  # The host build asks for CPU memory.
        yield _cuda.extension().Queue(SimpleNamespace(device=DEVICE, device_index=0, cuda_stream=0))


# What has no tensor of ours among its arguments, or runs with Python's dispatch off, needs a kernel.
library = torch.library.Library("aten", "IMPL")
for factory in FACTORIES:
    library.impl(factory, functools.partial(make, factory), "PrivateUse1")
library.impl("_efficientzerotensor", functools.partial(make, aten.zeros.default), "PrivateUse1")
library.impl("_copy_from", lambda source, target, *rest: run(aten.copy_.default, target, source, *rest), "PrivateUse1")

sys.modules["solver._cuda_native"] = host.load()[0]
_cuda.extension.cache_clear()
_cuda.queue, _cuda.serves = queue, lambda device: device.type == DEVICE.type and _cuda._works(0)
_cuda.pinned, _cuda.mark = pinned, host.Event
torch.cuda.set_sync_debug_mode = functools.partial(setattr, state, "sync_debug_mode")
