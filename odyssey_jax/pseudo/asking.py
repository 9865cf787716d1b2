"""Ask a planner of any kind for one plan, with no memory of any other, as NAVSIM does."""

import zlib
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, UInt32

from odyssey_jax.episode.tick import check_plan
from odyssey_jax.errors import InputError
from odyssey_jax.pseudo.judge import is_usable
from odyssey_jax.pseudo.metric import STEPS
from odyssey_jax.pseudo.observing import observed
from odyssey_jax.pseudo.samples import Sample
from odyssey_jax.pseudo.scoring import first_seconds, to_numpy
from odyssey_jax.pseudo.stages import Drafts
from odyssey_jax.pseudo.views import Photographed, Rendered
from odyssey_jax.rules import DT
from odyssey_jax.runner.host_planner import Batch, HostPlanner, Truth
from odyssey_jax.runner.planner_lookup import blaming
from odyssey_jax.runner.records import Failure
from odyssey_jax.runner.sensor import cameras_of
from odyssey_jax.sim.observation import without_cameras
from odyssey_jax.world.interfaces import Observation, Plan, Planner


class Asker:
    """A planner, the source of its images, and why it failed on some samples."""

    def __init__(
        self, planner: Planner | HostPlanner, *, seed: int = 0, images: Rendered | Photographed | None = None
    ) -> None:
        if not planner.plan_dt > 0:
            raise InputError(f"a planner's plan_dt is a time in seconds, not {planner.plan_dt!r}")
        self._planner = planner if isinstance(planner, HostPlanner) else jax.device_put(planner)
        self._inputs, self._seed, self._images = without_cameras(planner.inputs), seed, images
        self._memory = planner.init(1) if isinstance(planner, HostPlanner) else None
        self.failures: dict[str, Failure] = {}  # by token

    def ask(self, sample: Sample) -> Drafts:
        """The first 4 s of the plan. They are NaN if the planner fails, or its inputs cannot be made."""
        plan_dt = float(self._planner.plan_dt)
        answer = self._answer(sample)
        if not isinstance(answer, Failure):
            if is_usable(poses := first_seconds(answer, plan_dt)[None])[0]:
                return Drafts(poses, plan_dt)
            answer = Failure("model_fail", "the plan is not finite, or absurdly large")
        self.failures[sample.token] = answer
        blank = np.full((1, int(DT * STEPS / plan_dt) + 1, 3), np.nan, np.float32)
        return Drafts(first_seconds(blank, plan_dt), plan_dt)

    def _answer(self, sample: Sample) -> np.ndarray | Failure:
        try:
            obs, truth = observed(sample.window, self._inputs)
            if self._images is not None:
                views = self._images.views(sample, cameras_of(self._planner))
                now, past = views.images[0], views.images[1:] if len(views.images) > 1 else None
                obs = obs.replace(
                    images=now,
                    past_images=past,
                    intrinsics=views.intrinsics,
                    camera_to_ego=views.camera_to_ego,
                )
        except InputError as error:
            return Failure("input_missing", str(error))
        seed = np.uint32(zlib.crc32(f"{self._seed} {sample.token}".encode()))
        if isinstance(self._planner, HostPlanner):
            return self._from_host(self._planner, sample, obs, truth, seed)
        with blaming(self._planner):
            return np.asarray(_plan(self._planner, obs, seed))

    def _from_host(
        self, planner: HostPlanner, sample: Sample, obs: Observation, truth: Truth, seed: Any
    ) -> np.ndarray | Failure:
        obs, truth = _one_row((obs, truth))
        batch = Batch(
            obs=obs,
            episode=(sample.token,),
            first=np.ones(1, bool),
            active=np.ones(1, bool),
            seed=np.array([seed]),
            _truth=truth if planner._privileged else None,
            _scenes=[sample.window.scene],
        )
        try:
            answer = planner.plan(self._memory, batch)
        except InputError:  # the planner cannot be used at all
            raise
        except Exception as error:
            return Failure.of("model_fail", error)
        if not isinstance(answer, tuple) or len(answer) != 2:
            raise InputError(f"the planner's plan must return (memory, plans), not a {type(answer).__name__}")
        self._memory, plans = answer[0], to_numpy(answer[1], "plans")
        if plans.ndim != 3 or plans.shape[::2] != (1, 3):
            raise InputError(f"the planner's plans must have the shape (1, poses, 3), not {plans.shape}")
        return batch._failures.get(0, plans[0])


@jax.jit
def _one_row(values: Any) -> Any:
    return jax.tree.map(lambda array: array[None], values)


@jax.jit
def _plan(planner: Planner, obs: Observation, seed: UInt32[Array, ""]) -> Plan:
    return check_plan(planner._whole_plan(planner.init(jax.random.key(seed)), obs), planner.plan_dt)
