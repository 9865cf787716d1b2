"""Horizons and sweeps, against evaluations of their own."""

import dataclasses

import numpy as np
import pytest
from pytest import approx

import odyssey_jax as oj
from odyssey_jax.analysis import sweeps
from tests.campaign.drivers import Fragile, evaluate


def cut_short(scene, rows):
    def first(part, kept):
        columns = {name: value for name, value in vars(part).items() if isinstance(value, np.ndarray)}
        return dataclasses.replace(part, **{name: value[kept] for name, value in columns.items()})

    return dataclasses.replace(
        scene,
        ego=first(scene.ego, slice(rows)),
        tracks=tuple(first(track, track.rows < rows) for track in scene.tracks if track.rows[0] < rows),
        signals=tuple(dataclasses.replace(signal, state=signal.state[:rows]) for signal in scene.signals),
    )


@pytest.mark.slow
@pytest.mark.parametrize("speed_mps", [2.0, 12.0])
def test_a_horizon_scores_as_the_scene_cut_short_does(scenes, speed_mps):
    if speed_mps < 5:  # this ego drives on after the short log has ended, and its traffic with it
        scenes = [dataclasses.replace(scene, tracks=()) for scene in scenes]
    whole = evaluate(Fragile(speed_mps=speed_mps), scenes, width=2)
    found = whole.by_horizon([9, 100]).set_index("horizon_s")["RouteDS"]
    short = evaluate(Fragile(speed_mps=speed_mps), [cut_short(scene, 90) for scene in scenes], width=2)
    assert found[100].tolist() == whole.runs["RouteDS"].tolist()
    assert found[9].to_numpy() == approx(short.runs["RouteDS"].to_numpy(), abs=1)
    assert np.abs(found[9].to_numpy() - found[100].to_numpy()).max() > 5


@pytest.mark.slow
def test_a_sweep_scores_as_an_evaluation_of_each_point_does(scenes):
    grid = {
        "planner.speed_mps": [5, 12],
        "penalty.vehicle_collision": [0.3, 0.6],
        "vehicle.accel_lag_s": [0.9],
    }
    table, rules = oj.sweep(Fragile, grid, scenes), oj.Rules.official()
    assert len(table) == 4 * len(scenes) and table.groupby(list(grid))["RouteDS"].mean().nunique() > 2
    for (speed, factor, lag), rows in table.groupby(list(grid)):
        changed = rules.replace(
            penalty=rules.penalty.replace(vehicle_collision=float(factor)),
            vehicle=rules.vehicle.replace(accel_lag_s=float(lag)),
        )
        runs = evaluate(Fragile(speed_mps=float(speed)), scenes, rules=changed, width=2).runs
        for metric in "RouteDS", "RC", "P_col", "Eff":
            assert rows[metric].to_numpy() == approx(runs[metric].to_numpy(), rel=1e-3, nan_ok=True)


@pytest.mark.parametrize(
    ("planners", "grid", "message"),
    [
        (Fragile, {"penalty.red": [1]}, "these can: .*penalty.red_light"),
        (Fragile, {"end.deviation_m": [1]}, "cannot be swept"),
        (Fragile, {"penalty.red_light": 0.5}, "a list of numbers"),
        (Fragile, dict.fromkeys("abc", range(100)), "1,000,000 points"),
        ([Fragile(), Fragile()], {}, "same name"),
        (oj.HostPlanner(), {"planner.plan_dt": [1]}, "cannot be swept"),
    ],
)
def test_what_cannot_be_swept_is_refused(planners, grid, message, scenes):
    with pytest.raises(oj.InputError, match=message):
        oj.sweep(planners, grid, scenes[0])


def test_a_bad_file_stops_a_sweep_before_the_first_drive(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(sweeps, "drive", lambda *_: pytest.fail("a drive has begun"))
    (bad := tmp_path / "bad.scene.npz").write_bytes(b"cut short")
    with pytest.raises(oj.InputError, match=r"bad\.scene\.npz: truncated"):
        oj.sweep(Fragile, {}, [scenes[0], bad])
