"""The planners that can be trained, and the options of a run. Nothing here loads JAX."""

import pkgutil
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

from odyssey_jax.errors import InputError


class Method(NamedTuple):
    """How a planner is trained. The classes are named as `module:name`."""

    planner: str
    learner: str
    fine_tunes: bool = False  # whether it can take steps on the smooth score
    shipped: bool = True  # whether the class has trained weights of its own
    reads_datasets: bool = False


_DAGGER = "planners.learned.learner:DaggerLearner"
_CAMERA = "planners.transfuser.learner:CameraLearner"
METHODS = {
    "learned": Method("planners.learned:Learned", _DAGGER, fine_tunes=True),
    "learned-command": Method("planners.learned:LearnedCommand", _DAGGER, fine_tunes=True),
    "ltf": Method("planners.transfuser:Ltf", _CAMERA, reads_datasets=True),
    "ltf-command": Method("planners.transfuser:LtfCommand", _CAMERA, reads_datasets=True),
    "diffusion-drive": Method("planners.transfuser:DiffusionDrive", _CAMERA, reads_datasets=True),
    "diffusion-drive-command": Method(
        "planners.transfuser:DiffusionDriveCommand", _CAMERA, shipped=False, reads_datasets=True
    ),
    "ppo": Method("planners.ppo:PPO", "planners.ppo.learner:PPOLearner", shipped=False),
}
TRAFFIC = ("nr", "r")
_LIMITS = {
    "rounds": (0, 1000),
    "drives": (1, 100_000),
    "steps": (1, 100_000),
    "fine_tune": (0, 100_000),
    "seed": (0, 2**31 - 1),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`train` describes them."""

    planner: str = "learned"
    rounds: int = 5
    drives: int = 60
    steps: int = 2000
    fine_tune: int = 0
    traffic: tuple[str, ...] = TRAFFIC
    seed: int = 0
    datasets: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.planner, str) or self.planner not in METHODS:
            raise InputError(f"the planner to train is one of {', '.join(METHODS)}, not {self.planner!r}")
        for name, (least, most) in _LIMITS.items():
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
                raise InputError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
            object.__setattr__(self, name, int(value))
        if not self.traffic or any(kind not in TRAFFIC for kind in self.traffic):
            raise InputError(f"traffic for training is nr, r or both, not {self.traffic!r}")
        if self.fine_tune and not METHODS[self.planner].fine_tunes:
            raise InputError(f"{self.planner} cannot be fine-tuned on the smooth score")
        if self.datasets and not METHODS[self.planner].reads_datasets:
            raise InputError(f"{self.planner} learns by driving scenes, and cannot read a data set")
        if not self.rounds + self.fine_tune:
            raise InputError("with no rounds and no fine-tuning, there is nothing to train")

    @property
    def planner_type(self) -> Any:
        """The class of the planner that the run gives."""
        return pkgutil.resolve_name(METHODS[self.planner].planner)

    def traffic_of(self, round_: int) -> str:
        """Rounds take the kinds of traffic in turn."""
        return self.traffic[round_ % len(self.traffic)]

    def steps_of(self, round_: int) -> slice:
        """A round's gradient steps, among those of the whole run. A step of fine-tuning is a round."""
        if round_ < self.rounds:
            return slice(round_ * self.steps, (round_ + 1) * self.steps)
        step = self.rounds * self.steps + round_ - self.rounds
        return slice(step, step + 1)
