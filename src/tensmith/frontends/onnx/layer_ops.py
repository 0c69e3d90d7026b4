"""ONNX's convolution, pooling and normalisation."""

from collections.abc import Sequence

from tensmith.core.errors import UnsupportedError
from tensmith.frontends.onnx.node import OnnxNode, converts
from tensmith.graph import Value
from tensmith.ops import arithmetic, layers, shapes
from tensmith.ops.arithmetic import add, multiply
from tensmith.ops.base import normal_axis, require
from tensmith.ops.movement import static
from tensmith.ops.reduction import Sliding


def _sliding(node: OnnxNode, window: Sequence[int]) -> Sliding:
    x, rank = node[0], len(window)
    require(
        x.rank == rank + 2 > 2, f"a window of {list(window)} does not suit an input of {x.type}"
    )
    strides, dilations = (
        tuple(node.attribute(name, None) or [1] * rank) for name in ("strides", "dilations")
    )
    pads = node.attribute("pads", None) or [0] * (2 * rank)
    lengths = len(strides) == len(dilations) == rank and len(pads) == 2 * rank
    require(lengths, f"strides and dilations need {rank} values each, and pads {2 * rank}")
    require(
        all(isinstance(n, int) for n in (*window, *strides, *dilations, *pads)),
        "sizes must be integers",
    )
    require(min(strides + dilations) > 0, "strides and dilations must be positive")
    mode = node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if mode == "NOTSET":
        return Sliding(strides, tuple(zip(pads[:rank], pads[rank:], strict=True)), dilations)
    pairs = [(0, 0)] * rank
    for axis, size in enumerate(static(x.shape[2:]) if mode != "VALID" else ()):
        reach = (window[axis] - 1) * dilations[axis] + 1
        total = max((size - 1) // strides[axis] * strides[axis] + reach - size, 0)
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        pairs[axis] = before, total - before
    return Sliding(strides, tuple(pairs), dilations)


@converts("Conv")
def _conv(node: OnnxNode) -> Value:
    x, weight = node[0], node[1]
    window = list(static(weight.shape[2:]))
    stated = node.attribute("kernel_shape", None) or window
    require(stated == window, f"kernel_shape {stated} does not match weights of {weight.type}")
    return layers.conv(
        x, weight, node.optional(2), _sliding(node, window), int(node.attribute("group", 1))
    )


@converts("MaxPool", "AveragePool")
def _pool(node: OnnxNode) -> Value:
    window = node.attribute("kernel_shape")
    sliding = _sliding(node, window)
    ceil_mode = bool(node.attribute("ceil_mode", 0))
    if node.proto.op_type == "MaxPool":
        return layers.pool("max", node[0], window, sliding, ceil_mode)
    count_pads = bool(node.attribute("count_include_pad", 0))
    result = layers.average_pool(node[0], window, sliding, ceil_mode, count_pads)
    overhangs = result.shape[2:] != sliding.result_shape(node[0].shape[2:], window)
    # ONNX defers to PyTorch here, which leaves the overhang out but has no dilated average.
    if overhangs and count_pads and max(sliding.dilations) > 1:
        raise UnsupportedError(
            "a dilated window that overhangs (ceil_mode) with count_include_pad has no agreed "
            "meaning: ONNX's reference counts the overhang, and ONNX Runtime does not"
        )
    return result


@converts("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: OnnxNode) -> Value:
    kind = "max" if node.proto.op_type == "GlobalMaxPool" else "mean"
    return arithmetic.reduce(kind, node[0], range(2, node[0].rank))


@converts("BatchNormalization")
def _batch_norm(node: OnnxNode) -> Value:
    if node.attribute("training_mode", 0) or any(node.proto.output[1:]):
        raise UnsupportedError("training mode is not supported; export the model for inference")
    x, statistics = node[0], [node[position] for position in range(1, 5)]
    norm = layers.BatchNorm(node.attribute("epsilon", 1e-5))
    if node.opset < 9 and not node.attribute("spatial", 1) and statistics[0].rank > 1:
        flat = [shapes.reshape(each, [-1]) for each in statistics]  # statistics for each position
        return shapes.reshape(norm(shapes.flatten(x, 1), *flat), x.shape)
    return norm(x, *statistics)


@converts("InstanceNormalization")
def _instance_norm(node: OnnxNode) -> Value:
    x = node[0]
    standard = layers.Standardize(tuple(range(2, x.rank)), node.attribute("epsilon", 1e-5))(x)
    return add(multiply(standard, layers.per_channel(node[1], x)), layers.per_channel(node[2], x))


@converts("LayerNormalization")
def _layer_norm(node: OnnxNode) -> Value:
    x, bias = node[0], node.optional(2)
    axes = tuple(range(normal_axis(node.attribute("axis", -1), x.rank), x.rank))
    scaled = multiply(layers.Standardize(axes, node.attribute("epsilon", 1e-5))(x), node[1])
    return scaled if bias is None else add(scaled, bias)


@converts("LRN")
def _lrn(node: OnnxNode) -> Value:
    defaults = {"alpha": 1e-4, "beta": 0.75, "bias": 1.0}
    options = {name: node.attribute(name, default) for name, default in defaults.items()}
    return layers.local_response_norm(node[0], int(node.attribute("size")), **options)


@converts("Dropout")
def _dropout(node: OnnxNode) -> list[Value]:
    x = node[0]
    trains = node.optional(2) and node.known(2, "training_mode").any()
    if trains and (node.optional(1) is None or node.known(1, "ratio").any()):
        raise UnsupportedError("training mode is not supported; export the model for inference")
    if not node.wants_output(1):
        return [x]
    return [x, shapes.full(x.shape, 1, "bool" if node.opset >= 10 else x.dtype)]
