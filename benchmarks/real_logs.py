"""The scores of the built-in planners on imported logs: `python -m benchmarks.real_logs SCENES...`."""

import importlib.metadata
from pathlib import Path

import tyro

import odyssey_jax as oj
from odyssey_jax.campaign.planner_lookup import ENTRY_POINTS

COLUMNS = "RouteDS", "SDC", "Comf."


def main(
    scenes: tyro.conf.Positional[tuple[Path, ...]],
    *,
    planners: tuple[str, ...] = (),
    traffic: tuple[str, ...] = ("nr", "r"),
) -> None:
    """Print a row of a Markdown table for each planner.

    Args:
        scenes: Scene files or folders.
        planners: By default, all that are installed.
        traffic: Each cell has a figure for each.
    """
    print("| Planner | RouteDS | SDC | Comf | Lowest RouteDS |\n|---|---|---|---|---|")
    for name in planners or sorted(importlib.metadata.entry_points(group=ENTRY_POINTS).names):
        results = [oj.evaluate(name, scenes, traffic=react) for react in traffic]
        cells = [
            [f"{one.summary[column].item():.{int(column == 'RouteDS')}f}" for one in results]
            for column in COLUMNS
        ]
        cells.append([f"{one.runs['RouteDS'].min():.0f}" for one in results])
        print(f"| `{name}` |", *(f"{' / '.join(cell)} |" for cell in cells), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
