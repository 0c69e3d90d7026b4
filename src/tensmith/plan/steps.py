"""Writes down the execution plan of a graph whose memory is planned and whose kernels are named."""

import itertools
from collections.abc import Mapping

from tensmith.core.dtypes import Array
from tensmith.graph import Node, Value
from tensmith.ops.movement import static
from tensmith.plan.memory import MemoryPlan, block_bytes
from tensmith.runtime.plan import Plan, Port, Step, Storage, Tensor, Window


def write_plan(memory: MemoryPlan, functions: Mapping[Node, str]) -> tuple[Plan, dict[str, Array]]:
    """The plan, and the weights under the names that it gives them."""
    graph, homes = memory.graph, memory.homes
    numbers = {value: number for number, value in enumerate(homes)}
    input_names = [value.name or f"input_{i}" for i, value in enumerate(graph.inputs)]
    taken = set(input_names)
    free_names = (f"p{i}" for i in itertools.count() if f"p{i}" not in taken)
    weights = {value: next(free_names) for value in homes if value.data is not None}

    storages: dict[Value, Storage] = {}
    for place, value in enumerate(graph.inputs):
        storages[value] = Storage("input", place, block_bytes(value))
    for place, value in enumerate(weights):
        storages[value] = Storage("weight", place, block_bytes(value))
    for place, value in enumerate(graph.outputs):
        storages[homes[value].owner] = Storage("output", place, block_bytes(value))
    for value, offset in memory.offsets.items():
        storages[value] = Storage("arena", offset, block_bytes(value))
    storage_numbers = {owner: number for number, owner in enumerate(storages)}

    def tensor(value: Value) -> Tensor:
        home = homes[value]
        box = home.window
        window = Window(static(box.whole), static(box.corner)) if box else None
        storage = storage_numbers[home.owner]
        return Tensor(value.name, static(value.shape), value.dtype, storage, value.layout, window)

    def step(node: Node) -> Step:
        inputs, outputs = (
            tuple(numbers[v] for v in values) for values in (node.inputs, node.outputs)
        )
        return Step(functions.get(node), inputs, outputs, node.origin)

    plan = Plan(
        inputs=tuple(map(Port, input_names, map(numbers.__getitem__, graph.inputs))),
        outputs=tuple(map(Port, graph.output_names, map(numbers.__getitem__, graph.outputs))),
        weights=tuple(Port(name, numbers[value]) for value, name in weights.items()),
        tensors=tuple(map(tensor, homes)),
        storages=tuple(storages.values()),
        steps=tuple(map(step, graph.nodes)),
        arena_bytes=memory.arena_bytes,
    )
    return plan, {name: value.data for value, name in weights.items() if value.data is not None}
