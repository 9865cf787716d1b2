"""ScenarioNet and MetaDrive scenario files."""

from dataclasses import replace
from pathlib import Path

from odyssey_jax.errors import InputError
from odyssey_jax.scene.assembly import assemble
from odyssey_jax.scene.file import find_files
from odyssey_jax.scene.types import Scene
from odyssey_jax.sources.reading import expecting
from odyssey_jax.sources.safe_pickle import load_pickle
from odyssey_jax.sources.scenarionet.features import read_road, read_signals
from odyssey_jax.sources.scenarionet.tracks import Log
from odyssey_jax.sources.sd_source import GraphSource, derived_graph
from odyssey_jax.sources.tags import scene_tags

_INDEX_FILES = ("dataset_summary.pkl", "dataset_mapping.pkl")


def find_logs(source: Path) -> list[Path]:
    """The scenario files in a folder at any depth, or the file itself."""
    logs = [file for file in find_files(source, ["*.pkl"]) if file.name not in _INDEX_FILES]
    if not logs:
        raise InputError(
            f"{source}: this is only the index of a data set; give the folder with its scenarios"
        )
    return logs


def read_scene(path: Path, *, graph_for: GraphSource = derived_graph) -> Scene:
    """One scenario as a Scene, in the file's own coordinates. The caller names the file in errors."""
    scenario = load_pickle(path)
    warnings: list[str] = []
    with expecting("a ScenarioNet scenario"):
        log = Log(scenario)
        ego, tracks = log.ego(), log.tracks(warnings)
        road = read_road(scenario["map_features"], dataset=log.dataset)
        signals = read_signals(scenario.get("dynamic_map_states", {}), road, log.rows)
        name, place, shift = str(scenario["id"]), str(scenario["metadata"].get("map", "")), log.shift()
    graph = graph_for(place, ego.xy - shift)
    scene = assemble(
        name=name,
        ego=ego,
        tracks=tracks,
        road=road,
        signals=signals,
        sd_graph=None if graph is None else [replace(edge, xy=edge.xy + shift) for edge in graph],
        provenance={"source": "scenarionet", "dataset": log.dataset, "map": place, "warnings": warnings},
    )
    return replace(scene, tags=scene_tags(scene))
