"""`odyssey pseudo`. Totals are worked out again from the CSV, by the formulas of the papers."""

import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from numpy.testing import assert_allclose
from PIL import Image

pytest.importorskip("pyogrio")

import odyssey_jax as oj
from odyssey_jax.cli.main import main
from odyssey_jax.navsim.pseudo import planning
from tests.navsim.conftest import NOW
from tests.navsim.drivers import Witness
from tests.sources import openscene_files as files
from tests.sources.boston import original

NAMES = [
    "no_at_fault_collisions",
    "drivable_area_compliance",
    "driving_direction_compliance",
    "traffic_light_compliance",
    "ego_progress",
    "time_to_collision_within_bound",
    "lane_keeping",
    "history_comfort",
    "two_frame_extended_comfort",
]
LATER, SOONER = files.token(NOW), files.token(NOW - 1)
STARTS = [f"{frame:015d}a0" for frame in (NOW + 8, NOW + 7)]


def epdms(table, suffix=""):
    nc, dac, ddc, tlc, ep, ttc, lk, hc, ec = table[[name + suffix for name in NAMES]].to_numpy().T
    return (
        nc
        * dac
        * ddc
        * tlc
        * (5 * ep + 5 * ttc + 2 * lk + 2 * hc + 2 * np.nan_to_num(ec))
        / (16 - 2 * np.isnan(ec))
    )


@pytest.fixture
def two_stages(pseudo, imported, openscene):
    return lambda planner, *more: pseudo(
        imported, "--split", openscene / "two.yaml", "--planner", planner, *more
    )


@pytest.mark.slow
def test_every_total_of_two_stages_follows_from_the_rows(two_stages, scenes):
    code, table, notes = two_stages("log")
    assert code == 0
    assert list(table) == [
        "valid",
        *(f"{n}_stage_{stage}" for stage in ("one", "two") for n in NAMES),
        "score",
    ]
    assert list(table.index[-3:]) == [
        f"extended_pdm_score_{part}" for part in ("stage_one", "stage_two", "combined")
    ]
    first, second = table[:2], table[2:-3]
    assert set(table.index[:-3]) == set(scenes)
    assert first.filter(regex="stage_two$").isna().all(axis=None)
    assert_allclose(first.score, epdms(first, "_stage_one"))
    assert_allclose(second.score, epdms(second, "_stage_two"))
    assert first.score.min() > 0.8

    # The log's plan ends on one start, and 1 m from the other.
    weights = np.array([1, np.exp(-1 / 0.2)]) / (1 + np.exp(-1 / 0.2))
    assert_allclose([list(one.values()) for one in notes["weights"].values()], [weights] * 2, atol=1e-3)
    later = [
        sum(weight * table.score[name] for name, weight in notes["weights"][one].items())
        for one in first.index
    ]
    assert_allclose(table.score[-3:], [first.score.mean(), np.mean(later), np.mean(first.score * later)])


@pytest.mark.slow
def test_one_stage_has_extended_comfort_only_after_a_predecessor(pseudo, imported, scenes):
    code, table, _ = pseudo(imported, "--planner", "tests.navsim.drivers:Witness", "--traffic", "r")
    assert (code, list(table.index)) == (0, [SOONER, LATER, "average_all_frames"])
    assert table.two_frame_extended_comfort.isna().tolist() == [True, False, False]
    assert_allclose(table.score, [*epdms(table[:2]), epdms(table[:2]).mean()], equal_nan=False)

    shown, scene = Witness.seen[LATER], original()
    assert_allclose(
        shown.history[:, 3:], [files.motion(scene, 5 * n) for n in range(NOW - 3, NOW + 1)], atol=1e-5
    )
    assert shown.command.argmax() == NOW % 3
    now, before = (
        np.outer(Witness.seen[one].speed * 0.5 * np.arange(1, 9), [1, 0, 0])[None] for one in (LATER, SOONER)
    )
    direct = oj.score_plans(scenes[LATER], now, previous=before, traffic="r")
    assert_allclose(table.loc[LATER, NAMES].to_numpy(float), [direct[name][0] for name in NAMES], atol=1e-4)


@pytest.mark.slow
def test_pdms_has_the_columns_of_version_one(pseudo, imported):
    code, table, _ = pseudo(imported, "--planner", "log", "--metric", "pdms")
    assert (code, table.index[-1]) == (0, "average")
    assert list(table) == ["valid", *(NAMES[n] for n in (0, 1, 4, 5)), "comfort", NAMES[2], "score"]
    nc, dac, ep, ttc, comfort, _, score = table[:-1].drop(columns="valid").to_numpy().T
    assert_allclose(score, nc * dac * (5 * ep + 5 * ttc + 2 * comfort) / 12)


