"""Which frames and cameras give pairs, and the folder that is made from a schematic log."""

import collections
import dataclasses
import functools
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from odyssey_jax.cli.main import main
from odyssey_jax.errors import InputError
from odyssey_jax.generate.procedural import procedural_scene
from render_bridge.fixer import make_pairs
from render_bridge.fixer.pairs import index
from render_bridge.fixer.pairs.degradations import Degradations, exposed_as, shows_too_little
from render_bridge.fixer.pairs.gap import clear_of_tests
from render_bridge.fixer.pairs.plan import Choices, plans, unseen_cameras
from render_bridge.fixer.training.run import _listed
from render_bridge.logs import Lens, Photo, SensorLog
from render_bridge.logs.poses import upright
from render_bridge.quality import psnr
from render_bridge.reconstruct.fit import Fit
from render_bridge.reconstruct.schematic import schematic_log

NUPLAN_YAWS = {"F0": 0, "L0": 55, "R0": -55, "L1": 111, "R1": -111, "L2": 141, "R2": -141, "B0": 180}
LOOKING_AHEAD = np.array([[0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1.0]])
USUAL = {"scale": 1, "steps": None, "frame_share": 1, "test_share": 0.2, "gap_m": 20, "seed": 0}
SMALL = {"steps": 60, "frame_share": 1, "test_share": 0.4, "gap_m": 2, "progress": False}


def drive(x, name="drive", yaws=(("front", 0),)):
    """A log without pixels, along the x axis."""
    places, lens = np.outer(x, [1.0, 0, 0]), Lens(width=32, height=32, fx=30, fy=30, cx=16, cy=16)
    photos = [
        Photo(frame=frame, camera=camera, time_s=frame, lens=lens, camera_to_world=pose, pixels=None)
        for camera, yaw in yaws
        for frame, pose in enumerate(upright(places, np.full(len(x), np.radians(yaw))) @ LOOKING_AHEAD)
    ]
    return SensorLog(
        name=name,
        frames=np.arange(len(x)),
        times_s=np.arange(float(len(x))),
        lidar_to_world=upright(places, np.zeros(len(x))),
        photos=tuple(photos),
        sweeps={},
        lidar_to_ego=np.eye(4),
    )


def frames(logs, kind, **changes):
    planned = plans(logs, Choices(**USUAL | {"test_logs": (), "unseen": None} | changes))
    return [sorted({photo.frame for photo in plan.photos[kind]}) for plan in planned]


def test_the_test_is_the_end_of_the_road_and_a_gap_parts_it_from_training():
    log = drive(np.r_[0:100:10, [100] * 20])  # it waits at the end, which is no more road
    assert frames([log], index.ASIDE) == [list(range(8, 30))]
    assert frames([log], index.HELD_OUT) == [[10, 14, 18, 22, 26]]
    assert frames([log], index.CYCLE) == frames([log], index.UNDER_TRAINED) == [list(range(6))]
    assert len(frames([log], index.CYCLE, frame_share=0.5)[0]) == 3
    assert frames([log], index.CYCLE, test_share=0) == [list(range(30))]


@pytest.mark.parametrize(("first", "every"), [(1, 2), (0, 4), (2, 4)])
def test_a_fourth_of_the_tests_photographs_is_held_out_whichever_frames_have_one(first, every):
    log = drive(np.arange(160.0))
    log = dataclasses.replace(log, photos=log.photos[first::every])
    (held_out,), (test,) = frames([log], index.HELD_OUT), frames([log], index.ASIDE)
    assert len(held_out) == len(test) / 4 and set(np.diff(held_out)) == {4 * every}


def test_a_place_that_the_drive_passes_twice_is_not_trained_on():
    there_and_back = drive(np.r_[0:100:10, 100:-1:-10])
    assert frames([there_and_back], index.CYCLE) == [list(range(7, 14))]  # the test is from 40 m back to 0


@pytest.mark.parametrize(("origin", "trained"), [(0, range(10)), (600_000, range(3))])
def test_a_test_log_keeps_others_off_its_road_if_they_share_a_map(origin, trained):
    logs = [drive(origin + np.r_[0:100:10], "a"), drive(origin + np.r_[50:150:10], "b")]
    assert frames(logs, index.CYCLE, test_logs=("b",)) == [list(trained), []]
    assert frames(logs, index.ASIDE, test_logs=("b",)) == [[], list(range(10))]


