"""Gives each block that lives only during a call an offset in the arena."""

import bisect
from collections import defaultdict
from dataclasses import dataclass

from tensmith.core.abi import aligned
from tensmith.graph import Graph, Value
from tensmith.ops.movement import static
from tensmith.plan.storage import Home, find_homes, insert_copies


@dataclass(frozen=True)
class MemoryPlan:
    graph: Graph  # with the copies that the plan needs
    homes: dict[Value, Home]
    offsets: dict[Value, int]  # of each owner in the arena; inputs, outputs and weights are not
    arena_bytes: int

    def __repr__(self) -> str:
        rows = [
            f"{at:>12,}  {owner.type}  {owner.name or ''!r}" for owner, at in self.offsets.items()
        ]
        return "\n".join([f"arena of {self.arena_bytes:,} bytes", *rows])


def block_bytes(value: Value) -> int:
    return static((value.type.nbytes,))[0]


def plan_memory(graph: Graph, reuse: bool) -> MemoryPlan:
    graph = insert_copies(graph)
    homes = find_homes(graph)
    outside = {homes[value].owner for value in graph.outputs}
    last_use = {
        homes[value].owner: step
        for step, node in enumerate(graph.nodes)
        for value in (*node.inputs, *node.outputs)
    }
    arena = _Arena()
    offsets: dict[Value, int] = {}
    deaths: dict[int, list[Value]] = defaultdict(list)
    for step, node in enumerate(graph.nodes):
        for owner in (homes[value].owner for value in node.outputs):
            if owner.node is not None and owner not in outside and owner not in offsets:
                offsets[owner] = arena.take(aligned(block_bytes(owner)))
                deaths[last_use[owner]].append(owner)
        for owner in deaths.pop(step, ()) if reuse else ():
            arena.give_back(offsets[owner], aligned(block_bytes(owner)))
    return MemoryPlan(graph, homes, offsets, arena.size)


class _Arena:
    """First fit. Low addresses are used again and again, so they stay in cache."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # (start, end), in order, never touching

    def take(self, size: int) -> int:
        for position, (start, end) in enumerate(self._gaps):
            if end - start >= size or end == self.size:
                self._gaps[position : position + 1] = [(start + size, end)] * (start + size < end)
                self.size = max(self.size, start + size)
                return start
        self.size += size
        return self.size - size

    def give_back(self, start: int, size: int) -> None:
        if size == 0:
            return
        end = start + size
        first = last = bisect.bisect(self._gaps, (start, end))
        if first > 0 and self._gaps[first - 1][1] == start:
            first -= 1
            start = self._gaps[first][0]
        if last < len(self._gaps) and self._gaps[last][0] == end:
            end = self._gaps[last][1]
            last += 1
        self._gaps[first:last] = [(start, end)]
