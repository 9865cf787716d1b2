"""The reference's reactive traffic, on the benchmark's worked cases and on staged scenes."""

import numpy as np
import pytest
import shapely
from pytest import approx

from odyssey_jax.scene.types import ActorKind, Light, Signal
from tests.reference import run_episode
from tests.reference.actors import speeds
from tests.reference.admission import braking_gap, ego_clearance
from tests.reference.geometry import box
from tests.reference.idm import Vehicle
from tests.reference.rails import Edge
from tests.reference.staging import actor, along, lane, scene, straight_plan

STANDING = np.zeros((101, 2))
MAIN, SIDE = lane("main", (-150, 0), (150, 0)), lane("side", (-150, 6), (150, 6))


def stand(staged, **options):
    return run_episode(staged, lambda obs: straight_plan(0), traffic="r", **options)


def car(id_, x, y=6, *, rows=101, **facts):
    """Logged at 5 m/s along +x."""
    return actor(id_, along((x, y), (x + 100, y), step=0.5)[:rows], **facts)


def life(run, track_id):
    """The ticks on which a track is shown, and its boxes."""
    shown = [boxes[boxes["id"] == track_id] for boxes in run.actors]
    return np.flatnonzero([len(boxes) for boxes in shown]), np.concatenate(shown)


@pytest.mark.parametrize(
    ("speed", "bumper_gap", "leader_speed", "next_speed"),
    [(5, 27.5, 5, 5.075688), (10, 25, 0, 9.5095), (5, None, 0, 5.0657204)],
)
def test_one_idm_step(speed, bumper_gap, leader_speed, next_speed):
    edge = Edge(lane("a", (-10, 0), (36, 0)))  # its path ends at x = 35
    vehicle = Vehicle(0, 4.5, 2.0, edge.path, (edge,), np.zeros((1, 2)), 10.0, speed, 10.0)
    leader = None if bumper_gap is None else box((bumper_gap + 4.5, 0), 0.0, 4.5, 2.0)
    moved = vehicle.moved(0.1, {}, np.array([leader]), np.array([[leader_speed, 0]]))
    assert (moved.speed, moved.centre[0]) == approx((next_speed, 0.1 * speed), abs=1e-5)


def test_admission_gaps():
    assert (ego_clearance(10), braking_gap(10, 5)) == approx((60.581040, 9.145260), abs=1e-5)


def test_a_vehicle_is_due_at_its_first_pose_when_its_section_opens():
    connectors = [lane(str(x), (x, 0), (x + 10, 0), is_connector=True) for x in (50, 120)]
    tracks = [car("late", 100, first_row=100)]
    staged = scene(along((0, 0), (200, 0)), lanes=[SIDE, *connectors], tracks=tracks)
    run = run_episode(staged, lambda obs: straight_plan(10), traffic="r")
    ticks, boxes = life(run, "late")
    assert (run.section_open_ticks[0], ticks[0]) == (0, run.section_open_ticks[1])
    assert boxes["xy"][0] == approx((100.5, 6))  # it moves on the tick of its admission


def test_the_hand_off_merges_from_the_logged_pose():
    _, boxes = life(stand(scene(STANDING, lanes=[SIDE], tracks=[car("a", -40, 7)])), "a")
    assert boxes["xy"][14:16] == approx(np.array([(-33, 7), (-32.5, 7)]))
    assert np.all(np.diff(boxes["xy"][:, 1]) < 1e-9) and boxes["xy"][40, 1] == approx(6)


def test_vehicles_that_cannot_be_reactive_never_appear():
    tracks = [car("off the map", 0, 20), car("askew", 20, heading=1.0), car("brief", 40, rows=7)]
    run = stand(scene(STANDING, lanes=[SIDE], tracks=tracks))
    assert run.dropped == {track.id for track in tracks} and not any(map(len, run.actors))


def test_a_hand_off_vehicle_out_of_range_returns_as_a_late_one():
    ticks, _ = life(stand(scene(STANDING, lanes=[SIDE], tracks=[car("far", -120)])), "far")
    assert list(ticks[14:16]) == [14, 41]


