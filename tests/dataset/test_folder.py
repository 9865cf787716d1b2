"""Resuming, shards, refusing, and reading with and without this package."""

import dataclasses
import io
import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import odyssey_jax as oj
from odyssey_jax.cli.main import main
from odyssey_jax.dataset import episode_files, read, writing
from odyssey_jax.dataset.reading import check_fits
from odyssey_jax.files import locked
from planners.route import RouteFollower
from tests.dataset.stand_ins import CAMERAS, Clock, Straight, contents, record


@pytest.fixture
def copy(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "copy")


def test_an_interrupted_recording_resumes_to_the_same_files(scenes, plain, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        record(scenes, out=tmp_path, sensor=Clock(dies_after=0))
    (kept,) = set(read(tmp_path, "scene")["scene"])
    (tmp_path / "data" / ".killed.part").write_bytes(b"PAR1")
    (tmp_path / "notes.txt").write_text("mine")
    # The stand-in's own switch is part of what it is known by.
    manifest = json.loads((tmp_path / "dataset.json").read_text())
    del manifest["dependencies"]["values"]["sensor._dies_after"]
    (tmp_path / "dataset.json").write_text(json.dumps(manifest))

    episodes = record(scenes, out=tmp_path, sensor=(sensor := Clock()))
    assert contents(tmp_path) == contents(plain) and len(list((tmp_path / "data").iterdir())) == 3
    assert kept not in {name for name, _ in sensor._drawn} and (tmp_path / "notes.txt").read_text() == "mine"
    assert episodes["rows"].sum() == len(read(plain, "tick")["tick"])


def test_shards_add_up_and_a_copy_is_read_once(scenes, plain, tmp_path):
    for index in (1, 2):
        record(scenes, out=tmp_path / str(index), shard=(index, 2))
    assert [len(contents(tmp_path / name)) for name in "12"] == [2, 1]
    assert contents([tmp_path / "1", tmp_path / "2"]) == contents(plain)
    assert len(episode_files([tmp_path / "1", plain, tmp_path / "2"])) == 3


def test_a_folder_takes_more_scenes_and_more_drives_from_the_same_objects(scenes, tmp_path):
    same = {"teacher": Straight(), "sensor": Clock(), "duration_s": 1}
    record(scenes[:1], out=tmp_path, **same)
    before = contents(tmp_path)
    assert len(record(scenes, out=tmp_path, drives=2, **same)) == 6 == len(contents(tmp_path))
    assert before.items() <= contents(tmp_path).items()


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"seed": 1}, "seed: 0, not 1"),
        ({"teacher": RouteFollower(speed_mps=5.0)}, "teacher.parameters.speed_mps"),
        ({"driver": Straight()}, "driver"),
        ({"period_s": 1.0}, "period_ticks"),
        ({"cameras": oj.Cameras(scale=0.01)}, "cameras.names"),
        ({"sensor": Clock(refuses=("x",))}, "sensor._refuses"),
    ],
)
def test_another_run_is_refused(scenes, plain, copy, other, message):
    with pytest.raises(oj.InputError, match=f"(?s)holds another data set.*{message}"):
        record(scenes, out=copy, **other)
    assert contents(copy) == contents(plain)
    assert (copy / "dataset.json").read_text() == (plain / "dataset.json").read_text()


def test_other_scenes_are_refused(scenes, copy):
    with pytest.raises(oj.InputError, match="scenes left out"):
        record(scenes[1:], out=copy)
    with pytest.raises(oj.InputError, match="scenes with other contents"):
        record([dataclasses.replace(scenes[0], tracks=()), *scenes[1:]], out=copy)


def test_a_folder_that_is_in_use_or_not_ours_is_left_alone(scenes, copy, tmp_path):
    with locked(copy), pytest.raises(oj.InputError, match="another process"):
        record(scenes, out=copy)
    (copy / "dataset.json").write_text('{"mine": 1}')
    with pytest.raises(oj.InputError, match="not the manifest of a data set"):
        record(scenes, out=copy)
    assert (copy / "dataset.json").read_text() == '{"mine": 1}'
    (copy / "dataset.json").unlink()
    with pytest.raises(oj.InputError, match="has data but no"):
        record(scenes, out=copy)


def test_a_scene_that_cannot_be_read_or_drawn_is_reported_and_tried_again(scenes, tmp_path):
    files = [tmp_path / f"{number}.scene.npz" for number in range(3)]
    for scene, file in zip(scenes, files, strict=True):
        oj.save_scene(scene, file)
    files[0].write_bytes(b"damaged")
    same = {"out": tmp_path / "out", "teacher": Straight(), "sensor": Clock(refuses=(scenes[1].name,))}
    assert record(files, **same)["status"].tolist() == ["input_missing", "input_missing", "complete"]
    oj.save_scene(scenes[0], files[0])
    assert record(files, **same)["status"].tolist() == ["complete", "input_missing", "complete"]


