"""The progress of a long job: a fit, or the training of a refiner."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress

LINE_EVERY_S = 30.0  # of progress, where there is no terminal

Report = Callable[[str, float], None]  # what is going on, and how much of it is done


@contextlib.contextmanager
def reporting(shown: bool) -> Iterator[Report]:
    """A bar on a terminal, and otherwise a line now and then."""
    console, last = Console(stderr=True), time.monotonic()
    with Progress(
        console=console, transient=True, refresh_per_second=2, disable=not (shown and console.is_terminal)
    ) as bar:
        task = bar.add_task("Preparing", total=1)

        def report(what: str, done: float) -> None:
            nonlocal last
            bar.update(task, description=what, completed=done)
            if shown and not console.is_terminal and time.monotonic() - last >= LINE_EVERY_S:
                console.print(f"{done:4.0%}  {what}", markup=False, highlight=False)
                last = time.monotonic()

        yield report
