"""`odyssey train` on staged crossroads, with a tiny budget. All the runs share their compiled programs."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import filelock
import jax
import numpy as np
import pandas as pd
import pytest

import odyssey_jax as oj
from odyssey_jax.campaign.loading import scorable
from odyssey_jax.campaign.scene_list import list_scenes
from odyssey_jax.cli.main import main
from odyssey_jax.scene.types import Light
from odyssey_jax.world.state import End
from planners.learned import Learned, dagger, load, train, tuning
from tests.planners.crossroads import crossroads

pytestmark = pytest.mark.slow

BUDGET = {"rounds": 4, "drives": 2, "steps": 30, "traffic": "nr"}
OPTIONS = [text for name, value in BUDGET.items() for text in (f"--{name}", str(value))]
# The third round has driven, learned and written its samples, but not its checkpoint.
KILLED_IN_ROUND_3 = """
import os, signal, sys
from odyssey_jax.cli.main import main
from planners.training.checkpoints import RunFolder

save = RunFolder.save
RunFolder.save = lambda *given: os.kill(os.getpid(), signal.SIGKILL) if given[1] == 3 else save(*given)
main(sys.argv[1:])
"""


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    for scene in (
        crossroads("straight"),
        crossroads("turn", turns=True, start_lane=1),
        crossroads("red", lights=[(0, Light.RED), (170, Light.GREEN)]),
    ):
        oj.save_scene(scene, folder / f"{scene.name}.scene.npz")
    return folder


@pytest.fixture(scope="module")
def unbroken(scenes):
    return train(scenes, **BUDGET)


@pytest.fixture(scope="module")
def killed(scenes, unbroken, tmp_path_factory):
    """It comes second, to find its programs in the cache."""
    out = tmp_path_factory.mktemp("killed")
    script = [sys.executable, "-c", KILLED_IN_ROUND_3, "train", scenes, "--out", out, *OPTIONS]
    assert subprocess.run(script).returncode == -signal.SIGKILL
    return out


@pytest.fixture
def out(killed, tmp_path):
    return shutil.copytree(killed, tmp_path / "run")


def refusal(capsys, *arguments):
    assert main(["train", *map(str, arguments)]) == 2
    return capsys.readouterr().err


def test_the_losses_fall(unbroken):
    history = unbroken[1]
    assert history["round"].tolist() == np.repeat([1, 2, 3, 4], 30).tolist()
    assert history["surrogate"].isna().all()
    assert (
        history[["loss", "way", "accel"]][-10:].mean() < history[["loss", "way", "accel"]][:3].mean() / 2
    ).all()


def test_a_killed_run_resumes_to_the_same_weights(scenes, unbroken, out, capsys):
    (out / "checkpoints" / "3.orbax-checkpoint-tmp").mkdir()  # what a kill while saving leaves
    assert not (out / "planner.npz").exists()
    for done, rounds in ((2, 2), (4, 0)):
        assert main(["train", str(scenes), "--out", str(out), *OPTIONS]) == 0
        printed = capsys.readouterr().out
        assert f"Resuming after round {done} of 4" in printed and printed.count("Round") == rounds
        jax.tree.map(np.testing.assert_array_equal, load(out / "planner.npz"), unbroken[0])
        np.testing.assert_allclose(pd.read_csv(out / "history.csv")["loss"], unbroken[1]["loss"], rtol=1e-4)
        assert not (out / "lessons").exists()


def test_a_drive_that_overflows_is_driven_again_in_the_next_class(scenes, monkeypatch):
    """Both classes are given the same shapes, and so one compiled program."""
    rules = oj.Rules.official()
    tables = [ready for _, ready in scorable(list_scenes(scenes), rules, reactive=False)]

    def speeds():
        options = {"traffic": "nr", "expert_share": 1.0, "rng": np.random.default_rng(0)}
        return np.sort(dagger.collect(Learned(), tables, rules, **options).control.road[:, 0])

    class Cramped(dagger.Simulator):
        def __init__(self, size, *arguments, **options):
            super().__init__(dagger.LEAST_SIZE, *arguments, **options)
            sizes.append(size)
            self.ticks = 0

        def ends(self):
            ends, self.ticks = super().ends(), self.ticks + 1
            ends[1] = End.OVERFLOW if len(sizes) == 1 and self.ticks == 40 else ends[1]
            return ends

    sizes, unhindered = [], speeds()
    monkeypatch.setattr(dagger, "Simulator", Cramped)
    np.testing.assert_allclose(speeds(), unhindered, atol=0.02)
    assert sizes == ["standard", "large"]


def test_a_row_that_is_free_takes_the_next_scene(scenes):
    """The expert drives the same in a mirror, so each drive of one scene has the same speeds."""
    rules = oj.Rules.official()
    ((_, tables),) = scorable(list_scenes(scenes / "red.scene.npz"), rules, reactive=False)
    options = {"traffic": "nr", "expert_share": 1.0, "rng": np.random.default_rng(0)}
    samples = dagger.collect(Learned(), [tables] * (dagger.WIDTH + 1), rules, **options)
    speeds = 5 * samples.control.road[:, 0].astype(float)
    count = round(len(speeds) / (dagger.WIDTH + 1))
    np.testing.assert_allclose(speeds[-count:][:20], speeds[:20], atol=1.0)  # its samples fall on other ticks
    assert speeds[-count:].min() < 0.5 < 8 < speeds[-count:].max()


def test_irregular_scenes_join_the_others(scenes, tmp_path):
    options = ["--out", str(tmp_path), "--rounds", "1", "--steps", "1", "--traffic", "nr"]
    assert main(["train", str(scenes), "--irregular", "2", *options]) == 0
    assert [scene.name for scene in oj.load_scenes(tmp_path / "scenes")] == [
        "irregular-0000",
        "irregular-0001",
    ]
    assert json.loads((tmp_path / "training.json").read_text())["scenes"].startswith("5 with")


def test_a_result_that_the_user_has_changed_is_kept(scenes, out, capsys):
    (out / "history.csv").write_text("my notes")
    assert "history.csv exists and has other content" in refusal(capsys, scenes, "--out", out, *OPTIONS)
    assert (out / "history.csv").read_text() == "my notes"


def test_another_seed_gives_other_weights(scenes, unbroken):
    other = train(scenes, **BUDGET, seed=1)[0]
    assert not np.allclose(other.weights["rivals"]["kernel"], unbroken[0].weights["rivals"]["kernel"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--seed", "1"], "seed 0, not 1"),
        (["--planner", "learned-command"], "planner learned, not learned-command"),
        (["--start", "learned"], "start None, not"),
    ],
)
def test_the_folder_of_another_run_is_refused(scenes, out, capsys, options, message):
    error = refusal(capsys, scenes, "--out", out, *OPTIONS, *options)
    assert "holds another run" in error and message in error


def test_other_scenes_make_another_run(scenes, out, capsys):
    assert "scenes 3 with the hash" in refusal(capsys, scenes / "red.scene.npz", "--out", out, *OPTIONS)
    assert "other scenes" in refusal(capsys, "--generate", 3, "--out", out, *OPTIONS)
    assert "other scenes" in refusal(capsys, scenes, "--irregular", 3, "--out", out, *OPTIONS)


def test_an_unusable_folder_is_refused(scenes, out, capsys):
    def error(folder=out):
        return refusal(capsys, scenes, "--out", folder, *OPTIONS)

    manifest = out / "training.json"
    with filelock.FileLock(out / ".lock"):
        assert "another process" in error()
    assert "not a folder" in error(manifest)
    (out / "lessons" / "1.npz").write_bytes(b"")
    assert "1.npz is missing or damaged" in error()
    for file in (out / "checkpoints" / "2").rglob("*"):
        if file.is_file():
            file.write_bytes(b"")
    assert "2 is missing or damaged" in error()
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 0}))
    assert "checkpoints of format 0" in error()
    manifest.write_text("[]")
    assert "training.json is damaged" in error()
    manifest.unlink()
    assert "no training.json" in error()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--steps", "0"], "steps must be a whole number from 1"),
        (["--seed", "-1"], "seed must be"),
        (["--traffic", "nr,heavy"], "nr, r or both"),
        (["--rounds", "0"], "nothing to train"),
        (["--rounds", "0", "--fine-tune", "1"], "a trained planner to start from"),
        (["--generate", "0"], "at least 1"),
        (["--irregular", "-1"], "a count from 0"),
        (["--irregular", "2", "--planner", "ltf", "--dataset", "data"], "cannot go with"),
        (["scenes", "--generate", "4"], "in the place of scene files"),
        (["--start", "learned-command"], "starts from a Learned, not a LearnedCommand"),
        (["--start", "expert"], "cannot read the planner expert"),
        (["nowhere"], "nowhere"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, capsys, options, message):
    assert message in refusal(capsys, *options, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "arguments",
    [{"planner": "expert"}, {"steps": 1.5}, {"scenes": []}, {"traffic": ()}, {"start": "learned"}],
)
def test_the_function_checks_its_arguments(arguments):
    with pytest.raises(oj.InputError):
        train(**arguments)


def test_fine_tuning_raises_the_surrogate_of_the_scene_that_it_drives(unbroken):
    scene = crossroads("turn", turns=True, start_lane=1)
    tuned, history = train(scene, rounds=0, fine_tune=4, traffic="nr", start=unbroken[0])
    assert history["round"].tolist() == [1, 2, 3, 4] and history["loss"].isna().all()
    assert history["surrogate"].iloc[-1] > history["surrogate"].iloc[0]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tuned))


@pytest.mark.parametrize("end", [End.TIME_LIMIT, End.OVERFLOW])
def test_a_drive_without_a_score_is_an_overflow_only_if_it_ended_as_one(monkeypatch, end):
    nan = np.float32("nan")
    found = SimpleNamespace(log_surrogate=nan, surrogate=nan, exact=SimpleNamespace(RouteDS=nan))
    monkeypatch.setattr(tuning, "begin", lambda *_: None)
    monkeypatch.setattr(tuning, "smooth_drive", lambda *_: (found, SimpleNamespace(end=np.int32(end))))
    *_, overflows = jax.jit(lambda planner: tuning._gradient.__wrapped__(planner, (), None, "nr"))(Learned())
    assert overflows == (end == End.OVERFLOW)


def test_a_training_folder_of_format_1_resumes(tmp_path, capsys):
    released = Path(__file__).parents[1] / "released"
    out = shutil.copytree(released / "training_1", tmp_path / "run")
    scene = released / "scene_1.scene.npz"
    history = train(scene, rounds=2, drives=1, steps=30, traffic="nr", out=out, progress=True)[1]
    assert "Resuming after round 1 of 2" in capsys.readouterr().out
    assert history["loss"][30:33].mean() < history["loss"][:3].mean() / 2  # it has kept what it had learned