@pytest.fixture
def unfitted(monkeypatch):
    """`make_pairs`, with grey images in the place of fits."""

    def first_fit(fits):
        for kind, photos in fits.plan.photos.items():
            for pair in (fits._pair(kind, photo) for photo in photos):
                for file in pair.rendering, pair.photograph:
                    index.write_png(file, np.full((32, 32, 3), 128, np.uint8))

    monkeypatch.setattr(Degradations, "first_fit", first_fit)
    monkeypatch.setattr(Degradations, "cycle", lambda fits: None)
    monkeypatch.setattr("render_bridge.fixer.pairs.run._checked", lambda log, scale: log)
    return functools.partial(make_pairs, frame_share=1, progress=False)


@pytest.mark.parametrize(
    ("name", "origin", "left_out"), [("a", 0, range(6, 13)), ("b", 600_000, range(6, 13)), ("b", 0, ())]
)
def test_no_folder_trains_on_the_test_of_another(unfitted, tmp_path, name, origin, left_out):
    """The first has its test from 80 to 100 m, and the second is of the same log, map, or neither."""
    first = unfitted([drive(origin + np.r_[0:200:10], "a")], tmp_path / "first", frames=slice(11))
    second = unfitted([drive(origin + np.r_[0:200:10], name)], tmp_path / "second", test_share=0)
    assert clear_of_tests(first + second) == first + [pair for pair in second if pair.frame not in left_out]
    assert _listed([tmp_path / "first", tmp_path / "second"]) == clear_of_tests(first + second)


def test_overwriting_leaves_nothing_of_a_log_that_is_dropped_so_it_can_come_back(unfitted, tmp_path):
    logs = [drive(np.r_[0:100:10], name) for name in "ab"]
    pairs = unfitted(logs, tmp_path)
    for file in "b.gaussians.npz", "b.scene.npz", "cycle/front/.killed.part":
        (tmp_path / "b" / file).touch()
    unfitted(logs[:1], tmp_path, overwrite=True)
    assert not (tmp_path / "b").exists() and unfitted(logs, tmp_path, overwrite=True) == pairs


@pytest.mark.parametrize(
    ("cameras", "unseen"),
    [(NUPLAN_YAWS, ("L2", "R2")), (["F0", "L0", "R0"], ("L0",)), (["F0", "B0"], ("B0",)), (["L2"], ())],
)
def test_the_unseen_cameras_are_the_papers_or_the_nearest_to_them(cameras, unseen):
    assert unseen_cameras(drive([0, 10], yaws=[(name, NUPLAN_YAWS[name]) for name in cameras])) == unseen


@pytest.mark.parametrize(
    ("names", "changes", "cause"),
    [
        ("a", {"gap_m": 500}, "none is left"),
        ("a", {"test_logs": ("a",)}, "none is left"),
        ("a", {"test_logs": ("b",)}, "none of the logs"),
        ("aA", {}, "two logs are named"),
        ("a", {"unseen": ("front",)}, "every camera"),
        ("a", {"unseen": ("rear",)}, "no camera 'rear'"),
        ("a", {"frame_share": 0}, "share of the frames"),
        ("a", {"test_share": float("nan")}, "test's share"),
    ],
)
def test_a_plan_that_cannot_work_is_refused(names, changes, cause):
    with pytest.raises(InputError, match=cause):
        frames([drive(np.r_[0:100:10], name) for name in names], index.CYCLE, **changes)


def test_nvidias_list_has_every_pair_and_the_papers_shares():
    counts = {"under_trained": 40, "cycle": 40, "cross_reference": 10, "held_out": 3, "aside": 5}
    pairs = [index.Pair(Path("pairs"), kind, "log", "c", at) for kind in counts for at in range(counts[kind])]
    train, test = index.nvidia_list(pairs).values()
    kinds = collections.Counter(Path(entry["image"]).parts[-3] for entry in train.values())
    assert kinds == {"under_trained": 40, "cycle": 53, "cross_reference": 40}
    assert len({entry["image"] for entry in train.values()}) == 90 and len(test) == 3
    assert next(iter(test.values())) == {
        "image": str(Path.cwd() / "pairs/log/held_out/c/000.png"),
        "target_image": str(Path.cwd() / "pairs/log/photographs/c/000.png"),
        "prompt": "remove degradation",
    }


def test_a_handful_of_pairs_does_not_fill_a_share():
    kinds = ["cycle"] * 100 + ["cross_reference"]
    assert set(
        index.repeats([index.Pair(Path(), kind, "", "", at) for at, kind in enumerate(kinds)]).values()
    ) == {1, 4}


