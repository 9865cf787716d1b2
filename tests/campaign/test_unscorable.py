"""A scene that gives every planner 0 is known beforehand, and is left out of the mean."""

from dataclasses import replace

import numpy as np
import pytest

import odyssey_jax as oj
from odyssey_jax import api
from odyssey_jax.analysis import sweeps
from odyssey_jax.cli.main import main
from odyssey_jax.engine.failures import Failure
from odyssey_jax.episode.prepare import tables_of
from odyssey_jax.report.breakdown import by_penalty
from odyssey_jax.report.comparison import paired
from odyssey_jax.scene.types import Lane, RoadMap
from odyssey_jax.scene.validation import validated_with_warning
from odyssey_jax.world.legend import Legend
from odyssey_jax.world.overflow import TOO_LARGE
from planners.learned import Learned, learner, train
from tests.scene import crossroads
from tests.scene.crossroads import STRAIGHT_ON, drive, path

OFFICIAL = {"source": "odyssey", "benchmark_scene": 7}


def driven(speed):
    return replace(crossroads.scene(drive(path(STRAIGHT_ON), speed=speed, rows=66)), name=f"at-{speed}")


def legend_of(scene):
    return Legend.of(scene, tables_of(scene, oj.Rules.official(), reactive=False))


def far_from_its_route():
    scene, shift = driven(6.0), np.array([[0.0, 50.0]])
    graph = tuple(replace(edge, xy=edge.xy + shift) for edge in scene.sd_graph)
    moved = replace(scene, sd_graph=graph, route=replace(scene.route, xy=scene.route.xy + shift))
    return validated_with_warning(moved)[0]


def far_from_its_lanes():
    afar = Lane(id="afar", centerline=np.array([[500.0, 500], [550, 500]]))
    return crossroads.scene(road=RoadMap(lanes=(afar,)))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: driven(0.0), "the ego stands still (0.0 m"),
        (lambda: driven(0.9), "the ego stands still (4.5 m"),
        (far_from_its_route, "the warm-up ends 48 m from the route"),
        (far_from_its_lanes, "every drive is off the road"),
    ],
)
def test_the_scene_alone_shows_it_and_an_official_one_still_counts(make, cause):
    scene = make()
    ours, official = legend_of(scene), legend_of(replace(scene, provenance=OFFICIAL))
    assert cause in ours.flaw and cause in official.flaw
    assert (ours.unscorable, official.unscorable) == (True, False)


def test_a_log_just_long_enough_counts():
    legend = legend_of(driven(1.1))
    assert (legend.flaw, legend.unscorable) == ("", False)


@pytest.fixture(scope="module")
def mixed():
    return [driven(6.0), driven(0.0), replace(driven(0.0), name="official", provenance=OFFICIAL)]


def test_it_is_named_under_a_final_sheet_and_left_out_of_the_mean(mixed, tmp_path, capsys):
    for scene in mixed:
        oj.save_scene(scene, tmp_path / "scenes" / f"{scene.name}.scene.npz")
    command = ["eval", str(tmp_path / "scenes"), "--planner", "log", "--traffic", "nr"]
    assert main([*command, "--out", str(tmp_path / "run")]) == 0
    shown, note = capsys.readouterr(), "no planner can score it: at-0.0: the ego stands still"
    assert shown.out.index("RouteDS") < shown.out.index(note)
    assert "warning: official: the ego stands still" in shown.err

    results = oj.load_results(tmp_path / "run")
    assert results.runs["status"].tolist() == ["unscorable", "complete", "complete"]
    assert results.summary.loc[0, ["RouteDS", "final", "n_unscorable"]].tolist() == [50, True, 1]
    assert note in repr(results) and note in (tmp_path / "run" / "report.html").read_text()
    assert by_penalty(results.runs, results.events)["points"].sum() == pytest.approx(50)
    both = results.runs.assign(hash="")
    assert len(paired(both, both)) == 2


def test_a_sweep_leaves_it_blank(mixed):
    table = oj.sweep("log", {}, mixed)
    assert (table["end"][1], table["RouteDS"].mean()) == ("unscorable", 50)


def test_a_run_of_nothing_else_has_a_blank_sheet_and_a_report(tmp_path):
    results = oj.evaluate("log", driven(0.0), traffic="nr")
    assert results.final and np.isnan(results.summary["RouteDS"][0])
    results.report(tmp_path / "report.html")
    assert "no planner can score it" in (tmp_path / "report.html").read_text()
    assert not results.plot().axes[0].patches and results.by_horizon([2])["RouteDS"].isna().all()


def test_gymnasium_never_draws_it(caplog):
    gym = pytest.importorskip("odyssey_jax.training.gym")
    env = gym.OdysseyVectorEnv(scenes=[driven(0.6), driven(6.0)])
    assert env.scene_names == ("at-6.0",) and env.reset(seed=0)[1]["scene"].tolist() == ["at-6.0"]
    assert "no planner can score it: at-0.6: the ego stands still" in caplog.text
    with pytest.raises(oj.InputError, match="no planner can score any"):
        gym.OdysseyEnv(scenes=driven(0.6))


def test_a_search_leaves_it_out(mixed, monkeypatch, caplog):
    monkeypatch.setattr(api, "program_for", lambda *_: print)  # the real one compiles for minutes
    monkeypatch.setattr(api.falsification, "falsify_episode", lambda *_: {})
    assert oj.falsify("route", mixed)["scene"].tolist() == ["at-6.0", "official"]
    assert "no planner can score it: at-0.0" in caplog.text


def test_training_leaves_it_out(monkeypatch, caplog):
    def collect(_, tables, *arguments, **options):
        raise InterruptedError([round(float(np.ptp(table.load().route.span))) for table in tables])

    monkeypatch.setattr(learner, "collect", collect)
    with pytest.raises(InterruptedError, match=r"^\[30\]$"):  # 5 s at 6 m/s
        train([driven(0.6), driven(6.0)], start=Learned())
    assert "no planner can score it: at-0.6" in caplog.text


@pytest.mark.parametrize("call", [oj.sensitivities, oj.falsify, lambda _, scenes: train(scenes)])
def test_gradients_and_training_refuse_to_run_on_nothing_else(call):
    with pytest.raises(oj.InputError, match=r"no planner can score any.*at-0\.6: the ego stands still"):
        call("route", driven(0.6))


def test_every_other_episode_without_a_score_is_0_at_every_horizon():
    results = oj.evaluate("log", [driven(0.0), replace(driven(0.0), name="other")], traffic="nr")
    for status in "infra_fail", "missing", "input_missing", "unscored":
        runs = results.runs.assign(status=["unscorable", status])
        scores = replace(results, runs=runs).by_horizon([2, 100])["RouteDS"]
        np.testing.assert_array_equal(scores, [np.nan, np.nan, 0, 0])


def test_a_sweep_counts_an_episode_that_overflows_as_0(mixed, monkeypatch):
    failure = Failure("infra_fail", TOO_LARGE)
    monkeypatch.setattr(sweeps, "drive", lambda _, jobs, *rest: ((job, failure) for job in jobs))
    np.testing.assert_array_equal(oj.sweep("log", {}, mixed)["RouteDS"], [0, np.nan, 0])
