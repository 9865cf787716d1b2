"""Load scenes and evaluate a planner on them."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import track

from odyssey_jax.episode.cache import keep_compilations
from odyssey_jax.episode.tick import as_traffic
from odyssey_jax.errors import InputError
from odyssey_jax.rules import Rules, as_rules
from odyssey_jax.runner.episodes import default_width, run_episodes
from odyssey_jax.runner.planner_lookup import find_planner, name_of
from odyssey_jax.runner.results import Results
from odyssey_jax.scene.file import load_scene, scene_files
from odyssey_jax.scene.types import Scene
from odyssey_jax.world.interfaces import Observation, Plan, Planner, Traffic, as_planner

BUNDLED = Path(__file__).parent / "bundled"

Paths = str | os.PathLike | Iterable[str | os.PathLike]


def load_scenes(paths: Paths | None = None, *, tags: str | Iterable[str] = ()) -> list[Scene]:
    """The scenes in some files and folders, or the bundled ones, that have all of `tags`."""
    wanted = {tags} if isinstance(tags, str) else set(tags)
    scenes = [load_scene(file) for file in scene_files(BUNDLED if paths is None else paths)]
    tagged = [scene for scene in scenes if wanted <= set(scene.tags)]
    if wanted and not tagged:
        known = sorted({tag for scene in scenes for tag in scene.tags})
        raise InputError(f"no scene has the tags {sorted(wanted)}; these scenes have {known}")
    return tagged


def evaluate(
    planner: str | Planner | Callable[[Observation], Plan],
    scenes: Scene | Iterable[Scene] | None = None,
    *,
    traffic: str | Traffic | Sequence[str | Traffic] = ("nr", "r"),
    rules: str | Rules = "official",
    seed: int = 0,
    width: int | None = None,
    progress: bool = False,
) -> Results:
    """Drive every scene in every kind of traffic, and score each episode.

    `planner` is a function, a `Planner` or a name. `width` is how many episodes step together; results
    repeat bit for bit at one width on one kind of device.
    """
    rules, name = as_rules(rules), name_of(planner)
    planner = as_planner(find_planner(planner) if isinstance(planner, str) else planner)
    kinds = traffic if isinstance(traffic, list | tuple) else [traffic]
    modes = {kind if isinstance(kind, str) else type(kind).__name__: as_traffic(kind) for kind in kinds}
    scenes = load_scenes() if scenes is None else [scenes] if isinstance(scenes, Scene) else list(scenes)
    width = default_width() if width is None else width
    if not scenes or not modes or width < 1:
        raise InputError("evaluate needs at least one scene, one kind of traffic and a width of at least 1")
    if repeated := [name for name, count in Counter(scene.name for scene in scenes).items() if count > 1]:
        raise InputError(f"two scenes are named {repeated[0]!r}: results need a different name for each")

    keep_compilations()
    running = run_episodes(planner, scenes, modes, rules, seed=seed, width=width)
    if progress:
        running = iter(
            track(running, "Driving", len(scenes) * len(modes), console=Console(stderr=True), transient=True)
        )
    ended = {(record.row["react"], record.row["scene"]): record for record in running}
    labels = {"agent": name, "inputs": " ".join(sorted(planner.inputs)), "rules": rules.name}
    return Results.of((ended[react, scene.name] for react in modes for scene in scenes), labels)
