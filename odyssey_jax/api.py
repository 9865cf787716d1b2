"""Load scenes, and evaluate or analyse a planner on them."""

import math
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from odyssey_jax.analysis import falsification
from odyssey_jax.analysis.hazard_search import HazardSearch
from odyssey_jax.analysis.sensitivity import sensitivities_of
from odyssey_jax.analysis.settings import traceable
from odyssey_jax.analysis.slopes import EpisodeGradient, program_for
from odyssey_jax.analysis.smooth import check_options
from odyssey_jax.analysis.sweeps import Sweep
from odyssey_jax.analysis.variants import opened
from odyssey_jax.campaign.episodes import episode_key
from odyssey_jax.campaign.loading import scorable
from odyssey_jax.campaign.local_runner import RunConfig
from odyssey_jax.campaign.run import run_campaign
from odyssey_jax.campaign.scene_list import Source, list_scenes, shard_of
from odyssey_jax.campaign.scene_sets import chosen_scenes
from odyssey_jax.campaign.store import Store
from odyssey_jax.engine.failures import name_of
from odyssey_jax.engine.host_planner import HostPlanner
from odyssey_jax.engine.policy import random_key
from odyssey_jax.engine.pool import default_width, policy_for
from odyssey_jax.engine.sensor import Sensor
from odyssey_jax.engine.sensor_choice import Rendering, sensor_for
from odyssey_jax.episode.cache import keep_compilations
from odyssey_jax.episode.planner import Planner
from odyssey_jax.episode.tick import as_modes
from odyssey_jax.errors import InputError
from odyssey_jax.inputs.observation import Observation
from odyssey_jax.report.gradients import Sensitivities
from odyssey_jax.report.results import Results
from odyssey_jax.report.run_reader import RunReader
from odyssey_jax.rules import Rules, as_rules
from odyssey_jax.scene.file import load_scene, scene_files
from odyssey_jax.scene.types import Scene
from odyssey_jax.world.interfaces import Plan, Traffic

BUNDLED = Path(__file__).parent / "bundled"

Paths = str | os.PathLike | Iterable[str | os.PathLike]


def load_scenes(paths: Paths | None = None, *, tags: str | Iterable[str] = ()) -> list[Scene]:
    """The scenes in some files and folders, or the bundled ones, that have all of `tags`.

    >>> scenes = load_scenes()
    >>> len(scenes), scenes[0].name
    (16, 'town-0-0000')
    """
    wanted = {tags} if isinstance(tags, str) else set(tags)
    scenes = [load_scene(file) for file in scene_files(BUNDLED if paths is None else paths)]
    tagged = [scene for scene in scenes if wanted <= set(scene.tags)]
    if wanted and not tagged:
        known = sorted({tag for scene in scenes for tag in scene.tags})
        raise InputError(f"no scene has the tags {sorted(wanted)}; these scenes have {known}")
    return tagged


def evaluate(
    planner: str | os.PathLike | Planner | HostPlanner | Callable[[Observation], Plan],
    scenes: Source | Iterable[Source] | None = None,
    *,
    traffic: str | Traffic | Sequence[str | Traffic] = ("nr", "r"),
    rules: str | Rules = "official",
    seed: int = 0,
    width: int | None = None,
    progress: bool = False,
    out: str | os.PathLike | None = None,
    shard: tuple[int, int] = (1, 1),
    ray: str | None = None,
    sensor: Sensor | Rendering | None = None,
    retry_failed: bool = False,
    only: str | Iterable[str] | None = None,
    record: bool = False,
) -> Results:
    """Drive every scene in every kind of traffic, and score each episode.

    Args:
        planner: A function, a `Planner`, a `HostPlanner`, a name or an agent YAML.
        scenes: Scenes, or files and folders, which are read as their turn comes. None is the bundled scenes.
        traffic: "nr", "r" or your own, or several of these.
        rules: A preset's name, or `Rules`.
        seed: For the planner's random keys.
        width: How many episodes step together on a device. Results repeat bit for bit at one width on one
            kind of device.
        progress: Whether to show a progress bar on a terminal.
        out: A folder that keeps each episode as it ends. The same call with the same folder resumes.
        shard: `(i, n)` drives every nth scene from the ith on, counting from 1.
        ray: The address of a Ray cluster to spread the scenes over, or "local" to start one.
        sensor: What renders the images of a planner with the input "cameras". The default is schematic,
            and the benchmark's cameras for an agent file of the benchmark's form.
        retry_failed: Whether to drive again the episodes in `out` that failed by the planner's own fault.
        only: Which of the scenes to drive: the benchmark's set "all", "mini" or "debug", names, or "@FILE".
        record: Whether to write every tick's observation, images and plan into `out`.

    Example:
        >>> results = evaluate("route", load_scenes()[0], traffic="nr")
        >>> results.runs[["scene", "react", "status"]].values.tolist(), results.final
        ([['town-0-0000', 'nr', 'complete']], True)
    """
    modes = as_modes(traffic)
    config = RunConfig(
        planner, modes, as_rules(rules), operator.index(seed), width and operator.index(width), sensor
    )
    entries, (index, count) = list_scenes(BUNDLED if scenes is None else scenes), shard
    entries = entries if only is None else chosen_scenes(entries, only)
    if not entries or not modes or (width is not None and width < 1):
        raise InputError("evaluate needs at least one scene, one kind of traffic and a width of at least 1")
    shard_of(entries, shard)  # it must exist
    if retry_failed and out is None:
        raise InputError("only a run with a results folder (`out`) has failed episodes to retry")
    if record and (out is None or ray not in (None, "local")):
        raise InputError("a recording needs a results folder (`out`), and a run on this machine")
    folder = None if out is None else Path(out)
    run = run_campaign(
        config,
        entries,
        out=folder,
        shard=(index, count),
        ray=ray,
        progress=progress,
        retry_failed=retry_failed,
        record=record,
    )
    reader = RunReader(run, BUNDLED, entries, modes)
    return Results(*reader.tables, reader)


