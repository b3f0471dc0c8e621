"""Progress reports on standard error."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

SECONDS_BETWEEN_LINES = 30


@contextlib.contextmanager
def report_progress(title: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Shows a progress bar on a terminal, and otherwise prints a percentage periodically.

    Yields a callback that takes the amount of `total` that is complete.
    """
    console, start_time = Console(stderr=True), time.perf_counter()
    is_live, line_count = console.is_terminal or console.is_jupyter, 0

    def update(completed: int) -> None:
        nonlocal line_count
        bar.update(task, completed=completed)
        interval_count = int((time.perf_counter() - start_time) / SECONDS_BETWEEN_LINES)
        if total and not is_live and interval_count > line_count:
            line_count = interval_count
            print(f"  {min(completed / total, 1):.0%}", file=sys.stderr, flush=True)

    print(f"{title} ...", file=sys.stderr, flush=True)
    columns = progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeElapsedColumn()
    bar = progress.Progress(*columns, console=console, transient=True, disable=not is_live)
    with bar:
        task = bar.add_task(title, total=total)
        yield update
    print(f"  done in {time.perf_counter() - start_time:.1f} s", file=sys.stderr, flush=True)
