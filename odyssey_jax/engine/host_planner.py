"""Planners that JAX cannot trace: PyTorch, NumPy, another process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Bool, UInt32

from odyssey_jax.engine.failures import Failure
from odyssey_jax.engine.view import Truth
from odyssey_jax.errors import InputError
from odyssey_jax.scene.types import Scene
from odyssey_jax.world.cameras import Cameras
from odyssey_jax.world.interfaces import Observation


@dataclass(frozen=True, eq=False, kw_only=True)
class Batch:
    """One tick of a pool. A row that is not active repeats an active one, but for its images."""

    obs: Observation  # with a first axis of rows; its arrays are on the device and speak DLPack
    episode: tuple[str, ...]  # "scene/traffic", or "" in a row that is not active
    first: Bool[np.ndarray, " rows"]  # whether the row's episode begins on this tick
    active: Bool[np.ndarray, " rows"]  # whether the row's plan will be used
    seed: UInt32[np.ndarray, " rows"]  # depends only on the run's seed, the scene and the traffic
    # Only for the adapters of this package.
    _truth: Truth | None = None
    _scenes: Sequence[Scene | None] = ()
    _failures: dict[int, Failure] = field(default_factory=dict)  # where they report the rows that failed


class HostPlanner:
    """A planner in plain Python, which gets a whole `Batch` once a tick. Subclass it.

    >>> class Cruise(HostPlanner):
    ...     inputs = ()
    ...     def plan(self, memory, batch):
    ...         plans = np.zeros((len(batch.active), 8, 3), np.float32)
    ...         plans[:, :, 0] = 8.0 * self.plan_dt * np.arange(1, 9)
    ...         return memory, plans

    If `plan` raises, only the episodes that cause the exception fail. The others drive as if it had never
    happened, also if `plan` changes its memory in place.
    """

    plan_dt: float = 0.5  # s between the poses of a plan
    inputs: tuple[str, ...] = ("route",)
    cameras: Cameras = Cameras()  # read only if "cameras" is among the inputs
    _privileged: tuple[str, ...] = ()  # inputs that an adapter takes from the scenes and the `Truth`

    def init(self, rows: int) -> Any:
        """The memory of a new pool of so many rows: any object. A run may have several pools at once."""
        return None

    def plan(self, memory: Any, batch: Batch) -> tuple[Any, Any]:
        """The next memory, and an array (rows, poses, 3) of any library that speaks DLPack."""
        raise InputError(f"the planner {type(self).__name__} has no method plan(memory, batch)")

    def settings(self) -> Mapping[str, Any]:
        """What the manifest records: by default, the public attributes, and any `state_dict()`."""
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        weights = getattr(self, "state_dict", None)
        return public | ({"state_dict": weights()} if callable(weights) else {})

    def close(self) -> None:
        """Called at the end of a run that made this planner itself, from a name or a class."""
