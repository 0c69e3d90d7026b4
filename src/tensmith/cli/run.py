"""``tensmith run``"""

import itertools
import sys
import zipfile
import zlib

import click
import numpy as np

from tensmith.cli.display import print_table, progress_bar
from tensmith.cli.settings import Settings, require_writable, with_settings
from tensmith.core.dtypes import Array
from tensmith.core.errors import InputError
from tensmith.core.files import atomic_write
from tensmith.runtime.archive import looks_like_archive
from tensmith.runtime.model import Model, TensorInfo, load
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
    given = _read_inputs(inputs) if inputs else {}
    model = _open(source, settings, given)
    random = np.random.default_rng(0)
    feed = {
        info.name: _filled(info, fill_mode, random)
        for info in model.inputs
        if info.name not in given
    }
    feed.update(given)
    results = model(feed)
    if outputs:
        with atomic_write(outputs) as file:
            np.savez(file, allow_pickle=False, **{f"output_{i}": y for i, y in enumerate(results)})
    if print_time:
        with progress_bar("Timing") as report:
            done = itertools.count(1)
            timing = Timer(number, repeat).measure(
                lambda: model(feed), lambda: report(next(done), repeat)
            )
        click.echo(timing)
    if print_top:
        click.echo(_top(results[0], print_top))
    if not print_time and not print_top:
        rows = [
            (info.name, y.dtype, list(y.shape), *_range(y))
            for info, y in zip(model.outputs, results, strict=True)
        ]
        print_table(("output", "dtype", "shape", "min", "max"), rows)


def _open(source: str, settings: Settings, given: dict[str, Array]) -> Model:
    if not looks_like_archive(source) and not source.lower().endswith(".tar"):
        return settings.compile(source, {name: x.shape for name, x in given.items()})
    if flags := settings.flags_given():
        raise click.UsageError(f"{source} is already compiled, so {', '.join(flags)} cannot apply")
    return load(source)


def _read_inputs(path: str) -> dict[str, Array]:
    try:
        with open(path, "rb") as file:
            if not zipfile.is_zipfile(file):
                raise InputError(
                    f"{path} is not a whole .npz file; write one with numpy.savez(file, NAME=array)"
                )
            file.seek(0)
            with np.load(file, allow_pickle=False) as archive:
                return {name: np.asarray(archive[name]) for name in archive.files}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read the arrays in {path}: {error}") from None


def _filled(info: TensorInfo, mode: str, random: np.random.Generator) -> Array:
    if mode != "random":
        return np.full(info.shape, mode == "ones", info.dtype)
    if info.dtype in ("int8", "uint8", "bool"):
        return random.integers(0, 2 if info.dtype == "bool" else 128, info.shape).astype(info.dtype)
    return random.uniform(-1, 1, info.shape).astype(info.dtype)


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
    return (f"{output.min():.6g}", f"{output.max():.6g}") if output.size else ("-", "-")
