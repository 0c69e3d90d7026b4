"""The memory of one call at a time, and the call itself."""

import ctypes
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensmith.core import abi, dtypes, symbolic
from tensmith.core.dtypes import Array
from tensmith.core.errors import ExecutionError, InputError, listing
from tensmith.core.symbolic import Shape, Symbol
from tensmith.runtime.context import Kernel
from tensmith.runtime.host import Host, StringTable
from tensmith.runtime.library import Library
from tensmith.runtime.memory import address_of, allocate, heap_allocate, heap_free
from tensmith.runtime.ndarray import as_numpy, conforming
from tensmith.runtime.plan import Plan, Step, Tensor

_HostCallback = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64)


class Workspace:
    """For a static plan."""

    def __init__(self, plan: Plan, lib: Library, weights: Sequence[Array], threads: int) -> None:
        self._plan, self._driver = plan, Kernel(lib.driver_address())
        self._arena, self._context = allocate(plan.arena_bytes), lib.new_context(threads)
        per_call = [0] * (len(plan.inputs) + len(plan.outputs))
        addresses = [address_of(self._arena), *per_call, *map(address_of, weights)]
        self._buffers = (ctypes.c_void_p * (len(addresses) + plan.heap_blocks + 1))(*addresses)
        self._sizes = (ctypes.c_int64 * (len(plan.symbols) + plan.heap_blocks))()
        self._inputs, self._outputs = (
            [
                (port.name, t := plan.tensors[port.tensor], dtypes.numpy_type(t.dtype))
                for port in ports
            ]
            for ports in (plan.inputs, plan.outputs)
        )

    def run(self, values: Sequence[Any]) -> list[Array]:
        arrays = []
        for value, (name, tensor, dtype) in zip(values, self._inputs, strict=True):
            shape: Any = tensor.shape
            ready = type(value) is np.ndarray and value.dtype == dtype and value.shape == shape
            if not (ready and value.flags.c_contiguous and value.flags.aligned):
                value = conforming(value, shape, tensor.dtype, f"input {name!r}")
            arrays.append(value)
        outputs = [_empty(tensor.shape, dtype) for _, tensor, dtype in self._outputs]
        self._call(arrays + outputs)
        return outputs

    def _call(self, arrays: Sequence[Array]) -> None:
        for slot, array in enumerate(arrays, 1):
            self._buffers[slot] = array.ctypes.data
        if code := self._driver(self._buffers, self._sizes, self._context.address):
            step, status = divmod(code, abi.STATUS_LIMIT)
            raise self._failure(self._plan.steps[step], status)

    def _failure(self, step: Step, status: int) -> BaseException:
        suspects = step.action == "call" and status != abi.Status.OUT_OF_MEMORY and step.note
        return ExecutionError(
            f"{abi.describe_status(status)} in node {suspects or listing(step.nodes)}"
        )


