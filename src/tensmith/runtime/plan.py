"""The execution plan: what a compiled model is, apart from its code and its weights."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

Region = Literal["input", "output", "weight", "arena"]


@dataclass(frozen=True)
class Storage:
    """A block of memory. `place` is its offset in the arena, or its number within its region."""

    region: Region
    place: int
    bytes: int
    device: str = "cpu"


@dataclass(frozen=True)
class Window:
    """A tensor that is a box at `corner` inside a larger one, of shape `whole`."""

    whole: tuple[int, ...]
    corner: tuple[int, ...]


@dataclass(frozen=True)
class Tensor:
    """`name` is the user's, and `layout` says which of the user's axes each axis is."""

    name: str | None
    shape: tuple[int, ...]
    dtype: str
    storage: int
    layout: tuple[int, ...] | None = None
    window: Window | None = None


@dataclass(frozen=True)
class Step:
    """A kernel call that covers the user's `nodes`. A reshape or concat has no function."""

    function: str | None
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class Port:
    """A tensor that the caller knows by `name`."""

    name: str
    tensor: int


@dataclass(frozen=True)
class Plan:
    """The driver's buffers are the arena, then the inputs, the outputs and the weights."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    weights: tuple[Port, ...]
    tensors: tuple[Tensor, ...]
    storages: tuple[Storage, ...]
    steps: tuple[Step, ...]
    arena_bytes: int

    def buffer_of(self, tensor: int) -> tuple[int, int]:
        """Which of the driver's buffers holds a tensor, and at what offset."""
        storage = self.storages[self.tensors[tensor].storage]
        if storage.region == "arena":
            return 0, storage.place
        before = {
            "input": 0,
            "output": len(self.inputs),
            "weight": len(self.inputs) + len(self.outputs),
        }
        return 1 + before[storage.region] + storage.place, 0

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @staticmethod
    def from_json(stored: dict[str, Any]) -> Plan:
        def records(key: str, kind: type) -> tuple[Any, ...]:
            return tuple(kind(**_with_tuples(record)) for record in stored[key])

        ports = [records(key, Port) for key in ("inputs", "outputs", "weights")]
        parts = [records("tensors", Tensor), records("storages", Storage), records("steps", Step)]
        return Plan(*ports, *parts, arena_bytes=stored["arena_bytes"])  # type: ignore[misc, arg-type]


def _with_tuples(record: dict[str, Any]) -> dict[str, Any]:
    fields = {
        key: tuple(value) if isinstance(value, list) else value for key, value in record.items()
    }
    window = record.get("window")
    return {**fields, "window": Window(**_with_tuples(window))} if window else fields