def load_results(folder: str | os.PathLike, *, scenes: Source | Iterable[Source] | None = None) -> Results:
    """The results in a folder that `evaluate` wrote, or is writing. Unfinished episodes are `missing`.

    `scenes` are for the player, if they no longer lie where they did.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     results = evaluate("route", load_scenes()[0], traffic="nr", out=folder)
    ...     load_results(folder).runs.equals(results.runs)
    True
    """
    reader = RunReader(Store(Path(folder)), BUNDLED, list_scenes(scenes or ()))
    return Results(*reader.tables, reader)


def sweep(
    planners: Any,
    grid: Mapping[str, Sequence[float]],
    scenes: Source | Iterable[Source] | None = None,
    *,
    traffic: str | Traffic | Sequence[str | Traffic] = "nr",
    rules: str | Rules = "official",
    seed: int = 0,
    window_s: float | None = None,
    sensor: Sensor | Rendering | None = None,
) -> pd.DataFrame:
    """Exact scores: a row for each planner, scene, kind of traffic and combination of the grid's values.

    Args:
        planners: A planner as `evaluate` takes one, a list of them, or a dict that names them.
        grid: The values of each leaf, by names such as "penalty.red_light" or "planner.speed_mps".
            A name such as "jaywalker.trigger_s" is a parameter of the scripted actor with that id.
        scenes: As in `evaluate`, and so are the other options.
        window_s: Drive each variant of that actor only for so long after its trigger, and score none.

    Example:
        >>> table = sweep("route", {"planner.speed_mps": [4.0, 8.0]}, load_scenes()[0])
        >>> table[["scene", "planner.speed_mps"]].values.tolist()
        [['town-0-0000', 4.0], ['town-0-0000', 8.0]]
    """
    if not isinstance(planners, Mapping):
        listed = planners if type(planners) in (list, tuple) else [planners]
        if len(planners := {name_of(planner): planner for planner in listed}) < len(listed):
            raise InputError("two planners have the same name: give a dict that names them")
    if not isinstance(grid, Mapping):
        raise InputError(f'a grid is a dict such as {{"penalty.red_light": [0.5, 0.7]}}, not {grid!r}')
    entries = list_scenes(BUNDLED if scenes is None else scenes)
    options = as_modes(traffic), as_rules(rules), operator.index(seed), window_s, sensor
    return Sweep(grid, entries, *options).run(planners)


def sensitivities(
    planner: Any,
    scenes: Source | Iterable[Source] | None = None,
    *,
    traffic: str | Traffic | Sequence[str | Traffic] = "nr",
    rules: str | Rules = "official",
    seed: int = 0,
    temperature: float = 1.0,
    truncation: int | None = None,
) -> Sensitivities:
    """Gradients of the smooth score and its factors, by parameters, rules, plans, start and actors' timing.

    The planner is a JAX planner as `evaluate` takes one. The last two options are those of `smooth_score`.

    The first call compiles the gradient of a whole episode, which takes minutes on a CPU.

    >>> found = sensitivities("route", load_scenes()[0])  # doctest: +SKIP
    >>> found.table[found.table["parameter"] == "planner.speed_mps"]  # doctest: +SKIP
    """
    check_options(temperature, truncation)
    planner, rules, episodes, tables = traceable(planner, "a gradient"), as_rules(rules), [], {}
    options = {"temperature": temperature, "truncation": truncation}
    for scene, react, probe in _probes(planner, scenes, traffic, rules, seed, **options):
        row, tables[scene.name, react] = sensitivities_of(probe, planner, rules, scene)
        episodes.append({"scene": scene.name, "react": react, "partial": not scene.has_lane_map} | row)
    table = pd.concat(tables, names=["scene", "react", None]).reset_index(["scene", "react"])
    return Sensitivities(_labelled(pd.DataFrame(episodes)), table.reset_index(drop=True))


