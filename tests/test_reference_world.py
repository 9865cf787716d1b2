"""The reference's closed loop against the benchmark's worked cases."""

from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from odyssey_jax.scene.types import ActorKind, Command, Control, Light, Signal
from tests.reference import run_episode, score
from tests.reference.actors import actor_log, gate_drops
from tests.reference.ego import REAR_TO_CENTRE, Ego, bicycle_step, fit_profiles, resample, track
from tests.reference.observation import RouteView, command_labels
from tests.reference.sections import sections_of
from tests.reference.span import Referee
from tests.reference.staging import actor, along, lane, scene, straight_plan

ORIGIN = np.zeros(2)
TIMES = 0.5 * np.arange(1, 9)


def close(*values):
    return approx(values, abs=1e-5)


def commands(plan, v):
    ego = Ego(ORIGIN, v=v)
    return track(ego, resample(plan, 0.5, ego))


def test_bicycle():
    ego = bicycle_step(Ego(ORIGIN, v=10, steer=0.1), 3, 0.3)
    state = (*ego.xy, ego.heading, ego.v, ego.a, ego.steer, ego.yaw_rate)
    assert state == close(1, 0, 0.032481, 10.1, 1, 0.12, 0.394254)


def test_a_negative_speed_is_mirrored():
    first = bicycle_step(Ego(ORIGIN, v=0.01, a=-1.5), -1.5, 0)
    second = bicycle_step(first, 0, 0)
    assert (first.xy[0], first.v, second.xy[0], second.a, second.v) == close(0.001, -0.14, -0.013, -1, 0.04)


def test_resampling():
    assert tuple(resample([[5, 0, 0], [10, 1, 0.2]], 0.5, Ego(ORIGIN))[7]) == close(7, 0.4, 0.08)


def test_tracker():
    assert commands(straight_plan(10), 8) == close(1.818182, 0)
    assert commands((5 * TIMES + TIMES**2 / 2)[:, None] * [1, 0, 0], 5) == close(0.992298, 0)
    angle = TIMES / 5
    circle = np.column_stack([50 * np.sin(angle), 50 * (1 - np.cos(angle)), angle])
    speed, curvature = fit_profiles(resample(circle, 0.5, Ego(ORIGIN)))
    assert (speed[10], curvature[0], *commands(circle, 10)) == close(9.989190, 0.020025, -0.009827, 0.171951)
    assert track(Ego(np.array([0, 0.5]), v=10), np.arange(9)[:, None] * [1.0, 0, 0]) == close(0, -0.052056)


def test_stopping():
    assert commands(straight_plan(0), 0.15) == close(-0.075, 0)
    egos = [Ego(ORIGIN, v=10)]
    for _ in range(400):
        egos.append(bicycle_step(egos[-1], *track(egos[-1], resample(straight_plan(0), 0.5, egos[-1]))))
    assert (egos[10].xy[0], egos[10].v, egos[-1].xy[0]) == close(7.517261, 4.211509, 11.126812)


@pytest.fixture(scope="module")
def sectioned():
    spans = [(10, 20), (50, 60), (120, 140), (180, 190), (330, 340), (380, 390)]
    return scene(
        along((0, 0), (400, 0)),
        lanes=[lane(str(a), (a, 0), (b, 0), is_connector=True) for a, b in spans],
        tracks=[
            actor("oncoming", along((300, 5), (100, 5))),
            actor("late", along((100, 9), (150, 9)), first_row=130),
        ],
        signals=[Signal(connector="120", xy=np.array([120, 0]), state=1 + 2 * (np.arange(401) == 124))],
    )


def test_sections(sectioned):
    assert list(sections_of(sectioned).boundaries) == [0, 90, 160, 260]
    assert list(sections_of(sectioned).opening_lines) == [0, 75, 145, 245]
    assert list(actor_log(sectioned).section) == [1, 1]


