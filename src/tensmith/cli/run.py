"""``tensmith run``"""

import itertools
import sys

import click
import numpy as np

from tensmith.cli.arrays import flat_outputs, plain, read_arrays, write_arrays
from tensmith.cli.display import print_table, progress_bar
from tensmith.cli.settings import Settings, require_writable, with_settings
from tensmith.core import dtypes
from tensmith.core.dtypes import Array
from tensmith.core.errors import InputError
from tensmith.runtime.archive import looks_like_archive
from tensmith.runtime.model import Model, load
from tensmith.runtime.timing import Timer

_COUNT = click.IntRange(min=1)


@click.command("run")
@click.argument("source", metavar="MODEL_OR_PACKAGE")
@click.option("-i", "--inputs", metavar="FILE.npz", help="Inputs, keyed by name.")
@click.option("-o", "--outputs", metavar="FILE.npz", help="Write output_0, output_1, ... here.")
@click.option(
    "--fill-mode",
    default="random",
    type=click.Choice(["zeros", "ones", "random"]),
    help="How to make the inputs that are not given.",
)
@click.option("--print-time", is_flag=True, help="Time the model, from NumPy in to NumPy out.")
@click.option(
    "--print-top", type=_COUNT, metavar="N", help="Show the first output's N largest scores."
)
@click.option("--repeat", default=1, type=_COUNT, help="Timed batches.")
@click.option("--number", default=1, type=_COUNT, help="Calls in each timed batch.")
@click.option(
    "--device", default="cpu", type=click.Choice(["cpu"]), expose_value=False, help="Where to run."
)
@with_settings
def run_command(
    source: str,
    inputs: str | None,
    outputs: str | None,
    fill_mode: str,
    print_time: bool,
    print_top: int | None,
    repeat: int,
    number: int,
    settings: Settings,
) -> None:
    """Run a package, an ONNX file or zoo:NAME."""
    if outputs:
        require_writable(outputs, source, inputs)
    given = read_arrays(inputs) if inputs else {}
    model = _open(source, settings)
    feed = _completed(model, given, fill_mode)
    results = model(feed)
    if outputs:
        write_arrays(outputs, flat_outputs([f"output_{i}" for i in range(len(results))], results))
    shown = flat_outputs(model.output_names, results)
    if print_time:
        with progress_bar("Timing") as report:
            done = itertools.count(1)
            timing = Timer(number, repeat).measure(
                lambda: model(feed), lambda: report(next(done), repeat)
            )
        click.echo(timing)
    if print_top:
        if not shown or shown[0][1].dtype == object:
            raise InputError("--print-top needs a first output of numbers")
        click.echo(_top(shown[0][1], print_top))
    if not print_time and not print_top:
        rows = [
            (name, dtypes.name_of(y.dtype), list(y.shape), *_range(plain(y))) for name, y in shown
        ]
        print_table(("output", "dtype", "shape", "min", "max"), rows)


def _open(source: str, settings: Settings) -> Model:
    if not looks_like_archive(source) and not source.lower().endswith(".tar"):
        return settings.compile(source)
    if flags := settings.flags_given():
        raise click.UsageError(f"{source} is already compiled, so {', '.join(flags)} cannot apply")
    return load(source)


def _completed(model: Model, given: dict[str, Array], mode: str) -> dict[str, Array]:
    """An open size of a missing input is that of the given inputs, or else 1."""
    random, feed = np.random.default_rng(0), dict(given)
    sizes: dict[int | str, int] = {}
    for info in model.inputs:
        if info.name in given:
            sizes.update(zip(info.shape, given[info.name].shape, strict=False))
            if info.dtype in dtypes.NARROW:  # an .npz file cannot hold most of these
                feed[info.name] = given[info.name].astype(info.dtype)
    sizes.pop("?", None)
    for info in model.inputs:
        if info.name not in given:
            if "..." in info.shape:
                raise InputError(
                    f"input {info.name!r} has no shape; give it with --inputs or --input-shapes"
                )
            shape = [size if isinstance(size, int) else sizes.get(size, 1) for size in info.shape]
            if any(size not in sizes for size in info.shape if isinstance(size, str)):
                click.echo(f"Filling input {info.name!r} with the shape {shape}", err=True)
            feed[info.name] = _filled(shape, info.dtype, mode, random)
    return feed


def _filled(shape: list[int], dtype: str, mode: str, random: np.random.Generator) -> Array:
    if dtype == "string":
        return np.full(shape, "")
    if mode != "random":
        return np.full(shape, int(mode == "ones"), dtype)
    if dtype in ("int8", "uint8", "bool"):
        return random.integers(0, 2 if dtype == "bool" else 128, shape).astype(dtype)
    return random.uniform(-1, 1, shape).astype(dtype)


def _top(output: Array, count: int) -> str:
    """Indices above scores, largest first, for the first row."""
    scores = (
        (output[0] if output.ndim > 1 and len(output) else output).reshape(-1).astype("float64")
    )
    best = np.argsort(-scores, kind="stable")[:count]
    table = np.array([best, scores[best]])
    return np.array2string(
        table, sys.maxsize, precision=6, suppress_small=True, threshold=sys.maxsize
    )


def _range(output: Array) -> tuple[str, str]:
    return (
        (f"{output.min():.6g}", f"{output.max():.6g}")
        if output.size and output.dtype.kind != "U"
        else ("-", "-")
    )
