"""A Policy in which one planner drives and another says what it would do.

This is the collection step of DAgger (Ross, Gordon and Bagnell, 2011). The ego follows the mixture

    pi = beta * teacher + (1 - beta) * driver

and every sample is labelled by the teacher. Here beta is `teacher_share`, and who drives is drawn anew every
`TURN_TICKS`. With `takeover_m`, the teacher also steps in wherever the two disagree by that much.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from odyssey_jax.dataset.perturbation import Burst, Disturbance, Ego, Perturbation, Poses, poses_at
from odyssey_jax.dataset.samples import Sample, observed_columns
from odyssey_jax.engine.packing import Packed, pack
from odyssey_jax.engine.policy import Episode, Policy, Request
from odyssey_jax.engine.view import View
from odyssey_jax.errors import InputError
from odyssey_jax.inputs.observation import check_inputs, with_only
from odyssey_jax.loops import take
from odyssey_jax.rules import WARMUP_TICKS

TURN_TICKS = 30
TAKEOVER_TICKS = 20  # for which the teacher keeps the wheel after the last disagreement
COMPARED_S = np.array([2.0])  # the two plans are compared this far ahead
CREEPING_MPS = 0.5


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Who drives, how well, and what is kept of it."""

    inputs: tuple[str, ...]  # that become columns
    random_starts: bool
    most_ticks: int | None  # of a drive, after the warm-up
    period_ticks: int
    thin_waits: int
    teacher_share: float
    takeover_m: float | None
    perturbation: Perturbation

    def __post_init__(self) -> None:
        if not 0 <= self.teacher_share <= 1:
            raise InputError(f"the teacher's share of the driving is from 0 to 1, not {self.teacher_share}")
        if self.takeover_m is not None and not 0 < self.takeover_m < math.inf:
            raise InputError(f"the teacher takes over at a distance above 0 m, not {self.takeover_m}")
        if not isinstance(self.perturbation, Perturbation):
            raise InputError(f"a perturbation is a Perturbation or None, not {self.perturbation!r}")


@dataclass
class Drive:
    """One attempt at an episode. Its chances depend on the episode's key alone."""

    teachers_turns: Iterator[bool]
    disturbances: Iterator[Disturbance | None]
    ticks: int = -WARMUP_TICKS  # since the warm-up. After a start midway, the teacher drives that
    burst: Burst | None = None
    timed_out: bool = False
    taken_over_until: int = 0
    samples: list[Sample] = field(default_factory=list)

    @classmethod
    def of(cls, episode: Episode, sampling: Sampling) -> "Drive":
        """The start of one."""
        turns, bursts = np.random.default_rng(episode.key).spawn(2)
        drawn = ([turns.random() < sampling.teacher_share] * TURN_TICKS for _ in itertools.count())
        return cls(itertools.chain.from_iterable(drawn), sampling.perturbation.schedule(bursts))


class _Memory(NamedTuple):
    teacher: Any
    driver: Any


