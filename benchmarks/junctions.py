"""Overlaps and stalls of the fleet under both presets: `python -m benchmarks.junctions [SCENES...]`."""

from collections import Counter
from pathlib import Path

import jax
import numpy as np
import shapely
import tyro

import odyssey_jax as oj
from odyssey_jax.episode.cache import keep_compilations
from odyssey_jax.episode.rollout import CHUNK_TICKS, Loop, begin
from odyssey_jax.geometry.boxes import separation
from odyssey_jax.scene.types import AreaKind
from odyssey_jax.world.overflow import without_overflow
from planners.log import LogFollower

OVERLAP_M = 0.1  # boxes that cut this deep into each other overlap
STALL_M, STALL_TICKS = 0.5, 80
PLANNER = LogFollower()


@jax.jit
def start(world: oj.World, rules: oj.Rules) -> Loop:
    return begin(PLANNER, world, rules, "r", jax.random.key(0))


@jax.jit
def advance(world: oj.World, rules: oj.Rules, loop: Loop) -> tuple[Loop, dict]:
    def tick(loop: Loop, _: None) -> tuple[Loop, dict]:
        memory, plan = PLANNER.plan(loop.memory, oj.observe(world, loop.state, rules))
        state = oj.step(world, loop.state, plan, rules)
        fleet = state.traffic_memory.fleet
        gap = separation(*(jax.tree.map(lambda v, at=at: v[at], fleet.box) for at in (None, np.s_[:, None])))
        who = jax.numpy.where(fleet.active & ~state.done, fleet.candidate, -1)
        return Loop(state, memory), {"who": who, "x": fleet.box.x, "y": fleet.box.y, "deep": gap < -OVERLAP_M}

    return jax.lax.scan(tick, loop, length=CHUNK_TICKS)


def record(scene: oj.Scene, rules: oj.Rules) -> dict[str, np.ndarray]:
    """The fleet on every tick, in the smallest size class that the episode fits."""

    def attempt(size: str) -> dict[str, np.ndarray] | None:
        world, chunks = oj.prepare(scene, rules=rules, size=size), []
        loop = start(world, rules)
        while not loop.state.done:
            loop, chunk = advance(world, rules, jax.device_get(loop))
            chunks.append(chunk)
        fits = loop.state.end != oj.End.OVERFLOW
        return jax.tree.map(lambda *parts: np.concatenate(parts), *chunks) if fits else None

    return without_overflow("standard", attempt)


def count(scene: oj.Scene, seen: dict[str, np.ndarray]) -> Counter:
    """Vehicles; pairs that ever overlap; and those that ever stall, anywhere and in a junction."""
    who, xy = seen["who"], np.stack([seen["x"], seen["y"]], axis=-1) + scene.ego.xy[0]
    tick, one, other = np.nonzero(seen["deep"] & (who[:, None] >= 0) & (who[:, :, None] > who[:, None]))
    stays = (who[STALL_TICKS:] == who[:-STALL_TICKS]) & (who[STALL_TICKS:] >= 0)
    stays &= np.linalg.norm(xy[STALL_TICKS:] - xy[:-STALL_TICKS], axis=-1) < STALL_M
    junctions = shapely.STRtree([a.polygon for a in scene.road.areas if a.kind == AreaKind.INTERSECTION])
    stalled = who[STALL_TICKS:][stays]
    inside = junctions.query(shapely.points(xy[STALL_TICKS:][stays]), "within")[0]
    return Counter(
        scenes=1,
        vehicles=len(np.unique(who[who >= 0])),
        vehicle_seconds=int(np.sum(who >= 0)) // 10,
        overlapping_pairs=len(set(zip(who[tick, one], who[tick, other], strict=True))),
        stalled_anywhere=len(set(stalled)),
        stalled_in_junctions=len(set(stalled[inside])),
    )


def main(scenes: tyro.conf.Positional[tuple[Path, ...]] = ()) -> None:
    """Drive some scenes, or the bundled ones, with the `log` planner. Prints the totals after each scene."""
    keep_compilations()
    totals = {oj.Rules.official(): Counter(), oj.Rules.paper(): Counter()}
    for scene in oj.load_scenes(scenes or None):
        for rules, total in totals.items():
            total.update(count(scene, record(scene, rules)))
            print(f"{rules.name:8}", dict(total), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
