"""Tables and progress. Users' names are always shown as plain text."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text


class Report(Protocol):
    def __call__(self, done: int, total: int, /) -> None: ...


def plain(text: object) -> str:
    """Text with its control characters spelled out, so that it cannot drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*[Text(plain(cell)) for cell in row])
    console = Console()
    if not console.is_terminal:
        console.width = 400  # whole rows, for grep
    console.print(table)


@contextlib.contextmanager
def progress_bar(description: str) -> Iterator[Report]:
    """A bar on standard error, or a single line there if it is no terminal."""
    console = Console(stderr=True)
    if not console.is_terminal:
        console.print(Text(plain(description)), soft_wrap=True)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
    )
    hidden = not console.is_terminal
    with progress.Progress(
        *columns, console=console, transient=True, disable=hidden, refresh_per_second=4
    ) as bar:
        task = bar.add_task(plain(description), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
