"""Loads objects into this process with LLVM's own linker, so that users need no toolchain."""

import ctypes
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import llvmlite.binding as llvm

from tensmith.core import cpus
from tensmith.core.errors import PackageError

_names = itertools.count()


class LinkedCode:
    """Machine code in memory. It is unmapped when this object is dropped."""

    def __init__(self, objects: Sequence[bytes], symbols: Iterable[str]) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for symbol in symbols:
            builder.export_symbol(symbol)
        try:
            self._library = builder.link(_jit(), f"tensmith{next(_names)}")
        except RuntimeError as error:
            raise PackageError(f"the compiled code cannot be linked: {error}") from None

    def address(self, symbol: str) -> int:
        return int(self._library[symbol])


def require_runnable(triple: str, features: Iterable[str], what: str) -> None:
    """Code for another processor would kill the process, so refuse it before loading."""
    built, here = (
        f"{cpus.architecture_of(each)} {cpus.system_of(each)}"
        for each in (triple, cpus.host_triple())
    )
    advice = "compile the model again here, or with a --target that names this CPU"
    if built != here:
        raise PackageError(f"{what} was built for {built}, but this machine is {here}; {advice}")
    if missing := sorted(set(features) - cpus.host_features()):
        raise PackageError(
            f"{what} was built for a CPU with {', '.join(missing)}, which this one lacks; {advice}"
        )


def keep_forever(value: object) -> None:
    """Exempt `value` from the clean-up at exit, while native threads may still be using it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


@functools.cache
def _jit() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    jit = llvm.create_lljit_compiler()
    keep_forever(jit)
    return jit
