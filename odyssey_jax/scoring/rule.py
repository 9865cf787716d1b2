"""What a rule of the score consists of, and what the smooth forms of all rules share.

Each rule is one module that ends in a `Rule`. `score.RULES` lists them, and everything else loops over that
list.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Int8

from odyssey_jax.geometry.boxes import Boxes
from odyssey_jax.geometry.frames import Values, norm
from odyssey_jax.geometry.table import Table
from odyssey_jax.rules import WARMUP_TICKS, Rules
from odyssey_jax.world.bodies import Actors, Ego
from odyssey_jax.world.legend import Legend
from odyssey_jax.world.state import State, Tally, Trace
from odyssey_jax.world.tables import BuildContext, ByType, World

# Widths. A margin that contradicts the exact verdict is believed up to the first, and not beyond the second.
DOUBT = 3.0, 6.0


class ScoredTick(NamedTuple):
    """What the rules are told of one tick, in the World's frame."""

    tick: Int[Array, ""]
    scored: Bool[Array, ""]  # false in the warm-up, which must add no penalty
    ego: Ego
    box: Boxes  # the ego's
    moved_m: Float[Array, ""]  # by its centre since the scored tick before
    actors: Actors
    lights: Int8[Array, " signals"]


class Verdict(NamedTuple):
    """A rule's result columns for one episode, and what its events and its smooth form need beside them."""

    columns: dict[str, Array]
    evidence: Any = None  # a pytree, which is found again as `score.evidence[its type]`


class Finding(NamedTuple):
    """What was measured and against what limit, in the event's unit, and the same in words."""

    measured: float | None
    limit: float | None
    description: str


class Event(NamedTuple):
    """One thing that happened. The factors of a rule's events multiply to the rule's own factors."""

    rule: str
    tick: int
    other: str  # the actor or the roadblock
    detail: str
    margin: float  # by how much the rule was missed
    unit: str
    factor: float
    finding: Finding
    ticks: int = 1  # for which it lasts
    overall: bool = False  # it sums up the drive, and so follows the other events of its tick
    in_log: tuple[str, float] = (
        "",
        0.0,
    )  # the log's infraction that is the same thing, if within so many metres


class DrivenPath(NamedTuple):
    """The ego's centre, its unit heading and the distance that it has driven, on every tick."""

    x: Float[Array, " ticks"]
    y: Float[Array, " ticks"]
    cos: Float[Array, " ticks"]
    sin: Float[Array, " ticks"]
    driven_m: Float[Array, " ticks"]
    steps: Int[Array, ""]

    @property
    def scored(self) -> Bool[Array, " ticks"]:
        """From the end of the warm-up to the end of the episode."""
        tick = jnp.arange(len(self.x))
        return (tick >= WARMUP_TICKS) & (tick <= self.steps)

    def distance(self, tick: Int[Array, " n"], points: Float[Array, "2 n"]) -> Float[Array, " n"]:
        """From the centre on these ticks to these points."""
        return norm(self.x[tick] - points[0], self.y[tick] - points[1])


class SmoothDrive(NamedTuple):
    """A finished episode as the smooth forms see it. No gradient passes through `trace` and `exact`.

    A smooth form measures a signed margin [m], which is negative in a violation, in two steps. A search
    without a gradient picks the tick and the point of the map that decide it. The margin is then measured
    from `path` to that point, with a gradient.
    """

    trace: Trace
    exact: Any  # the Score
    path: DrivenPath
    moved_m: Float[Array, " ticks"]  # from each tick to the next
    gained: Float[Array, " ticks"]  # of `State.progress`, likewise
    leads_s: Float[Array, "ticks sections"]  # of the sections' clocks; see `analysis/openings.py`
    watched: ByType  # what each `Rule.watch` gave, with a first axis of ticks
    temperature: Values | float

    def violation(self, margin: Values, charged: Bool[Array, "..."]) -> Values:
        """`violation` at this temperature."""
        return violation(margin, charged, temperature=self.temperature)


