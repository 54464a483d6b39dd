"""Terminal output that the commands share: tables, JSON, errors and progress bars.

Rich is imported on first use, since a command that prints only plain lines should not wait for it.
"""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import typer

from ..core.progress import ProgressCallback

_REDIRECTED_TABLE_WIDTH = 400
"""Wide enough that a table in a file or a pipe has one line per row."""
_LOGGED_PROGRESS_INTERVALS = 10


def is_main_process() -> bool:
    """Return whether this process should print. Under `torchrun`, only that of rank 0 does."""
    return os.environ.get("RANK", "0") == "0"


def print_json(value: object) -> None:
    """Print `value`, which may hold dataclasses, structs and paths, as JSON."""
    from ..core.json_text import format_json

    print(format_json(value))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `rows` under the headings `columns`. A float gets two decimals, and None a dash."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for index, heading in enumerate(columns):
        table.add_column(heading, justify="left" if index == 0 else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(_format_cell, row))
    width = None if sys.stdout.isatty() else _REDIRECTED_TABLE_WIDTH
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)


def print_warning(message: str) -> None:
    """Print `message` as a warning on standard error."""
    print(f"warning: {message}", file=sys.stderr)


def exit_on_errors(errors: Sequence[str]) -> None:
    """If there are any `errors`, print each on standard error and exit with status 1."""
    for error in errors:
        print(f"error: {error}", file=sys.stderr)
    if errors:
        raise typer.Exit(1)


@contextmanager
def track_progress(title: str) -> Iterator[ProgressCallback]:
    """Show progress on standard error: a bar on a terminal, and otherwise a line for every 10%.

    Args:
        title: The text before the bar or the percentage.

    Yields:
        A callback that takes the completed fraction and a status text.
    """
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    console = Console(stderr=True)
    columns = [*Progress.get_default_columns(), TextColumn("{task.fields[status]}", markup=False)]
    logged_interval = 0
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=1, status="")

        def update_progress(fraction: float, status: str) -> None:
            nonlocal logged_interval
            bar.update(task, completed=fraction, status=status)
            interval = int(fraction * _LOGGED_PROGRESS_INTERVALS)
            if bar.disable and interval > logged_interval:
                logged_interval = interval
                print(f"{title} {fraction:.0%}: {status}", file=sys.stderr)

        yield update_progress


def _format_cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.2f}" if isinstance(value, float) else str(value)