def test_an_unseen_camera_gets_its_photographs_exposure():
    photograph = 2 * np.random.default_rng(0).integers(100, size=(8, 8, 3), dtype=np.uint8)
    rendering, mask = photograph // np.array([[[2, 1, 2]]], np.uint8), np.ones((8, 8), bool)
    rendering[0], mask[0] = 255, False
    assert np.array_equal(exposed_as(rendering, photograph, mask)[1:], photograph[1:])


@pytest.mark.parametrize(("empty_rows", "dropped"), [(4, False), (12, True)])
def test_a_rendering_that_is_mostly_empty_is_no_pair(tmp_path, empty_rows, dropped):
    image = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    index.write_png((pair := index.Pair(tmp_path, "cross_reference", "log", "c", 0)).photograph, image)
    image[:empty_rows] = 128
    index.write_png(pair.rendering, image)
    assert shows_too_little(pair) == dropped


@pytest.fixture(scope="module")
def log():
    """A bonnet hides the front camera's lowest rows and a corner. A twin with three images sees the same."""
    made = schematic_log(procedural_scene(0, rows=30), every=3, scale=0.03)
    twins = [dataclasses.replace(photo, camera="twin") for photo in made.photos[:3]]
    mask = np.ones((32, 58), bool)
    mask[28:], mask[24:, :5] = False, False
    return dataclasses.replace(made, photos=(*made.photos, *twins), masks={"CAM_F0": mask})


@pytest.fixture(scope="module")
def pairs(log, tmp_path_factory):
    return make_pairs([log], tmp_path_factory.mktemp("pairs"), **SMALL)


@pytest.mark.slow
def test_each_rendering_shows_the_view_of_its_photograph_but_for_those_aside(log, pairs):
    scores = collections.defaultdict(list)
    for pair in pairs:
        scores[pair.kind].append(psnr(*pair.images(), pair.shown()))
    mean = {kind: np.mean(own) for kind, own in scores.items()}
    assert mean["under_trained"] > mean["cycle"] > mean["aside"] + 2 < mean["held_out"]
    assert mean["cross_reference"] > mean["aside"] + 2
    assert {pair.camera for pair in pairs if pair.kind == "cross_reference"} == {"twin"}
    first = min(pair for pair in pairs if pair.kind == "cycle")
    assert np.array_equal(first.images()[1], (log.image(log.photos[0]) * log.masks["CAM_F0"][..., None])[:28])
    assert index.read_pairs(first.folder) == pairs
    assert all(
        Image.open(one["image"])
        for one in json.loads((first.folder / "data.json").read_text())["train"].values()
    )


@pytest.mark.slow
def test_a_run_that_is_cut_short_resumes_to_the_same_images(log, pairs, tmp_path, monkeypatch):
    step, steps = Fit._step, []

    def failing(fit):
        steps.append(fit.steps)
        if len(steps) in (45, 80):  # between two stops of the first fit, and in the cycle
            raise KeyboardInterrupt
        step(fit)

    monkeypatch.setattr(Fit, "_step", failing)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            make_pairs([log], tmp_path, **SMALL)
        assert main(["fixer", "train", str(tmp_path), "--out", str(tmp_path / "refiner")]) == 2
    resumed, taken = make_pairs([log], tmp_path, **SMALL), len(steps)
    assert steps[45] > 25 and not list(tmp_path.glob("*/unfinished"))
    assert [pair.rendering.read_bytes() for pair in resumed] == [
        pair.rendering.read_bytes() for pair in pairs
    ]
    assert make_pairs([log], tmp_path, **SMALL) == resumed and len(steps) == taken

    with pytest.raises(InputError, match="other settings"):
        make_pairs([log], tmp_path, **SMALL | {"steps": 5})
    (notes := resumed[0].rendering.with_name("notes.txt")).write_text("mine")
    fewer = make_pairs([log], tmp_path, cameras=["CAM_F0"], overwrite=True, **SMALL | {"steps": 5})
    assert notes.exists() and not list(tmp_path.glob("*/*/twin/*"))
    assert {pair.kind for pair in fewer} == {"under_trained", "cycle", "held_out", "aside"}


@pytest.mark.slow
def test_one_camera_is_warned_of_and_a_users_folder_is_spared(log, tmp_path, caplog):
    (tmp_path / "data.json").write_text("mine")
    with pytest.raises(InputError, match="other files"):
        make_pairs([log], tmp_path, cameras=["CAM_F0"], overwrite=True, **SMALL)
    assert "one camera, so it gives no cross-reference" in caplog.text
    assert (tmp_path / "data.json").read_text() == "mine"