def test_a_vehicle_stops_behind_the_ego_and_leaves_once_stalled_past_its_log():
    run = stand(scene(np.zeros((151, 2)), lanes=[MAIN], tracks=[car("a", -30, 0, rows=30)]))
    ticks, boxes = life(run, "a")
    assert 0 < -boxes["xy"][-1, 0] - (5.176 + 4.5) / 2 < 3 and speeds(boxes)[-1] < 0.5
    assert ticks[-1] < run.steps and np.ptp(boxes["xy"][-81:, 0]) < 0.5


def test_a_vehicle_stops_for_a_cone():
    tracks = [car("a", -30), actor("cone", [(0, 6)] * 101, kind=ActorKind.CONE)]
    _, boxes = life(stand(scene(STANDING, lanes=[SIDE], tracks=tracks)), "a")
    assert -8 < boxes["xy"][:, 0].max() < -4.5


def fork(tracks, *, light=None):
    stop = (shapely.box(-0.5, 4.3, 0, 7.7),)
    lanes = [
        lane("in", (-90, 6), (0, 6), successors=("left", "on")),
        lane("left", (0, 6), (2, 6), (8, 10), (8, 60), is_connector=True, signalled=light is not None),
        lane("on", (0, 6), (40, 6), is_connector=True, signalled=light is not None, stop_polygons=stop),
    ]
    signals = [] if light is None else [Signal(connector="on", xy=np.zeros(2), state=light)]
    return scene(np.zeros((301, 2)), lanes=lanes, tracks=tracks, signals=signals)


def test_logged_intent_overrides_the_straightest_way_and_a_dead_end_removes():
    turning = actor("a", along((-50, 6), (2, 6), (8, 10), (8, 50), step=0.5))
    assert life(stand(fork([turning])), "a")[1]["xy"][-1, 1] > 40
    without_intent = actor("a", turning.xy[:100])
    x, y = life(stand(fork([without_intent])), "a")[1]["xy"][-1]
    assert y == approx(6) and 35 < x < 39


def test_a_vehicle_waits_at_red_and_goes_at_green():
    light = np.where(np.arange(301) < 180, Light.RED, Light.GREEN)
    _, boxes = life(stand(fork([car("a", -40, rows=201)], light=light)), "a")
    assert -6 < boxes["xy"][179, 0] < -2.75 and speeds(boxes)[179] < 0.2 and boxes["xy"][-1, 0] > 30


def test_an_unseen_vehicle_blocks_only_if_asked_to():
    # The gate drops the first car at reset, tight ahead of the ego. It would creep along at 1 m/s.
    slow = lane("slow", (-10, 2), (150, 2), speed_limit_mps=1.0)
    tracks = [car("gated", 6, 2), car("behind", -2, 3.6)]
    staged = scene(STANDING - (0, 0.5), lanes=[slow], tracks=tracks)
    runs = [stand(staged, unseen_block=block) for block in (False, True)]
    assert all(run.dropped == {"gated"} for run in runs)
    free, blocked = (life(run, "behind")[1]["xy"][100, 0] for run in runs)
    assert blocked < free - 0.1


def test_a_speed_limit_is_inherited_only_if_asked_to():
    slow = lane("slow", (-150, -6), (150, -6), speed_limit_mps=3.0)
    staged = scene(STANDING, lanes=[slow, SIDE], tracks=[car("first", -40, -6), car("second", -40)])
    own, inherited = (life(stand(staged, inherit_speed_limit=on), "second")[1] for on in (False, True))
    assert speeds(own)[100] > 9 and speeds(inherited)[100] == approx(3, abs=0.01)


def test_a_follower_sees_the_new_state_of_its_leader_only_in_sequence():
    staged = scene(STANDING, lanes=[SIDE], tracks=[car("leader", -20), car("follower", -40)])
    in_turn, at_once = (stand(staged, sequential=on).actors[16] for on in (True, False))
    faster = dict(zip(in_turn["id"], speeds(in_turn) - speeds(at_once), strict=True))
    assert faster["leader"] == 0 and faster["follower"] > 0
