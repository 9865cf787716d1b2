"""Bursts, driven by the benchmark's own controller and bicycle."""

import inspect
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from odyssey_jax.cli import dataset as command
from odyssey_jax.dataset import Perturbation
from odyssey_jax.dataset.perturbation import Burst, Disturbance, Ego
from odyssey_jax.ego import bicycle, lqr
from odyssey_jax.errors import InputError
from odyssey_jax.rules import Rules
from odyssey_jax.world import bodies

RULES, TIMES = Rules.official(), 0.5 * np.arange(1, 9)
START = np.array([30.0, -20.0, 2.0])


@jax.jit
def stepped(ego, plan):
    target = lqr.target_of(lqr.resample(plan, 0.5), RULES.controller)
    return bicycle.drive(ego, *lqr.command(ego, target, 0.0, 0.0, RULES), RULES.vehicle)


def circle(speed, curvature):
    turn = curvature * speed * TIMES
    return np.column_stack([np.sin(turn) / curvature, (1 - np.cos(turn)) / curvature, turn])


def after(disturbance, speed, curvature=1e-6, latest=lambda plan, ego: plan):
    """The ego's offset from the planned circle, its heading against that, and its speed."""
    steer = np.arctan(RULES.vehicle.wheelbase_m * curvature)
    car = bodies.Ego.at(jnp.array(START), speed=speed, steer=steer, yaw_rate=speed * curvature)
    car, plan = jax.tree.map(np.float32, car), circle(speed, curvature)

    def seen():
        return Ego(np.array(car.pose, float), float(car.speed), np.tan(car.steer) / RULES.vehicle.wheelbase_m)

    burst = Burst(disturbance, plan, 0.5, seen())
    while not burst.over:
        car = stepped(car, burst.next_plan(seen(), latest(plan, seen())).astype(np.float32))
    x, y, heading = seen().pose
    place = (complex(x, y) - complex(*START[:2])) * np.exp(-1j * START[2]) - 1j / curvature
    along = np.angle(place * 1j * np.sign(curvature))
    offset = np.sign(curvature) * (1 / abs(curvature) - abs(place))
    return offset, heading - START[2] - along, float(car.speed)


@pytest.mark.parametrize(("speed", "curvature"), [(6, 1e-6), (12, 1e-6), (25, 1e-6), (7, 0.04), (7, -0.04)])
@pytest.mark.parametrize(("offset", "heading"), [(0, 0), (1.5, 0), (-1, -0.1), (0, 0.1)])
def test_a_burst_leaves_the_ego_near_its_offset_and_heading(speed, curvature, offset, heading):
    found = after(Disturbance(28, offset, heading, 1.0), speed, curvature)
    assert found == (
        pytest.approx(offset, abs=0.25),
        pytest.approx(heading, abs=0.025),
        pytest.approx(speed, rel=0.02),
    )


@pytest.mark.parametrize("factor", [0.4, 1.3])
def test_a_burst_changes_the_speed_by_most_of_its_factor(factor):
    assert 0.7 < (after(Disturbance(28, 0, 0, factor), 8.0)[2] / 8 - 1) / (factor - 1) <= 1


def test_a_planner_that_keeps_its_acceleration_cannot_make_a_burst_run_away():
    def eager(_, ego):
        return circle(2 * ego.speed, 1e-6)

    assert after(Disturbance(30, 0, 0, 1.3), 10.0, latest=eager)[2] <= 13


def test_a_burst_brakes_gently_but_as_hard_as_the_planner():
    assert after(Disturbance(15, 0, 0, 0.0), 20.0)[2] > 20 - 1.5 * 3.6
    assert after(Disturbance(30, 0, 0, 1.3), 10.0, latest=lambda plan, _: 0 * plan)[2] < 1


def test_a_burst_does_not_move_an_ego_that_is_told_to_stand():
    assert after(Disturbance(30, 1.5, 0.15, 1.3), 0.0) == pytest.approx((0, 0, 0), abs=1e-4)


@pytest.mark.parametrize("share", [0, 0.3, 0.5])
def test_bursts_take_their_share_of_the_time(share):
    drawn = list(itertools.islice(Perturbation(share=share).schedule(np.random.default_rng(0)), 20_000))
    in_bursts = sum(one.ticks for one in drawn if one)
    assert in_bursts / (in_bursts + drawn.count(None)) == pytest.approx(share, abs=0.02)
    assert (np.diff([at for at, one in enumerate(drawn) if one]) > 20).all()


@pytest.mark.parametrize(
    "wrong", [{"share": 0.6}, {"share": np.nan}, {"offset_m": -1}, {"heading_rad": 9}, {"speed": (1.2, 0.5)}]
)
def test_a_perturbation_out_of_range_is_refused(wrong):
    with pytest.raises(InputError, match="perturb"):
        Perturbation(**wrong)


def test_the_command_has_the_same_sizes():
    flags = inspect.signature(command.run).parameters
    sizes = {name: flags[f"perturb_{name}"].default for name in ("offset_m", "heading_rad", "speed")}
    assert Perturbation(**sizes) == Perturbation()
