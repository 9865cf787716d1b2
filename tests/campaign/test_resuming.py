"""A folder holds the rows of one run, whatever a planner, its traffic or its sensor depends on."""

import argparse
import dataclasses
import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

import odyssey_jax as oj
from odyssey_jax.campaign import episodes, ray_runner
from odyssey_jax.campaign.identity import spot_check
from odyssey_jax.campaign.identity.dependencies import dependencies_of
from odyssey_jax.campaign.identity.manifest import Listed, Manifest
from odyssey_jax.campaign.local_runner import RunConfig
from odyssey_jax.campaign.merge import merge
from odyssey_jax.campaign.scene_list import list_scenes
from odyssey_jax.campaign.store import Store
from odyssey_jax.cli.main import main
from odyssey_jax.episode.tick import as_traffic
from tests.campaign.drivers import Fragile, evaluate
from tests.campaign.test_unscorable import driven

LATE_TICK = spot_check.TICKS + 20


class Cruise(oj.HostPlanner):
    """Its speed comes from the environment, which no hash sees, and later from private attributes too."""

    def __init__(self, weights=(0.0,), gain=0.0, noise=0.0):
        self._weights, self._gain, self._noise = np.array(weights), gain, noise
        self._start, self._random, self._ticks = time.time(), np.random.default_rng(), np.zeros(1)

    def speeds(self, batch):
        late = (np.asarray(batch.obs.tick) > LATE_TICK) * (self._gain + self._weights.sum())
        noise = self._noise * self._random.normal(size=len(late))
        return float(os.environ.get("CRUISE_MPS", 6)) + late + noise

    def plan(self, memory, batch):
        self._ticks += 1
        return memory, self.speeds(batch)[:, None, None] * np.outer(0.5 * np.arange(1, 9), [1, 0, 0])


@pytest.fixture
def run(scenes, tmp_path):
    return lambda planner, out="out", **options: evaluate(
        planner, scenes[:2], width=2, out=tmp_path / out, **options
    )


def unfinish(folder):
    max(folder.glob("episodes/*.zip")).unlink()


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*.*")}


def test_the_same_planner_resumes_after_one_look_at_an_opening(run, tmp_path):
    whole = run(planner := Cruise()).runs
    assert run(again := Cruise()).runs.equals(whole)
    assert again._ticks == spot_check.TICKS + 2
    unfinish(tmp_path / "out")
    assert run(planner).runs.equals(whole)  # with the counter that it has by now


@pytest.mark.parametrize(
    ("changes", "speed", "message"),
    [
        ({"weights": [1.0]}, "6", r"planner\._weights: another value"),
        ({"gain": 1.0}, "6", r"(?s)other drives in procedural-0000 .*planner\._gain"),
        ({}, "6.1", "other drives in procedural-0000"),
    ],
)
def test_another_planner_is_refused(changes, speed, message, run, tmp_path, monkeypatch):
    run(Cruise())
    before = contents(tmp_path)
    monkeypatch.setenv("CRUISE_MPS", speed)
    with pytest.raises(oj.InputError, match=message):
        run(Cruise(**changes))
    assert contents(tmp_path) == before


def test_a_planner_that_is_not_repeatable_resumes_unless_it_has_changed(run, tmp_path, monkeypatch):
    run(Cruise(noise=0.02))
    unfinish(tmp_path / "out")
    assert run(Cruise(noise=0.02)).final
    monkeypatch.setenv("CRUISE_MPS", "12")
    with pytest.raises(oj.InputError, match="other drives"):
        run(Cruise(noise=0.02))


class Local(Cruise):
    """Its private `held` gives its speed in one scene."""

    def __init__(self, scene, held):
        super().__init__()
        self._scene, self._state = scene, {"held": held, "calls": 0}

    def settings(self):
        return {}

    def speeds(self, batch):
        self._state["calls"] += 1
        held = self._state["held"]
        speed = float(held.read_text() if isinstance(held, Path) else np.sum(held))
        return np.array([speed if name == f"{self._scene}/nr" else 6.0 for name in batch.episode])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["float", "int", "list", "array", "file"])
