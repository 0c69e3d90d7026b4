"""ONNX's operators that resample images, and those for object detection."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from tensmith.core import dtypes
from tensmith.core.symbolic import Dim
from tensmith.frontends.onnx.node import OnnxNode, converts
from tensmith.graph import Value, constant
from tensmith.ops import activations, detection, sampling, shapes
from tensmith.ops.arithmetic import apply, as_value, ceil, clip, floor, maximum, minimum, select
from tensmith.ops.base import normal_axes, require
from tensmith.ops.casts import cast
from tensmith.ops.host import on_host
from tensmith.ops.numbers import as_size, scalars_of

_COORDINATES = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"),
    *("tf_half_pixel_for_nn", "tf_crop_and_resize"),
)
_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "round_prefer_floor": lambda at: ceil(at - 0.5),
    "round_prefer_ceil": lambda at: floor(at + 0.5),
    "floor": floor,
    "ceil": ceil,
}
_EXACT_DENOMINATOR = 1024


@dataclass(frozen=True)
class _Resizing:
    """One axis. The scale stays a fraction, so that places that are exactly halves come out so."""

    size: Dim
    resized: Dim
    numerator: Value
    denominator: Value

    @property
    def scale(self) -> Value:
        return self.numerator / self.denominator

    def places(self, mode: str, crop: list[Value]) -> Value:
        dtype = self.numerator.dtype
        steps, last = cast(shapes.iota(self.resized), dtype), as_value(self.size - 1, dtype)
        gaps = as_value(self.resized - 1, dtype)
        if mode == "align_corners":
            return steps * last / maximum(gaps, 1)
        if mode == "tf_crop_and_resize":
            start, end = (cast(each, dtype) for each in crop)
            spread = start * last + steps * (end - start) * last / maximum(gaps, 1)
            return select(gaps > 0, spread, (start + end) * last / 2)
        if mode in ("asymmetric", "tf_half_pixel_for_nn"):
            return (
                (steps if mode == "asymmetric" else steps + 0.5) * self.denominator / self.numerator
            )
        centres = (steps + 0.5) * self.denominator / self.numerator - 0.5
        if mode == "half_pixel_symmetric":
            return centres + (last + 1 - (gaps + 1) / self.scale) / 2
        return select(gaps > 0, centres, 0) if mode == "pytorch_half_pixel" else centres


@converts("Resize", "Upsample")
def _resize(node: OnnxNode) -> Value:
    x, is_old = node[0], node.op_type == "Upsample" or node.opset < 11
    mode = node.choice("mode", "nearest", "linear", "bilinear", "cubic").removeprefix("bi")
    coordinates = (
        "asymmetric" if is_old else node.choice("coordinate_transformation_mode", *_COORDINATES)
    )
    axes = [axis % x.rank for axis in node.attribute("axes", None) or range(x.rank)]
    normal_axes(axes, x.rank)
    crops = scalars_of(node[1]) if coordinates == "tf_crop_and_resize" else []
    resizings = dict(
        zip(axes, _resizings(node, [x.shape[axis] for axis in axes], is_old), strict=True)
    )
    places = {
        axis: each.places(coordinates, crops[number :: len(axes)])
        for number, (axis, each) in enumerate(resizings.items())
        if crops or not _changes_nothing(each, coordinates)
    }
    if mode == "nearest":
        rounding = _ROUNDINGS[node.choice("nearest_mode", *_ROUNDINGS)]
        whole = {
            axis: select(resizings[axis].scale < 1, ceil(at), floor(at)) if is_old else rounding(at)
            for axis, at in places.items()
        }
        result = sampling.resize_nearest(x, whole)
    else:
        kind = sampling.Filter(
            mode, node.attribute("cubic_coeff_a", -0.75), node.flag("exclude_outside")
        )
        result = x if dtypes.is_float(x.dtype) else cast(x, "float64")
        for axis, at in reversed(places.items()):
            if node.flag("antialias"):
                result = sampling.resize_axis_smoothly(
                    result, axis, at, resizings[axis].scale, kind
                )
            else:
                result = sampling.resize_axis(result, axis, at, kind)
        if result.dtype != x.dtype:
            result = cast(
                clip(apply("round", result), dtypes.lowest(x.dtype), dtypes.highest(x.dtype)),
                x.dtype,
            )
    for axis, at in places.items() if crops else ():
        outside = shapes.along((at < 0) | (at > x.shape[axis] - 1), axis, x.rank)
        result = select(outside, node.attribute("extrapolation_value", 0.0), result)
    return result


def _changes_nothing(each: _Resizing, coordinates: str) -> bool:
    unscaled = each.numerator is each.denominator or each.scale.data == 1
    return each.size == each.resized and bool(unscaled) and coordinates != "tf_half_pixel_for_nn"


def _resizings(node: OnnxNode, sizes: list[Dim], is_old: bool) -> list[_Resizing]:
    if is_old or node.optional(3) is None or node[3].type.size == 0:
        given = node.optional(1 if is_old else 2) or constant(node.attribute("scales"), "float32")
        scales, one = scalars_of(given), constant(1, "float32")
        require(
            len(scales) == len(sizes), f"{len(sizes)} axes need as many scales, not {len(scales)}"
        )
        return [
            _Resizing(n, _scaled_size(n, s), s, one) for n, s in zip(sizes, scales, strict=True)
        ]
    wanted = node.sizes("sizes", 3)
    require(len(wanted) == len(sizes), f"{len(sizes)} axes need as many sizes, not {len(wanted)}")
    wide = {size: as_value(size, "float64") for size in (*sizes, *wanted)}
    stretched = [_Resizing(n, m, wide[m], wide[n]) for n, m in zip(sizes, wanted, strict=True)]
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if policy == "stretch":
        return stretched
    scale = functools.reduce(
        minimum if policy == "not_larger" else maximum, [x.scale for x in stretched]
    )
    rounded = [as_size(cast(floor(scale * wide[size] + 0.5), "int64")) for size in sizes]
    return [_Resizing(n, m, scale, constant(1.0)) for n, m in zip(sizes, rounded, strict=True)]


def _scaled_size(size: Dim, scale: Value) -> Dim:
    """The product is in float32, as in ONNX's shape inference, so ten times 0.7 is 7."""
    if scale.data is not None:
        require(scale.data > 0, "scales must be positive")
        numerator, denominator = float(scale.data).as_integer_ratio()
        if denominator <= _EXACT_DENOMINATOR:
            return size * numerator // denominator
    return as_size(cast(floor(scale * size), "int64"))


