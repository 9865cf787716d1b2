"""The results of a run and its episodes, as users get them: tables, a report, pictures and videos."""

import io
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from odyssey_jax.analysis.horizon import MIN_HORIZON_S, Horizons
from odyssey_jax.campaign.one_tick import PlannedTick
from odyssey_jax.campaign.records import DRIVE_COLUMNS
from odyssey_jax.campaign.results import Tables, is_partial, left_out, score_label
from odyssey_jax.engine.sensor import Sensor
from odyssey_jax.errors import InputError
from odyssey_jax.files import write_file
from odyssey_jax.report import document, hazards, listing, page, tables, telemetry
from odyssey_jax.report.clip import Clip, log_clip
from odyssey_jax.report.notes import shape_table, value_table
from odyssey_jax.report.run_reader import RunReader, rules_of
from odyssey_jax.rules import DT
from odyssey_jax.scene.scorability import UNSCORABLE
from odyssey_jax.scene.types import Scene
from odyssey_jax.scene.validation import validate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from odyssey_jax.report.pictures import BirdsEye


@dataclass(frozen=True, eq=False, repr=False)
class Episode:
    """One drive from above. A notebook shows it in a player.

    >>> import odyssey_jax as oj
    >>> oj.Episode.from_log(oj.load_scenes()[0])  # doctest: +ELLIPSIS
    Episode('town-0-0000', the log · ...)
    """

    _clip: bytes
    _telemetry: bytes
    _facts: dict[str, Any]  # what the player takes

    @classmethod
    def from_log(cls, scene: Scene) -> "Episode":
        """A scene's recorded drive."""
        if not isinstance(scene, Scene):
            raise InputError(f"expected a Scene, as load_scenes gives, not {type(scene).__name__}")
        validate(scene)
        about = " · ".join(["the log", *scene.tags])
        facts = {"scene": scene.name, "react": "log", "about": about, "events": []}
        clip = log_clip(scene)
        return cls(
            clip.pack(), telemetry.pack([telemetry.Curve("speed", clip.tables["ego"][:, 3], "m/s")]), facts
        )

    def save(self, path: str | os.PathLike, *, time_s: float | None = None) -> None:
        """Write a `.png`, an `.mp4` or an `.html` file.

        A picture shows the ego's surroundings at `time_s`, or without it the whole drive. A video and a
        page begin at `time_s`.
        """
        document.check_suffix(path := Path(path), (".png", ".mp4", ".html"))
        last = len(Clip.unpack(self._clip).tables["ego"]) - 1
        if time_s is not None and not 0 <= time_s / DT < last + 0.5:
            raise InputError(f"this episode lasts from 0 to {last * DT:.1f} s, so it has no {time_s} s")
        tick, suffix = None if time_s is None else round(time_s / DT), path.suffix.lower()
        if suffix == ".mp4":
            self._view().write_video(path, tick or 0)
        else:
            write_file(path, self._picture(tick) if suffix == ".png" else self._page(tick or 0))

    def _view(self) -> "BirdsEye":
        from odyssey_jax.report.pictures import BirdsEye  # Matplotlib is slow to import

        title = f"{self._facts['scene']} · {self._facts['about']}"
        return BirdsEye(Clip.unpack(self._clip), self._facts["events"], title)

    def _picture(self, tick: int | None) -> bytes:
        from matplotlib.image import imsave

        view, stream = self._view(), io.BytesIO()
        imsave(stream, view.overview() if tick is None else view.image(tick), format="png")
        return stream.getvalue()

    def _page(self, tick: int) -> str:
        data = {"episodes": [self._facts | {"clip": 0}], "tick": tick}
        main = f'<main class="alone">{page.player()}</main>'
        return page.page(self._facts["scene"], main, data, [page.Playable(self._clip, self._telemetry)])

    def _repr_html_(self) -> str:
        return page.framed(self._page(0))

    def __repr__(self) -> str:
        return f"Episode({self._facts['scene']!r}, {self._facts['about']})"


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """Tables with a row for each episode (`runs`), traffic mode (`summary`) and penalty (`events`).

    `evaluate` and `load_results` return one.

    >>> import odyssey_jax as oj
    >>> results = oj.evaluate("route", oj.load_scenes()[0], traffic="nr")
    >>> results.summary[["react", "n_complete"]].values.tolist()
    [['nr', 1]]
    >>> list(results.drive("town-0-0000").columns[:4])
    ['x', 'y', 'heading', 'speed']
    """

    runs: pd.DataFrame
    summary: pd.DataFrame
    events: pd.DataFrame
    _reader: RunReader

    @property
    def final(self) -> bool:
        """Whether every episode was scored, failed through the planner's own fault, or cannot be scored."""
        return bool(self.summary["final"].all())

    @property
    def hazards(self) -> pd.DataFrame:
        """A row for each hazard of each episode, with its `outcome` and the speed of impact."""
        return hazards.encounters(self.events)

    def drive(self, scene: str, react: str = "nr") -> pd.DataFrame:
        """The ego's rear axle on each tick of one episode, in the scene frame and in SI units."""
        drive = self._reader.drive((scene, react))
        table = pd.DataFrame(drive.states.astype(float), columns=list(DRIVE_COLUMNS))
        table[["x", "y"]] += drive.origin
        return table.rename_axis("tick")

    def values(self, scene: str | None = None, react: str = "nr") -> pd.DataFrame:
        """The numbers among the planner's notes: a column for each, and a row for each tick of one episode.

        Without a scene it has all the episodes, and its index is the scene, the traffic and the tick.
        """
        if scene is not None:
            return value_table(self._reader.drive((scene, react)))
        drives = ((key, self._reader.run.drive(key)) for key in self._reader.run.manifest.episodes)
        tables = {key: value_table(drive) for key, drive in drives if drive}
        if not tables:
            raise InputError("no episode of these results was driven")
        return pd.concat(tables, names=["scene", "react"])

    def shapes(self, scene: str, react: str = "nr") -> pd.DataFrame:
        """The shapes among the planner's notes in one episode: a row for each vertex, in the scene frame."""
        return shape_table(self._reader.drive((scene, react)))

    def plan_at(
        self, planner: Any, scene: str, react: str = "nr", *, tick: int, sensor: Sensor | None = None
    ) -> PlannedTick:
        """Run a planner eagerly on what one tick of an episode showed, so that `print` and a debugger work.

        It is first shown the earlier ticks in silence, which rebuilds its memory. The answer has `obs`,
        `memory`, `plan` and `notes`.

        Args:
            planner: As `evaluate` takes one. It may have been edited since, or be another.
            tick: Ten to a second, as in `events`, `drive` and `values`.
            sensor: For a planner with cameras, the run's own, unless that was the default.
        """
        return self._reader.plan_at(planner, (scene, react), tick, sensor)

    def to_csv(self, folder: str | os.PathLike) -> None:
        """Write `runs.csv`, `summary.csv` and `events.csv`."""
        Tables(self.runs, self.summary, self.events).write(Path(folder))

    def report(
        self,
        path: str | os.PathLike,
        *,
        others: "Results | Iterable[Results]" = (),
        players: int | None = None,
    ) -> None:
        """Write one HTML file that works offline.

        Args:
            path: Its name, which ends in `.html`.
            others: Results to compare with these, which are the baseline.
            players: How many episodes can be played: the worst, or those that differ most.
        """
        runs = [self, *(others if isinstance(others, Iterable) else [others])]
        if wrong := [type(run).__name__ for run in runs if not isinstance(run, Results)]:
            raise InputError(f"others are Results, as evaluate and load_results give, not {wrong[0]}")
        document.write_report([run._reader for run in runs], Path(path), players)

    def episode(self, scene: str, react: str = "nr") -> Episode:
        """One episode, to play in a notebook or to save."""
        runs, events = (t[(t["scene"] == scene) & (t["react"] == react)] for t in (self.runs, self.events))
        if runs.empty or (clip := self._reader.clip((scene, react))) is None:
            raise InputError(f"these results have no drive of the scene {scene!r} in the traffic {react!r}")
        (row,) = listing.json_rows(runs.assign(run=self._reader.run.manifest.agent))
        facts = listing.describe(row) | {"events": listing.events_of(events)[scene, react]}
        return Episode(*listing.playable(self._reader, (scene, react), clip, telemetry.CAMERA_BYTES), facts)

    def by_horizon(self, seconds: Sequence[float] = tuple(range(10, 101, 10))) -> pd.DataFrame:
        """Each episode's RouteDS if its scene had ended after so many seconds. Nothing is driven again."""
        if np.ndim(seconds) != 1 or not all(MIN_HORIZON_S <= one < math.inf for one in seconds):
            raise InputError(f"horizons are a list of times from {MIN_HORIZON_S} s up, not {seconds!r}")
        rules, rows = rules_of(self._reader.run.manifest), []
        events = dict(iter(self.events.groupby(["scene", "react"])))
        for name, episodes in self.runs.groupby("scene", sort=False):
            scored = (episodes["status"] == "complete").any()
            horizons = Horizons(self._reader.scene(name), seconds, rules) if scored else None
            for row in episodes.to_dict("records"):
                own = row["RouteDS"] if row["status"] == UNSCORABLE else np.nan_to_num(row["RouteDS"])
                key, scores = (name, row["react"]), np.full(len(seconds), own)
                if horizons and row["status"] == "complete" and (drive := self._reader.run.drive(key)):
                    scores = horizons.scores(row, events.get(key, self.events[:0]), drive)
                rows += [(*key, *pair) for pair in zip(seconds, scores, strict=True)]
        table = pd.DataFrame(rows, columns=["scene", "react", "horizon_s", "RouteDS"])
        table.insert(0, "planner", self._reader.run.manifest.agent)
        unmapped = self.runs.loc[is_partial(self.runs), "scene"]
        return table.assign(partial=table["scene"].isin(unmapped)) if len(unmapped) else table

    def plot(self) -> "Figure":
        """A Matplotlib figure of the episodes' scores, and of the points that each penalty took."""
        from odyssey_jax.report.pictures import chart

        return chart(self.runs, self.events, self._reader.run.manifest.agent)

    def _repr_html_(self) -> str:
        agent = self._reader.run.manifest.agent
        about = tables.text(f"{agent}: {' · '.join(document.facts(agent, self._reader))}", "p")
        return about + tables.wide_sheet(self.summary) + document.left_out_notes([self.runs])

    def __repr__(self) -> str:
        shown = ["react", "RouteDS", "SDC", "RC", "PLCA", "PLCS", "Eff.", "Comf.", "n_expected", "final"]
        sheet = self.summary[shown].rename(columns={"RouteDS": score_label(self.summary)})
        return "\n".join([sheet.to_string(index=False), *left_out(self.runs)])
