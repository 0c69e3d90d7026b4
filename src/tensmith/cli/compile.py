"""``tensmith compile``"""

import os
import time

import click

from tensmith.cli.settings import (
    Settings,
    parse_list,
    records_option,
    require_writable,
    with_settings,
)
from tensmith.core.errors import listing
from tensmith.core.files import atomic_write

# tvmc calls the graph "relay".
_LISTINGS = {"asm": "asm", "ll": "ll", "tir": "tir", "relay": "graph", "graph": "graph"}


@click.command("compile")
@click.argument("model")
@click.option("-o", "--output", default="module.tar", metavar="FILE", help="The package to write.")
@click.option(
    "--dump-code",
    multiple=True,
    callback=parse_list,
    metavar="graph,tir,ll,asm",
    help="Also write these listings, each as OUTPUT.FORMAT.",
)
@records_option
@with_settings
def compile_command(model: str, output: str, dump_code: list[str], settings: Settings) -> None:
    """Compile MODEL, an ONNX file or zoo:NAME, into a package."""
    if unknown := [kind for kind in dump_code if kind not in _LISTINGS]:
        raise click.BadParameter(
            f"{unknown[0]!r} is not one of {', '.join(_LISTINGS)}", param_hint="--dump-code"
        )
    require_writable(output, model, f"{model}.data", *settings.tuning_records)
    start = time.perf_counter()
    compiled = settings.compile(model)
    compiled.save(output)
    open_sizes = any(isinstance(n, str) for info in compiled.inputs for n in info.shape)
    activations = (
        "any input size" if open_sizes else f"{compiled.arena_bytes / 1e6:.1f} MB of activations"
    )
    seconds, megabytes = time.perf_counter() - start, os.path.getsize(output) / 1e6
    click.echo(
        f"Wrote {output} in {seconds:.1f} s: {megabytes:.1f} MB, {len(compiled.lib.signatures)} "
        f"kernel(s), {activations}"
    )
    if compiled.host_nodes:
        click.echo(f"These nodes run on the host, in Python: {listing(compiled.host_nodes)}")
    for kind in dump_code:
        with atomic_write(f"{output}.{kind}") as file:
            file.write(compiled.lib.get_source(_LISTINGS[kind]).encode())
        click.echo(f"Wrote {output}.{kind}")