class DynamicWorkspace(Workspace):
    """For a plan with symbolic sizes, branches, loops, strings or host operators."""

    def __init__(self, plan: Plan, lib: Library, weights: Sequence[Array], threads: int) -> None:
        super().__init__(plan, lib, weights, threads)
        self._numbers = {symbol: number for number, symbol in enumerate(plan.symbols)}
        self._sources: dict[Symbol, tuple[str, int]] = {}
        for name, tensor, _ in self._inputs:
            for axis, size in enumerate(tensor.shape):
                if isinstance(size, Symbol):
                    self._sources.setdefault(size, (name, axis))
        self._host = Host(StringTable(plan.strings))
        self._host_error: BaseException | None = None
        self._callback = _HostCallback(_weakly(self._run_host_step))
        self._buffers[-1] = ctypes.cast(self._callback, ctypes.c_void_p)
        weakref.finalize(self, _free_blocks, self._buffers, plan.first_heap_buffer).atexit = False

    def run(self, values: Sequence[Any]) -> list[Array]:
        self._host.strings.reset()
        arrays = [
            self._bound(value, name, tensor, dtype)
            for value, (name, tensor, dtype) in zip(values, self._inputs, strict=True)
        ]
        on_heap = [
            self._plan.storage_of(port.tensor).region == "heap" for port in self._plan.outputs
        ]
        fixed = [
            _empty((0,) if later else tensor.shape, _stored_type(tensor))
            for later, (_, tensor, _) in zip(on_heap, self._outputs, strict=True)
        ]
        self._call(arrays + fixed)
        outputs = []
        for port, later, array in zip(self._plan.outputs, on_heap, fixed, strict=True):
            array = self._view(port.tensor, take=True) if later else array
            is_text = self._plan.tensors[port.tensor].dtype == "string"
            outputs.append(self._host.strings.texts(array) if is_text else array)
        return outputs

    def _bound(self, value: Any, name: str, tensor: Tensor, dtype: np.dtype[Any]) -> Array:
        """An input as kernels need it. Its sizes are noted, and checked against earlier inputs'."""
        what = f"input {name!r}"
        if tensor.dtype == "string":
            value = self._host.strings.numbers(value, what)
        elif not (type(value) is np.ndarray and value.dtype == dtype and value.flags.carray):
            value = as_numpy(value, what, tensor.dtype)
            value = conforming(value, value.shape, tensor.dtype, what)
        pairs = list(zip(tensor.shape, value.shape, strict=False))
        if value.ndim != len(tensor.shape) or any(n != m for n, m in pairs if isinstance(n, int)):
            raise InputError(f"{what} must have shape {tensor.shape}, not {value.shape}")
        for axis, (size, given) in enumerate(pairs):
            if isinstance(size, Symbol):
                first, first_axis = self._sources[size]
                if (first, first_axis) == (name, axis):
                    self._sizes[self._numbers[size]] = given
                elif (known := self._sizes[self._numbers[size]]) != given:
                    raise InputError(
                        f"the size {size.name!r} is {known} in axis {first_axis} of input "
                        f"{first!r}, but {given} in axis {axis} of {what}"
                    )
        return value  # type: ignore[no-any-return]

    def _shape(self, shape: Shape) -> list[int]:
        known = {
            symbol: self._sizes[self._numbers[symbol]] for symbol in symbolic.symbols_in(shape)
        }
        return [symbolic.constant_of(symbolic.substitute(size, known)) for size in shape]

    def _view(self, number: int, take: bool = False) -> Array:
        """A tensor where it lies. To `take` it is to own its heap block from now on."""
        tensor, (buffer, offset) = self._plan.tensors[number], self._plan.buffer_of(number)
        shape, dtype = self._shape(tensor.shape), _stored_type(tensor)
        if 0 in shape:
            return _empty(shape, dtype)
        address = (self._buffers[buffer] or 0) + offset
        if take:
            self._set_block(number, None, 0)
        return (
            np.asarray(_Block(address, math.prod(shape) * dtype.itemsize, take))
            .view(dtype)
            .reshape(shape)
        )

    def _set_block(self, tensor: int, address: int | None, capacity: int) -> None:
        block = self._plan.storage_of(tensor).place
        self._buffers[self._plan.first_heap_buffer + block] = address
        self._sizes[len(self._numbers) + block] = capacity

    def _run_host_step(self, number: int) -> int:
        step, tensors = self._plan.steps[number], self._plan.tensors
        try:
            inputs = [(self._view(each), tensors[each].dtype) for each in step.inputs]
            results = self._host.run(number, step, inputs, [tensors[n].dtype for n in step.outputs])
            for output, result in zip(step.outputs, results, strict=True):
                for size, found in zip(tensors[output].shape, result.shape, strict=True):
                    if isinstance(size, Symbol) and size in step.sizes:
                        self._sizes[self._numbers[size]] = found
                old, capacity = (
                    self._buffers[self._plan.buffer_of(output)[0]],
                    abi.aligned(result.nbytes + 1),
                )
                self._set_block(output, heap_allocate(capacity), capacity)
                heap_free(old)
                self._view(output)[...] = result
        except BaseException as error:  # it cannot cross the driver, so it waits here
            self._host_error = error
            return abi.Status.BAD_SIZE
        return 0

    def _failure(self, step: Step, status: int) -> BaseException:
        label = f"node {listing(step.nodes)}"
        if step.action == "host":
            error, self._host_error = self._host_error, None
            if error is None or isinstance(error, Exception):
                return ExecutionError(f"{label}: {error}")
            return error
        if not step.action.startswith("check"):
            return super()._failure(step, status)
        facts = []
        for symbol in sorted(symbolic.symbols_in(step.sizes), key=symbolic.sort_key):
            source = (
                " (axis {1} of input {0!r})".format(*self._sources[symbol])
                if symbol in self._sources
                else ""
            )
            facts.append(f"{symbol.name} is {self._sizes[self._numbers[symbol]]}{source}")
        return InputError(f"{label}: {step.note}, where {' and '.join(facts)}")


class _Block:
    """Bytes that NumPy can view. If it `owns` them, they are freed after their last view."""

    def __init__(self, address: int, size: int, owns: bool) -> None:
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
        }
        self._owned = address if owns else None

    def __del__(self, free: Callable[[int | None], None] = heap_free) -> None:
        free(self._owned)


def _stored_type(tensor: Tensor) -> np.dtype[Any]:
    return np.dtype("int64" if tensor.dtype == "string" else tensor.dtype)


def _empty(shape: Any, dtype: np.dtype[Any]) -> Array:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError) as error:
        raise ExecutionError(f"there is not enough memory for the outputs: {error}") from None


def _weakly(method: Callable[[int], int]) -> Callable[[int], int]:
    """No cycle, so a dropped model gives its memory back at once."""
    reference = weakref.WeakMethod(method)
    return lambda number: reference()(number)  # type: ignore[misc]


def _free_blocks(buffers: Any, first: int) -> None:
    for address in buffers[first:-1]:
        heap_free(address)
