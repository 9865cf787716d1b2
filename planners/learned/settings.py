"""The options of a training run. Nothing here loads JAX."""

from dataclasses import dataclass
from numbers import Integral

from odyssey_jax.errors import InputError

GUIDANCE = {"learned": "route", "learned-command": "command"}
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
    """`train` describes them. The defaults are those of the shipped planners."""

    planner: str = "learned"
    rounds: int = 5
    drives: int = 60
    steps: int = 2000
    fine_tune: int = 0
    traffic: tuple[str, ...] = TRAFFIC
    seed: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.planner, str) or self.planner not in GUIDANCE:
            raise InputError(f"the planner to train is {' or '.join(GUIDANCE)}, not {self.planner!r}")
        for name, (least, most) in _LIMITS.items():
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
                raise InputError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
            object.__setattr__(self, name, int(value))
        if not self.traffic or any(kind not in TRAFFIC for kind in self.traffic):
            raise InputError(f"traffic for training is nr, r or both, not {self.traffic!r}")
        if not self.rounds + self.fine_tune:
            raise InputError("with no rounds and no fine-tuning, there is nothing to train")
