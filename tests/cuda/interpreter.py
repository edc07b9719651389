"""Runs a Triton kernel's source on the CPU, in Triton's interpreter with corrections.

The interpreter of Triton 3.6 computes with the bits of bfloat16 and FP8 values as if they were
integers, and rounds to these types wrongly. Here they behave as they do on a GPU. A kernel also
fails here where a GPU might only sometimes give a wrong result: if it touches memory before its
wait for the earlier kernels or outside an allocation, or if a hint to the compiler is false.
"""

import contextlib
import functools
import random
import warnings
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from tests.cuda import ptx

NARROW_FLOATS = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}
FP8_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
LARGEST_FP8 = 448
_numpy_type = functools.cache(interpreter._get_np_dtype)


class KernelError(RuntimeError):
    pass


def numpy_type(dtype):
    return _numpy_type(tl.uint64 if dtype.scalar.is_ptr() else dtype.scalar)


def values_of(handle):
    """Returns the numbers that a tensor stands for, in a type that numpy can compute with."""
    match handle.dtype.scalar.name:
        case "bf16":
            return (handle.data.astype(np.uint32) << 16).view(np.float32)
        case "fp8e4nv":
            return FP8_VALUES[handle.data]
    return handle.data


def rounded(values, dtype):
    """Rounds to the nearest value of `dtype`. FP8 saturates, as the GPU's conversion does."""
    if dtype.name not in NARROW_FLOATS:
        return TensorHandle(values.astype(numpy_type(dtype)), dtype)
    wide = torch.from_numpy(np.array(values, dtype=np.float32))
    wide = wide.clamp(-LARGEST_FP8, LARGEST_FP8) if dtype.is_fp8() else wide
    narrow = wide.to(NARROW_FLOATS[dtype.name])
    return TensorHandle(narrow.view(torch.uint8 if dtype.is_fp8() else torch.uint16).numpy(), dtype)


class Builder(interpreter.InterpreterBuilder):
    """Carries out the operations of one launch. `holds` says whether a range is allocated."""

    def __init__(self, target, holds):
        super().__init__()
        self.options = interpreter.InterpreterOptions(sanitize_overflow=False)
        self._target, self._holds = target, holds
        self._has_waited = False

    def run_program(self, index, program):
        self.set_grid_idx(*index)
        self._has_waited = self._target < 90
        program()
        if not self._has_waited:
            raise KernelError("a program ends before the earlier kernels have ended")

    def cast_impl(self, source, dtype):
        return rounded(values_of(source), dtype.scalar)

    def create_fp_to_fp(self, source, dtype, rounding_mode):
        assert rounding_mode in (None, interpreter._ir.ROUNDING_MODE.RTNE)
        return self.cast_impl(source, dtype)

    def get_bf16(self, value):
        return rounded(np.array([value]), tl.bfloat16)

    def binary_op(self, left, right, operation):
        if left.dtype.scalar.name not in NARROW_FLOATS:
            return super().binary_op(left, right, operation)
        result = operation(values_of(left), values_of(right))
        return rounded(result, tl.int1 if result.dtype == bool else left.dtype.scalar)

    def create_fma(self, x, y, z):
        exact = values_of(x).astype(np.float64) * values_of(y) + values_of(z)
        return rounded(exact, z.dtype.scalar)

    def create_dot(self, a, b, sums, input_precision, max_num_imprecise_acc):
        # numpy's own product would start threads, which cost more than they save on a tile.
        left, right = (torch.from_numpy(values_of(x).astype(sums.data.dtype)) for x in (a, b))
        return TensorHandle((left @ right).numpy() + sums.data, sums.dtype.scalar)

    def create_masked_load(self, pointers, mask, other, cache_modifier, eviction_policy, volatile):
        self._check_access(pointers, mask)
        if other is None:  # A GPU leaves these values undefined. All bits set is a NaN, or -1.
            dtype = pointers.get_element_ty()
            ones = np.full(pointers.data.shape, -1, f"i{numpy_type(dtype).itemsize}")
            other = TensorHandle(ones.view(numpy_type(dtype)), dtype)
        return super().create_masked_load(pointers, mask, other, None, None, volatile)

    def create_masked_store(self, pointers, value, mask, cache_modifier, eviction_policy):
        self._check_access(pointers, mask)
        return super().create_masked_store(pointers, value, mask, None, None)

    def create_atomic_rmw(self, operation, pointers, value, mask, semantics, scope):
        self._check_access(pointers, mask)
        return super().create_atomic_rmw(operation, pointers, value, mask, semantics, scope)

    def create_inline_asm(self, text, constraints, operands, types, is_pure, pack):
        dtypes = [each.scalar for each in types]
        if text.startswith("griddepcontrol"):
            self._has_waited |= text.startswith("griddepcontrol.wait")
            results = [np.zeros(1, np.int32)]
        else:
            arrays = [operand.data for operand in operands]
            results = ptx.evaluate(text, arrays, list(map(numpy_type, dtypes)), pack)
        handles = list(map(TensorHandle, results, dtypes))
        return SimpleNamespace(get_result=handles.__getitem__)

    def _check_access(self, pointers, mask):
        if not self._has_waited:
            raise KernelError("a program touches memory before the earlier kernels have ended")
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if addresses.size:
            size = numpy_type(pointers.get_element_ty()).itemsize
            first, last = int(addresses.min()), int(addresses.max())
            if first % size or not self._holds(first, last + size - first):
                raise KernelError("an access is misaligned, or outside its allocation")


