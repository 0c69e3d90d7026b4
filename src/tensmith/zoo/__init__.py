"""Built-in networks with seeded weights, for trying Tensmith with nothing to download."""

from tensmith.core.errors import ModelError, listing, suggestion
from tensmith.core.symbolic import Shape
from tensmith.graph import Graph
from tensmith.zoo.resnet import BLOCK_COUNTS, resnet

PREFIX = "zoo:"
INPUT_NAME = "data"
_DEPTHS = {f"resnet-{depth}": depth for depth in BLOCK_COUNTS}


def network(name: str, shape: Shape = (1, 3, 224, 224)) -> Graph:
    if name not in _DEPTHS:
        raise ModelError(
            f"the zoo has no {name!r}{suggestion(name, _DEPTHS)}; it has {listing(_DEPTHS)}"
        )
    if len(shape) != 4 or 0 in shape:
        raise ModelError(f"{name} takes (batch, channels, height, width), not {shape}")
    return resnet(_DEPTHS[name], INPUT_NAME, shape)
