"""`falsify` for scenes with hazards: search each, confirm each find in a whole episode, and save it."""

import logging
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from odyssey_jax.analysis.forks import forked
from odyssey_jax.analysis.ranges import Ranges, checked_ranges, ranges_of
from odyssey_jax.analysis.search import Problem, search
from odyssey_jax.analysis.variants import Case, Met
from odyssey_jax.campaign.episodes import episode_key
from odyssey_jax.campaign.loading import Loader, Prepared
from odyssey_jax.campaign.records import DECIMALS
from odyssey_jax.campaign.scene_list import Entry, list_scenes
from odyssey_jax.editing.actors import set_parameters
from odyssey_jax.engine.failures import Failure
from odyssey_jax.engine.policy import Policy
from odyssey_jax.engine.pool import drive
from odyssey_jax.engine.simulator import is_reactive
from odyssey_jax.errors import InputError, first_few
from odyssey_jax.rules import Rules
from odyssey_jax.scene.file import SUFFIX, file_name, save_scene
from odyssey_jax.scene.script import Parameters
from odyssey_jax.world.interfaces import Traffic
from odyssey_jax.world.state import End

COLUMNS = (
    "scene",
    "react",
    "hazard",
    "actor",
    "falsified",
    "parameters",
    "impact_mps",
    "clearance_m",
    "RouteDS",
    "variants",
    "file",
)
MAX_VARIANTS = 100_000

_log = logging.getLogger(__name__)


@dataclass(eq=False, kw_only=True)
class Hazard(Case):
    """One to search, with its row of the table."""

    entry: Entry
    row: dict[str, Any]

    def ranges(self, given: Ranges) -> Ranges:
        """Of all its parameters. `given` ones overrule its own."""
        own = Parameters(*self.variants({})[0])
        return ranges_of(self.row["hazard"], own, given, waits=bool(self.scripts.waits[self.slot]))


@dataclass(frozen=True)
class HazardSearch:
    """What is the same for all hazards."""

    policy: Policy
    traffic: Mapping[str, Traffic]
    rules: Rules
    seed: int
    width: int

    def hazards(self, entries: Sequence[Entry], names: Sequence[str]) -> list[Hazard]:
        """Those with one of these names or ids, or all. Every scene is prepared now."""
        found, known, loader = [], set(), Loader(self.rules, self.policy.inputs)
        for entry in entries:
            for react in self.traffic:
                legend = (ready := self._prepared(loader, entry, react)).legend
                if legend.unscorable:
                    _log.warning("Left out, since no planner can score it: %s: %s", entry.name, legend.flaw)
                    break
                for slot, (track, hazard, _) in enumerate(legend.scripts):
                    actor = legend.track(track)
                    known |= {hazard, actor} if hazard or actor in names else set()
                    if {hazard, actor} & set(names) if names else hazard:
                        row = {"scene": entry.name, "react": react, "hazard": hazard, "actor": actor}
                        found.append(self._hazard(entry, ready, slot, row))
        if not found or set(names) - known:
            missing = first_few([repr(name) for name in names if name not in known]) or "to search"
            others = first_few(sorted(known), most=20) or "none that can be scored"
            raise InputError(f"these scenes have no hazard {missing}; they have {others}")
        return found

    def run(self, hazards: Sequence[Hazard], ranges: Ranges, variants: int, out: Path | None) -> pd.DataFrame:
        """A row for each."""
        if not isinstance(variants, numbers.Integral) or not 1 <= variants <= MAX_VARIANTS:
            raise InputError(f"a search drives 1 to {MAX_VARIANTS:,} variants, not {variants!r}")
        if out is not None and out.exists() and not out.is_dir():
            raise InputError(f"{out}: this is a file, not a folder")
        given = checked_ranges(ranges)
        if out is not None:
            out.mkdir(parents=True, exist_ok=True)  # now, so that no search is lost for want of it

        def finds() -> Iterator[Hazard]:
            loader = Loader(self.rules, self.policy.inputs)
            for hazard, forks in forked(self.policy, hazards, self.traffic, self.width):
                problem, row = Problem(forks, hazard, hazard.ranges(given)), hazard.row
                result = search(problem, np.random.default_rng([*hazard.key, hazard.track]), variants)
                row |= {"falsified": False, "clearance_m": result.clearance_m, "variants": problem.drives}
                if result.point is not None:
                    row["parameters"] = {
                        name: one.item() for name, one in problem.values(result.point[None]).items()
                    }
                if result.collided:
                    (entry,) = list_scenes(
                        set_parameters(hazard.entry.load(), row["actor"], **row["parameters"])
                    )
                    yield self._hazard(entry, self._prepared(loader, entry, hazard.react), hazard.slot, row)

        for find, driven in drive(self.policy, finds(), self.traffic, self.width):
            if isinstance(driven, Failure):
                raise InputError(f"{find.name}: {driven.reason}")
            find.check()
            met, row = Met.of(driven.trace, find.slot or 0, find.track), find.row
            outcome = find.outcome(met)
            row |= {"falsified": bool(met.charged), "clearance_m": outcome["clearance_m"]}
            if not met.charged:
                _log.warning(
                    "%s: a collision with %s did not recur in the whole episode", find.name, row["actor"]
                )
                continue
            score = 0.0 if met.end == End.MODEL_FAIL else round(driven.score.RouteDS.item(), DECIMALS)
            row |= {"impact_mps": outcome["impact_mps"], "RouteDS": score, "file": out and _saved(find, out)}
        if idle := [f"{one.name}/{one.row['actor']}" for one in hazards if not one.row["variants"]]:
            _log.warning("Not searched, as never reached or with no fair variant: %s", first_few(idle))
        table = pd.DataFrame([hazard.row for hazard in hazards], columns=COLUMNS)
        return table.assign(partial=[not hazard.legend.has_lane_map for hazard in hazards])

    def _prepared(self, loader: Loader, entry: Entry, react: str) -> Prepared:
        reactive = is_reactive(self.traffic[react])
        ready = loader.prepared(entry, reactive=reactive, with_scene=self.policy.needs_scenes)
        if isinstance(ready, Failure):
            raise InputError(ready.reason)
        return ready

    def _hazard(self, entry: Entry, ready: Prepared, slot: int | None, row: dict[str, Any]) -> Hazard:
        return Hazard(
            name=f"{entry.name}/{row['react']}",
            key=episode_key(self.seed, entry.name, row["react"]),
            scene=ready.scene,
            tables=ready.tables,
            react=row["react"],
            rules=self.rules,
            legend=ready.legend,
            slot=slot,
            entry=entry,
            row=row,
        )


def _saved(find: Hazard, out: Path) -> str:
    """A scene keeps its name, by which keys and cameras know it. The hash spares the files of other finds."""
    react, actor, scene = (
        file_name(find.row[part]).removesuffix(SUFFIX) for part in ("react", "actor", "scene")
    )
    save_scene(find.entry.load(), path := out / react / actor / f"{scene}-{find.entry.hash:.12}{SUFFIX}")
    return str(path)