def checked_multiple_of(tensor, multiples):
    """The hint is about the first value of each run of consecutive values, along each axis."""
    data = tensor.handle.data if isinstance(tensor, tl.tensor) else np.array([tensor])
    is_pointer = isinstance(tensor, tl.tensor) and tensor.dtype.is_ptr()
    step = numpy_type(tensor.dtype.element_ty).itemsize if is_pointer else 1
    for axis, multiple in enumerate(
        multiples if isinstance(multiples, list | tuple) else [multiples]
    ):
        along = np.moveaxis(data.astype(np.int64), axis, -1)
        starts = np.diff(along, prepend=along[..., :1]) != step
        if (along[starts] % int(multiple)).any():
            raise KernelError(f"tl.multiple_of promises multiples of {multiple} falsely")
    return tensor


@functools.cache
def _interpreted(function):
    return interpreter.FunctionRewriter(function).rewrite_ast()


def _call_interpreted(jitted, *arguments, **keywords):
    return _interpreted(jitted.fn)(*arguments, **keywords)


@contextlib.contextmanager
def _interpreting(builder):
    """Makes `triton.language` compute with `builder`, until the context ends."""
    with (
        mock.patch.object(interpreter, "interpreter_builder", builder),
        mock.patch.object(interpreter, "_get_np_dtype", numpy_type),  # This one is faster.
        mock.patch.object(triton.JITFunction, "__call__", _call_interpreted),
        np.errstate(all="ignore"),
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),  # A GPU allows NaN.
    ):
        scope = interpreter._patch_lang(_interpreting.__wrapped__)
        try:
            # Triton's own functions call their builtins through `core`.
            interpreter._patch_builtin(tl.core, builder, scope)
            interpreter._patch_builtin(tl.extra.cuda, builder, scope)
            interpreter._patch_lang_core(tl.core, scope)
            scope.set_attr(tl, "multiple_of", checked_multiple_of)
            scope.set_attr(tl.tensor, "__index__", lambda self: self.handle.data.item())
            yield
        finally:
            scope.restore()


def _argument(parameter, bits):
    dtype = tl.str_to_ty(parameter.type, None)
    data = np.array([bits], np.uint64).view(numpy_type(dtype))[:1]
    return tl.tensor(TensorHandle(data, dtype), dtype)


def run(kernel, grid, argument_bits, holds, seed):
    """Runs the programs of one launch of a `Specialization`, in an order that `seed` shuffles."""
    builder = Builder(kernel.target, holds)
    builder.set_grid_dim(*grid)
    indices = list(np.ndindex(*grid))
    random.Random(seed).shuffle(indices)
    with _interpreting(builder):
        pairs = zip(kernel.parameters, argument_bits, strict=True)
        arguments = {parameter.name: _argument(parameter, bits) for parameter, bits in pairs}
        function = _interpreted(kernel.declaration.function.fn)
        program = functools.partial(function, **arguments, **kernel.constexprs)
        for index in indices:
            builder.run_program(index, program)
