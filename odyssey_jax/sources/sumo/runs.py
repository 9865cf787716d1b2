"""Import a user's own SUMO runs: each FCD file, with the network and the light states nearest to it."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from os.path import relpath
from pathlib import Path

from pyarrow.parquet import read_schema

from odyssey_jax.errors import InputError
from odyssey_jax.rules import DT
from odyssey_jax.scene.file import find_files
from odyssey_jax.scene.types import Scene
from odyssey_jax.sources.osm import read_osm
from odyssey_jax.sources.sd_source import graph_around
from odyssey_jax.sources.sumo.drives import SCENE_ROWS, Drive, cut_scene
from odyssey_jax.sources.sumo.files import reading, root_tag
from odyssey_jax.sources.sumo.network import Network
from odyssey_jax.sources.sumo.recording import Recording, read_recording

PATTERNS = ("*.xml", "*.xml.gz", "*.parquet")
DRIVES_PER_RUN = 16
MIN_ROWS = 50  # the warm-up, and a few seconds to score
EGO_CLASSES = ("passenger", "private", "taxi", "evehicle")
_ROLES = {
    "net": "network",
    "fcd-export": "fcd",
    "tlsStates": "lights",
    "routes": "types",
    "additional": "types",
}
# A file that cannot be opened is taken for what its name suggests, so that the run that needs it fails.
_ROLES_BY_NAME = {r"\.net\.": "network", r"\.(rou|add)\.": "types", "fcd": "fcd", "lights|tls": "lights"}


class Runs:
    """The SUMO files in a folder at any depth, or those beside one file. `fcds` has one path for each run."""

    def __init__(self, source: Path, *, osm: Path | None = None) -> None:
        paths = find_files(source, PATTERNS)
        self._osm, self._roads = osm, read_osm(osm) if osm else None
        self._folder = source if source.is_dir() else source.parent
        if not source.is_dir():
            paths = sorted(path for pattern in PATTERNS for path in self._folder.glob(f"[!.]{pattern}"))
        self._files: dict[str | None, list[Path]] = defaultdict(list)
        self.warnings: list[str] = []
        for path in paths:
            try:
                self._files[_role(path)].append(path)
            except InputError as error:
                if roles := [role for name, role in _ROLES_BY_NAME.items() if re.search(name, path.name)]:
                    self._files[roles[0]].append(path)
                else:
                    self.warnings.append(f"skipped {error}")
        if not source.is_dir() and (role := _role(source)) in ("fcd", "network"):
            self._files[role] = [source]
        self._skipped = "".join(f"; {warning}" for warning in self.warnings)
        self.fcds = self._files["fcd"]
        if not self.fcds:
            raise InputError(
                f"{self._folder}: no FCD output here; run SUMO with --fcd-output fcd.xml --step-length 0.1"
                + self._skipped
            )

    def cuts(self, fcd: Path, *, vehicles: Sequence[str] = ()) -> list[Callable[[], Scene]]:
        """For each of these vehicles, or else the cars that drive farthest, a call that makes its scene."""
        networks = _nearest(self._files["network"], fcd)
        if len(networks) != 1:
            found = ", ".join(map(str, networks)) or f"none in {self._folder}"
            raise InputError(
                f"{fcd}: it needs one SUMO network (.net.xml) near it; found {found}" + self._skipped
            )
        network = Network(networks[0])
        graph = network.osm_graph(self._roads) if self._roads else network.sd_graph()
        types = sorted(self._files["types"], key=lambda path: _distance(path, fcd), reverse=True)
        recording = read_recording(fcd, types=types, lights=_nearest(self._files["lights"], fcd))
        warnings = list(recording.warnings)
        if {light.getID() for light in network.net.getTrafficLights()} - recording.switches.keys():
            warnings.append(
                "traffic lights without recorded states are not scored; add a SaveTLSStates event"
            )
        run = "-".join(fcd.relative_to(self._folder).parts).removesuffix(".gz").rpartition(".")[0]

        def cut(drive: Drive) -> Scene:
            what = f"the drive of {drive.passage.id!r}"
            return cut_scene(
                drive,
                network,
                recording,
                name=f"{self._folder.resolve().name}-{run}-{drive.passage.id}",
                sd_graph=graph_around(graph, drive.xy, osm=self._osm, what=what) if self._osm else graph,
                provenance={"source": "sumo", "file": fcd.name, "warnings": warnings},
            )

        return [partial(cut, drive) for drive in _drives(fcd, recording, vehicles)]


def _drives(fcd: Path, recording: Recording, vehicles: Sequence[str]) -> list[Drive]:
    """Each vehicle's first 100 s. One that was teleported gives its longest stretch."""
    drives = [
        Drive(passage, range(passage.first_row, min(passage.end_row, passage.first_row + SCENE_ROWS)))
        for passage in recording.passages
        if len(passage.xy) >= MIN_ROWS
        and (passage.id in vehicles if vehicles else passage.body.vehicle_class in EGO_CLASSES)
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
    least = min((_distance(path, fcd) for path in files), default=None)
    return [path for path in files if _distance(path, fcd) == least]


def _distance(path: Path, fcd: Path) -> tuple[int, int]:
    """How many folders lead up from the FCD file to one that holds both, and then down to the other."""
    steps = Path(relpath(path.parent, fcd.parent)).parts
    return steps.count(".."), len(steps)
