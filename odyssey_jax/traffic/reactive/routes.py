"""How a vehicle chooses its next lane."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Int8

from odyssey_jax.geometry.frames import norm
from odyssey_jax.rules import Rules
from odyssey_jax.scene.types import Light
from odyssey_jax.traffic.reactive.fleet import Fleet, Path, Slots
from odyssey_jax.traffic.reactive.slots import blend, count_true, first_where, fold
from odyssey_jax.world.fleet_tables import INTENT_FIT_M, INTENT_MARGIN_M, RUNS_PER_WORD, Baselines, Intents
from odyssey_jax.xla import any_in_batch, decided, marked, stored

Lights = Int8[Array, " signals"]


def as_traffic_sees(lights: Lights, baselines: Baselines) -> Lights:
    """A junction whose listed lights are all unknown counts as green."""
    return stored(jnp.where(are_dark(lights, baselines), jnp.int8(Light.GREEN), lights))


def are_dark(lights: Lights, baselines: Baselines) -> Bool[Array, " signals"]:
    """Whether all the lights of each signal's junction are unknown."""
    junction = baselines.signal_junction
    lit = marked(junction, (junction >= 0) & (lights != Light.UNKNOWN), len(lights))
    return (junction >= 0) & ~lit[junction]


def light_of(baseline: Int[Array, "..."], baselines: Baselines, lights: Lights) -> Int8[Array, "..."]:
    """The `Light` of each baseline."""
    signal = baselines.signal[baseline]
    return jnp.where(signal >= 0, lights[signal], jnp.int8(Light.UNKNOWN))


def desired_speed(fleet: Fleet, rules: Rules) -> Slots:
    """The IDM's v0 [m/s]: the last speed limit on the vehicle's path, or the default before it meets one."""
    return jnp.where(fleet.speed_limit > 0, fleet.speed_limit, rules.idm.default_speed_mps)


def extend(
    fleet: Fleet, baselines: Baselines, intents: Intents, lights: Lights, rules: Rules
) -> tuple[Fleet, Bool[Array, ""]]:
    """Lengthen the paths that are too short, as far as the lights allow. Also: did one run out of legs?"""
    wanted = rules.fleet.min_path_m + rules.idm.headway_s * desired_speed(fleet, rules)
    # The release puts a vehicle that has run past its path's end back by one segment, when it goes on.
    resumed = jnp.where(
        fleet.remaining <= 0, fleet.path.end - baselines.last_step[fleet.path.baseline[-1]], fleet.arc
    )
    arc, needed = lax.stop_gradient((fleet.arc, wanted))

    def append(carry: tuple[Path, Array, Array]) -> tuple[Path, Array, Array]:
        path, short, grown = carry
        baseline = _choose(path.baseline[-1], jnp.maximum(fleet.run, 0), baselines, intents, lights)
        grows = short & (baseline >= 0)
        path = blend(grows, _appended(path, baseline, baselines), path)
        fits = path.start[0] <= arc
        return path, grows & fits & (path.end - lax.stop_gradient(resumed) < needed), grown | grows

    short = fleet.active & (fleet.remaining < needed)
    path, _, grown = lax.while_loop(
        lambda carry: any_in_batch(jnp.any(carry[1])),
        append,
        lax.stop_gradient((fleet.path, short, jnp.zeros_like(short))),
    )
    path, grown = decided((path, grown))
    limit = baselines.speed_limit[path.baseline[-1]]
    return fleet.replace(
        path=path,
        arc=jnp.where(grown, resumed, fleet.arc),
        speed_limit=jnp.where(limit > 0, limit, fleet.speed_limit),
    ), jnp.any(fleet.active & (path.start[0] > arc))


def _choose(
    last: Int[Array, " slots"],
    run: Int[Array, " slots"],
    baselines: Baselines,
    intents: Intents,
    lights: Lights,
) -> Int[Array, " slots"]:
    """The open successor that the log took, else the straightest that is not red, else -1."""
    options = stored(baselines.successors[last].T)
    light, signalled = stored((light_of(options, baselines, lights), baselines.signalled[options]))
    allowed = (options >= 0) & ~(signalled & (light == Light.UNKNOWN))
    distance = stored(jnp.where(allowed, _logged_distances(intents, baselines.lane[last], run), jnp.inf))
    best = stored(fold(lax.min, distance))[None]
    rivals = distance < best + INTENT_MARGIN_M
    clear = (best <= INTENT_FIT_M) & (count_true(rivals)[None] == 1)
    return first_where(jnp.where(clear, rivals, allowed & (light != Light.RED)), options)


def _logged_distances(
    intents: Intents, lane: Int[Array, " slots"], run: Int[Array, " slots"]
) -> Float[Array, "branches slots"]:
    bits, first = intents.index[lane, lax.div(run, RUNS_PER_WORD)].T
    bit = 1 << lax.rem(run, RUNS_PER_WORD)
    row = first + lax.population_count(bits & bit - 1)
    return jnp.where((bits & bit != 0)[None], intents.distance[row].T, jnp.inf)


def _appended(path: Path, baseline: Int[Array, " slots"], baselines: Baselines) -> Path:
    last_knot, first_knot = baselines.last_knot[path.baseline[-1]], baselines.first_knot[baseline]
    link = (baselines.knots[first_knot] - baselines.knots[last_knot]).T
    start, knot = path.end + norm(link[0], link[1]), last_knot - path.knot_shift[-1]
    legs = (
        (path.baseline, baseline),
        (path.start, start),
        (path.first_knot, knot),
        (path.knot_shift, first_knot - knot),
    )
    shifted = (jnp.concatenate([old[1:], new[None]]) for old, new in legs)
    return Path(*[*shifted, start + baselines.length[baseline]])