def test_a_value_that_acts_in_one_unsampled_scene_is_refused(kind, scenes, tmp_path):
    def run(speed):
        (file := tmp_path / "speed.json").write_text(str(speed))
        forms = {"float": float(speed), "int": speed, "list": [0.0, speed], "array": np.array([speed])}
        evaluate(Local(scenes[3].name, forms.get(kind, file)), scenes[:4], width=2, out=tmp_path / "out")

    run(12)
    before = contents(tmp_path / "out")
    with pytest.raises(oj.InputError, match=r"(?s)other drives in procedural-0003 .*planner\._state"):
        run(7)
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("count", [1, 2])
def test_a_mended_value_drives_the_failures_again(count, scenes, tmp_path):
    def run(speed, out):
        return evaluate(Local(scenes[0].name, speed), scenes[:count], width=2, out=out).runs

    assert run(np.nan, tmp_path)["status"][0] == "model_fail"
    assert run(12.0, tmp_path).equals(run(12.0, None))


def test_a_value_that_was_checked_replaces_the_earlier_one(scenes, tmp_path):
    def run(speed):
        evaluate(Local(scenes[1].name, speed), scenes[:2], width=2, out=tmp_path)

    run(12.0)
    unfinish(tmp_path)
    run(7.0)
    with pytest.raises(oj.InputError, match="other drives in procedural-0001"):
        run(12.0)


def test_an_array_that_is_drawn_anew_for_each_run_resumes(run, tmp_path):
    run(Cruise(weights=[1e-6, -2e-6]))
    unfinish(tmp_path / "out")
    kept = contents(tmp_path / "out" / "episodes")
    assert run(Cruise(weights=[3e-6, 1e-6])).final
    assert kept.items() < contents(tmp_path / "out" / "episodes").items()


def test_no_row_stays_whose_change_the_planners_scatter_could_hide(run, tmp_path):
    before = run(Cruise(noise=1.0))
    states = [before.drive(name, "nr") for name in before.runs["scene"]]
    after = run(Cruise(noise=1.0, weights=[0.1]))
    assert not any(
        after.drive(name, "nr").equals(one) for name, one in zip(after.runs["scene"], states, strict=True)
    )


def test_the_same_drive_with_another_score_is_refused(run, tmp_path):
    run(Cruise())
    store = Store(tmp_path / "out")
    record = store.read(min(store.records))
    store.add(dataclasses.replace(record, row=record.row | {"RouteDS": record.row["RouteDS"] + 5}))
    with pytest.raises(oj.InputError, match="other drives in procedural-0000"):
        run(Cruise(gain=1e-9))


def test_only_what_names_a_process_or_a_time_is_no_value():
    def changed(one, other):
        planners = oj.HostPlanner(), oj.HostPlanner()
        planners[0]._pid, planners[1]._pid = one, other
        return dependencies_of({"planner": planners[0]}).changed_values(
            dependencies_of({"planner": planners[1]})
        )

    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        assert not changed(one, other)
        assert changed(f"{one}/small", f"{one}/large")
    assert not changed(time.time() - 5, time.time()) and not changed(os.getpid(), time.time_ns())
    for one, other in (
        (3, 4),
        (2**32, 2**33),
        (1e10, 1e11),
        ([1, 23], [12, 3]),
        ([], [0.5]),
        ("left", "right"),
    ):
        assert changed(one, other) == ["planner._pid"]


class Sociable(Cruise):
    """As a network is that normalises over its batch."""

    def speeds(self, batch):
        return super().speeds(batch) + 0.1 * batch.active.sum()


def test_a_planner_that_depends_on_its_batch_resumes(run, tmp_path):
    run(Sociable())
    unfinish(tmp_path / "out")
    assert run(Sociable()).final