@dataclass(frozen=True, kw_only=True)
class Rule:
    """The names of a rule's result columns, and its pure functions. It gives only those that it needs."""

    factors: tuple[str, ...] = ()  # from 0 to 1; they multiply RouteDS
    metrics: tuple[str, ...] = ()  # other real numbers; NaN is a blank
    counts: tuple[str, ...] = ()
    # In a scene without a lane map, such a rule must charge nothing. Results leave its columns blank there.
    needs_map: bool = False

    # On the host, once for each scene. Each table is found again as `world.parts[its type]`.
    tables: Callable[[BuildContext], Iterable[Table]] | None = None

    # In the tick. `start` and `update` give the rule's state, which is found again as `tally.parts[its
    # type]`.
    start: Callable[[World], Any] | None = None
    update: Callable[[World, Tally, ScoredTick, Rules], Any] | None = None
    penalty: Callable[[Tally, Rules], Float[Array, ""]] | None = (
        None  # its one factor, if that accrues tick by tick
    )
    overflows: Callable[[World, Tally], Bool[Array, ""]] | None = None  # whether the size class is too small
    record: Callable[[Tally], dict[str, Array]] | None = None  # for `Frames.series`
    # The number of slots depends on the traffic. So that one compiled scorer serves all traffic, what is
    # recorded for each slot is first summarised, into another part of the Trace's tally.
    record_actors: Callable[[Actors], Any] | None = None
    summarise: Callable[[World, Trace, ByType], Any] | None = None

    # After the episode. Of the World, `finish` gets the log, the route, the shapes and the tables that it
    # `reads`.
    finish: Callable[[World, Trace, Rules], Verdict] | None = None
    reads: tuple[type[Table], ...] = ()
    events: Callable[[Legend, Trace, Any, Rules], Iterable[Event]] | None = (
        None  # on the host, given the Score
    )
    # For an event that lasts: the factor up to a tick, from such rows of the events and the metres driven.
    cut_short: dict[str, Callable[[Any, Float[np.ndarray, " ticks"], int], float]] = field(
        default_factory=dict
    )

    # The smooth form gives each of `factors`. Without one, the exact factors stand in, and have no gradient.
    watch: Callable[[World, State, Rules], Any] | None = None
    smooth: Callable[[World, SmoothDrive, Rules], dict[str, Array]] | None = None


def violation(
    margin: Values, charged: Bool[Array, "..."], *, temperature: Values | float, slack: Values | float = 0.0
) -> Values:
    """How much of a penalty to charge, from 0 to 1, for a margin that is given in widths.

    With u = margin / temperature it is exp(-u) / 2 on the safe side, so that many safe passes add up to
    little, and 1 - 1 / (2 (1 - u)) on the other, so that a deep violation keeps a gradient. The exact verdict
    is taken on whole ticks, so near zero the margin may contradict it, and must not jump with it. Where it
    does so by more than `DOUBT` and `slack`, the verdict stands and has no gradient.

    >>> margin, charged = jnp.array([-1.0, 0.0, 1e3, -1.0, -9.0]), jnp.array([1, 1, 0, 0, 0], bool)
    >>> violation(margin, charged, temperature=1).tolist()
    [0.75, 0.5, 0.0, 0.75, 0.0]
    """
    u = margin / temperature
    safe, deep = jnp.where(u >= 0, u, 0), jnp.where(u >= 0, 0, -u)
    share = jnp.where(u >= 0, 0.5 * jnp.exp(-safe), 1 - 0.5 / (1 + deep))
    doubt = jnp.clip((jnp.where(charged, u, -u) - slack - DOUBT[0]) / (DOUBT[1] - DOUBT[0]), 0, 1)
    return share + doubt**2 * (3 - 2 * doubt) * (jnp.where(charged, 1.0, 0.0) - share)


def smooth_power(penalty: Values | float, shares: Values) -> Values:
    """penalty ** shares, with a floor: a penalty of 0 would turn the least share into a score of 0."""
    return jnp.maximum(penalty, 1e-3) ** shares
