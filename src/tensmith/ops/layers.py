"""Layers and activations, shared by every front end. Images are channels first."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tensmith.core import dtypes
from tensmith.graph import Value, constant
from tensmith.ops import shapes
from tensmith.ops.arithmetic import (
    Operand,
    add,
    apply,
    cast,
    divide,
    less,
    maximum,
    minimum,
    multiply,
    reduce,
    select,
    subtract,
)
from tensmith.ops.base import Composite, normal_axis, require
from tensmith.ops.movement import static
from tensmith.ops.products import Conv
from tensmith.ops.reduction import Sliding, WindowReduce


def per_channel(values: Value, like: Value) -> Value:
    """A vector, shaped to broadcast along axis 1 of `like`."""
    channels = like.shape[1] if like.rank > 1 else 1
    require(
        values.shape == (channels,),
        f"expected one value for each of {channels} channels, not {values.type}",
    )
    return shapes.reshape(values, (channels,) + (1,) * (like.rank - 2))


def conv(x: Value, weight: Value, bias: Value | None, sliding: Sliding, groups: int = 1) -> Value:
    result = Conv(sliding, groups)(x, weight)
    return result if bias is None else add(result, per_channel(bias, result))


def pool(
    kind: str, x: Value, window: Sequence[int], sliding: Sliding, ceil_mode: bool = False
) -> Value:
    sliding.result_shape(x.shape[2:], window)
    pads = _ceil_pads(x, window, sliding) if ceil_mode else sliding.pads
    over_all = Sliding(
        (1, 1, *sliding.strides), ((0, 0), (0, 0), *pads), (1, 1, *sliding.dilations)
    )
    return WindowReduce(kind, (1, 1, *window), over_all)(x)


def _ceil_pads(x: Value, window: Sequence[int], sliding: Sliding) -> tuple[tuple[int, int], ...]:
    """Pads for a last, partial window, unless it would start beyond the input."""
    pads = []
    for axis, size in enumerate(static(x.shape[2:])):
        (before, after), stride = sliding.pads[axis], sliding.strides[axis]
        reach = (window[axis] - 1) * sliding.dilations[axis] + 1
        last = -(-(size + before + after - reach) // stride) * stride
        last -= stride if last >= size + before else 0
        pads.append((before, max(last + reach - size - before, 0)))
    return tuple(pads)


def average_pool(
    x: Value,
    window: Sequence[int],
    sliding: Sliding,
    ceil_mode: bool = False,
    count_pads: bool = False,
) -> Value:
    total = pool("sum", x, window, sliding, ceil_mode)
    pads = _ceil_pads(x, window, sliding) if ceil_mode else sliding.pads
    counted = sliding.pads if count_pads else ((0, 0),) * len(window)
    skipped = tuple((a - c, max(b - d, 0)) for (a, b), (c, d) in zip(pads, counted, strict=True))
    if not any(map(any, skipped)):
        return divide(total, math.prod(window))
    sizes = [n + sum(p) - sum(s) for n, p, s in zip(x.shape[2:], pads, skipped, strict=True)]
    ones = shapes.full((1, 1, *sizes), 1, x.dtype)
    return divide(
        total, pool("sum", ones, window, Sliding(sliding.strides, skipped, sliding.dilations))
    )


@dataclass(frozen=True)
class BatchNorm(Composite):
    """Inference-time batch normalisation of ``(x, scale, bias, mean, variance)``."""

    epsilon: float

    def expand(self, *inputs: Value) -> Value:
        x, *statistics = inputs
        scale, bias, mean, variance = (per_channel(cast(each, x.dtype), x) for each in statistics)
        factor = divide(scale, apply("sqrt", add(variance, self.epsilon)))
        return add(multiply(x, factor), subtract(bias, multiply(mean, factor)))


@dataclass(frozen=True)
class Softmax(Composite):
    axis: int
    log: bool = False

    def expand(self, *inputs: Value) -> Value:
        (x,) = inputs
        axes = [normal_axis(self.axis, x.rank)]
        shifted = subtract(x, reduce("max", x, axes))
        powers = apply("exp", shifted)
        total = reduce("sum", powers, axes)
        return subtract(shifted, apply("log", total)) if self.log else divide(powers, total)


@dataclass(frozen=True)
class Standardize(Composite):
    """Zero mean and unit variance over `axes`: the core of layer and instance normalisation."""

    axes: tuple[int, ...]
    epsilon: float

    def expand(self, *inputs: Value) -> Value:
        centred = subtract(inputs[0], reduce("mean", inputs[0], self.axes))
        variance = reduce("mean", multiply(centred, centred), self.axes)
        return multiply(centred, divide(1, apply("sqrt", add(variance, self.epsilon))))


def local_response_norm(x: Value, size: int, alpha: float, beta: float, bias: float) -> Value:
    require(x.rank >= 2, f"expected an input with channels, not {x.type}")
    ones, unpadded = (1,) * x.rank, ((0, 0),) * (x.rank - 2)
    across = Sliding(ones, ((0, 0), ((size - 1) // 2, size // 2), *unpadded), ones)
    squares = WindowReduce("sum", (1, size, *ones[2:]), across)(multiply(x, x))
    return divide(x, apply("pow", add(multiply(squares, alpha / size), bias), beta))


def relu(x: Value) -> Value:
    return maximum(x, 0)


def clip(x: Value, low: Operand | None, high: Operand | None) -> Value:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def leaky_relu(x: Value, slope: Operand) -> Value:
    return select(less(x, 0), multiply(x, slope), x)


def elu(x: Value, alpha: float) -> Value:
    return select(less(x, 0), multiply(subtract(apply("exp", x), 1), alpha), x)


def sigmoid(x: Value) -> Value:
    return divide(1, add(apply("exp", apply("neg", x)), 1))


def hard_sigmoid(x: Value, alpha: float, beta: float) -> Value:
    return clip(add(multiply(x, alpha), beta), 0, 1)


def softplus(x: Value) -> Value:
    """``max(x, 0) + log1p(exp(-|x|))``, which neither overflows nor loses small results."""
    small = apply("exp", apply("neg", apply("abs", x)))
    rounded = add(small, 1)
    lost = divide(subtract(small, subtract(rounded, 1)), rounded)
    return add(relu(x), add(apply("log", rounded), lost))


def gelu(x: Value, by_tanh: bool = False) -> Value:
    if by_tanh:
        cubic = multiply(x, add(multiply(multiply(x, x), 0.044715), 1))
        curve = apply("tanh", multiply(cubic, math.sqrt(2 / math.pi)))
    else:
        curve = apply("erf", multiply(x, math.sqrt(0.5)))
    return multiply(multiply(x, 0.5), add(curve, 1))


def power(base: Value, exponent: Value) -> Value:
    """The result has the base's type. Small whole exponents become products."""
    known = exponent.data.item() if exponent.data is not None and exponent.data.size == 1 else None
    if known in (1, 2, 3) and exponent.rank <= base.rank:
        return base if known == 1 else multiply(base, power(base, constant(known - 1)))
    working = base.dtype if dtypes.is_float(base.dtype) else "float64"
    return cast(apply("pow", cast(base, working), cast(exponent, working)), base.dtype)