def test_shards_that_drive_differently_are_not_merged(run, tmp_path, monkeypatch):
    first, second, out = (tmp_path / name for name in ("1", "2", "out"))
    for index in 1, 2:
        run(Cruise(), str(index), shard=(index, 2))
    merge([first, second], out)
    assert oj.load_results(out).runs.equals(run(Cruise(), "whole").runs)
    run(Cruise(weights=[1.0]), "weights", shard=(2, 2))
    with pytest.raises(oj.InputError, match=r"planner\._weights"):
        merge([first, tmp_path / "weights"], tmp_path / "mixed")

    monkeypatch.setenv("CRUISE_MPS", "7")
    for index in 1, 2:
        run(Cruise(), f"faster{index}", shard=(index, 2))
    with pytest.raises(oj.InputError, match=r"(?s)belongs to another run.*other drives"):
        merge([first, tmp_path / "faster2"], tmp_path / "mixed")
    with pytest.raises(oj.InputError, match=r"(?s)holds another run.*other drives"):
        merge([tmp_path / "faster1", tmp_path / "faster2"], out)


def test_merge_refuses_a_value_that_differs_until_it_is_named(run, tmp_path, capsys):
    for index in 1, 2:
        run(Cruise(gain=1e-9 * index), str(index), shard=(index, 2))
    command = ["merge", str(tmp_path / "1"), str(tmp_path / "2"), "--out", str(tmp_path / "out")]
    assert main(command) == 2 and "--ignore planner._gain" in capsys.readouterr().err
    merge([tmp_path / "1", tmp_path / "2"], tmp_path / "out", ignore=["planner._gain"])
    assert oj.load_results(tmp_path / "out").final


def test_shards_that_one_object_drove_are_merged(run, tmp_path):
    planner = Cruise()
    for index in 1, 2:
        run(planner, str(index), shard=(index, 2))
    merge([tmp_path / "2", tmp_path / "1"], tmp_path / "out")
    assert oj.load_results(tmp_path / "out").final


def test_shards_are_compared_on_scenes_that_can_be_scored(scenes, tmp_path):
    standing = [dataclasses.replace(driven(0.0), name=f"standing-{index}") for index in range(3)]
    evaluate(Cruise(), [*standing, scenes[0]], width=2, out=tmp_path, shard=(1, 2))
    assert list(Manifest.read(tmp_path / "manifest.json").prefixes) == [(scenes[0].name, "nr")]


def test_a_ray_worker_that_drives_differently_stops_the_run(scenes, monkeypatch):
    def setup(**changes):
        traffic = {"nr": as_traffic("nr")}
        return ray_runner._WorkerSetup(
            RunConfig(Cruise(**changes), traffic, oj.Rules.official(), 0, 2), Path.cwd(), {}
        )

    standard = ray_runner._describe(setup(), samples := list_scenes(scenes[0]))
    assert not list(ray_runner._drive(setup(), [], samples, standard))
    with pytest.raises(oj.InputError, match=r"planner\._weights"):
        list(ray_runner._drive(setup(weights=[1.0]), [], samples, standard))
    with pytest.raises(oj.InputError, match=r"other values in planner\._gain.*--shard"):
        list(ray_runner._drive(setup(gain=1.0), [], samples, standard))
    monkeypatch.setenv("CRUISE_MPS", "7")
    with pytest.raises(oj.InputError, match="other drives"):
        list(ray_runner._drive(setup(), [], samples, standard))


