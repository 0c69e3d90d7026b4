"""Compiles each distinct kernel of a planned graph once."""

from collections import Counter
from collections.abc import Callable, Hashable

from tensmith.codegen.library import LibraryBuilder
from tensmith.graph import Node
from tensmith.graph.regions import all_nodes
from tensmith.kernels.lowering import lower_group
from tensmith.ops.fused import Fused
from tensmith.plan.memory import MemoryPlan

Progress = Callable[[int, int], object]
_MAX_NAME = 80


def compile_kernels(
    memory: MemoryPlan, library: LibraryBuilder, progress: Progress
) -> dict[Node, str]:
    """The name of each node's function. `progress` hears how many are done, of how many."""
    alike: dict[Hashable, list[Node]] = {}
    for node in all_nodes(memory.graph):
        if isinstance(node.op, Fused):
            alike.setdefault(
                (node.op.structure(), memory.homes[node.outputs[0]].window), []
            ).append(node)
    functions: dict[Node, str] = {}
    taken: Counter[str] = Counter()
    for done, nodes in enumerate(alike.values()):
        progress(done, len(alike))
        first = nodes[0]
        assert isinstance(first.op, Fused)
        stem = "_".join(["fused", *[inner.op.name for inner in first.op.leaves()]])[:_MAX_NAME]
        name = f"{stem}_{taken[stem]}" if taken[stem] else stem
        taken[stem] += 1
        window = memory.homes[first.outputs[0]].window
        function = lower_group(first.op, name, library.target, window)
        shapes = [value.shape for value in (*first.inputs, *first.outputs)]
        library.add_kernel(function, [*shapes[:-1], window.whole] if window else shapes)
        functions.update(dict.fromkeys(nodes, name))
    progress(len(alike), len(alike))
    return functions