def test_section_clocks(sectioned):
    run = run_episode(sectioned, lambda obs: straight_plan(4))
    opening = np.argmax(run.ego[:, 0] + REAR_TO_CENTRE >= 75) + 1
    assert list(run.section_open_ticks[:2]) == [1, opening]

    def x(track_id, ticks_open):
        shown = run.actors[opening + ticks_open]
        return shown["xy"][shown["id"] == track_id, 0].tolist()

    assert [len(run.actors[tick]) for tick in (0, 1, opening - 1, opening)] == [1, 0, 0, 1]
    lights = [run.lights[opening + ticks]["120"] for ticks in (-1, 48, 49)]
    assert lights == [Light.UNKNOWN, Light.GREEN, Light.RED]
    assert x("oncoming", 49) == [300 - 125]
    assert [x("late", ticks) for ticks in (54, 55, 56)] == [[], [100], [102]]


def test_ego_gate():
    ego = Ego(np.array([-REAR_TO_CENTRE, 0]))
    places = [(9.5, 0), (-4, 0), (10, 0), (9.5, 2.7), (-6, 0)]
    drops = [gate_drops(ego, {"xy": np.array(xy), "heading": 0, "length": 4.5, "width": 2}) for xy in places]
    assert drops == [True, True, False, False, False]


def test_only_parked_vehicles_outlast_the_log_and_a_gated_actor_never_comes():
    tracks = [
        actor("parked", [(20, 5)] * 51, control=Control.STATIC),
        actor("walker", along((0, 9), (50, 9)), kind=ActorKind.PEDESTRIAN),
        actor("cone", [(30, 5)] * 51, kind=ActorKind.CONE),
        actor("gated", along((8, 0), (48, 0)), first_row=5),
    ]
    run = run_episode(scene(along((0, 0), (50, 0)), tracks=tracks), lambda obs: straight_plan(0))
    assert (run.steps, run.term_reason, run.dropped) == (100, "time_limit", {"gated"})
    assert [list(run.actors[tick]["id"]) for tick in (51, 52)] == [["parked", "walker"], ["parked"]]


def test_time_limit_and_arrival():
    assert Referee(scene(along((0, 0), (999, 0)))).last_tick == 1995
    referee = Referee(scene(along((REAR_TO_CENTRE - 15, 0), (REAR_TO_CENTRE + 500, 0))))
    ends = [referee.verdict(20, np.array([x, 0.0])) for x in [*range(0, 500, 13), 496]]
    assert ends[-2:] == [None, "destination_arrival"]  # at 494 m and at 496 m


def test_the_route_runs_out_only_for_a_planner_that_reads_it():
    staged = scene(along((0, 0), (100, 0)))
    staged = replace(staged, route=replace(staged.route, xy=staged.route.xy[:51]))
    assert run_episode(staged, lambda obs: straight_plan(10)).term_reason == "route_exhausted"
    blind = run_episode(staged, lambda obs: straight_plan(10), reads_route=False)
    assert blind.term_reason == "route_deviation"


def test_route_observation():
    route, mask = RouteView(along((0, 0), (399, 0))).observe(Ego(np.array([50, 2])))
    assert route[mask].tolist() == [[i, -2, 1, 0, 0] for i in range(119)]
    assert RouteView(along((0, 0), (399, 0))).observe(Ego(np.array([390.5, 2])))[1].sum() == 8


def test_unknown_commands_are_filled_from_the_drive():
    labels = command_labels(scene(along((0, 0), (50, 0), (50, 50))))
    assert list(labels[[0, 40, 99]]) == [Command.STRAIGHT, Command.LEFT, Command.STRAIGHT]


def test_a_clean_drive_scores_100():
    staged = scene(along((0, 0), (200, 0)), lanes=[lane("a", (-10, 0), (300, 0))])
    row = score(staged, run_episode(staged, lambda obs: straight_plan(10)))
    assert (row["term_reason"], row["RouteDS"], row["Comf"]) == ("destination_arrival", 100, 1)
