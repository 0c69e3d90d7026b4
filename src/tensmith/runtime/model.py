"""A compiled model: calling it, and its package file."""

import ctypes
import functools
import json
import os
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensmith.core import abi
from tensmith.core.cores import thread_count
from tensmith.core.dtypes import Array
from tensmith.core.errors import ExecutionError, InputError, PackageError, listing, suggestion
from tensmith.core.files import PathLike
from tensmith.runtime.archive import json_chunks, open_archive, write_archive
from tensmith.runtime.context import Kernel
from tensmith.runtime.graph_json import write_graph_json
from tensmith.runtime.library import Library
from tensmith.runtime.memory import address_of, allocate
from tensmith.runtime.ndarray import conforming
from tensmith.runtime.params import params_chunks, read_params
from tensmith.runtime.plan import Plan, Port


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str


class Model:
    """Made by `compile` or `load`. Any number of threads may call one model at once."""

    def __init__(self, plan: Plan, lib: Library, params: dict[str, Array]) -> None:
        self._plan, self.lib, self._params = plan, lib, params
        self.inputs, self.outputs = self._describe(plan.inputs), self._describe(plan.outputs)
        self._input_names = dict.fromkeys(info.name for info in self.inputs)
        self._input_types = [(info, np.dtype(info.dtype)) for info in self.inputs]
        self._threads = thread_count()
        self._idle: list[_Workspace] = []
        for weight in params.values():
            weight.flags.writeable = False

    @property
    def params(self) -> Mapping[str, Array]:
        """The weights as the kernels read them: folded, packed, renamed and read-only."""
        return types.MappingProxyType(self._params)

    @functools.cached_property
    def graph_json(self) -> str:
        return write_graph_json(self._plan)

    @property
    def arena_bytes(self) -> int:
        """The memory that holds all intermediate tensors during a call."""
        return self._plan.arena_bytes

    def __call__(self, /, *args: Any, **named: Any) -> list[Array]:
        """Run on a dictionary, or on inputs in order or by keyword. Outputs are new arrays."""
        arrays = []
        for value, (info, dtype) in zip(
            self._in_order(args, named), self._input_types, strict=True
        ):
            ready = type(value) is np.ndarray and value.dtype == dtype and value.shape == info.shape
            if not (ready and value.flags.c_contiguous and value.flags.aligned):
                value = conforming(value, info.shape, info.dtype, f"input {info.name!r}")
            arrays.append(value)
        try:
            outputs = [np.empty(info.shape, info.dtype) for info in self.outputs]
        except MemoryError as error:
            raise ExecutionError(f"there is not enough memory for the outputs: {error}") from None
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = self._new_workspace()
        code = workspace.run(arrays + outputs)
        self._idle.append(workspace)
        if code:
            step, status = divmod(code, abi.STATUS_LIMIT)
            raise ExecutionError(
                f"{abi.describe_status(status)} in node {listing(self._plan.steps[step].nodes)}"
            )
        return outputs

    def save(self, path: PathLike) -> None:
        """Write code, plan and weights as one package file."""
        members = {
            "plan.json": json_chunks(self._plan.to_json()),
            "mod.json": [self.graph_json.encode()],
            **self.lib.archive_members(),
            "mod.params": params_chunks(self._params),
        }
        write_archive(path, "package", members)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{json.dumps(i.name)}: {i.dtype}{list(i.shape)}" for i in infos)
            for infos in (self.inputs, self.outputs)
        )
        return f"<Model ({inputs}) -> ({outputs})>"

    def _new_workspace(self) -> "_Workspace":
        weights = [self._params[port.name] for port in self._plan.weights]
        return _Workspace(self._plan, self.lib, weights, self._threads)

    def _describe(self, ports: Sequence[Port]) -> tuple[TensorInfo, ...]:
        tensors = [self._plan.tensors[port.tensor] for port in ports]
        return tuple(
            TensorInfo(p.name, t.shape, t.dtype) for p, t in zip(ports, tensors, strict=True)
        )

    def _in_order(self, args: tuple[Any, ...], named: Mapping[str, Any]) -> Sequence[Any]:
        names = self._input_names
        if len(args) == 1 and type(args[0]) is not np.ndarray and isinstance(args[0], Mapping):
            given, args = dict(args[0]), ()
        elif len(args) == len(names) and not named:
            return args
        else:
            given = dict(zip(names, args, strict=False))
        if len(args) > len(names):
            raise InputError(
                f"the model takes {len(names)} input(s), {listing(names)}, not {len(args)}"
            )
        if twice := [name for name in named if name in given]:
            raise InputError(f"input {listing(twice)} is given twice")
        given.update(named)
        if given.keys() != names.keys():
            for name in given.keys() - names:
                hint = suggestion(name, names)
                raise InputError(
                    f"the model has no input {name!r}{hint}; expected {listing(names)}"
                )
            missing = [
                f"{i.name!r} ({i.dtype}{list(i.shape)})" for i in self.inputs if i.name not in given
            ]
            raise InputError(f"missing input {', '.join(missing)}")
        return [given[name] for name in names]


class _Workspace:
    """The arena and scratch of one call at a time."""

    def __init__(self, plan: Plan, lib: Library, weights: Sequence[Array], threads: int) -> None:
        self._driver = Kernel(lib.driver_address())
        self._arena, self._context = allocate(plan.arena_bytes), lib.new_context(threads)
        per_call = [0] * (len(plan.inputs) + len(plan.outputs))
        addresses = [address_of(self._arena), *per_call, *map(address_of, weights)]
        self._buffers = (ctypes.c_void_p * len(addresses))(*addresses)

    def run(self, arrays: Sequence[Array]) -> int:
        for slot, array in enumerate(arrays, 1):
            self._buffers[slot] = array.ctypes.data
        return self._driver(self._buffers, None, self._context.address)  # type: ignore[no-any-return]


def load(path: PathLike) -> Model:
    """Open a package that `Model.save` wrote. It holds native code: load only what you trust."""
    with open_archive(path) as archive:
        if archive.kind != "package":
            raise PackageError(
                f"{os.fspath(path)} holds only a {archive.kind}; open it with load_module"
            )
        lib = Library.from_archive(archive)
        plan = Plan.from_json(archive.read_json("plan.json"))
        archive.read("mod.json")  # unused here, but other tools rely on it being whole
        with archive.open("mod.params") as member:
            params = read_params(
                member, member.remaining, f"{archive.label} is damaged: mod.params"
            )
        model = Model(plan, lib, params)
        model._idle.append(model._new_workspace())  # links now, so a failure is a failure to load
    return model
