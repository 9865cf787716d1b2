"""The grid of a sweep, checked, and split by what its names change."""

import itertools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from odyssey_jax.analysis.settings import leaf_name, settings
from odyssey_jax.engine.host_planner import HostPlanner
from odyssey_jax.episode.planner import Planner
from odyssey_jax.errors import InputError, first_few, naming
from odyssey_jax.rules import Rules
from odyssey_jax.scene.script import PARAMETERS
from odyssey_jax.scene.validation import check_parameters
from odyssey_jax.world.legend import Legend

MAX_POINTS = 100_000
_SCORING = ("penalty.", "comfort.", "matcher.")  # no drive depends on these

_log = logging.getLogger(__name__)


class Grid(NamedTuple):
    """Every combination of some values, a row each."""

    names: tuple[str, ...]
    points: Float[np.ndarray, "points names"]

    @classmethod
    def of(cls, values: Mapping[str, Sequence[float]]) -> "Grid":
        """The grid of no names has one point."""
        return cls(tuple(values), np.array(list(itertools.product(*values.values())), float))

    def rows(self) -> Iterator[dict[str, Any]]:
        """Each point by its names."""
        return (dict(zip(self.names, point, strict=True)) for point in self.points.tolist())

    def batches(self, width: int) -> Iterator[tuple[Float[np.ndarray, "width names"], int]]:
        """Batches of one size, so that they share a program, and how many points of each are real."""
        width = min(width, len(self.points))
        for part in np.split(self.points, range(width, len(self.points), width)):
            yield np.pad(part, [(0, width - len(part)), (0, 0)], "edge"), len(part)


class Axes(NamedTuple):
    """The parts of a grid that change the drive, only the score, and one scripted actor."""

    driving: Grid
    scoring: Grid
    scripted: Grid
    actor: str  # its id, or ""

    @classmethod
    def of(cls, grid: Mapping[str, Any], rules: Rules) -> "Axes":
        """A name that begins neither with "planner" nor with a group of the rules is an actor's."""
        values = {name: _numbers(name, given) for name, given in grid.items()}
        if (count := math.prod(map(len, values.values()))) > MAX_POINTS:
            raise InputError(f"the grid has {count:,} points, and the limit is {MAX_POINTS:,}")
        driving, scoring, scripted = (dict[str, list[float]]() for _ in range(3))
        for name, axis in values.items():
            is_leaf = "." not in name or name.partition(".")[0] in settings(None, rules)
            (scoring if name.startswith(_SCORING) else driving if is_leaf else scripted)[name] = axis
        for name, axis in scripted.items():
            hint = f"other names begin with {', '.join(settings(None, rules))}"
            with naming(f"{name!r} cannot be swept", hint * (name.rpartition(".")[2] not in PARAMETERS)):
                for value in min(axis), max(axis):
                    check_parameters({name.rpartition(".")[2]: value})
        if len(actors := sorted({name.rpartition(".")[0] for name in scripted})) > 1:
            raise InputError(f"a sweep varies one actor at a time, not {first_few(actors)}")
        return cls(Grid.of(driving), Grid.of(scoring), Grid.of(scripted), "".join(actors))

    def parameters(self) -> dict[str, Float[np.ndarray, " points"]]:
        """The actor's, at each of its points."""
        names = (name.rpartition(".")[2] for name in self.scripted.names)
        return dict(zip(names, self.scripted.points.T, strict=True))

    def slots(self, legends: Mapping[str, Legend]) -> Mapping[str, int | None]:
        """The scenes to drive, each with the actor's slot."""
        if not self.scripted.names:
            return dict.fromkeys(legends)
        ids = {name: [one.track(track) for track, *_ in one.scripts] for name, one in legends.items()}
        slots = {name: own.index(self.actor) for name, own in ids.items() if self.actor in own}
        if not slots:
            known = first_few(sorted({id_ for own in ids.values() for id_ in own}), most=20)
            raise InputError(f"no scene has a scripted actor {self.actor!r}; they have {known or 'none'}")
        if others := [name for name in legends if name not in slots]:
            _log.warning("Left out, since they have no actor %r: %s", self.actor, first_few(others))
        return slots


def check_leaves(label: str, planner: Planner | HostPlanner, rules: Rules, axes: Axes) -> None:
    """Refuse a name that is no float of this planner or of the rules."""
    known = [
        leaf_name(path)
        for path, leaf in jax.tree.leaves_with_path(
            settings(None if isinstance(planner, HostPlanner) else planner, rules)
        )
        if np.ndim(leaf) == 0 and jax.dtypes.issubdtype(jax.dtypes.result_type(leaf), np.floating)
    ]
    for name in {*axes.driving.names, *axes.scoring.names} - set(known):
        near = [other for other in known if other.partition(".")[0] == name.partition(".")[0]]
        raise InputError(
            f"{name!r} cannot be swept for {label}; these can: {first_few(near or known, most=40)}"
        )


def _numbers(name: str, given: Any) -> list[float]:
    try:
        values = np.asarray(given, float)
    except (TypeError, ValueError):
        values = np.zeros(0)
    if not isinstance(name, str) or values.ndim != 1 or not len(values) or np.isnan(values).any():
        raise InputError(f"{name}: a sweep takes a list of numbers for each name, not {given!r}")
    return values.tolist()
