"""``tensmith verify``"""

import re
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np

from tensmith.cli.display import print_table
from tensmith.cli.settings import Settings, with_settings
from tensmith.core.dtypes import Array
from tensmith.core.errors import InputError, ModelError
from tensmith.runtime.model import Model

Tensors = list[tuple[str, Array]]


@click.command("verify")
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--tolerance",
    default=1e-4,
    type=click.FloatRange(min=0),
    help="The error allowed in a float output, as a share of its largest expected magnitude.",
)
@with_settings
def verify_command(folder: Path, tolerance: float, settings: Settings) -> None:
    """Check FOLDER/model.onnx against each FOLDER/test_data_set_*. Exits with 1 on a mismatch."""
    rows = []
    for data_set, name, got, expected in _outputs(folder, settings):
        matches, detail = compare(got, expected, tolerance)
        rows.append((data_set, name, "ok" if matches else "MISMATCH", detail))
    print_table(("data set", "output", "result", "error"), rows)
    if wrong := sum(row[2] != "ok" for row in rows):
        raise click.ClickException(f"{wrong} of {len(rows)} output(s) do not match")
    click.echo(f"All {len(rows)} output(s) match")


def compare(got: Array, expected: Array, tolerance: float) -> tuple[bool, str]:
    """Integers, NaNs and infinities must match exactly."""
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return (
            False,
            f"got {got.dtype}{list(got.shape)}, expected {expected.dtype}{list(expected.shape)}",
        )
    same = (got == expected) | (np.isnan(got) & np.isnan(expected))
    if same.all():
        return True, "0"
    with np.errstate(all="ignore"):
        if got.dtype.kind == "f":
            largest = np.abs(expected[np.isfinite(expected)]).max(initial=0) or 1
            errors = np.where(
                same, 0, np.nan_to_num(np.abs(got - expected) / largest, nan=np.inf, posinf=np.inf)
            )
        else:
            errors = np.where(same, 0, np.inf)
    at = tuple(map(int, np.unravel_index(np.argmax(errors), errors.shape)))
    if errors[at] <= tolerance:
        return True, f"{errors[at]:.1e}"
    return False, f"{errors[at]:.1e} at {list(at)}: got {got[at]!s}, expected {expected[at]!s}"


def _outputs(folder: Path, settings: Settings) -> Iterator[tuple[str, str, Array, Array]]:
    from tensmith.frontends.onnx.files import read_model, read_tensor
    from tensmith.frontends.onnx.inputs import input_names

    path, data_sets = folder / "model.onnx", _numbered(folder, r"test_data_set_(\d+)")
    names = input_names(read_model(path).graph)
    if not data_sets:
        raise ModelError(f"{folder} has no test_data_set_* folder, so there is nothing to check")
    models: dict[tuple[tuple[int, ...], ...], Model] = {}
    for data_set in data_sets:
        inputs, outputs = (
            [read_tensor(file) for file in _numbered(data_set, rf"{kind}_(\d+)\.pb")]
            for kind in ("input", "output")
        )
        feed = _matched(inputs, names, data_set, "input")
        key = tuple(x.shape for x in feed)
        if key not in models:
            models[key] = settings.compile(str(path), dict(zip(names, key, strict=True)))
        output_names = [info.name for info in models[key].outputs]
        expected = _matched(outputs, output_names, data_set, "output")
        try:
            results = models[key](*feed)
        except InputError as error:
            raise InputError(f"{data_set}: {error}") from None
        for name, got, wanted in zip(output_names, results, expected, strict=True):
            yield data_set.name, name, got, wanted


def _numbered(folder: Path, pattern: str) -> list[Path]:
    matches = [(re.fullmatch(pattern, path.name), path) for path in folder.iterdir()]
    return [path for _, path in sorted((int(match[1]), path) for match, path in matches if match)]


def _matched(tensors: Tensors, names: list[str], data_set: Path, kind: str) -> list[Array]:
    """By name where the files have the model's names, and otherwise by number."""
    by_name = dict(tensors)
    if all(name in by_name for name in names):
        return [by_name[name] for name in names]
    if len(tensors) != len(names):
        raise ModelError(
            f"{data_set} has {len(tensors)} {kind}_N.pb file(s), "
            f"but the model has {len(names)} {kind}(s)"
        )
    return [array for _, array in tensors]