def test_another_simulator_is_refused(scenes, unbroken, tmp_path, monkeypatch):
    out = shutil.copytree(unbroken, tmp_path / "out")
    with monkeypatch.context() as patch:
        patch.setattr(episodes, "episode_key", lambda *_: np.zeros(2, np.uint32))
        with pytest.raises(oj.InputError, match="simulator"):
            evaluate(Fragile(), scenes, width=2, out=out)

    manifest = json.loads((out / "manifest.json").read_text())
    del manifest["configuration"]["simulator"]
    (out / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(oj.InputError, match="an earlier release"):
        evaluate(Fragile(), scenes, width=2, out=out)
    assert oj.load_results(out).final


@pytest.mark.slow
def test_the_simulator_is_the_same_wherever_python_is_installed(unbroken, tmp_path):
    (tmp_path / "elsewhere").symlink_to(sys.prefix)
    script = (
        f"import odyssey_jax.api, odyssey_jax.fingerprint as f; print(f.code_hash({episodes.__name__!r}))"
    )
    python = tmp_path / "elsewhere" / Path(sys.executable).relative_to(sys.prefix)
    printed = subprocess.check_output([python, "-c", script], cwd=Path(__file__).parents[2], text=True)
    assert printed.strip() == Manifest.read(unbroken / "manifest.json").configuration["simulator"]


def test_gaussians_count_only_where_they_were_driven_in():
    def manifest(**files):
        scenes = tuple(Listed(name, "hash", None, None) for name in "ab")
        return Manifest("a", {}, scenes, sensor_files={name: {"md5": md5} for name, md5 in files.items()})

    earlier = manifest(a="1", b="damaged")
    assert earlier.differences(manifest(a="1", b="2"), ["a"]) == []
    assert earlier.differences(manifest(a="3", b="2"), ["a"]) == ["scenes with other Gaussians: a"]


FILES = {
    "own_planner.py": """
import pathlib, numpy, odyssey_jax
import own_tuning
class Mine(odyssey_jax.HostPlanner):
    def __init__(self):
        self._checkpoint = pathlib.Path(__file__).with_name("weights.npy")
    def plan(self, memory, batch):
        from own_package.lazy import limit
        return own_tuning.SPEED
""",
    "own_tuning.py": "SPEED = 6",
    "own_package/__init__.py": "",
    "own_package/lazy.py": "from .deep import limit",
    "own_package/deep.py": "limit = 1",
    "own_unused.py": "",
    "weights.npy": "1",
}


@pytest.mark.parametrize(
    ("file", "text", "found"),
    [
        ("own_tuning.py", "SPEED = 7", ["module own_tuning"]),
        ("own_package/deep.py", "limit = 2", ["module own_package.deep"]),
        ("weights.npy", "2", ["planner._checkpoint (file)"]),
        ("own_tuning.py", "# faster?\nSPEED = (6)", []),
        ("own_unused.py", "SPEED = 7", []),
    ],
)
def test_what_a_planner_imports_or_names_counts(file, text, found, tmp_path, monkeypatch):
    (tmp_path / "own_package").mkdir()
    for name, content in FILES.items():
        (tmp_path / name).write_text(content)
    monkeypatch.syspath_prepend(tmp_path)
    planner = importlib.import_module("own_planner").Mine()
    try:
        before = dependencies_of({"planner": planner})
        (tmp_path / file).write_text(text)
        assert before.differences(dependencies_of({"planner": planner})) == [
            f"{n}: other contents" for n in found
        ]
        assert "own_package" not in sys.modules
    finally:
        del sys.modules["own_planner"], sys.modules["own_tuning"]


def test_only_what_a_scripts_traffic_uses_counts(tmp_path):
    def of(gap="2", step="GAP", rest=""):
        script = f"GAP = {gap}\nclass Mine:\n    def step(self):\n        return {step}\n{rest}"
        (tmp_path / "script.py").write_text(script)
        exec(compile(script, tmp_path / "script.py", "exec"), variables := {"__name__": "__main__"})
        return dependencies_of({"traffic": variables["Mine"]()})

    assert of() == of(rest="retry_failed = True")
    assert of().differences(of(gap="3")) == ["GAP (code): other contents"]
    assert of().differences(of(step="-GAP")) == ["Mine.step (code): other contents"]


def test_private_weights_count_wherever_they_lie():
    import torch

    def of(held):
        planner = oj.HostPlanner()
        planner._held = held
        return dependencies_of({"planner": planner})

    def network(bias):
        layer = torch.nn.Linear(1, 1, dtype=torch.bfloat16)
        layer.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.tensor([bias])})
        return torch.nn.Sequential(layer)

    def closure(weights):
        return lambda: weights

    for make in (
        network,
        lambda bias: network(bias).forward,
        lambda bias: {"layers": [argparse.Namespace(bias=np.array([bias]))]},
        lambda bias: closure(np.array([bias])),
    ):
        assert of(make(1.0)) == of(make(1.0))
        assert of(make(1.0)).changed_values(of(make(2.0)))
