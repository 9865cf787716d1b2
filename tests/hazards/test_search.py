"""Sweeps and searches of hazards, against whole episodes of edited scenes and the generator's own checks."""

import functools

import jax
import numpy as np
import pandas as pd
import pytest

import odyssey_jax as oj
from odyssey_jax import api
from odyssey_jax.analysis import forks, sweeps
from odyssey_jax.analysis.avoidance import MARGIN_M, Approach, encounters
from odyssey_jax.analysis.forecasts import Forecast, forecast, is_fair
from odyssey_jax.analysis.ranges import ranges_of
from odyssey_jax.analysis.search import Tried, search
from odyssey_jax.api import BUNDLED
from odyssey_jax.editing.hazards import HAZARDS
from odyssey_jax.editing.overlaps import first_touch
from odyssey_jax.generate.encounters import is_avoidable
from odyssey_jax.rules import EGO_LENGTH_M, EGO_WIDTH_M
from odyssey_jax.scene.script import NEVER_S, PARAMETERS, Parameters, drive_line, motion, trigger_margin
from odyssey_jax.traffic.scripted import script_table
from odyssey_jax.world.log_table import origin
from planners.route import RouteFollower
from tests.hazards.junction import plain, with_hazard


class Restless(RouteFollower):
    """Its speed is a random walk, so a fork that lost its memory or its key would drive otherwise."""

    def init(self, key):
        return key, 0.0

    def plan(self, memory, obs):
        key, step = jax.random.split(memory[0])
        change = 0.98 * memory[1] + 0.2 * jax.random.normal(step)
        return (key, change), RouteFollower(speed_mps=self.speed_mps + change).plan(None, obs)[1]


class Straight(oj.HostPlanner):
    """It raises once, which makes its episodes begin again."""

    inputs, raised = RouteFollower.inputs, False

    def init(self, rows):
        return np.zeros(rows)

    def plan(self, ticks, batch):
        ticks = np.where(batch.first, 0, ticks + 1)
        if ticks.max() == 20 and batch.active.sum() > 1 and not self.raised:
            self.raised = True
            raise RuntimeError("once")
        plans = np.zeros((len(ticks), 8, 3), np.float32)
        plans[..., 0] = (
            np.where(ticks < 150, 8 + ticks / 100, np.nan)[:, None] * self.plan_dt * np.arange(1, 9)
        )
        return ticks, plans


@functools.cache
def town():
    return oj.add_hazard(
        oj.load_scenes(BUNDLED / "town-0-0000.scene.npz")[0], "jaywalker", at_m=60, speed_mps=1.8
    )


@pytest.mark.slow
@pytest.mark.parametrize(("planner", "traffic"), [(Restless, "nr"), (Restless, "r"), (Straight, "nr")])
def test_a_window_is_a_part_of_the_whole_episode(planner, traffic, monkeypatch):
    """An actor that waits elsewhere, or is triggered at once, cannot be forked."""
    monkeypatch.setattr(sweeps, "default_width", lambda _: 16)  # both then share the world's programs
    grid = {"jaywalker.trigger_s": [1, 3.5, 4.5, 60], "jaywalker.left_m": [0, 1]}
    window, whole = (
        oj.sweep(planner, grid, town(), window_s=seconds, traffic=traffic) for seconds in (10, None)
    )
    same = ["time_s", "impact_mps", "clearance_m", "avoidable"]
    pd.testing.assert_frame_equal(window[same], whole[same], check_exact=True)
    assert (window["outcome"] == "collision").equals(whole["outcome"] == "collision")
    assert "clear so far" in set(window["outcome"]) and "RouteDS" not in window
    assert whole["clearance_m"].nunique() > 3
    assert ((window["end"] == "running") | (window["end"] == whole["end"])).all()
    assert planner is Restless or "model_fail" in set(window["end"])


