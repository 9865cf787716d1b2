"""The expert at a staged crossroads. All the cases drive as one batch, so they share a compiled program."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import odyssey_jax as oj
from odyssey_jax.generate.procedural import procedural_scene
from odyssey_jax.geometry.boxes import Boxes, separation
from odyssey_jax.geometry.frames import scene_to_frame
from odyssey_jax.navsim.pdm.paths import FRONT_M
from odyssey_jax.rules import DT
from odyssey_jax.scene.types import ActorKind, Area, AreaKind, Control, Light
from odyssey_jax.world.bodies import Ego
from planners.expert import Expert, Style
from planners.tracking import arc
from tests.planners.crossroads import ORIGIN, ROWS, WIDTH, crossroads
from tests.reference.staging import actor, lane

pytestmark = pytest.mark.slow

RULES = oj.Rules.official()
START = np.array([-120.0, 0.0])
TIME = DT * np.arange(ROWS)[:, None]


def moving(name, through, velocity, *, at_s=0.0, rows=ROWS, **facts):
    xy = np.array(through) + (TIME[:rows] - at_s) * np.array([velocity])
    return actor(name, xy, heading=np.arctan2(velocity[1], velocity[0]), **facts)


def abreast(x, **facts):
    """A standing car in each of the three lanes."""
    return [moving(str(number), (x, -WIDTH * number), (0, 0), **facts) for number in range(3)]


def staged(name, *, two_way=False, **case):
    scene = crossroads(name, **{key: value for key, value in case.items() if key not in PLANNER})
    back = lane("back", *np.add(ORIGIN, [(0, WIDTH), (-160, WIDTH)]), width=WIDTH + 0.02, roadblock="back")
    block = Area(id="back", kind=AreaKind.ROADBLOCK, polygon=back.polygon)
    road = replace(scene.road, lanes=(*scene.road.lanes, back), areas=(*scene.road.areas, block))
    return replace(scene, road=road) if two_way else scene


class Interrupted(Expert):
    """Another driver may take over for a while, and the expert is still asked on every tick."""

    ticks: float = 0.0
    accel: float = 0.0
    curvature: float = 0.0

    def plan(self, memory, obs):
        memory, plan = super().plan(memory, obs)
        taken_over = (obs.tick >= 30) & (obs.tick < 30 + self.ticks)
        return memory, jnp.where(taken_over, arc(obs, self.accel, self.curvature), plan)


PLANNER = {"style": Style(), "ticks": 0.0, "accel": 0.0, "curvature": 0.0}
# Both cross the lane just as an ego at the speed limit would get there.
CROSSING_CAR = moving("car", (12, 0), (0, 8), at_s=13.3)
WALKER = replace(
    moving("walker", (-40, 0), (0, -1.3), at_s=8.1, kind=ActorKind.PEDESTRIAN), size=np.full((ROWS, 3), 0.6)
)
CASES = {
    "empty": {},
    "unhurried": {"style": Style(limit_share=0.7)},
    "turn": {"turns": True, "start_lane": 2},
    "turn past a car": {
        "turns": True,
        "start_lane": 1,
        "tracks": [moving("beside", (-121, 0), (9.5, 0))],
    },
    "red": {"lights": [(0, Light.RED), (220, Light.GREEN)]},
    "early yellow": {"lights": [(0, Light.GREEN), (75, Light.YELLOW), (125, Light.RED), (220, Light.GREEN)]},
    "late yellow": {"lights": [(0, Light.GREEN), (112, Light.YELLOW), (162, Light.RED)]},
    "queue": {"tracks": abreast(-40, rows=200)},
    "parked": {"tracks": [moving("parked", (-40, 0), (0, 0))]},
    "crossing car": {"tracks": [CROSSING_CAR]},
    "car that vanishes": {"tracks": [moving("car", (12, 0), (0, 8), at_s=13.3, rows=120)]},
    "walker": {"tracks": [WALKER]},
    "jutting": {"two_way": True, "tracks": [moving("van", (-40, -1.7), (0, 0))]},
    "queue at red": {"two_way": True, "tracks": abreast(-4, rows=240), "lights": [(0, Light.RED)]},
    "stopped": {"ticks": 70, "accel": -3.0},
}
STALLED = abreast(-70, control=Control.STATIC)
ONCOMING = moving("oncoming", (-70, WIDTH), (-8, 0), at_s=17.0)
# It is in the ego's lane from 1.5 s before an ego at the speed limit would meet it, and then swerves back.
STRAYING = actor(
    "straying",
    np.column_stack([-30 - 14 * (TIME - 9.2), np.interp(TIME, [4.5, 7.7, 8.7, 10.7], [WIDTH, 0, 0, WIDTH])]),
    heading=np.pi,
)
UNTIDY = {  # these leave their lane, or are not comfortable
    "stalled": {"two_way": True, "tracks": STALLED},
    "stalled, oncoming": {"two_way": True, "tracks": [*STALLED, ONCOMING]},
    "stalled, no way round": {"tracks": STALLED},
    "straying": {"two_way": True, "tracks": [STRAYING, *abreast(-30, rows=120)[1:]]},
    "veered": {"start_lane": 1, "ticks": 9, "curvature": 0.02},
    "too fast": {"ticks": 25, "accel": 2.0},
}


class Drive(NamedTuple):
    ego: Ego  # on the crossroads, at each tick
    clearance_m: np.ndarray
    plans: np.ndarray
    score: oj.Score

    @property
    def front(self):
        return self.ego.xy[:, 0] + FRONT_M


@pytest.fixture(scope="module")
def drives():
    def one(planner, world):
        trace = oj.rollout(planner, world, RULES, traffic="nr")
        return trace.steps, Drive(trace.ego, trace.clearance_m, trace.plans, oj.score(world, trace, RULES))

    cases = CASES | UNTIDY
    experts = [
        Interrupted(**{key: case.get(key, PLANNER[key]) for key in PLANNER}) for case in cases.values()
    ]
    worlds = oj.prepare([staged(name, **case) for name, case in cases.items()])
    batch = jax.device_get(jax.jit(jax.vmap(one))(jax.tree.map(lambda *x: np.float32(x), *experts), worlds))
    found = {}
    for row, (name, case) in enumerate(cases.items()):
        steps, drive = jax.tree.map(lambda column, row=row: column[row], batch)
        ego, *rest = jax.tree.map(lambda column, steps=steps: column[: steps + 1], drive[:3])
        start = START - (0, WIDTH * case.get("start_lane", 0))
        found[name] = Drive(ego.replace(xy=ego.xy + start), *rest, drive.score)
    return found


@pytest.mark.parametrize("name", CASES)
def test_it_arrives_in_comfort_with_no_penalty_and_touches_nobody(drives, name):
    assert (drives[name].score.RouteDS, drives[name].score.Comf) == (100, 1)
    assert drives[name].clearance_m.min() > 0.3


def test_it_keeps_its_lane_and_its_share_of_the_speed_limit(drives):
    assert np.abs(drives["empty"].ego.xy[:, 1]).max() < 0.01
    assert drives["empty"].ego.speed.max() == pytest.approx(10, abs=0.1)
    assert drives["unhurried"].ego.speed[-1] == pytest.approx(7, abs=0.1)


@pytest.mark.parametrize("name", ["turn", "turn past a car"])
def test_it_is_in_the_turning_lane_in_time(drives, name):
    x, y = drives[name].ego.xy.T
    assert np.abs(y[(x > -10) & (x < -2)]).max() < WIDTH / 2
    assert drives[name].score.plc_pass == 1


@pytest.mark.parametrize("name", ["red", "early yellow"])
def test_it_stands_at_the_line_until_green(drives, name):
    assert -3 < drives[name].front[219] < 0
    assert drives[name].ego.speed[219] < 0.05


def test_it_goes_on_when_yellow_comes_too_late_to_stop(drives):
    assert drives["late yellow"].ego.speed[50:].min() > 9.5


def test_it_waits_behind_a_queue_and_passes_a_parked_car(drives):
    assert 4.5 < -40 - 4.5 / 2 - drives["queue"].front[199] < 7
    assert drives["queue"].ego.speed[199] < 0.05
    assert drives["parked"].ego.xy[:, 1].min() < -3
    assert drives["parked"].ego.speed.min() > 3


@pytest.mark.parametrize(
    ("name", "ticks"), [("empty", None), ("turn", None), ("parked", None), ("red", 175), ("queue", 155)]
)
def test_its_plan_is_where_it_goes_when_nothing_unforeseen_happens(drives, name, ticks):
    poses, plans = drives[name].ego.pose, drives[name].plans
    now = np.arange(15, ticks or len(poses) - 40)
    went = jax.vmap(scene_to_frame)(poses[now[:, None] + 5 * np.arange(1, 9)], poses[now])
    apart = np.linalg.norm(went[..., :2] - plans[now, :, :2], axis=-1)
    assert apart.mean(axis=0).max() < 0.75
    assert np.abs(went[..., 2] - plans[now, :, 2]).mean() < 0.04


def test_it_takes_over_from_another_driver(drives):
    stopped, veered, too_fast = (drives[name].ego for name in ("stopped", "veered", "too fast"))
    assert stopped.speed[100] < 0.3 and stopped.speed[130] > 4
    aside = veered.xy[:, 1] + WIDTH
    assert 0.9 < aside.max() < 2 and aside.min() > -0.15 and np.abs(aside[90:]).max() < 0.1
    assert too_fast.speed[55] > 13 and too_fast.speed[100:] == pytest.approx(10, abs=0.3)


def test_it_gives_room_to_a_car_that_juts_into_its_lane(drives):
    assert 0.4 < drives["jutting"].ego.xy[:, 1].max() < 1.5
    assert drives["jutting"].ego.speed.min() > 5


@pytest.mark.parametrize("name", ["stalled", "stalled, oncoming"])
def test_it_passes_a_stalled_car_on_the_opposite_lane(drives, name):
    score, (x, y) = drives[name].score, drives[name].ego.xy.T
    assert score.RouteDS == pytest.approx(100 * score.P_off)  # which charges the metres on that lane
    assert np.ptp(x[y > WIDTH / 2]) < 25
    assert drives[name].clearance_m.min() > 0.3
    assert drives[name].ego.xy[-1, 1] == pytest.approx(0, abs=0.05)


def test_it_lets_oncoming_traffic_by_first(drives):
    alone, waiting = (np.argmax(drives[name].ego.xy[:, 1] > 0.5) for name in ("stalled", "stalled, oncoming"))
    assert alone < 170 < waiting


def test_it_stops_on_the_far_side_of_its_lane_for_an_oncoming_car_that_strays_into_it(drives):
    drive = drives["straying"]
    assert drive.ego.speed[71] < 9  # three seconds before
    assert drive.ego.speed[97] < 0.05 and drive.ego.xy[97, 1] < -0.2
    assert drive.clearance_m.min() > 0.3 and drive.score.RouteDS == 100


def test_it_passes_neither_a_queue_at_a_light_nor_off_the_road(drives):
    assert drives["queue at red"].ego.speed[239] < 0.05
    assert np.abs(drives["queue at red"].ego.xy[:, 1]).max() < 0.1
    assert drives["stalled, no way round"].front.max() < -70 - 4.5 / 2
    assert drives["stalled, no way round"].score.P_off == 1


@pytest.mark.parametrize("track", [CROSSING_CAR, WALKER], ids=["car", "walker"])
def test_those_that_it_yields_to_were_in_its_way(drives, track):
    blind = jax.tree.map(lambda column: column[:180], drives["empty"].ego)
    (x, y), heading, (length, width, _) = track.xy[:180].T, track.heading[0], track.size[0]
    assert separation(blind.box, Boxes(x, y, np.cos(heading), np.sin(heading), length, width)).min() < -0.3


def test_it_does_not_see_the_future(drives):
    stays, vanishes = drives["crossing car"].ego, drives["car that vanishes"].ego
    assert np.array_equal(stays.xy[:120], vanishes.xy[:120])
    assert stays.xy[150, 0] < vanishes.xy[150, 0]
    assert "log" not in Expert.inputs


def test_plans_and_their_gradients_are_finite_at_a_standstill_and_with_nothing_in_sight():
    world = oj.prepare(crossroads(tracks=[WALKER]))
    seen = jax.jit(lambda: oj.observe(world, oj.reset(world, RULES, inputs=Expert.inputs), RULES))()
    seen = seen.replace(tick=seen.tick + 50)

    @jax.jit
    @jax.value_and_grad
    def reach(expert, obs):
        return jnp.sum(expert.plan(expert.init(None), obs)[1][-1])

    nothing = jax.tree.map(jnp.zeros_like, seen)
    for obs in (seen, nothing):
        value, slopes = reach(Expert(), obs)
        assert value > 0
        assert np.isfinite(jax.tree.leaves(slopes)).all()
    assert reach(Expert(), seen.replace(speed=jnp.float32(9.9)))[1].style.limit_share > 0


def test_a_plan_that_is_made_only_once_allows_for_a_lead_that_brakes():
    world = oj.prepare(crossroads(tracks=[moving("lead", (-95, 0), (8, 0))]))
    obs = jax.jit(lambda: oj.observe(world, oj.reset(world, RULES, inputs=Expert.inputs), RULES))()
    choose = jax.jit(Expert()._choose)
    first = choose(Expert().init(None), obs)
    assert 15 < first.poses[-1, 0] < choose(first.memory, obs).poses[-1, 0] - 3


def test_a_changed_constant_of_the_expert_takes_effect(monkeypatch):
    world, rules = oj.prepare(procedural_scene(0, rows=60, live_actors=2)), oj.Rules.official()
    obs = jax.eval_shape(lambda: oj.observe(world, oj.reset(world, rules, inputs=Expert.inputs), rules))

    def program():
        return str(jax.make_jaxpr(lambda obs: Expert().plan(Expert().init(None), obs))(obs))

    before = program()
    monkeypatch.setattr("planners.expert.paths.STEERING_S", 0.5)
    assert program() != before
