import dataclasses
import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

from odyssey_jax.errors import InputError
from odyssey_jax.generate.procedural import procedural_scene
from odyssey_jax.scene import file as scene_file
from odyssey_jax.scene.encoding import pack, unpack
from odyssey_jax.scene.file import file_name, load_scene, save_scene, scene_files, scene_hash
from odyssey_jax.scene.types import Area, AreaKind
from tests.scene import crossroads


@pytest.fixture(scope="module")
def scene():
    """One that uses every optional field."""
    scene = procedural_scene(3, rows=120, live_actors=8)
    yard = Area(id="yard", kind=AreaKind.CARPARK, polygon=shapely.box(0, 0, 9, 9) - shapely.box(3, 3, 4, 4))
    return replace(
        scene,
        name="Straße 7/東",
        ego=replace(scene.ego, yaw_rate=np.linspace(-1, 1, 120), command=np.arange(120) % 4),
        road=replace(scene.road, areas=(*scene.road.areas, yard)),
        signals=(replace(scene.signals[0], xy=None), *scene.signals[1:]),
        route=replace(scene.route, scored_signals=scene.route.roadblocks[1:2]),
        tags=("left-turn",),
    )


@pytest.fixture
def saved(scene, tmp_path):
    save_scene(scene, tmp_path / "a.scene.npz")
    return tmp_path / "a.scene.npz"


def assert_same(new, old):
    if dataclasses.is_dataclass(old):
        assert_same(tuple(vars(new).values()), tuple(vars(old).values()))
    elif isinstance(old, tuple):
        for pair in zip(new, old, strict=True):
            assert_same(*pair)
    elif isinstance(old, np.ndarray):
        np.testing.assert_array_equal(new, old)
        assert new.dtype.kind == old.dtype.kind
    else:
        assert new == old


def rewrite(path, name, change):
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for member, content in members.items():
            archive.writestr(member, change(content) if member == name else content)


def test_every_field_survives_the_file(scene, saved):
    assert_same(load_scene(saved), scene)
    assert scene_hash(load_scene(saved)) == scene_hash(scene)


def test_a_scene_without_tracks_or_signals_survives(tmp_path):
    scene = crossroads.scene()
    save_scene(scene, tmp_path / "a.scene.npz")
    assert_same(load_scene(tmp_path / "a.scene.npz"), scene)


def test_equal_scenes_give_equal_bytes_and_a_millimetre_changes_the_hash(scene, saved, tmp_path):
    save_scene(load_scene(saved), tmp_path / "b.scene.npz")
    assert (tmp_path / "b.scene.npz").read_bytes() == saved.read_bytes()
    assert scene_hash(replace(scene, ego=replace(scene.ego, xy=scene.ego.xy + 1e-3))) != scene_hash(scene)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.floats(allow_nan=False)) | st.lists(st.integers(-(2**40), 2**40).map(lambda n: n / 256)))
def test_packing_keeps_every_bit(values):
    column = np.array(values, np.float64)
    assert unpack(*pack(column)).tobytes() == column.tobytes()


def test_an_invalid_scene_does_not_replace_a_saved_one(scene, saved):
    before = saved.read_bytes()
    with pytest.raises(InputError):
        save_scene(replace(scene, name=""), saved)
    assert [path.read_bytes() for path in saved.parent.iterdir()] == [before]


def test_a_newer_format_says_to_upgrade(saved):
    rewrite(saved, "scene.json", lambda _: json.dumps({"format_version": scene_file.FORMAT_VERSION + 1}))
    with pytest.raises(InputError, match=r"a\.scene\.npz: it has scene format 3.*upgrade"):
        load_scene(saved)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda content: b"", "the file is empty"),
        (lambda content: content[: len(content) // 2], "truncated"),
        (lambda content: content[:999] + bytes(50) + content[1049:], "damaged"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(saved, change, cause):
    saved.write_bytes(change(saved.read_bytes()))
    with pytest.raises(InputError, match=rf"a\.scene\.npz: .*{cause}"):
        load_scene(saved)


def test_another_npz_file_is_not_taken_for_a_scene(tmp_path):
    np.savez(tmp_path / "route.npz", xy=np.zeros(3))
    with pytest.raises(InputError, match="not a scene file"):
        load_scene(tmp_path / "route.npz")


def test_the_size_limit_holds_on_disk_and_unpacked(saved, monkeypatch):
    monkeypatch.setattr(scene_file, "MAX_FILE_BYTES", saved.stat().st_size)
    with pytest.raises(InputError, match=r"it unpacks to .* the limit is"):
        load_scene(saved)
    monkeypatch.setattr(scene_file, "MAX_FILE_BYTES", 100)
    with pytest.raises(InputError, match=r"the file has .* the limit is"):
        load_scene(saved)


def test_file_names_are_safe_and_distinct_even_where_case_is_ignored():
    names = ["scene-1", "Scene-1", "scene 1", "scene_1", "../scene-1", "a/b", "con", ".", "東", "x" * 999]
    files = [file_name(name) for name in names]
    assert files[0] == "scene-1.scene.npz"
    assert len({file.lower() for file in files}) == len(names)
    assert not any("/" in file or file.startswith((".", "con.")) or len(file) > 255 for file in files)


def test_folders_are_searched_in_depth_without_hidden_files_or_repeats(tmp_path):
    for name in ("b.scene.npz", "deep/a.scene.npz", "._b.scene.npz", ".trash/c.scene.npz", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "deep" / "loop").symlink_to(tmp_path)
    found = scene_files([tmp_path, tmp_path / "b.scene.npz"])
    assert found == [tmp_path / "b.scene.npz", tmp_path / "deep" / "a.scene.npz"]


def test_an_empty_or_missing_folder_is_named(tmp_path):
    with pytest.raises(InputError, match=r"this folder has no \*\.scene\.npz files"):
        scene_files(tmp_path)
    with pytest.raises(InputError, match="gone: no such file or folder"):
        scene_files(tmp_path / "gone")