@pytest.mark.slow
def test_a_window_that_overflows_is_driven_again(monkeypatch):
    """The next class is the same one here, to spare its compilation."""
    grid, ends, sizes = {"jaywalker.trigger_s": [3.5, 4.5]}, forks.Simulator.ends, []
    expected = oj.sweep(Restless, grid, town(), window_s=10)

    def overflowing(world):
        sizes.extend({world} - set(sizes))
        is_window = world.scripts().started_s[0, 1] < NEVER_S
        return np.where(len(sizes) == 1 and is_window, oj.End.OVERFLOW, ends(world))

    monkeypatch.setattr(forks.Simulator, "ends", overflowing)
    monkeypatch.setattr(forks, "SIZE_CLASSES", ("standard", "standard"))
    pd.testing.assert_frame_equal(oj.sweep(Restless, grid, town(), window_s=10), expected)
    assert len(sizes) == 2
    sizes.clear()
    monkeypatch.setattr(forks, "SIZE_CLASSES", ("standard",))
    with pytest.raises(oj.InputError, match="or a scene beside it"):
        oj.sweep(Restless, grid, town(), window_s=10)


class Broken(oj.HostPlanner):
    def plan(self, memory, batch):
        raise RuntimeError("no weights")


@pytest.mark.slow
def test_a_planner_that_never_gets_there_is_not_taken_for_safe(monkeypatch, caplog):
    monkeypatch.setattr(api, "default_width", lambda _: 16)
    (row,) = oj.falsify(Broken, town()).itertuples()
    assert (row.falsified, row.variants) == (False, 0) and np.isnan(row.clearance_m)
    assert "no weights" in caplog.text and "Not searched" in caplog.text


@pytest.mark.slow
def test_a_find_is_saved_and_recurs_under_evaluate(tmp_path):
    (row,) = oj.falsify(Restless, town(), out=tmp_path, seed=3).itertuples()
    assert row.falsified and set(row.parameters) == set(all_ranges(town()))
    results = oj.evaluate(Restless, tmp_path / "nr/jaywalker", traffic="nr", seed=3)
    assert results.hazards[["outcome", "impact_mps"]].values.tolist() == [
        ["collision", pytest.approx(row.impact_mps)]
    ]
    assert results.runs["RouteDS"].item() == row.RouteDS

    grid = {f"jaywalker.{name}": [value] for name, value in row.parameters.items()}
    table = oj.sweep(Restless, grid, town(), seed=3)
    assert table[["avoidable", "RouteDS"]].values.tolist() == [[True, row.RouteDS]]
    (late,) = oj.falsify(Restless, town(), ranges={"trigger_s": (0, 0.1)}, variants=20).itertuples()
    assert not late.falsified and late.variants == 20 and late.clearance_m > 0


def logged(scene):
    """The recorded driver's approach to the last scripted actor, the scripts, and that actor's slot."""
    ego, scripts = scene.ego, script_table(scene)
    columns = *(ego.xy - origin(scene)).T, ego.heading, np.hypot(*ego.velocity.T)
    approach = Approach(*columns, scripts.meet_m[-1] - drive_line(ego)[1], np.zeros(scene.rows, bool))
    return approach, scripts, len(scripts.track) - 1


def met(scene):
    approach, scripts, slot = logged(scene)
    return next(encounters(approach, scripts, slot, scripts.parameters.T[-1:]))


def all_ranges(scene):
    script = scene.tracks[-1].script
    own = Parameters(**{name: np.float32(value) for name, value in script.parameters.items()})
    return ranges_of(script.hazard, own, {}, waits=script.waits)


