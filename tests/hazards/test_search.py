"""Sweeps and searches of hazards, against whole episodes of edited scenes and the generator's own checks."""

import functools

import jax
import numpy as np
import pandas as pd
import pytest

import odyssey_jax as oj
from odyssey_jax.analysis import sweeps
from odyssey_jax.analysis.avoidance import Approach, Forecast, forecast
from odyssey_jax.analysis.search import Tried, search
from odyssey_jax.api import BUNDLED
from odyssey_jax.editing.hazards import HAZARDS
from odyssey_jax.editing.overlaps import first_touch
from odyssey_jax.generate.encounters import is_avoidable
from odyssey_jax.scene.script import drive_line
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
    return oj.add_hazard(oj.load_scenes(BUNDLED / "town-0-0000.scene.npz")[0], "jaywalker", at_m=60)


@pytest.mark.slow
@pytest.mark.parametrize("planner", [Restless, Straight])
def test_a_window_is_a_part_of_the_whole_episode(planner, monkeypatch):
    """An actor that waits elsewhere, or is triggered at once, cannot be forked."""
    monkeypatch.setattr(sweeps, "default_width", lambda _: 16)  # both then share the world's programs
    grid = {"jaywalker.trigger_s": [1, 3.5, 4.5, 60], "jaywalker.left_m": [0, 1]}
    window, whole = (oj.sweep(planner, grid, town(), window_s=seconds) for seconds in (10, None))
    same = ["time_s", "impact_mps", "clearance_m", "avoidable"]
    pd.testing.assert_frame_equal(window[same], whole[same], check_exact=True)
    assert (window["outcome"] == "collision").equals(whole["outcome"] == "collision")
    assert "clear so far" in set(window["outcome"]) and "RouteDS" not in window
    assert whole["clearance_m"].nunique() > 3


@pytest.mark.slow
def test_a_find_is_saved_and_recurs_under_evaluate(tmp_path):
    (row,) = oj.falsify(Restless, town(), out=tmp_path, seed=3).itertuples()
    assert row.falsified and set(row.parameters) == set(HAZARDS["jaywalker"].ranges)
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


@pytest.mark.parametrize("hazard", HAZARDS)
def test_a_forecast_for_the_recorded_driver_agrees_with_the_generator(hazard):
    scene, rng = with_hazard(hazard), np.random.default_rng(0)
    ego, scripts = scene.ego, script_table(scene)
    columns = *(ego.xy - origin(scene)).T, ego.heading, np.hypot(*ego.velocity.T)
    approach = Approach(*columns, scripts.meet_m[-1] - drive_line(ego)[1], np.zeros(scene.rows, bool))
    ranges = HAZARDS[hazard].ranges | ({"trigger_m": (3, 14)} if hazard == "stalled-vehicle" else {})
    for _ in range(12):
        changed = oj.set_parameters(
            scene, hazard, **{name: rng.uniform(*ends) for name, ends in ranges.items()}
        )
        *props, actor = changed.tracks
        found = forecast(approach, scripts, len(props), script_table(changed).parameters.T[-1:])
        touch = first_touch(changed, actor)
        assert (touch is not None) == (found.heedless_m.item() <= 0)
        if touch is not None and touch + 50 < scene.rows:
            assert found.avoidable.item() == is_avoidable(changed, actor, props, touch)


class Needle:
    """Collisions fill 0.1% of the cube near a point, and the whole unavoidable half."""

    ranges, drives = dict.fromkeys("abc"), 0

    def forecast(self, points):
        return Forecast(np.zeros(len(points)), np.where(points[:, 0] < 0.5, 0.0, 2.0))

    def drive(self, points):
        self.drives += len(points)
        gap = 8 * (np.linalg.norm(points - [0.7, 0.3, 0.6], axis=1) - 0.062)
        return Tried((gap <= 0) | (points[:, 0] < 0.5), gap)


@pytest.mark.parametrize("seed", range(3))
def test_the_search_finds_a_small_region_and_drives_nothing_unavoidable(seed):
    found = search(Needle(), np.random.default_rng(seed), 96)
    assert found.collided and np.linalg.norm(found.point - [0.7, 0.3, 0.6]) <= 0.062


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
        ({"out": __file__}, "a file, not a folder"),
        ({"scenes": plain(), "out": "finds"}, "for the search of hazards"),
    ],
)
def test_a_bad_search_is_refused(options, message):
    with pytest.raises(oj.InputError, match=message):
        oj.falsify("route", **{"scenes": with_hazard("jaywalker")} | options)
