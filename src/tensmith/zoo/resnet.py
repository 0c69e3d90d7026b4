"""Residual networks of 18 to 152 layers, over images or video clips."""

from tensmith import nn
from tensmith.zoo.blocks import Blocks

BLOCK_COUNTS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}
# Small residual branches keep untrained activations at about one size through many blocks.
_BRANCH_GAIN = 0.2


def resnet(blocks: Blocks, data: nn.Symbol, depth: int) -> nn.Symbol:
    def linear(
        name: str, x: nn.Symbol, filters: int, size: int, stride: int, gain: float
    ) -> nn.Symbol:
        x = blocks.conv(f"{name}_conv", x, filters, size, stride, use_bias=False)
        return blocks.norm(f"{name}_norm", x, gain)

    if blocks.rank == 3:
        x = blocks.unit("stem", data, 64, (3, 7, 7), (1, 2, 2))
    else:
        x = blocks.shrink("stem_pool", blocks.unit("stem", data, 64, 7, 2), padding=1)
    channels, is_deep = 64, depth >= 50
    for stage, count in enumerate(BLOCK_COUNTS[depth]):
        width = 64 << stage
        filters = 4 * width if is_deep else width
        for position in range(count):
            name, stride = (
                f"stage{stage + 1}_block{position + 1}",
                2 if stage and not position else 1,
            )
            branch = blocks.unit(f"{name}_0", x, width, 1) if is_deep else x
            branch = blocks.unit(f"{name}_1", branch, width, 3, stride)
            branch = linear(f"{name}_2", branch, filters, 1 if is_deep else 3, 1, _BRANCH_GAIN)
            if (channels, stride) != (filters, 1):
                x = linear(f"{name}_shortcut", x, filters, 1, stride, 1)
            x, channels = (
                nn.relu(nn.elemwise_add(branch, x, f"{name}_sum"), f"{name}_relu"),
                filters,
            )
    return blocks.classify(blocks.average(x))