@pytest.mark.parametrize("hazard", HAZARDS)
def test_a_forecast_for_the_recorded_driver_agrees_with_the_generator(hazard):
    scene, rng = with_hazard(hazard), np.random.default_rng(0)
    ranges = all_ranges(scene) | ({"trigger_m": (3, 14)} if hazard == "stalled-vehicle" else {})
    for _ in range(12):
        changed = oj.set_parameters(
            scene, hazard, **{name: rng.uniform(*ends) for name, ends in ranges.items()}
        )
        *props, actor = changed.tracks
        found, touch = met(changed), first_touch(changed, actor)
        assert (touch is not None) == (found.heedless_m.item() <= 0)
        if touch is not None and touch + 50 < scene.rows:
            assert (found.reference_m.item() > MARGIN_M) == is_avoidable(changed, actor, props, touch)


def cyclist():
    values = {"speed_mps": 4, "trigger_s": 3, "brake_s": 0.2, "decel_mps2": 8, "stand_s": 1}
    return oj.add_actor(plain(), "bicycle", at_m=60, left_m=-8, towards="left", hazard="cyclist", **values)


@pytest.mark.parametrize("hazard", [*HAZARDS, "cyclist"])
def test_just_the_parameters_that_move_an_actor_are_searched(hazard):
    """A slow ego brings out the floors of distance and speed. A parameter that is 0 or never stays so."""
    scene = cyclist() if hazard == "cyclist" else with_hazard(hazard)
    script, ranges = scene.tracks[-1].script, all_ranges(scene)

    def course(**changed):
        given, ego_mps = Parameters(**{**script.parameters, **changed}), np.array([[0.1], [10.0]])
        moved = motion(given, script.waits, script.start_m, 500.0, np.linspace(0, 20, 50), ego_mps, np)
        return np.concatenate([np.ravel(part) for part in (*moved, trigger_margin(given, 50, ego_mps, np))])

    for name, value in script.parameters.items():
        if name in ranges:
            low, high = ranges[name]
            assert PARAMETERS[name].low <= low <= value + 1e-5 and value - 1e-5 <= high
            assert not np.allclose(course(**{name: low}), course(**{name: high})), name
        else:
            assert value in (0, NEVER_S) or np.allclose(course(), course(**{name: value / 2})), name
    if hazard == "cyclist":
        assert (ranges["speed_mps"], ranges["brake_s"], ranges["decel_mps2"]) == ((2, 6), (0, 0.7), (4, 9))


@pytest.mark.parametrize(
    ("hazard", "changed", "fair"),
    [
        ("cut-in", {"speed_mps": 4.5}, True),
        ("cut-in", {"speed_mps": 2, "speed_share": 0}, False),  # 3.5 m aside within 5 m
        ("cut-in", {"speed_mps": 15, "shift_duration_s": 1.5}, False),  # 7.7 m/s^2 sideways
        ("jaywalker", {"left_m": 0.5}, True),
        ("jaywalker", {"left_m": 3}, False),  # through its parked car
        ("stalled-vehicle", {"trigger_m": 5}, False),
    ],
)
def test_a_variant_is_fair_if_it_is_plausible_and_avoidable(hazard, changed, fair):
    assert is_fair(met(oj.set_parameters(with_hazard(hazard), hazard, **changed))).item() == fair


def test_the_reference_driver_cannot_brake_during_the_warm_up():
    """At 6 m/s, the ego drives 9 m before it has the wheel, and stops within 3 m."""
    scene = oj.add_actor(plain(), at_m=16.5, hazard="car")
    assert met(scene).reference_m.item() == pytest.approx(16.5 - (EGO_LENGTH_M + 4.023) / 2 - 12, abs=0.05)


def test_a_surrogate_brakes_for_what_is_in_its_way():
    """From 6 m/s they need 6 + 4.5 m and 3 + 6 m, and begin within a tick of the car's appearing."""
    scene = oj.set_parameters(with_hazard("stalled-vehicle"), "stalled-vehicle", trigger_m=14)
    assert forecast(met(scene)).gaps_m[0, :2] == pytest.approx([3.5 - 0.3, 5 - 0.3], abs=0.35)
    beside = forecast(met(oj.set_parameters(scene, "stalled-vehicle", left_m=3))).gaps_m
    assert beside[0] == pytest.approx(3 - (EGO_WIDTH_M + 1.712) / 2, abs=0.02)


