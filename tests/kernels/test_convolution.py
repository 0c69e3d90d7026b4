"""Every convolution kernel, over odd shapes and each vector width, against ONNX Runtime."""

import os
import random

import numpy as np
import pytest
from guarded_memory import guarded
from onnx_models import Net, assert_all_close, onnxruntime_outputs
from shaped_targets import shaped_target

import tensmith

SEEDS = range(int(os.environ.get("TENSMITH_TEST_SEEDS", "24")))


def random_window(rng, rank, strided=True):
    window = [rng.choice([1, 2, 3, 3, 4, 7][: 7 - rank]) for _ in range(rank)]
    dilations = [rng.choice([1, 1, 2]) for _ in range(rank)]
    reach = [(size - 1) * dilation + 1 for size, dilation in zip(window, dilations, strict=True)]
    image = [size + rng.randint(0, [0, 70, 18, 5][rank]) for size in reach]
    attributes = {
        "dilations": dilations,
        "strides": [rng.choice([1, 1, 2, 3]) if strided else 1 for _ in range(rank)],
        "pads": [rng.choice([0, 1, size // 2]) for size in reach * 2],
    }
    return image, window, attributes


def check(
    seed, groups, depth, filters, image, window, attributes, kernel, channels_last, **context
):
    """Runs conv, bias, residual add and relu, and checks which kernel did the work."""
    net, batch, rank = Net(seed), 1 + seed % 2, len(image)
    to_first, to_last = [0, rank + 1, *range(1, rank + 1)], [0, *range(2, rank + 2), 1]
    if channels_last:
        x = net.Transpose(net.input(batch, *image, groups * depth), perm=to_first)
    else:
        x = net.input(batch, groups * depth, *image)
    weight, bias = net.noise(groups * filters, depth, *window), net.noise(groups * filters)
    y = net.Conv(x, weight, bias, group=groups, **attributes)
    y = net.Transpose(y, perm=to_last) if channels_last else y
    y = net.Relu(net.Add(y, net.input(*onnxruntime_outputs(net.model(y), net.feed)[0].shape)))
    with tensmith.PassContext(3 if channels_last else 1, **context):
        model = tensmith.compile(net.model(y), shaped_target(seed))
    assert kernel in model.lib.get_source("graph")
    expected = onnxruntime_outputs(net.model(y), net.feed)
    for at_end in (True, False):
        feed = {name: guarded(value, at_end) for name, value in net.feed.items()}
        assert_all_close(model(feed), expected, 5e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_tiled(seed):
    rng = random.Random(seed)
    groups = rng.choice([1, 1, 2, 3])
    filters = rng.choice([17, 24, 40, 67] if groups > 1 else [1, 3, 8, 16, 29, 96])
    layer = groups, rng.choice([1, 3, 8, 13, 32]), filters, *random_window(rng, 1 + seed % 3)
    check(seed, *layer, "tiled_conv", channels_last=rng.random() < 0.6, disabled_pass=["Winograd"])


@pytest.mark.parametrize("seed", SEEDS)
def test_depthwise(seed):
    rng = random.Random(seed)
    depth, filters = rng.choice([(1, 1), (1, 1), (1, 2), (2, 2), (2, 1), (3, 2)])
    layer = rng.choice([2, 7, 16, 21]), depth, filters, *random_window(rng, 1 + seed % 3)
    check(seed, *layer, "depthwise_conv", channels_last=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_planar(seed):
    rng = random.Random(seed)
    channels = rng.choice([2, 5]), rng.choice([1, 2, 5]), rng.choice([1, 2, 3, 5, 8])
    layer = *channels, *random_window(rng, 1 + seed % 3, strided=False)
    check(seed, *layer, "planar_conv", channels_last=False)


@pytest.mark.parametrize("dtype", ["float64", "int32"])
def test_other_data_types_match_the_numpy_rule(dtype):
    net = Net()
    x = net.input(value=(net.noise(2, 6, 9, 8) * 9).astype(dtype))
    y = net.Conv(
        x, (net.noise(10, 3, 3, 2) * 9).astype(dtype), group=2, pads=[1, 0, 1, 1], strides=[1, 2]
    )
    expected = tensmith.from_onnx(net.model(y)).evaluate(*net.feed.values())
    for level in (0, 3):
        assert_all_close(tensmith.compile(net.model(y), opt_level=level)(net.feed), expected, 1e-12)


def test_a_nan_reaches_only_the_results_whose_window_holds_it():
    net = Net()
    image = net.noise(1, 16, 9, 9)
    image[0, 3, 4, 8] = np.nan
    x = net.input(value=image)
    with tensmith.PassContext(disabled_pass=["Winograd"]):
        net.check(net.conv(x, 16, 20), net.conv(x, 16, 16, group=16), net.conv(x, 16, 16, group=4))
