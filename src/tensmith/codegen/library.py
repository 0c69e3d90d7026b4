"""Collects compiled functions into a runtime `Library`."""

import hashlib
import json
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Self

from tensmith.codegen.cache import CacheEntry, compiler_digest
from tensmith.codegen.llvm import machine
from tensmith.codegen.llvm.kernel import print_kernel
from tensmith.codegen.llvm.workers import Emitter
from tensmith.core.abi import DRIVER_NAME
from tensmith.core.errors import ScheduleError
from tensmith.core.symbolic import Dim, Shape
from tensmith.core.target import Target, TargetLike
from tensmith.runtime.library import Library
from tensmith.runtime.signature import Parameter, Signature
from tensmith.te import loops
from tensmith.te.checks import check_reads
from tensmith.te.lower import lower
from tensmith.te.schedule import Schedule
from tensmith.te.tensor import Tensor

_UNNAMED = "tensmith_kernel"


class LibraryBuilder:
    """Use it in a ``with`` block, which stops its helper processes."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.signatures: dict[str, Signature] = {}
        self._modules: dict[str, str] = {}
        self._objects: list[tuple[CacheEntry, bytes | Future[bytes]]] = []
        self._emitter = Emitter(target)
        self._functions: list[Callable[[], loops.Function]] = []
        self._sources: dict[str, Callable[[], str]] = {
            "ll": lambda: self._listing(";", lambda module: module),
            "asm": lambda: self._listing("#", lambda module: machine.emit_assembly(module, target)),
            "tir": lambda: "\n\n".join(repr(lowered()) for lowered in self._functions) + "\n",
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._emitter.close()

    def add_kernel(
        self,
        function: loops.Function,
        shapes: Sequence[Shape],
        requirements: Sequence[tuple[Dim, str]] = (),
    ) -> None:
        """`shapes` are those of the function's parameters before they were flattened."""
        kernel = print_kernel(function, _UNNAMED)
        # A symbol made from the code is safe whatever the function is called, and lets equal
        # kernels share one object, in this library and in the cache.
        symbol = f"{_UNNAMED}_{hashlib.sha256(kernel.text.encode()).hexdigest()[:16]}"
        text = kernel.text.replace(f"@{_UNNAMED}", f"@{symbol}")
        self._add_module(symbol, machine.complete_module(text, self.target))
        written = loops.written_buffers(function.body)
        params = tuple(
            Parameter(param.name, shape, param.dtype, param in written)
            for param, shape in zip(function.params, shapes, strict=True)
        )
        self.signatures[function.name] = Signature(
            symbol,
            params,
            function.sizes,
            tuple(requirements),
            kernel.scratch_bytes,
            kernel.thread_scratch_bytes,
        )
        self._functions.append(lambda: function)

    def add_cached_kernel(
        self, name: str, recipe: str, lowered: Callable[[], loops.Function], shapes: Sequence[Shape]
    ) -> None:
        """`recipe` says all that decides the kernel. Once it is known, lowering is spared too."""
        entry = CacheEntry(f"{compiler_digest()} {self.target.description} {recipe}", "kernels")
        if stored := entry.read():
            fields, module = json.loads(stored)
            signature = self.signatures[name] = Signature.from_json(fields)
            self._add_module(signature.symbol, module)
            self._functions.append(lowered)
        else:
            self.add_kernel(lowered(), shapes)
            signature = self.signatures[name]
            entry.write(json.dumps([signature.to_json(), self._modules[signature.symbol]]).encode())

    def add_driver(self, text: str, listing: str) -> None:
        """`listing` is the graph that the driver runs, as text."""
        self._add_module(DRIVER_NAME, machine.complete_module(text, self.target))
        self._sources["graph"] = lambda: listing + "\n"

    def _add_module(self, symbol: str, module: str) -> None:
        if symbol not in self._modules:
            self._modules[symbol] = module
            entry = CacheEntry(module)
            self._objects.append((entry, entry.read() or self._emitter.submit(module)))

    def finish(self) -> Library:
        objects = []
        for entry, code in self._objects:
            if isinstance(code, Future):
                entry.write(code := code.result())
            objects.append(code)
        target, has_driver = self.target, DRIVER_NAME in self._modules
        features = sorted(target.features)
        return Library(target.triple, features, objects, self.signatures, has_driver, self._sources)

    def _listing(self, comment: str, render: Callable[[str], str]) -> str:
        names = {signature.symbol: name for name, signature in self.signatures.items()}
        return "\n".join(
            f"{comment} {names.get(symbol, symbol)!a}\n{render(module)}"
            for symbol, module in self._modules.items()
        )


def build(
    schedule: Schedule,
    args: Sequence[Tensor],
    target: TargetLike = "llvm",
    name: str = "default_function",
) -> Library:
    """Compile a schedule. Call the result with one array per argument, outputs included."""
    function = lower(schedule, args, name)
    with LibraryBuilder(Target.parse(target)) as builder:
        builder.add_kernel(function, [arg.shape for arg in args], check_reads(schedule))
        library = builder.finish()
    if unknown := library.signatures[name].unsolvable_sizes():
        raise ScheduleError(
            f"the size {unknown[0].name!r} cannot be found from the shapes of {name!r}'s arguments"
        )
    return library
