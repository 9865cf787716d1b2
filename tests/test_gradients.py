"""The smooth score against the exact one, and its gradients against finite differences.

All the episodes are at one staged crossroads, and go through one compiled program. A side street cuts the
drive into two sections. The lights and all who cross run on the clock of the second, which the ego starts.
"""

import dataclasses

import jax
import numpy as np
import pytest
from pytest import approx

import odyssey_jax as oj
from odyssey_jax.analysis.slopes import OUTPUTS, EpisodeGradient, program_for
from odyssey_jax.episode.prepare import tables_of
from odyssey_jax.rules import DT
from odyssey_jax.scene.types import ActorKind, Area, AreaKind, Light, RoadMap
from odyssey_jax.scoring.score import FACTORS
from odyssey_jax.traffic.replay import Replay
from planners.tracking import arc, steering
from tests.planners.crossroads import ORIGIN, ROWS, WIDTH, crossroads
from tests.reference.staging import actor, lane

pytestmark = pytest.mark.slow

RULES = oj.Rules.official()
SIDE_STREET = lane(
    "side", *(ORIGIN + np.array([[-105, -12], [-105, 5]])), is_connector=True, roadblock="side"
)


class Weaver(oj.Planner):
    """Keeps one offset from the SD route, which is the middle lane, and from some time on another."""

    speed_mps: float = 8.0
    before_m: float = 0.0
    after_m: float = 0.0
    change_s: float = 10.0

    def plan(self, memory, obs):
        changed = jax.nn.sigmoid(3 * (obs.tick * DT - self.change_s))
        offset = obs.route[0, 1] + self.before_m + changed * (self.after_m - self.before_m)
        curvature = steering(offset, obs.route[4, 4], 0.0, obs.speed, settle_s=1.0)
        return memory, arc(obs, self.speed_mps - obs.speed, curvature, max_jerk=100.0)


def crossing(name, x, at_s, **facts):
    time = DT * np.arange(ROWS)[:, None]
    return actor(name, [x, -WIDTH] + (time - at_s) * np.array([[0, 5.0]]), heading=np.pi / 2, **facts)


def staged(name, **facts):
    scene = crossroads(name, start_lane=1, **facts)
    side = Area(id="side", kind=AreaKind.ROADBLOCK_CONNECTOR, polygon=SIDE_STREET.polygon)
    road = RoadMap(lanes=(*scene.road.lanes, SIDE_STREET), areas=(*scene.road.areas, side))
    return dataclasses.replace(scene, road=road)


PARKED = actor("$parked$", np.tile([-40, -WIDTH + 2.4], (ROWS, 1)))
RED = staged("red", lights=[(0, Light.GREEN), (175, Light.RED)])
TURN = staged("turn", turns=True)
# For each case: the scene, the planner, the factor that decides, and the parameter that moves it.
CASES = {
    "slow": (staged("open"), Weaver(speed_mps=2.0), "RC", "speed_mps"),
    "near miss": (staged("near", tracks=[PARKED]), Weaver(change_s=0.0), "P_col", "after_m"),
    "graze": (staged("graze", tracks=[PARKED]), Weaver(change_s=0.0, after_m=0.6), "P_col", "after_m"),
    "walker": (
        staged("walker", tracks=[crossing("walker", -40, 10.2, kind=ActorKind.PEDESTRIAN)]),
        Weaver(),
        "P_col",
        None,
    ),
    "near the edge": (staged("open"), Weaver(after_m=-4.2), "P_off", "after_m"),
    "over the edge": (staged("open"), Weaver(after_m=-4.9), "P_off", "after_m"),
    "far from the route": (staged("open"), Weaver(after_m=-9.5), "P_SD", "after_m"),
    "just before red": (RED, Weaver(speed_mps=8.3), "P_TL", "speed_mps"),
    "caught by red": (RED, Weaver(speed_mps=7.9), "P_TL", "speed_mps"),
    "late": (TURN, Weaver(speed_mps=6.0, after_m=WIDTH, change_s=16.2), "P_PLC", "change_s"),
    "wrong lane": (TURN, Weaver(speed_mps=6.0, after_m=1.5), "P_PLC", "after_m"),
}
CHARGED = {"slow", "graze", "walker", "over the edge", "caught by red", "late", "wrong lane"}