@converts("GridSample")
def _grid_sample(node: OnnxNode) -> Value:
    x, grid, aligned = node[0], node[1], node.flag("align_corners")
    require(x.rank == grid.rank > 2, f"a grid of {grid.type} does not suit an input of {x.type}")
    mode = node.choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic").removeprefix(
        "bi"
    )
    padding = node.choice("padding_mode", "zeros", "border", "reflection")
    columns = shapes.split(grid, -1, [1] * (x.rank - 2))[::-1]
    places = [
        shapes.flatten((at + 1) / 2 * (size - 1) if aligned else ((at + 1) * size - 1) / 2, 1)
        for at, size in zip(columns, x.shape[2:], strict=True)
    ]
    wide = x if dtypes.is_float(x.dtype) or mode == "nearest" else cast(x, "float64")
    points = cast(sampling.sample(wide, places, mode, padding, aligned), x.dtype)
    return shapes.reshape(points, (*x.shape[:2], *grid.shape[1:-1]))


@converts("RoiAlign")
def _roi_align(node: OnnxNode) -> Value:
    centred = (
        node.opset >= 16
        and node.choice("coordinate_transformation_mode", "half_pixel", "output_half_pixel")
        == "half_pixel"
    )
    boxes = node[1] * float(node.attribute("spatial_scale", 1.0)) - 0.5 * centred
    bins = node.attribute("output_height", 1), node.attribute("output_width", 1)
    samples, takes_max = (
        max(node.attribute("sampling_ratio", 0), 0),
        node.choice("mode", "avg", "max") == "max",
    )
    return detection.RoiAlign(bins, samples, takes_max, not centred)(node[0], boxes, node[2])


@converts("MaxRoiPool")
def _max_roi_pool(node: OnnxNode) -> Value:
    images, boxes = shapes.split(node[1], 1, [1, 4])
    boxes *= float(node.attribute("spatial_scale", 1.0))
    whole = activations.sign(boxes) * floor(abs(boxes) + 0.5)
    rows, columns = node.attribute("pooled_shape")
    return detection.RoiMaxPool((rows, columns))(
        node[0], whole, cast(shapes.squeeze(images, [1]), "int64")
    )


@converts("NonMaxSuppression")
def _non_max_suppression(node: OnnxNode) -> Value:
    most, overlap, least_score = (
        node.scalar(i) if (given := node.optional(i)) and given.type.size != 0 else None
        for i in (2, 3, 4)
    )
    limits = most or constant(0, "int64"), overlap or constant(0, node[0].dtype), least_score
    return detection.non_max_suppression(node[0], node[1], *limits, node.flag("center_point_box"))


@converts("ImageDecoder")
def _image_decoder(node: OnnxNode) -> tuple[Value, ...]:
    pixels = node.choice("pixel_format", "RGB", "BGR", "Grayscale")
    image = (None, None, 1 if pixels == "Grayscale" else 3), "uint8"
    return on_host("decode_image", [node[0]], image, pixel_format=pixels)
