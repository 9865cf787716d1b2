"""`odyssey train` for the camera planners. The runs share one small network, and so one compiled step."""

import dataclasses
import shutil

import jax
import numpy as np
import pytest

import odyssey_jax as oj
from odyssey_jax import dataset
from odyssey_jax.cli.main import main
from odyssey_jax.generate.procedural import procedural_scene
from planners.learned import load, train
from planners.training.checkpoints import RunFolder
from planners.transfuser import SMALL, LtfCommand, learner
from tests.planners.transfuser import cases

pytest.importorskip("numba")
BUDGET = {"planner": "ltf-command", "rounds": 2, "drives": 2, "steps": 25, "traffic": "nr"}


@pytest.fixture(scope="module")
def scenes():
    return [procedural_scene(seed, rows=120, live_actors=8) for seed in range(2)]


@pytest.fixture(scope="module")
def killed(scenes, tmp_path_factory):
    """The second round has recorded and learned, and has not written its checkpoint."""
    out, save = tmp_path_factory.mktemp("killed"), RunFolder.save

    def save_once(folder, done, progress):
        if done == 2:
            raise KeyboardInterrupt
        save(folder, done, progress)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, "save", save_once)
        train(scenes, **BUDGET, out=out)
    return out


@pytest.mark.slow
def test_the_learner_drives_the_second_round_and_a_killed_run_reaches_the_same_weights(
    scenes, killed, tmp_path
):
    first, second = (
        dataset.read(killed / "lessons" / name, "teacher_drives")["teacher_drives"] for name in "01"
    )
    assert first.all() and not second.all()
    out = shutil.copytree(killed, tmp_path / "run")
    train(scenes, **BUDGET, out=out)
    unbroken, history = train(scenes, **BUDGET)
    jax.tree.map(np.testing.assert_array_equal, load(out / "planner.npz"), unbroken)
    np.testing.assert_allclose(
        history[["plan", "boxes", "semantics"]].sum(axis=1), history["loss"], rtol=1e-5
    )
    assert history["semantics"][-5:].mean() < 0.8 * history["semantics"][:5].mean()
    assert not (out / "lessons").exists()


@pytest.mark.slow
def test_a_data_set_is_known_by_its_contents(killed, tmp_path, capsys):
    def run(folder):
        options = "--planner", "ltf-command", "--rounds", "1", "--steps", "3", "--out", str(tmp_path / "run")
        return main(["train", "--dataset", str(folder), *options]), capsys.readouterr()

    rows = len(dataset.read(killed / "lessons/0", "tick")["tick"])
    assert f"{rows} samples" in run(killed / "lessons/0")[1].out
    assert "Resuming after round 1" in run(shutil.copytree(killed / "lessons/0", tmp_path / "moved"))[1].out
    assert "holds another run" in run(killed / "lessons/1")[1].err


@pytest.mark.slow
def test_images_of_another_size_are_refused_before_anything_is_written(killed, tmp_path):
    start = LtfCommand.untrained(config=dataclasses.replace(SMALL, image_scale=0.125))
    with pytest.raises(oj.InputError, match="at 240x135"):
        train(planner="ltf-command", datasets=killed / "lessons/0", start=start, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_same_weights_with_another_config_are_another_run(scenes, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(learner.CameraLearner, "round", interrupt)
    start = LtfCommand()
    with pytest.raises(KeyboardInterrupt):
        train(scenes, **BUDGET, start=start, out=tmp_path)
    larger = start.replace(config=dataclasses.replace(SMALL, image_scale=0.125))
    with pytest.raises(oj.InputError, match=r"holds another run.*'image_scale': 0\.125"):
        train(scenes, **BUDGET, start=larger, out=tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--dataset", "."], "learned learns by driving scenes"),
        (["--planner", "ltf", "--dataset", "nowhere"], "no such file or folder"),
        (["--planner", "ltf", "--dataset", "."], "not a data set"),
        (["scenes", "--planner", "ltf", "--dataset", "."], "one or the other"),
        (["--planner", "ltf", "--fine-tune", "1"], "cannot be fine-tuned"),
        (["--planner", "ltf", "--start", "learned"], "starts from a Ltf, not a Learned"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, capsys, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    assert main(["train", *options, "--out", "run"]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_samples_that_brake_or_turn_are_drawn_more_often_from_every_recording():
    def rows(speed, curvature, number):
        plan = np.stack([cases.arc(6, curvature)] * 50)
        return {"plan": plan, "velocity": np.tile([speed, 0], (50, 1)), "number": np.full(50, number)}

    batches = learner._batches(
        [rows(6, 1e-4, 0), rows(9, 1e-4, 1), rows(9, 0.05, 2)], np.random.default_rng(0)
    )
    drawn = np.concatenate([next(batches)["number"] for _ in range(400)])
    np.testing.assert_allclose(np.bincount(drawn) / len(drawn), np.array([1, 2, 3]) / 6, atol=0.02)