def probe(scene, planner, rules=RULES, **options):
    tables = tables_of(scene, rules)
    return EpisodeGradient(
        planner,
        tables,
        rules,
        Replay(),
        jax.random.key(0),
        program_for(planner, tables, rules, [Replay()]),
        **options,
    )


def at_speeds(scene, speeds):
    tables = tables_of(scene, RULES)
    given = tables, RULES, Replay(), jax.random.key(0), program_for(Weaver(), tables, RULES, [Replay()])
    return (EpisodeGradient(Weaver(speed_mps=float(speed)), *given) for speed in speeds)


@pytest.mark.parametrize("scene", [RED, TURN], ids=["straight", "turn"])
def test_the_lights_are_in_the_second_of_two_sections(scene):
    tables = tables_of(scene, RULES)
    assert list(tables.sections.opening_row) == [0, approx(70, abs=2)]
    assert set(tables.signals.section) == {1}


@pytest.mark.parametrize("case", CASES)
def test_the_surrogate_tends_to_the_exact_score(case):
    scene, planner, factor, _ = CASES[case]
    warm, cool, cold = (probe(scene, planner, temperature=t).slopes().score for t in (1.0, 0.1, 1e-4))
    exact = getattr(cold.exact, factor)
    assert (exact < 1) == (case in CHARGED)
    assert abs(getattr(warm, factor) - exact) > abs(getattr(cool, factor) - exact)
    assert [getattr(cold, name) for name in FACTORS] == approx(
        [float(getattr(cold.exact, name)) for name in FACTORS], abs=2e-3
    )
    assert cold.surrogate == approx(cold.exact.RouteDS, abs=0.2)


@pytest.mark.parametrize("case", [case for case in CASES if CASES[case][3]])
def test_gradients_match_finite_differences(case):
    scene, planner, factor, name = CASES[case]
    step = 0.01
    low, high = (
        getattr(probe(scene, planner.replace(**{name: getattr(planner, name) + side})).slopes().score, factor)
        for side in (-step, step)
    )
    gradient = probe(scene, planner).slopes(factor).gradient
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))
    assert abs(high - low) > 1e-5
    assert getattr(gradient.planner, name) == approx((high - low) / (2 * step), rel=0.05)


@pytest.fixture(scope="module")
def close_call():
    """A car crosses just ahead of the ego."""
    scene = staged("close call", tracks=[crossing("$car$", -40, 8.8), crossing("far", 100, 3.0)])
    return scene, oj.sensitivities(Weaver(), scene)


def gradients(found, output, parameter):
    table = found.table
    return table[(table["output"] == output) & (table["parameter"] == parameter)]


def test_the_table_gives_what_a_changed_scene_or_rule_does(close_call):
    scene, found = close_call
    assert set(found.table["output"]) == set(OUTPUTS) and found.episodes["RouteDS"].item() == 100

    def surrogate(later_s=0.0, rules=RULES):
        tracks = (
            dataclasses.replace(scene.tracks[0], xy=scene.tracks[0].xy - [0, 5 * later_s]),
            scene.tracks[1],
        )
        return probe(dataclasses.replace(scene, tracks=tracks), Weaver(), rules).slopes().score.surrogate

    timing = gradients(found, "surrogate", "actor.time_shift_s").set_index("actor")["gradient"]
    assert timing["$car$"] == approx((surrogate(-0.002) - surrogate(0.002)) / 0.004, rel=0.05)
    low, high = (RULES.replace(penalty=RULES.penalty.replace(vehicle_collision=p)) for p in (0.59, 0.61))
    assert gradients(found, "surrogate", "penalty.vehicle_collision")["gradient"].item() == approx(
        (surrogate(rules=high) - surrogate(rules=low)) / 0.02, rel=0.05
    )


