"""The reference's metrics against the benchmark's worked cases."""

import numpy as np
import pytest
import shapely
from pytest import approx

from odyssey_jax.scene.types import ActorKind, Area, AreaKind, Light, SDEdge, Signal
from tests.reference import score
from tests.reference.geometry import COARSE
from tests.reference.lane_choice import lane_columns
from tests.reference.red_lights import zones_of
from tests.reference.ride import comfort
from tests.reference.staging import along, boxes, episode, lane, rear_of, scene

CAR, WALKER = ActorKind.VEHICLE, ActorKind.PEDESTRIAN
LOG = along((0, 0), (100, 0))
OPEN_ROAD = scene(LOG, lanes=[lane("wide", (-50, 0), (200, 0), width=40)])

DETOUR = [(40, 0), (40, 20), (70, 20), (70, 0)]
GRAPH = tuple(
    SDEdge(xy=np.array(xy, dtype=float), start=xy[0][0], end=xy[-1][0])
    for xy in ([(0, 0), (40, 0)], [(40, 0), (70, 0)], [(70, 0), (100, 0)], DETOUR)
)
FORK = scene(np.vstack([[(0, 0)] * 15, LOG]) + np.array([1.461, 0]), graph=GRAPH, edges=(0, 1, 2))


@pytest.mark.parametrize(
    ("path", "reason", "rc", "p_sd"),
    [
        ([(0, 0), (70, 0)], "time_limit", 0.7, 1),
        ([(0, 3), (73, 3)], "time_limit", 0.73, 1),
        ([(0, 0), *DETOUR, (100, 0)], "time_limit", 0.4, 0),
        ([(0, 0), (40, 0), (40, 8)], "time_limit", 0.4, 1),
        ([(0, 0), (40, 0), (40, 10)], "time_limit", 0.4, 0),
        ([(0, 0), (20, 0), (20, -32)], "route_deviation", 0.2, 0),
        ([(0, 0), (4.9, 0)], "time_limit", 0, 0),
        ([(0, 0), (99.2, 0)], "destination_arrival", 1, 1),
    ],
)
def test_route_completion(path, reason, rc, p_sd):
    poses = np.repeat(along(*path, step=2.0), COARSE, axis=0)[: 1 - COARSE]
    row = score(FORK, episode(poses, reason=reason))
    assert (row["RC"], row["P_SD"]) == approx((rc, p_sd))


def collisions(frames, *, rear=None, speed=5.0, staged=OPEN_ROAD):
    rear = np.zeros((len(frames), 2)) if rear is None else rear
    return score(staged, episode(rear, speed=speed, actors=[boxes(*frame) for frame in frames]))


def test_fault_depends_on_who_moves():
    assert collisions([[], [], [(0, CAR, (4, 0), 0)]])["collisions"] == [(17, "0")]
    assert collisions([[], [(0, CAR, (4, 0), 5)]], speed=0.04)["P_col"] == 1


def test_the_first_frame_of_a_contact_fixes_its_fault():
    frames = [[(0, CAR, (x, 0), 5)] for x in (-3, -2, 0, 2, 4, 10, 4)]
    assert (collisions(frames[:5])["collision_count"], collisions(frames)["collision_count"]) == (0, 1)


def test_a_side_contact_is_a_fault_only_outside_the_roadblock():
    block = Area(id="road", kind=AreaKind.ROADBLOCK, polygon=shapely.box(-50, -3.4, 50, 3.4))
    lanes = [lane(str(y), (-50, y), (50, y)) for y in (-1.7, 1.7)]
    staged = scene(LOG, lanes=lanes, areas=[block])
    for y, penalty in ((0, 1), (2.5, 0.6)):
        assert (
            collisions([[], [(0, CAR, (1, y - 2), 5)]], rear=[(0, y)] * 2, staged=staged)["P_col"] == penalty
        )


def test_a_second_charge_needs_a_break():
    again = [[(0, CAR, (4, 0), 0)], *[[(0, CAR, (40, 0), 0)]] * 57, [(0, CAR, (34, 0), 0)]]
    assert collisions(again, rear=np.linspace((0, 0), (30, 0), 59))["P_col"] == approx(0.36)
    scrape = [[(0, CAR, (x, 2.1495 if x in (7, 8) else 2.1), 0)] for x in range(16)]
    row = collisions([*scrape, [(1, WALKER, (20, 0), 0)]], rear=along((0, 0), (16, 0)))
    assert (row["collision_count"], row["P_col"]) == approx((2, 0.3))


