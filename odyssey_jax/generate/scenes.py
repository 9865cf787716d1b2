"""An endless, seeded stream of 100 s scenes: one SUMO run after another, and a few drives from each."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from odyssey_jax.errors import InputError
from odyssey_jax.generate.cities import City
from odyssey_jax.generate.hazards import add_hazards
from odyssey_jax.generate.selection import SceneSelector, logged_fault
from odyssey_jax.generate.sumo import check_installation
from odyssey_jax.generate.towns import Towns
from odyssey_jax.generate.traffic import (
    EGO_TYPE,
    FCD_FILE,
    LIGHTS_FILE,
    ROUTES_FILE,
    parked_cars,
    run_traffic,
)
from odyssey_jax.rules import DT
from odyssey_jax.scene.file import add_scene
from odyssey_jax.scene.types import Scene
from odyssey_jax.sources.sumo.drives import SCENE_ROWS, Drive, cut_scene
from odyssey_jax.sources.sumo.recording import Recording, read_recording

START_STRIDE = 50  # rows between the starts that are tried
RUN_S = SCENE_ROWS * DT + 16.0  # most cars queue when recording begins, and a scene need not start with that
CANDIDATES_PER_SCENE = 2
MIN_DRIVE_M = 350.0  # a shorter drive is mostly a queue
TURN_WORTH_M = 100.0
SAME_ROADS_SHARE = 0.5  # a drive that shares more of its way with another candidate is left out
MAX_EMPTY_RUNS = 12  # in a row, before the map is given up
UNUSABLE = "no route or no valid scene"


def generate_scenes(place: Towns | City, selector: SceneSelector, *, seed: int) -> Iterator[Scene]:
    """Scenes in made-up towns, or in a city. Only one run is held in memory at a time."""
    check_installation()
    empty_runs, last_error = 0, ""
    for run in count():
        empty_runs += 1
        try:
            candidates, errors = _candidates(place, seed, run)
            selector.rejected.update(UNUSABLE for _ in errors)
        except InputError as error:  # such as a district without roads or without traffic
            candidates, errors = [], [str(error)]
        last_error = errors[-1] if errors else last_error
        for scene in islice(selector.choose(candidates), place.scenes_per_run):
            empty_runs, last_error = 0, ""
            yield replace(scene, name=f"{place.name}-{seed}-{selector.kept - 1:04d}")
        if empty_runs == MAX_EMPTY_RUNS:
            raise InputError(
                f"{place.name}: {empty_runs} SUMO runs in a row gave no clean drive "
                f"of 100 s and {MIN_DRIVE_M:.0f} m; the map needs more connected roads"
                + (f". The last error was: {last_error}" if last_error else "")
            )


def eventful_drives(recording: Recording) -> Iterator[Drive]:
    """Whole scenes' worth of driving, long and winding ones first, each on mostly other roads."""
    drives = [
        Drive(passage, range(start, start + SCENE_ROWS))
        for passage in recording.passages
        if passage.type == EGO_TYPE
        for start in range(passage.first_row, passage.end_row - SCENE_ROWS + 1, START_STRIDE)
    ]
    chosen: list[Drive] = []
    for drive in sorted(drives, key=lambda drive: -drive.length_m - TURN_WORTH_M * drive.turns):
        if drive.length_m < MIN_DRIVE_M or any(drive.passage is other.passage for other in chosen):
            continue
        if not drive.meets_itself and all(drive.share_along(other) <= SAME_ROADS_SHARE for other in chosen):
            chosen.append(drive)
            yield drive


def _candidates(place: Towns | City, seed: int, run: int) -> tuple[list[Scene], list[str]]:
    """One run's scenes, and the error of each drive that gave none."""
    rng = np.random.default_rng([seed, run])
    with TemporaryDirectory(prefix="odyssey-") as scratch:
        folder = Path(scratch)
        network, sd_graph = place.build(rng, folder)
        run_traffic(rng, network.net, folder, duration_s=RUN_S)
        recording = read_recording(
            folder / FCD_FILE, types=[folder / ROUTES_FILE], lights=folder.glob(LIGHTS_FILE)
        )
    provenance = {"source": "generated", "map": place.credit, "seed": seed, "run": run}
    cut = partial(cut_scene, sd_graph=sd_graph, provenance=provenance)
    scenes, errors = [], []
    for drive in islice(eventful_drives(recording), CANDIDATES_PER_SCENE * place.scenes_per_run):
        try:
            parked = parked_cars(rng, network, drive)
            scenes.append(cut(drive, network, recording, name=drive.passage.id, parked=parked))
        except InputError as error:
            errors.append(str(error))
    return scenes, errors


def with_hazards(scenes: Iterable[Scene]) -> Iterator[Scene]:
    """Those scenes that have a place for hazards, with them, and under names of their own."""
    misses = 0
    for scene in scenes:
        try:
            scene, misses = add_hazards(scene), 0
        except InputError as error:
            print(f"Left out: {error}", flush=True)
            if (misses := misses + 1) == MAX_EMPTY_RUNS:
                raise InputError(f"{misses} scenes in a row had no place for a hazard") from None
        else:
            yield replace(scene, name=f"{scene.name}-hazards")


def write_scenes(
    place: Towns | City, out: Path, *, count: int, seed: int, hazards: bool = False, overwrite: bool = False
) -> None:
    """Save the first scenes that the recorded driver drives cleanly, and print each one's path and tags."""
    out.mkdir(parents=True, exist_ok=True)
    selector = SceneSelector(logged_fault)
    scenes = generate_scenes(place, selector, seed=seed)
    for scene in islice(with_hazards(scenes) if hazards else scenes, count):
        print(f"{add_scene(scene, out, overwrite=overwrite)}  {' '.join(scene.tags)}", flush=True)
    print(selector.summary())