def test_a_gradient_counts_that_a_faster_ego_opens_a_section_sooner(close_call):
    """The section opens after 55 m, which takes two ticks less at the highest speed than at the lowest."""
    speeds, step = np.linspace(8.0, 8.3, 16, retstep=True)
    found = [one.slopes(margins=[1]) for one in at_speeds(close_call[0], speeds)]
    differences = np.diff([one.score.actor_margin_m[0] for one in found]) / step
    slopes = np.array([one.gradient.planner.speed_mps for one in found])
    assert differences == approx(slopes[1:], rel=0.1) and (slopes < 0).all()


def driving(x, speed_mps, *, away_s=np.inf, y=-WIDTH, drift_s=np.inf):
    """A car that drives east. It speeds up from `away_s`, and drifts to its right from `drift_s`."""
    time = DT * np.arange(ROWS)
    ahead = x + speed_mps * time + 1.5 * np.maximum(time - away_s, 0) ** 2
    return actor("car", np.column_stack([ahead, y - np.clip(0.5 * (time - drift_s), 0, WIDTH)]))


# For each: an actor that the ego just touches at about 9 m/s, and whether more speed raises the score there.
CONTACTS = {
    "the tail of a crossing car": (crossing("car", -40, 8.6), -1),
    "the nose of a crossing car": (crossing("car", -40, 10.17), 1),
    "a rear-end": (driving(-101, 7.0, away_s=8.0), -1),
    "a side-swipe": (driving(-98.2, 6.0, y=0.0, drift_s=4.9), 1),
}


@pytest.mark.parametrize("case", CONTACTS)
def test_around_a_contact_the_gradient_is_steady_and_has_the_sign_of_the_exact_score(case):
    track, sign = CONTACTS[case]
    speeds, step = np.linspace(8.7, 9.3, 31, retstep=True)
    found = [one.slopes("P_col") for one in at_speeds(staged("contact", tracks=[track]), speeds)]
    exact, smooth = np.array([(one.score.exact.P_col, one.score.P_col) for one in found]).T
    slopes = np.array([one.gradient.planner.speed_mps for one in found])
    assert exact[-1] - exact[0] == approx(0.4 * sign)
    near = np.abs(speeds - speeds[np.flatnonzero(np.diff(exact))].mean()) < 0.2
    assert (sign * slopes[near] > 0).all()
    assert np.abs(np.diff(np.log(np.abs(slopes[near])))).max() < np.log(3)
    assert np.diff(smooth[near]) / step == approx((slopes[near][1:] + slopes[near][:-1]) / 2, rel=0.25)


def test_a_collision_with_a_hazard_has_gradients_that_lead_out_of_it():
    """A pedestrian has almost crossed. A slower ego misses it, and so does an earlier or a faster walk."""
    walk = {"speed_mps": 2.0, "trigger_m": 30.0}

    def crossed(**changes):
        place = {"at_m": 100, "left_m": -6, "towards": "left"}
        return oj.add_actor(staged("open"), "pedestrian", id="walker", **place, **walk | changes)

    def score(ego_mps=8.0, **changes):
        return probe(crossed(**changes), Weaver(speed_mps=ego_mps)).slopes().score

    found = oj.sensitivities(Weaver(), crossed())
    assert np.isfinite(found.table["gradient"]).all()
    assert score().exact.collision_count == 1 and -1 < score().actor_margin_m[0] < 0
    varied = {"planner.speed_mps": lambda share: score(8.0 * share)}
    varied |= {f"actor.{name}": lambda share, name=name: score(**{name: walk[name] * share}) for name in walk}
    for name, at in varied.items():
        value, slope = gradients(found, "P_col", name)[["value", "gradient"]].to_numpy()[0]
        assert slope == approx((at(1.001).P_col - at(0.999).P_col) / (0.002 * value), rel=0.05)
        away = at(1 + 0.2 * np.sign(slope))
        assert away.exact.collision_count == 0 and away.actor_margin_m[0] > 0


def test_the_surrogate_does_not_flicker_where_the_bumper_passes_a_pedestrian_between_two_ticks():
    time = DT * np.arange(ROWS)[:, None]
    path = [-40, -WIDTH] + (time - 9.4) * np.array([[0, 1.0]])
    walker = actor("walker", path, heading=np.pi / 2, kind=ActorKind.PEDESTRIAN)
    walker = dataclasses.replace(walker, size=np.full_like(walker.size, 0.4))
    found = [
        one.slopes().score for one in at_speeds(staged("passed", tracks=[walker]), np.linspace(7.9, 8.1, 11))
    ]
    assert {float(one.exact.P_col) for one in found} == {0.5, 1.0}
    assert np.ptp([one.P_col for one in found]) < 0.03