@pytest.mark.slow
def test_an_exception_voids_its_row_and_the_summary(two_stages, capsys):
    code, table, notes = two_stages("tests.navsim.drivers:Fussy")
    assert code == 1
    assert list(table.index[~table.valid]) == [f"{NOW + 8:015d}a1", *table.index[-3:]]
    assert (table.score.notna() == table.valid).all()
    assert "RuntimeError: not here" in capsys.readouterr().err
    assert "drivers.py" in notes["failures"][f"{NOW + 8:015d}a1"]["traceback"]


@pytest.mark.slow
def test_agents_of_both_interfaces_that_drive_alike_score_alike(two_stages, tmp_path):
    """The nuPlan one insists that its first iteration has the index 0."""
    tables, file = [], tmp_path / "agent.yaml"
    for interface, name in ("navsim", "Straight"), ("nuplan", "StraightPlanner"):
        where = {"python": sys.executable, "path": [str(Path(__file__).parents[1] / "runner")]}
        file.write_text(yaml.safe_dump(where | {interface: {"_target_": f"other_agents.{name}"}}))
        code, table, notes = two_stages(file)
        assert (code, notes["failures"]) == (0, {})
        tables.append(table.to_numpy(float))
    assert_allclose(*tables, atol=1e-3)


@pytest.mark.slow
def test_a_camera_planner_gets_navsims_own_images(two_stages, tmp_path):
    (folder := tmp_path / files.LOG / "CAM_F0").mkdir(parents=True)
    for frame in range(NOW + 8):  # the last one is missing
        Image.new("RGB", (1920, 1080), (10 * frame,) * 3).save(folder / f"{frame}.jpg")
    code, _, notes = two_stages("tests.navsim.drivers:Looking", "--images", tmp_path)
    assert code == 1
    assert {name[:15]: one["status"] for name, one in notes["failures"].items()} == {
        f"{NOW + 8:015d}": "input_missing"
    }
    shown = Witness.seen[LATER]
    assert (shown.images.shape, shown.images.max(), shown.past_images.max()) == ((1, 22, 38, 3), 120, 100)
    assert_allclose(shown.intrinsics[0], files.INTRINSICS * [[38 / 1920], [22 / 1080], [1]], rtol=1e-6)
    assert_allclose(shown.distortion, [files.DISTORTION], rtol=1e-6)


@pytest.mark.parametrize(
    ("split", "options", "message"),
    [
        ({"tokens": [LATER, "feed"]}, [], "1 of 2 scenes that are absent: feed"),
        ({"groups": [[LATER, SOONER, [["a" * 17, "b" * 17]]]]}, [], "2 of 4 scenes that are absent"),
        ({"groups": [[SOONER, LATER, [STARTS]]]}, [], "0.5 s after the second, not -0.50 s"),
        ({"groups": [[LATER, SOONER, [STARTS[::-1]]]]}, [], "0.5 s after the second"),
        ({"groups": [[*STARTS, [[LATER, SOONER]]]]}, [], "Stage 1 takes two logged scenes"),
        ({"groups": [[LATER, SOONER, [STARTS]]], "max_scenes": 2}, [], "would cut its groups apart"),
        ({"tokens": [LATER, "feed"], "max_scenes": 2}, [], "absent: feed"),
        ({"log_names": ["another"]}, [], "matches none"),
        ({"tokens": []}, [], "matches none"),
        ({"groups": [[LATER, SOONER, []]]}, [], "at least one synthetic pair"),
        ({"token": [LATER]}, [], "did you mean 'tokens'"),
        ({"has_route": "never"}, [], "has_route must be true or false"),
        ({"num_history_frames": 2}, [], "num_history_frames must be 4"),
        ({}, ["--stages", "2"], "give a --split with groups"),
        ({}, ["--metric", "pdms", "--traffic", "r"], "only replayed traffic"),
        ({}, ["--every", "0.3"], "multiple of 0.5"),
        ({}, ["--images", "."], "do not include 'cameras'"),
        ({}, ["--look-seed", "0"], "do not include 'cameras'"),
    ],
)
def test_bad_input_is_refused_before_any_simulation(
    imported, tmp_path, capsys, monkeypatch, split, options, message
):
    monkeypatch.delattr(planning.OpenLoopPlanner, "plan")
    path = files.write_split(tmp_path, "bad", **split)
    assert main(["pseudo", str(imported), "--planner", "log", "--split", str(path), *options]) == 2
    assert message in capsys.readouterr().err
