"""Sizes in stored files.

A size is an integer, the number of a symbol as ``["size", n]``, or an operation on sizes:
``["+", ...]``, ``["*", ...]``, ``["min", ...]``, ``["broadcast", ...]``, ``["//", a, b]`` or
``["%", a, b]``.
"""

from collections.abc import Sequence
from typing import Any

from tensmith.core import symbolic
from tensmith.core.symbolic import Compound, Dim, Symbol


def size_to_json(size: Dim, symbols: Sequence[Symbol]) -> Any:
    if isinstance(size, int):
        return size
    if isinstance(size, Symbol):
        return ["size", symbols.index(size)]
    if isinstance(size, Compound):
        return [size.kind, *[size_to_json(arg, symbols) for arg in size.args]]
    terms = [["*", c, *[size_to_json(atom, symbols) for atom in atoms]] for atoms, c in size.terms]
    return ["+", size.const, *terms]


def size_from_json(stored: Any, symbols: Sequence[Symbol]) -> Dim:
    if isinstance(stored, int):
        return stored
    kind, *rest = stored
    if kind == "size":
        return symbols[int(rest[0])]
    args = [size_from_json(arg, symbols) for arg in rest]
    if kind in ("//", "%"):
        return args[0] // args[1] if kind == "//" else args[0] % args[1]
    if kind in ("min", "broadcast"):
        return (symbolic.minimum if kind == "min" else symbolic.broadcast)(*args)
    return {"+": sum, "*": symbolic.product}[kind](args)  # type: ignore[operator, no-any-return]