@pytest.mark.parametrize("hazard", ["cut-in", "braking-leader", "stalled-vehicle", "jaywalker"])
def test_a_ready_hazard_that_is_hit_has_a_negative_margin_and_finite_gradients(hazard):
    scene = oj.add_hazard(staged("open"), hazard, at_m=60)
    found = probe(scene, Weaver()).slopes("P_col")
    assert found.score.exact.collision_count == 1
    assert found.score.actor_margin_m[[track.id for track in scene.tracks].index(hazard)] < 0
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(found.gradient))
    assert found.gradient.scripts.any()


def test_plans_matter_from_the_warm_up_to_the_near_miss(close_call):
    _, found = close_call
    plans = gradients(found, "P_col", "plan.speed_mps").set_index("tick")["gradient"]
    assert not plans[:15].any() and plans[15:80].lt(0).all() and np.abs(plans[110:]).max() < 1e-6
    # Weaver's plans are 1.1 * 1.5 m/s faster for each m/s that it wants, and all of them count.
    wanted = gradients(found, "P_col", "planner.speed_mps")["gradient"].item()
    assert 1.1 * 1.5 * plans.sum() == approx(wanted, rel=0.02)
    ahead = gradients(found, "P_col", "start.ahead_m")["gradient"].item()
    assert 0 < abs(ahead) < 0.02 * abs(wanted)  # a head start opens the car's section as much sooner


def test_sensitivities_are_plotted_as_a_surrogate(close_call):
    figure = close_call[1].plot("P_col")
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert "surrogate" in figure.get_suptitle()
    assert "$car$" in [label.get_text() for axes in figure.axes for label in axes.get_yticklabels()]
    with pytest.raises(oj.InputError, match="no episode"):
        close_call[1].plot(scene="another")


def test_a_falsification_holds_in_a_scene_that_is_changed_so():
    tracks = [crossing("far", 100, 3.0), crossing("car", -40, 8.3)]
    scene = staged("safe", tracks=tracks)
    (row,) = oj.falsify(Weaver(), scene).itertuples()
    assert (row.falsified, row.actor, row.RouteDS) == (True, "car", 100) and -1 <= row.time_shift_s < 0
    later = staged("unsafe", tracks=[tracks[0], crossing("car", -40, 8.3 - row.time_shift_s)])
    assert probe(later, Weaver()).slopes().score.exact.RouteDS == approx(row.shifted_RouteDS) == 60
    assert not oj.falsify(Weaver(), scene, max_shift_s=0.1)["falsified"].item()


def test_truncation_forgets_early_plans_and_keeps_the_value(close_call):
    scene, whole = close_call
    cut = oj.sensitivities(Weaver(), scene, truncation=64)
    assert cut.episodes["surrogate"].item() == approx(whole.episodes["surrogate"].item(), rel=1e-4)
    before, after = (gradients(one, "P_col", "plan.speed_mps")["gradient"].to_numpy() for one in (whole, cut))
    assert np.abs(after[:64]).max() < 1e-6 < np.abs(before[:64]).max()
    assert after[64:] == approx(before[64:], abs=1e-5)


@pytest.mark.parametrize(
    ("function", "planner", "options", "message"),
    [
        (oj.sensitivities, Weaver, {"temperature": 0}, "temperature"),
        (oj.sensitivities, Weaver, {"truncation": 0.5}, "truncation"),
        (oj.sensitivities, Weaver, {"traffic": []}, "at least one"),
        (oj.sensitivities, oj.HostPlanner(), {}, "needs a JAX planner"),
        (oj.falsify, Weaver, {"max_shift_s": float("nan")}, "max_shift_s"),
    ],
)
def test_what_cannot_be_differentiated_is_refused(function, planner, options, message):
    with pytest.raises(oj.InputError, match=message):
        function(planner, RED, **options)
