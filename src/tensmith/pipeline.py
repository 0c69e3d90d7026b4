"""The whole compile, as one list of steps."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from tensmith import passes
from tensmith.codegen.library import LibraryBuilder
from tensmith.core import symbolic
from tensmith.core.errors import ModelError, OptionError
from tensmith.core.options import PassContext
from tensmith.core.target import Target, TargetLike
from tensmith.graph import Graph, verify
from tensmith.passes.alter_op_layout import use_templates
from tensmith.passes.base import Pass
from tensmith.passes.fuse_ops import group_nodes
from tensmith.passes.simplify_inference import expand_composites
from tensmith.plan.driver import print_driver
from tensmith.plan.kernels import Progress, compile_kernels
from tensmith.plan.memory import plan_memory
from tensmith.plan.steps import write_plan
from tensmith.runtime.model import Model
from tensmith.runtime.params import aligned_copies

if TYPE_CHECKING:
    import onnx


def compile(
    model: "str | os.PathLike[str] | onnx.ModelProto | Graph",
    target: TargetLike = "llvm",
    shapes: Mapping[str, Sequence[int]] | None = None,
    opt_level: int | None = None,
) -> Model:
    """Compile an ONNX file, an ``onnx.ModelProto`` or a graph into native code.

    `shapes` fixes inputs whose sizes the model leaves open. `opt_level` defaults to that of the
    enclosing `PassContext`, or 3.
    """
    context, target = PassContext.current(), Target.parse(target)
    with context if opt_level is None else context.at_level(opt_level):
        return compile_graph(import_model(model, shapes), target)


def import_model(
    model: "str | os.PathLike[str] | onnx.ModelProto | Graph",
    shapes: Mapping[str, Sequence[int]] | None,
) -> Graph:
    if not isinstance(model, Graph):
        from tensmith.frontends.onnx.importer import import_onnx

        return import_onnx(model, shapes, examples={})
    fixed = {value.name: value.shape for value in model.inputs}
    for name, shape in (shapes or {}).items():
        if fixed.get(name) != tuple(shape):
            raise OptionError(
                f"the graph has no input {name!r} of shape {shape}; give shapes to from_onnx"
            )
    for value in model.inputs:
        if any(map(symbolic.symbols_of, value.shape)):
            raise ModelError(f"input {value.name!r} is {value.type}; give its shape to from_onnx")
    return model


def compile_graph(
    graph: Graph, target: Target, progress: Progress = lambda done, total: None
) -> Model:
    verify(graph)
    graph = optimise(graph, target)
    verify(graph)
    planner = passes.PlanMemory()
    memory = planner(graph) if planner.enabled else plan_memory(graph, reuse=False)
    with LibraryBuilder(target) as library:
        plan, weights = write_plan(memory, compile_kernels(memory, library, progress))
        symbols = {name: signature.symbol for name, signature in library.signatures.items()}
        library.add_driver(print_driver(plan, symbols), listing=repr(memory.graph))
        params = aligned_copies(weights)
        return Model(plan, library.finish(), params)


def optimise(graph: Graph, target: Target) -> Graph:
    """The plain functions among the passes do what every level needs, if no pass has."""
    graph = _apply(graph, passes.DeadCodeElimination(), passes.SimplifyInference())
    graph = expand_composites(graph)
    graph = _apply(
        graph,
        passes.FoldConstant(),
        passes.EliminateCommonSubexpr(),
        passes.CanonicalizeOps(),
        passes.FoldScaleAxis(),
        passes.ConvertLayout(),
        passes.Winograd(target),
        passes.AlterOpLayout(target),
    )
    graph = use_templates(graph, target, prepack=False)
    graph = _apply(graph, passes.FuseOps())
    return group_nodes(graph, limit=1)


def _apply(graph: Graph, *steps: Pass[Graph]) -> Graph:
    for step in steps:
        graph = step(graph) if step.enabled else graph
    return graph
