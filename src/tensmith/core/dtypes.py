"""Data types. A data type is its NumPy name, such as ``"float32"``."""

import math
from typing import Any

import numpy as np
import numpy.typing as npt

from tensmith.core.errors import UnsupportedError

Array = npt.NDArray[Any]
Scalar = bool | int | float

FLOATS = ("float32", "float64")
SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
_BYTES = {name: np.dtype(name).itemsize for name in (*FLOATS, *SIGNED, *UNSIGNED, "bool")}


def canonical(dtype: npt.DTypeLike) -> str:
    """The name of a data type that kernels can compute with."""
    if isinstance(dtype, str) and dtype in _BYTES:
        return dtype
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = str(dtype)
    if name not in _BYTES:
        raise UnsupportedError(f"data type {name} is not supported; use one of {', '.join(_BYTES)}")
    return name


def itemsize(dtype: str) -> int:
    return _BYTES[dtype]


def is_float(dtype: str) -> bool:
    return dtype in FLOATS


def is_integer(dtype: str) -> bool:
    return dtype in SIGNED or dtype in UNSIGNED


def lowest(dtype: str) -> Scalar:
    if dtype == "bool":
        return False
    return -math.inf if is_float(dtype) else int(np.iinfo(dtype).min)


def highest(dtype: str) -> Scalar:
    if dtype == "bool":
        return True
    return math.inf if is_float(dtype) else int(np.iinfo(dtype).max)


def reduction_identity(kind: str, dtype: str) -> Scalar:
    """The result of reducing nothing with ``sum``, ``prod``, ``max`` or ``min``."""
    return {"sum": 0, "prod": 1, "max": lowest(dtype), "min": highest(dtype)}[kind]
