"""The HostPlanner of an agent YAML. It asks the worker about one episode at a time."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from odyssey_jax.engine.failures import ABORTED, Failure
from odyssey_jax.engine.host_planner import Batch, HostPlanner
from odyssey_jax.engine.view import Truth
from odyssey_jax.episode.tables.frame import origin, rear_axle
from odyssey_jax.errors import InputError
from odyssey_jax.loops import take
from odyssey_jax.runner.manifest import changes, some
from odyssey_jax.scene.types import Scene
from odyssey_jax.world.cameras import Cameras
from planners.adapters.config import fingerprint, read_config
from planners.adapters.process import Process
from planners.adapters.worker import Message

HISTORY_S = 1.5, 1.0, 0.5, 0.0  # how long ago each of NAVSIM's four frames is
_NAVSIM_FIELDS = (
    "history",
    "command",
    "route",
    "route_mask",
    "images",
    "past_images",
    "intrinsics",
    "camera_to_ego",
)


@dataclass(frozen=True)
class _Seat:
    """Who is in a row of a pool, and which worker has seen the episode begin."""

    episode: str
    process: Process


class Agent(HostPlanner):
    """A NAVSIM agent or a nuPlan planner in another interpreter. A worker that dies or hangs is replaced."""

    def __init__(self, file: Path) -> None:
        self._file, self._folder, self._config = file, file.absolute().parent, read_config(file)
        self.plan_dt = self._config["plan_dt"]
        self.inputs = ("route",) if self._config.get("route") else ()
        if self._config["interface"] == "nuplan":
            self._privileged = ("actors", "lanes", "route_lanes", "signals")
        self._ended: list[str] = []  # episodes that the worker may forget
        self._settings = self._start()
        if self._wanted:
            ages = {HISTORY_S[time] for times in self._wanted.values() for time in times} - {0}
            self.inputs += ("cameras",)
            self.cameras = Cameras(
                names=tuple(self._wanted),
                scale=self._config["camera_scale"],
                history_s=tuple(sorted(ages, reverse=True)),
            )

    def settings(self) -> dict[str, Any]:
        return self._settings

    def init(self, rows: int) -> list[_Seat | None]:
        return [None] * rows

    def plan(self, memory: list[_Seat | None], batch: Batch) -> tuple[list[_Seat | None], np.ndarray]:
        obs, truth = jax.device_get((batch.obs, batch._truth))
        for row, seat in enumerate(memory):
            if seat and (batch.first[row] or not batch.active[row]):
                self._ended.append(seat.episode)
                memory[row] = None
        plans = np.zeros((len(memory), self._config["plan_poses"], 3), np.float32)
        for row in np.flatnonzero(batch.active).tolist():
            if not self._process.stop.alive:
                self._restart()
            request = {"seed": int(batch.seed[row]), "tick": int(obs.tick[row])}
            if truth is None:
                given = {
                    name: values for name in _NAVSIM_FIELDS if (values := getattr(obs, name)) is not None
                }
                answer = self._ask(request | {name: values[row] for name, values in given.items()})
            else:
                answer = self._ask_nuplan(request, memory, row, batch, take(truth, row))
            if isinstance(answer, Failure):
                batch._failures[row] = answer
            else:
                plans[row] = answer["poses"]
        return memory, plans

    def close(self) -> None:
        self._process.stop()

    def _ask_nuplan(
        self, request: Message, seats: list[_Seat | None], row: int, batch: Batch, truth: Truth
    ) -> Message | Failure:
        scene, seat = batch._scenes[row], seats[row]
        assert scene is not None
        if seat is None:
            seat = seats[row] = _Seat(f"{id(seats)} {row}", self._process)
            request["scene"] = _introduction(scene)
        if seat.process is not self._process:
            return ABORTED
        ended, self._ended = self._ended, []
        return self._ask(request | {"episode": seat.episode, "ended": ended} | _moment(scene, truth))

    def _start(self) -> dict[str, Any]:
        """Start a worker. Returns the settings of the planner that it has loaded."""
        self._process = Process(self._config["python"], self._folder)
        answer = self._ask(self._config, "start_timeout_s")
        if isinstance(answer, Failure):
            self.close()
            raise InputError(
                f"{self._file}: the planner did not start: {answer.reason}\n{answer.traceback}".strip()
            )
        self._wanted = answer["cameras"]
        return fingerprint(self._config, self._folder) | {"source": answer["source"]}

    def _restart(self) -> None:
        if differences := list(changes(self._settings, self._start())):
            self.close()
            raise InputError(f"{self._file}: the planner changed during the run. It had {some(differences)}")

    def _ask(self, request: Message, limit: str = "timeout_s") -> Message | Failure:
        answer = self._process.ask(request, self._config[limit])
        if isinstance(answer, Failure):
            return answer
        if "unusable" in answer:
            self.close()
            raise InputError(f"{self._file}: {answer['unusable']}")
        return Failure(**answer) if "status" in answer else answer


def _introduction(scene: Scene) -> Message:
    """What a nuPlan planner is told once."""
    on_nuplan_map = scene.provenance.get("source") in ("nuplan", "odyssey", "openscene")
    connectors = [signal.connector for signal in scene.signals]
    return {
        "map": scene.provenance.get("map") if on_nuplan_map else None,
        "roadblocks": scene.route.roadblocks,
        "goal": [*(origin(scene) + rear_axle(scene)[-1]).tolist(), float(scene.ego.heading[-1])],
        "tracks": [(track.id, float(track.size[0, 2])) for track in scene.tracks],
        "connectors": [int(name) if on_nuplan_map and name.isdecimal() else name for name in connectors],
    }


def _moment(scene: Scene, truth: Truth) -> Message:
    """The ego, the actors and the lights, in the scene frame and in float64."""
    ego, actors, box, (x, y) = truth.ego, truth.actors, truth.actors.box, origin(scene).astype(float)
    pose = box.x.astype(float) + x, box.y.astype(float) + y, np.arctan2(box.sin, box.cos)
    table = np.column_stack([actors.id, actors.kind, *pose, box.length, box.width, actors.vx, actors.vy])
    motion = np.array([*ego.xy, ego.heading, ego.speed, ego.accel, ego.steer, ego.yaw_rate], float)
    motion[:2] += x, y
    return {"ego": motion, "actors": table[actors.present], "lights": np.asarray(truth.lights)}
