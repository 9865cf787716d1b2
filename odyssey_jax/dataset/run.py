"""What a recording is made with: its planners, its sensor and its options, and how it is known again."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from odyssey_jax.campaign.identity.configuration import describe_planner, plain, recorded, versions
from odyssey_jax.campaign.identity.dependencies import Dependencies, dependencies_of
from odyssey_jax.campaign.local_runner import SAMPLES, sample_world, sensor_files
from odyssey_jax.campaign.planner_lookup import resolve_planner
from odyssey_jax.campaign.scene_list import Entry
from odyssey_jax.dataset.folder import Manifest
from odyssey_jax.dataset.labelling import LabellingPolicy, Sampling
from odyssey_jax.dataset.writing import ImageSource
from odyssey_jax.engine.host_planner import HostPlanner
from odyssey_jax.engine.pool import default_width, policy_for
from odyssey_jax.engine.sensor import Sensor, cameras_of
from odyssey_jax.engine.sensor_choice import Rendering, sensor_for
from odyssey_jax.episode.cache import keep_compilations
from odyssey_jax.episode.planner import Planner
from odyssey_jax.episode.tick import TRAFFIC
from odyssey_jax.errors import InputError
from odyssey_jax.fingerprint import code_hash
from odyssey_jax.inputs.cameras import Cameras
from odyssey_jax.inputs.observation import check_inputs, perception
from odyssey_jax.rules import Rules
from odyssey_jax.world.interfaces import Traffic

MOST_WIDTH = 32  # by default. Every tick passes through the host, so a wider pool gains little


@dataclass(frozen=True)
class Run:
    """One sensor draws for the planners and for the data set."""

    planners: dict[str, Planner | HostPlanner]  # the "teacher", and the "driver" if there is one
    sampling: Sampling
    traffic: Mapping[str, Traffic]
    rules: Rules
    seed: int
    sensor: Sensor | None
    images: ImageSource | None
    _in_python: set[str] = field(default_factory=set)  # the planners that `manifest` could not trace whole

    @property
    def width(self) -> int:
        """The default."""
        return min(MOST_WIDTH, *map(default_width, self.planners.values()))

    def policy(self) -> LabellingPolicy:
        """What the pools are driven by."""
        policies = {
            role: policy_for(planner, self.sensor if "cameras" in planner.inputs else None)
            for role, planner in self.planners.items()
        }
        return LabellingPolicy(policies["teacher"], policies.get("driver"), self.sampling)

    def manifest(self, entries: Sequence[Entry], drawn: Sequence[str]) -> Manifest:
        """Of all `entries`, and of the Gaussians of the scenes that are `drawn` here."""
        readable, images = [entry for entry in entries if entry.hash], self.images
        configuration = {
            "versions": versions(),
            "simulator": code_hash(__name__),
            "teacher": self._described("teacher", readable),
            "driver": self._described("driver", readable) if "driver" in self.planners else None,
            "sampling": plain(self.sampling),
            "cameras": images and plain(images.cameras),
            "jpeg_quality": images and images.jpeg_quality,
            "sensor": self.sensor and recorded(self.sensor.settings()),
            "traffic": {react: recorded(model) for react, model in self.traffic.items()},
            "rules": {"name": self.rules.name, "values": plain(self.rules)},
            "seed": self.seed,
        }
        scenes = {entry.name: str(entry.hash) for entry in readable}
        files = sensor_files(self.sensor, [name for name in drawn if name in scenes])
        return Manifest(configuration, scenes, files, self.dependencies())

    def dependencies(self) -> Dependencies:
        """What the configuration does not cover."""
        subjects: dict[str, Any] = {role: self.planners[role] for role in sorted(self._in_python)}
        for react, model in self.traffic.items():
            if type(model) not in TRAFFIC.values():
                subjects[f"traffic {react}"] = model
        return dependencies_of(subjects | ({} if self.sensor is None else {"sensor": self.sensor}))

    def _described(self, role: str, entries: Sequence[Entry]) -> dict[str, Any]:
        planner = self.planners[role]
        traced = not isinstance(planner, HostPlanner)
        world = sample_world(entries[:SAMPLES], self.rules, planner.inputs) if traced else None
        described, runs_python = describe_planner(planner, world, self.rules)
        if runs_python:
            self._in_python.add(role)
        inputs = sorted({*check_inputs(planner.inputs), *getattr(planner, "_privileged", ())})
        cameras = plain(cameras_of(planner)) if "cameras" in inputs else None
        return described | {"inputs": inputs, "perception": perception(inputs), "cameras": cameras}


@contextlib.contextmanager
def open_run(
    teacher: Any,
    driver: Any,
    sampling: Sampling,
    traffic: Mapping[str, Traffic],
    rules: Rules,
    seed: int,
    cameras: Cameras | None,
    jpeg_quality: int | None,
    wanted: Sensor | Rendering | None,
) -> Iterator[Run]:
    """A planner that is made here from its name is closed at the end. The caller's stays the caller's."""
    _check_images(cameras, jpeg_quality)
    keep_compilations()
    with contextlib.ExitStack() as stack:
        planners = {}
        for role, given in ({"teacher": teacher} | ({} if driver is None else {"driver": driver})).items():
            planners[role] = planner = resolve_planner(given)
            if isinstance(planner, HostPlanner):
                if planner is not given:
                    stack.callback(planner.close)
                planner._take_seed(seed)
        seeing: list[Any] = [planner for planner in planners.values() if "cameras" in planner.inputs]
        if not (seeing or cameras or wanted in (None, Rendering())):
            raise InputError("there is nothing to render: no cameras are recorded, and no planner has any")
        benchmark = any(getattr(planner, "_benchmark_cameras", False) for planner in seeing)
        viewer = SimpleNamespace(inputs=("cameras",), _benchmark_cameras=benchmark)
        sensor = sensor_for(viewer, wanted) if seeing or cameras else None
        images = ImageSource(sensor, cameras, jpeg_quality) if cameras and sensor is not None else None
        yield Run(planners, sampling, traffic, rules, seed, sensor, images)


def _check_images(cameras: Cameras | None, jpeg_quality: int | None) -> None:
    if not isinstance(cameras, Cameras | None):
        raise InputError(f"cameras is an odyssey_jax.Cameras or None, not {cameras!r}")
    if cameras and cameras.history_s:
        raise InputError("a sample holds only its own images: record without history_s, and use earlier rows")
    if jpeg_quality is not None and (cameras is None or jpeg_quality not in range(1, 101)):
        raise InputError(f"the JPEG quality is from 1 to 100 and needs cameras; it is {jpeg_quality!r}")