class LabellingPolicy(Policy[_Memory]):
    """Each planner is asked on every tick, and is shown only its own inputs. Samples go into `drives`."""

    def __init__(self, teacher: Policy, driver: Policy | None, sampling: Sampling) -> None:
        """Without a `driver`, the teacher drives."""
        self._teacher, self._driver, self._sampling = teacher, driver, sampling
        both = teacher, driver or teacher
        self.inputs = check_inputs((*sampling.inputs, *both[0].inputs, *both[1].inputs))
        self.extras = tuple(sorted({"snapshot", *both[0].extras, *both[1].extras}))
        self.plan_dt, self.needs_scenes = both[1].plan_dt, any(one.needs_scenes for one in both)
        self.drives: dict[Episode, Drive] = {}  # by episode, until its owner takes it

    def begin(self, width: int) -> _Memory:
        return _Memory(self._teacher.begin(width), self._driver and self._driver.begin(width))

    def most_episodes(self, memory: _Memory, width: int) -> int:
        most = self._teacher.most_episodes(memory.teacher, width)
        return min(most, self._driver.most_episodes(memory.driver, width)) if self._driver else most

    def end(self, memory: _Memory) -> None:
        self._teacher.end(memory.teacher)
        if self._driver:
            self._driver.end(memory.driver)

    def plan(self, memory: _Memory, request: Request) -> Any:
        """If either planner fails, so does the episode. NaN also ends a drive whose time is up."""
        sampling, labels = self._sampling, _ask(self._teacher, memory.teacher, request)
        plans = _ask(self._driver, memory.driver, request) if self._driver else labels.copy()
        sound = np.isfinite(labels).all(axis=(1, 2)) & np.isfinite(plans).all(axis=(1, 2))
        egos, due = np.asarray(_egos(request.view), float), {}
        plans[~sound] = np.nan
        for row, episode in enumerate(request.episodes):
            if episode is None or not sound[row]:
                continue
            if request.first is not None and request.first[row]:
                self.drives[episode] = Drive.of(episode, sampling)
            drive = self.drives[episode]
            if drive.ticks == sampling.most_ticks:
                plans[row], drive.timed_out = np.nan, True
                continue
            plans[row], flags = self._driven(
                drive, labels[row], plans[row], Ego(egos[row, :3], *egos[row, 3:])
            )
            if drive.ticks >= 0 and drive.ticks % sampling.period_ticks == 0:
                due[row] = drive, flags | {"plan": labels[row].copy()}
            drive.ticks += 1
        if due:
            seen = request.view.replace(words=np.asarray(request.view.words)[list(due)]).unpacked()  # type: ignore[attr-defined]
            observed = observed_columns(with_only(seen.obs, sampling.inputs))
            for place, (drive, columns) in enumerate(due.values()):
                own = {name: column[place] for name, column in observed.items()}
                drive.samples.append(Sample(own | columns, take(seen.snapshot, place)))
        return plans

    def _driven(self, drive: Drive, label: Poses, plan: Poses, ego: Ego) -> tuple[Poses, dict[str, bool]]:
        """The plan that the ego follows, and the columns that say whose it is."""
        teacher_drives = not self._driver or drive.ticks < 0 or self._is_teachers_turn(drive, label, plan)
        if self._driver and teacher_drives:
            plan = poses_at(label, self._teacher.plan_dt, self.plan_dt * np.arange(1, len(plan) + 1))
        if drive.burst is None or drive.burst.over:
            disturbance = next(drive.disturbances) if drive.ticks >= 0 else None
            drive.burst = disturbance and Burst(disturbance, plan.copy(), self.plan_dt, ego)
        flags = {"teacher_drives": teacher_drives, "perturbed": drive.burst is not None}
        return plan if drive.burst is None else drive.burst.next_plan(ego, plan), flags

    def _is_teachers_turn(self, drive: Drive, label: Poses, plan: Poses) -> bool:
        if (limit_m := self._sampling.takeover_m) is not None:
            apart = poses_at(label, self._teacher.plan_dt, COMPARED_S) - poses_at(
                plan, self.plan_dt, COMPARED_S
            )
            if np.hypot(*apart[0, :2]) > limit_m:
                drive.taken_over_until = drive.ticks + TAKEOVER_TICKS
        return next(drive.teachers_turns) or drive.ticks < drive.taken_over_until


def _ask(policy: Policy, memory: Any, request: Request) -> np.ndarray:
    """The plans on the host. Its notes and its pictures for the player are not kept."""
    view = _own_view(request.view, policy.inputs, policy.extras)
    return np.array(policy.plan(memory, request._replace(view=view, recorder=None)))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _own_view(view: Packed[View], inputs: tuple[str, ...], extras: tuple[str, ...]) -> Packed[View]:
    """The view that a Policy with these inputs and extras has when it is evaluated."""

    def one(row: Packed[View]) -> Packed[View]:
        whole = row.unpacked()
        return pack(View(with_only(whole.obs, inputs), **{name: getattr(whole, name) for name in extras}))

    return jax.vmap(one)(view)


@jax.jit
def _egos(view: Packed[View]) -> Float[Array, "rows 5"]:
    """The fields of each row's `Ego`, side by side."""
    whole = view.unpacked()
    obs, snapshot = whole.obs, whole.snapshot
    assert snapshot is not None
    curvature = obs.acceleration[:, 1] / jnp.maximum(obs.speed, CREEPING_MPS) ** 2
    return jnp.column_stack([snapshot.ego, obs.speed, curvature])
