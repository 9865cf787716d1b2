"""A map of a hazard's outcomes over two of the values of a sweep."""

import textwrap
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from odyssey_jax.errors import InputError, first_few
from odyssey_jax.report.style import ALARM, CLOSED, EGO, INK
from odyssey_jax.scoring.hazards import COLLISION

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.cm import ScalarMappable
    from matplotlib.figure import Figure

MAX_PANELS, ACROSS, TITLE_LETTERS = 12, 3, 48
CLEAR_M = 3.0  # the end of the colour scale
_PANEL = ["planner", "scene", "react"]
_KINDS = {  # from the mildest
    "not reached": CLOSED,
    "contact, not at fault": "#f2c14e",
    "collision, not avoidable": INK,
    "avoidable collision": ALARM,
}


def plot_failures(table: pd.DataFrame, x: str | None = None, y: str | None = None) -> "Figure":
    """Where planners fail, with a panel for each planner, scene and kind of traffic.

    Args:
        table: What `sweep` gave for a grid with a hazard's parameters, or some of its rows.
        x: A name of the grid. By default the first that has several values.
        y: Another, by default the next. A cell shows the worst outcome over all other names.
    """
    from matplotlib.cm import ScalarMappable  # Matplotlib is slow to import
    from matplotlib.colors import LinearSegmentedColormap, Normalize
    from matplotlib.patches import Patch

    from odyssey_jax.report.pictures import InlineFigure

    if (
        not isinstance(table, pd.DataFrame)
        or "outcome" not in table
        or "avoidable" not in table
        or table.empty
    ):
        raise InputError('plot_failures takes the table of a sweep over names such as "jaywalker.speed_mps"')
    names = sorted((name for name in table if "." in name), key=lambda name: table[name].nunique() < 2)
    if unknown := {x, y} - {None, *names}:
        raise InputError(f"{unknown.pop()!r} is not in the grid, which has {first_few(names, most=20)}")
    others = (name for name in names if name not in (x, y))
    x, y = x or next(others, None), y or next(others, None)
    if len(panels := table.groupby(_PANEL, sort=False)) > MAX_PANELS:
        raise InputError(f"that makes {len(panels)} panels: choose rows for at most {MAX_PANELS}")

    across, down = min(len(panels), ACROSS), -(-len(panels) // ACROSS)
    figure = InlineFigure(
        figsize=(2.6 + 4.2 * across, 0.8 + (4 if x and y else 1.8) * down), layout="constrained"
    )
    scale = ScalarMappable(Normalize(0, CLEAR_M), LinearSegmentedColormap.from_list("", [EGO, "#eef3f9"]))
    for number, (label, rows) in enumerate(panels):
        axes = figure.add_subplot(down, across, number + 1)
        _draw(axes, rows, x or str(y), y if x and x != y else None, scale)
        failed = f"{rows['avoidable'].sum():,} of {len(rows):,} variants end in an avoidable collision"
        title = textwrap.fill(", ".join(map(str, label)), TITLE_LETTERS)
        axes.set_title(f"{title}\n{failed}", fontsize=10, parse_math=False)
    cut = "\nwithin the window" * bool((table["end"] == "running").any())
    figure.colorbar(scale, ax=figure.axes, label=f"least clearance [m]{cut}", extend="max", aspect=30)
    handles = [Patch(color=colour, label=kind) for kind, colour in reversed(_KINDS.items())]
    figure.legend(
        handles=handles,
        loc="outside lower center",
        ncols=len(handles),
        frameon=False,
        fontsize=9,
        columnspacing=1,
        handlelength=1,
    )
    return figure


def _draw(axes: "Axes", rows: pd.DataFrame, x: str, y: str | None, scale: "ScalarMappable") -> None:
    from matplotlib.colors import ListedColormap

    tests = (
        rows["avoidable"].fillna(False),
        rows["outcome"] == COLLISION,
        rows["clearance_m"] == 0,
        rows["clearance_m"] > 0,
    )
    kind = np.select([test.to_numpy(bool) for test in tests], [3, 2, 1, 0.5], 0)
    cells = rows.assign(kind=kind).groupby([rows[y] if y else np.zeros(len(rows)), rows[x]])
    clearance, worst = cells["clearance_m"].min().unstack(), cells["kind"].max().unstack()
    edges = _edges(worst.columns.to_numpy(float)), _edges(worst.index.to_numpy(float))
    axes.pcolormesh(*edges, clearance.to_numpy(float), cmap=scale.cmap, vmin=0, vmax=CLEAR_M)
    axes.pcolormesh(
        *edges, worst.mask(worst == 0.5), cmap=ListedColormap(list(_KINDS.values())), vmin=-0.5, vmax=3.5
    )
    axes.set_xlabel(x, parse_math=False)
    axes.set_ylabel(y or "", parse_math=False)
    axes.yaxis.set_visible(y is not None)


def _edges(values: np.ndarray) -> np.ndarray:
    """Of cells around some values, which may be just one."""
    halves = np.diff(values) / 2 if len(values) > 1 else np.array([0.5])
    return np.concatenate(
        [values[:1] - halves[0], values[:-1] + halves[: len(values) - 1], values[-1:] + halves[-1]]
    )