def test_a_name_stays_text(scenes, tmp_path):
    name = "../a+b Straße"
    record(dataclasses.replace(scenes[0], name=name), out=tmp_path, teacher=Straight(), duration_s=1)
    assert set(read(tmp_path, "scene")["scene"]) == {name}
    with pytest.raises(oj.InputError, match="scenes left out"):
        record(scenes[0], out=tmp_path, teacher=Straight(), duration_s=1)


def test_pyarrow_and_pillow_alone_read_the_same(plain):
    table, ours = pq.read_table(plain / "data"), read(plain)
    np.testing.assert_array_equal(np.array(table["plan"].to_pylist(), np.float32), ours["plan"])
    for column, wanted in ("image_CAM_F0", ours["images"][:, 1]), ("bev_bits", ours["bev_bits"]):
        pictures = [Image.open(io.BytesIO(image["bytes"])) for image in table[column].to_pylist()]
        np.testing.assert_array_equal(pictures, wanted)


def test_row_groups_and_jpeg_keep_the_rows(scenes, plain, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "GROUP_BYTES", 7 * 6 * CAMERAS.width * CAMERAS.height)
    record(scenes[0], out=tmp_path, jpeg_quality=95)
    (file,) = episode_files(tmp_path)
    ours, wanted = read(file), read(plain / "data" / file.name)
    assert pq.read_metadata(file).num_row_groups > 2
    np.testing.assert_allclose(ours.pop("images").astype(int), wanted.pop("images"), atol=2)
    np.testing.assert_equal(ours, wanted)


def test_reading_names_what_is_wrong(scenes, copy, tmp_path):
    record(
        scenes[0],
        out=tmp_path / "small",
        teacher=Straight(plan_dt=0.25),
        driver=Straight(),
        cameras=None,
        duration_s=1,
    )
    for paths, columns, message in [
        (tmp_path / "none", None, "no such file"),
        (tmp_path, None, "not a data set"),
        (copy, ["boxes"], "no column 'boxes'.*actors"),
        ([copy, tmp_path / "small"], ["plan"], r"shape \(16, 3\)"),
        ([copy, tmp_path / "small"], ["images"], "other cameras"),
    ]:
        with pytest.raises(oj.InputError, match=message):
            read(paths, columns)
    file = episode_files(copy)[1]
    whole = file.read_bytes()
    for damaged in whole[:-100], whole[:2000] + bytes([whole[2000] ^ 1]) + whole[2001:]:
        file.write_bytes(damaged)
        with pytest.raises(oj.InputError, match="delete it and record again"):
            read(copy)
    (copy / "dataset.json").write_text('{"format_version": 99}')
    with pytest.raises(oj.InputError, match="upgrade"):
        read(copy)


class Hasty(Straight):
    def plan(self, memory, batch):
        return memory, super().plan(memory, batch)[1][:, :8]


def test_plans_of_one_shape_and_another_spacing_are_not_mixed(scenes, plain, tmp_path):
    record(scenes[0], out=tmp_path, teacher=Hasty(plan_dt=0.25), driver=Straight(), duration_s=1)
    assert read(tmp_path, "plan")["plan"].shape == (2, 8, 3) and read([plain, tmp_path], "images")
    with pytest.raises(oj.InputError, match=r"0\.25 s and 0\.5 s apart"):
        read([plain, tmp_path], "plan")
    check_fits(episode_files(plain), CAMERAS.names, 0.5)
    with pytest.raises(oj.InputError, match=r"poses 0\.25 s apart"):
        check_fits(episode_files([plain, tmp_path]), CAMERAS.names, 0.5)


def test_a_network_is_not_trained_on_other_cameras(plain, capsys):
    assert main(["train", "--planner", "ltf", "--dataset", str(plain), "--out", str(plain / "run")]) == 2
    assert "has the cameras CAM_L0,CAM_F0, and the network reads" in capsys.readouterr().err


def test_the_command(scenes, plain, tmp_path, capsys):
    oj.save_scene(scenes[0], file := tmp_path / "one.scene.npz")
    command = ["dataset", str(file), "--out", str(tmp_path / "out"), "--teacher", "route", "--width", "2"]
    assert main([*command, "--cameras", "none"]) == 0
    ours = read(tmp_path / "out")
    assert f"{len(ours['tick'])} rows from 1 of 1 episodes" in capsys.readouterr().out
    np.testing.assert_equal(ours, read(episode_files(plain)[0], list(ours)))
    assert main([*command, "--cameras", "none", "--perturb", "0.3"]) == 2
    assert main([*command, "--perturb-offset-m", "1"]) == 2
    assert "needs --perturb" in capsys.readouterr().err