class Needle:
    """Collisions fill 0.1% of the cube near a point, and the whole unfair half. No forecast tells where."""

    ranges, own = dict.fromkeys("abc"), np.full((1, 3), 0.9)

    def __init__(self):
        self.driven, self.doubted = [], []

    def forecast(self, points):
        return Forecast(points[:, 0] >= 0.5, np.ones((len(points), 4)))

    def drive(self, points):
        self.driven += points.tolist()
        gap = 8 * (np.linalg.norm(points - [0.7, 0.3, 0.6], axis=1) - 0.062)
        return Tried((gap <= 0) | (points[:, 0] < 0.5), gap)

    def recurs(self, point):
        self.doubted.append(point)
        return len(self.doubted) > 1


@pytest.mark.parametrize("seed", range(3))
def test_the_search_finds_a_small_region_and_drives_nothing_unfair(seed):
    found = search(needle := Needle(), np.random.default_rng(seed), 128)
    assert found.collided and np.linalg.norm(found.point - [0.7, 0.3, 0.6]) <= 0.062
    assert needle.driven[0] == [0.9] * 3 and np.min(needle.driven, axis=0)[0] >= 0.5
    assert np.array_equal(found.point, needle.doubted[1])


def test_a_cell_of_the_plot_shows_its_worst_outcome():
    rows = [
        (1, 1, "avoided", None, 2.0),
        (1, 2, "avoided", None, 1.0),
        (2, 1, "contact", None, 0),
        (2, 2, "collision", True, 0),
    ]
    table = pd.DataFrame(rows, columns=["a.trigger_s", "a.speed_mps", "outcome", "avoidable", "clearance_m"])
    table = table.assign(planner="$p", scene="s", react="nr", end="running").astype({"avoidable": "boolean"})
    for names, kinds in ((), [None, 1, None, 3]), (["a.trigger_s"] * 2, [None, 3]):
        figure = oj.plot_failures(table, *names)
        assert figure.axes[0].collections[1].get_array().ravel().tolist() == kinds
    assert figure._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(oj.InputError, match="not in the grid"):
        oj.plot_failures(table, "a.left_m")


@pytest.mark.parametrize(
    ("grid", "window_s", "message"),
    [
        ({"jaywalker.speed": [1]}, None, "'speed' is no parameter"),
        ({"jaywalker.speed_mps": [1, -1]}, None, "from 0 to 60"),
        ({"walker.speed_mps": [1]}, None, "no scene has .*they have jaywalker"),
        ({"a.left_m": [1], "b.left_m": [1]}, None, "one actor at a time"),
        ({"jaywalker.speed_mps": [1]}, 0, "window_s"),
        ({}, 10, "begins at a trigger"),
        ({"jaywalker.speed_mps": [1], "penalty.red_light": [1]}, 10, "has no score"),
    ],
)
def test_a_bad_sweep_is_refused(grid, window_s, message):
    with pytest.raises(oj.InputError, match=message):
        oj.sweep("route", grid, with_hazard("jaywalker"), window_s=window_s)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hazards": "cut-in"}, "no hazard 'cut-in'; they have jaywalker"),
        ({"ranges": {"speed_mps": 2}}, "ranges are a dict"),
        ({"ranges": {"speed_mps": (1, 99)}}, "from 0 to 60"),
        ({"variants": 0}, "1 to 100,000"),
        ({"variants": 2.5}, "1 to 100,000"),
        ({"ranges": {"speed": (1, 2)}}, "'speed' is no parameter"),
        ({"out": __file__}, "a file, not a folder"),
        ({"scenes": plain(), "out": "finds"}, "for the search of hazards"),
    ],
)
def test_a_bad_search_is_refused(options, message):
    with pytest.raises(oj.InputError, match=message):
        oj.falsify("route", **{"scenes": with_hazard("jaywalker")} | options)
