"""`odyssey eval`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

if TYPE_CHECKING:
    import pandas as pd

_SHOWN = ("RouteDS", "SDC", "RC", "PLCA", "PLCS", "Eff.", "Comf.")


def run(
    scenes: tyro.conf.Positional[tuple[Path, ...]] = (),
    *,
    planner: str,
    traffic: str = "nr,r",
    rules: str = "official",
    tag: Annotated[tuple[str, ...], tyro.conf.UseAppendAction] = (),
    out: Path | None = None,
    seed: int = 0,
    width: int | None = None,
) -> int:
    """Evaluate a planner.

    Args:
        scenes: Scene files or folders. Without any, the bundled scenes.
        planner: A built-in name such as log, route or stand; or file.py:name, or module:name.
        traffic: Traffic modes, separated by commas.
        rules: The preset of rules.
        tag: Keep only the scenes with this tag. It may be repeated.
        out: A folder for runs.csv, summary.csv and events.csv.
        seed: For the planner's random keys.
        width: How many episodes step together. The default suits the device.
    """
    from odyssey_jax.api import evaluate, load_scenes

    if out is not None:
        out.mkdir(parents=True, exist_ok=True)
    modes = [mode.strip() for mode in traffic.split(",")]
    loaded = load_scenes(scenes or None, tags=tag)
    results = evaluate(planner, loaded, traffic=modes, rules=rules, seed=seed, width=width, progress=True)
    if out is not None:
        results.to_csv(out)
    print_summary(results.summary)
    return 0 if results.final else 1


def print_summary(summary: "pd.DataFrame") -> None:
    """One line for each traffic mode."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    title = Text(f"{summary['agent'][0]}, {summary['rules'][0]} rules")
    table = Table(
        "traffic",
        *(Column(name, justify="right") for name in (*_SHOWN, "complete")),
        title=title,
        box=box.SIMPLE,
    )
    for sheet in summary.to_dict("records"):
        values = (f"{sheet[name]:.{3 if name == 'RC' else 1}f}".replace("nan", "-") for name in _SHOWN)
        done = f"{sheet['n_complete']}/{sheet['n_expected']}" + ("" if sheet["final"] else " (not final)")
        table.add_row(Text(sheet["react"]), *values, done)
    Console().print(table)
