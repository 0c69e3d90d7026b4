"""Residual networks of 18 to 152 layers, for 1,000 classes."""

import math

import numpy as np

from tensmith.core.symbolic import Shape
from tensmith.graph import Graph, Value, constant, origin, variable
from tensmith.ops import activations, arithmetic, layers
from tensmith.ops.movement import static
from tensmith.ops.reduction import Sliding

BLOCK_COUNTS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}
_CLASSES = 1000
# Small residual branches keep untrained activations at about one size through many blocks.
_BRANCH_GAIN = 0.2


def resnet(depth: int, input_name: str, shape: Shape) -> Graph:
    random = np.random.default_rng(depth)

    def uniform(shape: tuple[int, ...], centre: float, radius: float) -> Value:
        return constant(random.random(shape, np.float32) * (2 * radius) + (centre - radius))

    def unit(
        name: str, x: Value, filters: int, size: int, stride: int = 1, gain: float = 1
    ) -> Value:
        (channels,) = static(x.shape[1:2])
        weight = uniform(
            (filters, channels, size, size), 0, math.sqrt(6 / (channels * size * size))
        )
        with origin(f"{name}.conv"):
            x = layers.conv(x, weight, None, _square(size, stride))
        with origin(f"{name}.norm"):
            statistics = [uniform((filters,), centre, 0.1) for centre in (gain, 0, 0, 1)]
            return layers.BatchNorm(1e-5)(x, *statistics)

    def block(name: str, x: Value, width: int, stride: int) -> Value:
        if depth < 50:
            branch, filters, size = (
                activations.relu(unit(f"{name}.1", x, width, 3, stride)),
                width,
                3,
            )
        else:
            narrow = activations.relu(unit(f"{name}.0", x, width, 1))
            branch, filters, size = (
                activations.relu(unit(f"{name}.1", narrow, width, 3, stride)),
                4 * width,
                1,
            )
        branch = unit(f"{name}.2", branch, filters, size, gain=_BRANCH_GAIN)
        if x.shape != branch.shape:
            x = unit(f"{name}.shortcut", x, filters, 1, stride)
        return activations.relu(arithmetic.add(branch, x))

    data = variable(input_name, shape)
    with origin("stem"):
        x = layers.pool(
            "max", activations.relu(unit("stem", data, 64, 7, 2)), (3, 3), _square(3, 2)
        )
    for stage, count in enumerate(BLOCK_COUNTS[depth]):
        for position in range(count):
            name = f"stage{stage + 1}.block{position + 1}"
            with origin(name):
                x = block(name, x, 64 << stage, 2 if stage and not position else 1)
    with origin("classifier"):
        features = arithmetic.reduce("mean", x, (2, 3), keepdims=False)
        (width,) = static(features.shape[1:])
        scores = arithmetic.matmul(features, uniform((width, _CLASSES), 0, math.sqrt(3 / width)))
        logits = arithmetic.add(scores, uniform((_CLASSES,), 0, 0.1))
    return Graph([data], [logits], ["logits"])


def _square(size: int, stride: int) -> Sliding:
    return Sliding((stride, stride), ((size // 2, size // 2),) * 2, (1, 1))