def falsify(
    planner: Any,
    scenes: Source | Iterable[Source] | None = None,
    *,
    traffic: str | Traffic | Sequence[str | Traffic] = "nr",
    rules: str | Rules = "official",
    seed: int = 0,
    max_shift_s: float = 1.0,
    drives: int = 20,
    hazards: str | Sequence[str] | bool | None = None,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    variants: int = 256,
    out: str | os.PathLike | None = None,
    sensor: Sensor | Rendering | None = None,
) -> pd.DataFrame:
    """Search for collisions that are charged to a planner.

    If the scenes have hazards, it searches each one's parameters for a collision that braking would avoid.
    Otherwise it searches each episode for one logged actor whose timing, shifted a little, causes one. That
    takes a JAX planner without cameras, and compiles a gradient, which takes minutes on a CPU.

    Args:
        planner: As in `evaluate`, and so are `scenes`, `traffic`, `rules`, `seed` and `sensor`.
        max_shift_s: How much earlier or later a logged actor may run.
        drives: How many times each episode may be driven and differentiated for that.
        hazards: The names or ids of those to search. True is all, and False shifts logged actors instead.
        ranges: The least and the greatest value of some parameters, beside or instead of a hazard's own.
        variants: How many of each hazard may be driven.
        out: A folder for the scenes that are found.

    Example:
        >>> import odyssey_jax as oj
        >>> scene = oj.add_hazard(load_scenes()[0], "jaywalker", at_m=60)
        >>> falsify("route", scene, variants=16)[["hazard", "variants"]].values.tolist()
        [['jaywalker', 16]]
    """
    if hazards is None:
        scenes = list_scenes(BUNDLED if scenes is None else scenes)
        tracks = (track for entry in scenes for track in entry.load().tracks)
        hazards = any(track.script and track.script.hazard for track in tracks)
    if hazards:
        names = [] if hazards is True else [hazards] if isinstance(hazards, str) else list(hazards)
        entries, seed = list_scenes(BUNDLED if scenes is None else scenes), operator.index(seed)
        with opened(planner, seed) as found:
            policy = policy_for(found, sensor_for(found, sensor))
            search = HazardSearch(policy, as_modes(traffic), as_rules(rules), seed, default_width(found))
            folder = None if out is None else Path(out)
            return _labelled(search.run(search.hazards(entries, names), ranges or {}, variants, folder))
    if ranges or out is not None or sensor is not None:
        raise InputError("`ranges`, `out` and `sensor` are for the search of hazards: see `add_hazard`")
    if not 0 < max_shift_s < math.inf or operator.index(drives) < 3:
        raise InputError(f"a search needs max_shift_s above 0 and 3 drives, not {max_shift_s} and {drives}")
    probes = _probes(traceable(planner, "a gradient"), scenes, traffic, as_rules(rules), seed)
    rows = [
        {"scene": scene.name, "react": react, "partial": not scene.has_lane_map}
        | falsification.falsify_episode(probe, scene, max_shift_s, drives)
        for scene, react, probe in probes
    ]
    return _labelled(pd.DataFrame(rows, columns=["scene", "react", *falsification.COLUMNS, "partial"]))


def _labelled(episodes: pd.DataFrame) -> pd.DataFrame:
    """The column `partial` is shown only if some RouteDS is."""
    return episodes if episodes["partial"].any() else episodes.drop(columns="partial")


def _probes(
    planner: Planner, scenes: Any, traffic: Any, rules: Rules, seed: int, **options: Any
) -> Iterator[tuple[Scene, str, EpisodeGradient]]:
    keep_compilations()
    entries, modes = list_scenes(BUNDLED if scenes is None else scenes), as_modes(traffic)
    if not entries or not modes:
        raise InputError("a gradient needs at least one scene and one kind of traffic")
    program = None
    for entry, ready in scorable(entries, rules, inputs=planner.inputs):
        scene, tables = entry.load(), ready.load()
        program = program or program_for(planner, tables, rules, list(modes.values()))
        for react, model in modes.items():
            key = random_key(episode_key(operator.index(seed), entry.name, react))
            yield scene, react, EpisodeGradient(planner, tables, rules, model, key, program, **options)
