"""The result of `sensitivities`: its tables, and a chart of one episode's gradients."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from odyssey_jax.analysis.slopes import OUTPUTS, PLAN
from odyssey_jax.errors import InputError
from odyssey_jax.report.style import ALARM, EGO
from odyssey_jax.rules import DT

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

BARS = 12


@dataclass(frozen=True, eq=False, repr=False)
class Sensitivities:
    """Each episode's smooth scores (`episodes`), and their gradients (`table`). They are no results."""

    episodes: pd.DataFrame
    table: pd.DataFrame

    def plot(
        self, output: str = "surrogate", *, scene: str | None = None, react: str | None = None
    ) -> "Figure":
        """One output's gradients in one episode, which by default is that with the lowest surrogate."""
        from odyssey_jax.report.pictures import InlineFigure  # Matplotlib is slow to import

        if output not in OUTPUTS:
            raise InputError(f"the output is one of {', '.join(OUTPUTS)}, not {output!r}")
        episodes = self.episodes.sort_values("surrogate")
        for column, wanted in (("scene", scene), ("react", react)):
            episodes = episodes if wanted is None else episodes[episodes[column] == wanted]
        if episodes.empty:
            raise InputError(f"there is no episode of the scene {scene!r} in the traffic {react!r}")
        episode, table = episodes.iloc[0], self.table
        rows = table[
            (table[["scene", "react", "output"]] == [episode.scene, episode.react, output]).all(axis=1)
        ]

        figure = InlineFigure(figsize=(11, 6.5), layout="constrained")
        grid = figure.add_gridspec(3, 2, height_ratios=[2.6, 1, 1])
        places = {"leaves": grid[0, 0], "actors": grid[0, 1], PLAN[0]: grid[1, :], PLAN[1]: grid[2, :]}
        axes = {name: figure.add_subplot(place) for name, place in places.items()}
        name = "surrogate" if output == "surrogate" else f"{output} (surrogate)"
        figure.suptitle(
            f"Gradients of the {name}: {episode.scene}, {episode.react}. "
            f"Surrogate {episode.surrogate:.1f}, exact RouteDS {episode.RouteDS:.1f}"
            + (" (partial)" if episode.get("partial") else ""),
            parse_math=False,
        )
        leaves = rows[(rows["value"] != 0) & ~rows["parameter"].str.startswith("|")]
        of_actors = leaves["actor"] + leaves["parameter"].str.removeprefix("actor")
        leaves = leaves.set_index(of_actors.fillna(leaves["parameter"]))
        _bars(axes["leaves"], leaves["gradient"] * leaves["value"].abs() / 100, "per 1% of a parameter")
        actors = rows[rows["parameter"] == "actor.time_shift_s"].set_index("actor")
        _bars(axes["actors"], actors["gradient"] / 10, "per 0.1 s that an actor runs earlier")
        for nudge, label in zip(PLAN, ("per m/s\nof one plan", "per rad/s\nof one plan"), strict=True):
            ticks = rows[rows["parameter"] == f"plan.{nudge}"]
            axes[nudge].plot(ticks["tick"].astype(float) * DT, ticks["gradient"], color=EGO, linewidth=1)
            axes[nudge].set(ylabel=label, xmargin=0)
        axes[PLAN[-1]].set_xlabel("time of the plan [s]")
        for one in axes.values():
            one.spines[["top", "right"]].set_visible(False)
        return figure

    def _repr_html_(self) -> str:
        return self.episodes.to_html(index=False, float_format="%.3f")

    def __repr__(self) -> str:
        return self.episodes.to_string(index=False, float_format="%.3f")


def _bars(axes: "Axes", values: pd.Series, label: str) -> None:
    largest = values[values != 0].sort_values(key=abs).tail(BARS)
    axes.barh(range(len(largest)), largest, color=[EGO if value > 0 else ALARM for value in largest])
    axes.set_yticks(range(len(largest)), largest.index, parse_math=False, fontsize=9)
    axes.set(xlabel=label, ylim=(len(largest) - BARS - 0.5, len(largest) - 0.5))
