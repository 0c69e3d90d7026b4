"""ONNX's elementwise operators, activations, reductions and matrix products."""

import functools

from tensmith.core import dtypes
from tensmith.frontends.onnx.files import dtype_name
from tensmith.frontends.onnx.node import CONVERTERS, OnnxNode, converts
from tensmith.graph import Value
from tensmith.ops import arithmetic, layers, shapes
from tensmith.ops.arithmetic import add, apply, cast, divide, multiply, select
from tensmith.ops.base import normal_axis, require

_UNARY = (
    "Abs",
    "Ceil",
    "Cos",
    "Erf",
    "Exp",
    "Floor",
    "Log",
    "Neg",
    "Not",
    "Round",
    "Sin",
    "Sqrt",
    "Tanh",
)
_BINARY = {
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "And", "Or", "Xor")},
    "Less": "lt",
    "LessOrEqual": "le",
    "Equal": "eq",
}
_SWAPPED = {"Greater": "lt", "GreaterOrEqual": "le"}
_VARIADIC = {"Sum": "add", "Mean": "add", "Max": "max", "Min": "min"}
_REDUCTIONS = {f"Reduce{kind.title()}": kind for kind in ("sum", "mean", "max", "min", "prod")}

CONVERTERS.update(
    {
        "Reciprocal": lambda node: divide(1, node[0]),
        "IsNaN": lambda node: apply("ne", node[0], node[0]),
        "Where": lambda node: select(node[0], node[1], node[2]),
        "Pow": lambda node: layers.power(*_aligned_operands(node)),
        "Cast": lambda node: cast(node[0], dtype_name(node.attribute("to"))),
        "CastLike": lambda node: cast(node[0], node[1].dtype),
        "MatMul": lambda node: arithmetic.matmul(node[0], node[1]),
        "Relu": lambda node: layers.relu(node[0]),
        "LeakyRelu": lambda node: layers.leaky_relu(node[0], node.attribute("alpha", 0.01)),
        "Elu": lambda node: layers.elu(node[0], node.attribute("alpha", 1.0)),
        "Sigmoid": lambda node: layers.sigmoid(node[0]),
        "Softplus": lambda node: layers.softplus(node[0]),
        "Mish": lambda node: multiply(node[0], apply("tanh", layers.softplus(node[0]))),
        "HardSwish": lambda node: multiply(node[0], layers.hard_sigmoid(node[0], 1 / 6, 0.5)),
        "Gelu": lambda node: layers.gelu(
            node[0], node.choice("approximate", "none", "tanh") == "tanh"
        ),
    }
)


@converts(*_UNARY)
def _unary(node: OnnxNode) -> Value:
    return apply(node.proto.op_type.lower(), node[0])


@converts(*_BINARY, *_SWAPPED)
def _binary(node: OnnxNode) -> Value:
    left, right = _aligned_operands(node)
    op_type = node.proto.op_type
    return (
        apply(_SWAPPED[op_type], right, left)
        if op_type in _SWAPPED
        else apply(_BINARY[op_type], left, right)
    )


def _aligned_operands(node: OnnxNode) -> tuple[Value, Value]:
    """Before opset 7, `axis` says where the second operand's axes start among the first's."""
    left, right = node[0], node[1]
    if node.opset < 7 and node.attribute("axis", None) is not None:
        trailing = left.rank - normal_axis(node.attribute("axis"), left.rank) - right.rank
        right = shapes.reshape(right, right.shape + (1,) * trailing)
    return left, right


@converts(*_VARIADIC)
def _variadic(node: OnnxNode) -> Value:
    result = functools.reduce(
        functools.partial(apply, _VARIADIC[node.proto.op_type]), node.all_inputs()
    )
    return divide(result, len(node.inputs)) if node.proto.op_type == "Mean" else result


@converts("Mod")
def _mod(node: OnnxNode) -> Value:
    return apply("rem" if node.attribute("fmod", 0) else "floormod", node[0], node[1])


@converts("Clip")
def _clip(node: OnnxNode) -> Value:
    if node.opset >= 11:
        limits = [
            value and shapes.reshape(value, ()) for value in (node.optional(1), node.optional(2))
        ]
        return layers.clip(node[0], *limits)
    largest = 3.4028234663852886e38
    return layers.clip(node[0], node.attribute("min", -largest), node.attribute("max", largest))


@converts("PRelu")
def _prelu(node: OnnxNode) -> Value:
    x, slope = node[0], node[1]
    if node.opset < 7 and slope.rank == 1 and slope.shape != (1,):
        slope = layers.per_channel(slope, x)
    return layers.leaky_relu(x, slope)


@converts("Selu")
def _selu(node: OnnxNode) -> Value:
    curve = layers.elu(node[0], node.attribute("alpha", 1.6732631921768188))
    return multiply(curve, node.attribute("gamma", 1.0507010221481323))


@converts("HardSigmoid")
def _hard_sigmoid(node: OnnxNode) -> Value:
    return layers.hard_sigmoid(node[0], node.attribute("alpha", 0.2), node.attribute("beta", 0.5))


@converts("Swish")
def _swish(node: OnnxNode) -> Value:
    return multiply(node[0], layers.sigmoid(_scaled(node[0], node.attribute("alpha", 1.0))))


@converts("Softmax", "LogSoftmax")
def _softmax(node: OnnxNode) -> Value:
    x, log = node[0], node.proto.op_type == "LogSoftmax"
    if node.opset >= 13:
        return layers.Softmax(normal_axis(node.attribute("axis", -1), x.rank), log)(x)
    # Older opsets normalise over every axis from `axis` on.
    return shapes.reshape(
        layers.Softmax(1, log)(shapes.flatten(x, node.attribute("axis", 1))), x.shape
    )


@converts(*_REDUCTIONS)
def _reduce(node: OnnxNode) -> Value:
    x, kind = node[0], _REDUCTIONS[node.proto.op_type]
    axes = node.integers("axes", 1, since=13 if kind == "sum" else 18, default=[])
    if not axes and not node.attribute("noop_with_empty_axes", 0):
        axes = range(x.rank)
    return arithmetic.reduce(kind, x, axes, bool(node.attribute("keepdims", 1)))


@converts("Gemm")
def _gemm(node: OnnxNode) -> Value:
    a, b, c = node[0], node[1], node.optional(2)
    matrices = b.rank == 2 and (a.rank == 2 or node.opset >= 29)
    require(matrices, f"it takes two matrices, not {a.type} and {b.type}")
    if node.attribute("transA", 0) and a.rank > 1:
        a = shapes.transpose(a, (*range(a.rank - 2), a.rank - 1, a.rank - 2))
    b = shapes.transpose(b, (1, 0)) if node.attribute("transB", 0) else b
    product, beta = (
        _scaled(arithmetic.matmul(a, b), node.attribute("alpha", 1.0)),
        node.attribute("beta", 1.0),
    )
    if c is None or beta == 0:
        return product
    result = add(product, _scaled(c, beta))
    require(result.shape == product.shape, f"C of {c.type} does not broadcast to {product.type}")
    return result


def _scaled(x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    if dtypes.is_float(x.dtype) or factor == int(factor):
        return multiply(x, factor)
    return cast(multiply(cast(x, "float64"), factor), x.dtype)
