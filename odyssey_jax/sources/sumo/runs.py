"""Import a user's own SUMO runs: each FCD file, with the network and the light states nearest to it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from os.path import commonpath
from pathlib import Path

from pyarrow.parquet import read_schema

from odyssey_jax.errors import InputError
from odyssey_jax.rules import DT
from odyssey_jax.scene.file import find_files
from odyssey_jax.scene.types import Scene
from odyssey_jax.sources.sumo.drives import SCENE_ROWS, Drive, cut_scene
from odyssey_jax.sources.sumo.files import reading, root_tag
from odyssey_jax.sources.sumo.network import CAR_CLASSES, Network
from odyssey_jax.sources.sumo.recording import Recording, read_recording

PATTERNS = ("*.xml", "*.xml.gz", "*.parquet")
DRIVES_PER_RUN = 16
MIN_ROWS = 50  # the warm-up, and a few seconds to score
_ROLES = {
    "net": "network",
    "fcd-export": "fcd",
    "tlsStates": "lights",
    "routes": "types",
    "additional": "types",
}


def read_runs(source: Path, *, vehicles: Sequence[str] = ()) -> Iterator[Scene]:
    """A scene for each of these vehicles, or else for each run's cars that drive farthest in 100 s.

    `source` is a folder, or a file in one. If that file is FCD output, the folder's other runs are left out.
    """
    files: dict[str | None, list[Path]] = defaultdict(list)
    named = [_role(path) for path in find_files(source, PATTERNS) if path == source]
    folder = source.parent if named else source
    for path in find_files(folder, PATTERNS):
        files[_role(path)].append(path)
    if not files["fcd"]:
        raise InputError(
            f"{folder}: no FCD output here; run SUMO with --fcd-output fcd.xml --step-length 0.1"
        )
    for fcd in [source] if named == ["fcd"] else files["fcd"]:
        networks = [source] if named == ["network"] else _nearest(files["network"], fcd)
        if len(networks) != 1:
            found = ", ".join(map(str, networks)) or f"none in {folder}"
            raise InputError(f"{fcd} needs one SUMO network (.net.xml) beside it; found {found}")
        recording = read_recording(fcd, types=files["types"], lights=_nearest(files["lights"], fcd))
        run = "-".join((folder.resolve().name, *fcd.relative_to(folder).parts))
        yield from _scenes(
            fcd, Network(networks[0]), recording, vehicles, run.removesuffix(".gz").rpartition(".")[0]
        )


def _scenes(
    fcd: Path, network: Network, recording: Recording, vehicles: Sequence[str], run: str
) -> Iterator[Scene]:
    warnings = list(recording.warnings)
    if {light.getID() for light in network.net.getTrafficLights()} - recording.switches.keys():
        warnings.append(
            "some traffic lights have no recorded states, so they are not scored; use SaveTLSStates"
        )
    sd_graph = network.sd_graph()
    for drive in _drives(fcd, recording, vehicles):
        yield cut_scene(
            drive,
            network,
            recording,
            name=f"{run}-{drive.passage.id}",
            sd_graph=sd_graph,
            provenance={"source": "sumo", "file": fcd.name, "warnings": warnings},
        )


def _drives(fcd: Path, recording: Recording, vehicles: Sequence[str]) -> list[Drive]:
    """Each vehicle's first 100 s. One that was teleported gives its longest stretch."""
    drives = [
        Drive(passage, range(passage.first_row, min(passage.end_row, passage.first_row + SCENE_ROWS)))
        for passage in recording.passages
        if len(passage.xy) >= MIN_ROWS
        and (
            passage.id in vehicles
            if vehicles
            else passage.body.vehicle_class in CAR_CLASSES - {"bus", "truck"}
        )
    ]
    longest: dict[str, Drive] = {}
    for drive in sorted(drives, key=lambda drive: -drive.length_m):
        longest.setdefault(drive.passage.id, drive)
    if missing := [name for name in vehicles if name not in longest]:
        raise InputError(f"{fcd}: no vehicle {missing[0]!r} is recorded for {MIN_ROWS * DT:g} s or more")
    if not longest:
        raise InputError(f"{fcd}: no car is recorded for {MIN_ROWS * DT:g} s or more")
    return list(longest.values())[: None if vehicles else DRIVES_PER_RUN]


def _role(path: Path) -> str | None:
    """What a file holds. Parquet has no root element, but only FCD has angles."""
    if path.suffix == ".parquet":
        with reading(path, "Parquet"):
            return "fcd" if any(name.endswith("angle") for name in read_schema(path).names) else None
    return _ROLES.get(root_tag(path))


def _nearest(files: Sequence[Path], fcd: Path) -> list[Path]:
    """The files that share the deepest folder with this one, and lie least deep within it."""
    distance = {path: (-len(commonpath([path.parent, fcd.parent])), len(path.parts)) for path in files}
    return [path for path in files if distance[path] == min(distance.values())]
