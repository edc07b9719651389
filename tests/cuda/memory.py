"""Emulates device tensors with host memory, and intercepts every torch operation on them.

An operation that writes into one is enqueued on the current stream. One that mixes the two kinds
fails as it would on a GPU, and one that shows the host a value first waits for the stream.
"""

import bisect
import contextlib
import math

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.cuda import libraries

aten = torch.ops.aten
DEVICE = torch.device("cuda:0")
POISON = 0xFF  # These bytes are NaN in every float type.
MOST_POISONED_BYTES = 64 << 20  # A larger allocation stays untouched, and so takes no memory.
UNINITIALIZED = (aten.empty_like.default, aten.new_empty.default, aten.empty.memory_format)


class CudaError(RuntimeError):
    pass


class DeviceMemory:
    def __init__(self, gpu, total_bytes):
        self.gpu, self._total_bytes = gpu, total_bytes
        self._storages = {}  # None is ever released, since queued work may point into it.
        self._ranges = []  # The first and the end address of each storage, in order.
        self._freed = set()
        self._used_bytes = 0

    @contextlib.contextmanager
    def installed(self):
        with _Placement(self), _Operations(self):
            yield

    @contextlib.contextmanager
    def unobserved(self):
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            yield

    def owns(self, tensor):
        return isinstance(tensor, Tensor) and tensor.untyped_storage()._cdata in self._storages

    def holds(self, start, size_bytes):
        index = bisect.bisect(self._ranges, (start, math.inf))
        return index > 0 and start + size_bytes <= self._ranges[index - 1][1]

    def adopt(self, tensor, poison=False):
        if self.gpu.current.captured is not None:
            raise CudaError("device memory is allocated during a capture")
        storage = tensor.untyped_storage()
        if storage._cdata not in self._storages:
            if self._used_bytes + storage.nbytes() > self._total_bytes:
                self.free_unused()
            if self._used_bytes + storage.nbytes() > self._total_bytes:
                raise torch.OutOfMemoryError("the emulated GPU is out of memory")
            self._storages[storage._cdata] = storage
            bisect.insort(self._ranges, (storage.data_ptr(), storage.data_ptr() + storage.nbytes()))
            self._used_bytes += storage.nbytes()
            if poison:
                self._poison(storage)
        return tensor

    def free_unused(self):
        self.gpu.synchronize()
        for key, storage in self._storages.items():
            if key not in self._freed and torch._C._storage_Use_Count(key) == 1:
                self._freed.add(key)
                self._used_bytes -= storage.nbytes()
                self._poison(storage)

    def free_and_total(self):
        return self._total_bytes - self._used_bytes, self._total_bytes

    def _poison(self, storage):
        if storage.nbytes() <= MOST_POISONED_BYTES:
            with self.unobserved():
                torch.empty(0, dtype=torch.uint8).set_(storage).fill_(POISON)


def _is_cuda(device):
    return device is not None and torch.device(device).type == "cuda"


class _Placement(TorchFunctionMode):
    """Handles the creation and moving of device tensors, and reports their device."""

    def __init__(self, memory):
        super().__init__()
        self._memory = memory

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, memory = kwargs or {}, self._memory
        name = getattr(func, "__name__", "")
        if name == "__get__":
            field = func.__self__.__name__
            if field in ("device", "is_cuda", "is_cpu") and memory.owns(args[0]):
                return {"device": DEVICE, "is_cuda": True, "is_cpu": False}[field]
        elif name in ("to", "cpu", "cuda"):
            return self._move(name, *args, **kwargs)
        elif name in ("tolist", "numpy", "__array__") and memory.owns(args[0]):
            if name != "tolist":
                raise TypeError("a device tensor has no numpy view")
            memory.gpu.stall()
        elif _is_cuda(kwargs.get("device")):
            if name in ("tensor", "as_tensor"):
                memory.gpu.stall()  # A copy from memory that is not pinned waits.
            with memory.unobserved():
                made = func(*args, **kwargs | {"device": "cpu"})
                made = made.clone() if name == "as_tensor" else made
            return memory.adopt(made, poison=name.startswith("empty"))
        return func(*args, **kwargs)

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        device, dtype, *_ = torch._C._nn._parse_to(*args if name == "to" else [name], **kwargs)
        dtype = dtype or tensor.dtype
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype)
        if device is None or _is_cuda(device) == self._memory.owns(tensor):
            return tensor.to(dtype, copy=copy)
        self._memory.gpu.stall()
        with self._memory.unobserved():
            moved = tensor.to(dtype, copy=True)
        return self._memory.adopt(moved) if _is_cuda(device) else moved


class _Operations(TorchDispatchMode):
    """Enqueues operators on device tensors, and refuses those that a GPU would refuse."""

    def __init__(self, memory):
        super().__init__()
        self._memory = memory

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # This saves importing dynamo.

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, memory, gpu = kwargs or {}, self._memory, self._memory.gpu
        if func.is_view or func is aten._unsafe_view.default:
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            if not any(map(memory.owns, tensors)):
                return func(*args, **kwargs)
            if any(tensor.ndim and not memory.owns(tensor) for tensor in tensors):
                if func is not aten.copy_.default:
                    raise CudaError(f"{func} mixes host and device tensors")
                gpu.stall()
                return func(*args, **kwargs)

            if func in libraries.STAND_INS:
                result, work = libraries.STAND_INS[func](memory, *args, **kwargs)
                gpu.launch(gpu.current, func.overloadpacket.__name__, work)
                return result
            if func._schema.is_mutable:
                result, work = kwargs.get("out", args[0]), lambda: func(*args, **kwargs)
            else:  # It runs at once, to give its result's shape. CUDA allows that order too.
                gpu.stall()
                result = func(*args, **kwargs)
                for leaf in tree_leaves(result):
                    if isinstance(leaf, Tensor):
                        memory.adopt(leaf, poison=func in UNINITIALIZED)
                return result
            gpu.enqueue(gpu.current, work)
            return result