def test_off_road():
    rear = along((0, 18.8), (10, 18.8))
    rear[5, 1] = 18.86
    assert score(OPEN_ROAD, episode(rear))["P_off"] == approx(0.8, abs=1e-3)
    lanes = [lane("other", (-50, 0), (50, 0), roadblock="other")]
    junction = Area(id="x", kind=AreaKind.INTERSECTION, polygon=shapely.box(-50, -9, 50, 9))
    assert score(scene(LOG, lanes=lanes), episode(LOG[:11]))["P_off"] == 0
    assert score(scene(LOG, lanes=lanes, areas=[junction]), episode(LOG[:11]))["P_off"] == 1


SIGNALLED = scene(
    LOG,
    lanes=[lane("c", (1.75, 0), (1.75, 20), width=3.5, is_connector=True)],
    signals=[Signal(connector="c", xy=None, state=np.zeros(len(LOG), dtype=int))],
)


def red_light_row(lower_left_corners, lights):
    rear = rear_of(np.add(lower_left_corners, (1.15, 2.6)), np.pi / 2)
    return score(SIGNALLED, episode(rear, heading=np.pi / 2, lights=[{"c": light} for light in lights]))


def test_the_whole_box_must_be_in_the_red_zone():
    assert zones_of(SIGNALLED)["road"]["c"].bounds == approx((-4, 0, 7.5, 20))
    corners = [(0.6, 0), (4, 5), (6, 5), (0.6, -1), (0.6, 16)]
    assert [red_light_row([xy], [Light.RED])["P_TL"] for xy in corners] == [0.7, 0.7, 1, 1, 1]


def test_a_roadblock_is_charged_once():
    row = red_light_row([(0.6, 5), (0.6, 5), (0.6, 30), (0.6, 5)], [Light.GREEN, *[Light.RED] * 3])
    assert (row["P_TL"], row["red_lights"]) == (0.7, [(16, "road")])


JUNCTION = scene(
    along((-60, 0), (20, 0), step=0.5),
    lanes=[
        lane("left", (-70, 3.4), (0, 3.4)),
        lane("right", (-70, 0), (0, 0), successors=("turn",)),
        lane("turn", (0, 0), (30, 0), is_connector=True, roadblock="junction"),
    ],
    roadblocks=("road", "junction"),
)


@pytest.mark.parametrize(
    ("path", "credit"),
    [
        ([(-40, 3.4), (-15, 3.4), (-15, 0), (10, 0)], 1),
        ([(-40, 3.4), (-5, 3.4), (-5, 0), (10, 0)], 0.5),
        ([(-40, 3.4), (10, 3.4)], 0),
        ([(-40, -20), (10, -20)], 0),
        ([(-40, -30), (10, -30)], np.nan),
        ([(-40, 3.4), (-3, 3.4)], 0),
        ([(-40, 3.4), (-12, 3.4)], np.nan),
        ([(-6, 0), (10, 0)], 1),
    ],
)
def test_lane_choice(path, credit):
    row = score(JUNCTION, episode(rear_of(along(*path, step=0.5))))
    assert (row["plc_stops"], row["PLCA"]) == approx((1, credit), nan_ok=True)


def test_lane_columns():
    row = lane_columns([1, 1, 0.5, 0, 0, None])
    assert (row["P_PLC"], row["PLCA"], row["PLCS"], row["plc_pass"]) == approx((0.441, 0.5, 2.5 / 6, 3))


def test_efficiency():
    frames = [[(0, CAR, (50, 9), 4 if tick % 5 else 2)] for tick in range(15, 36)]
    assert collisions(frames)["Eff"] == approx(10500 / 74)
    assert np.isnan(collisions(frames[:11])["Eff"])


def test_comfort():
    time = 0.1 * np.arange(40)
    assert [comfort(step * (time > 2), 0 * time) for step in (1.2, 1.5)] == [1, 0]
    assert [comfort(0 * time, rate * time) for rate in (0.9, 1.2)] == [1, 0]
