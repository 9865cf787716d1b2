"""Reports: their numbers, their clips and their files. `test_page.py` opens them in browsers."""

import dataclasses
import itertools
import json
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import shapely
from matplotlib.colors import to_rgb
from matplotlib.image import imread
from pytest import approx

import odyssey_jax as oj
from odyssey_jax.campaign.identity.configuration import plain
from odyssey_jax.campaign.store import Store, writing
from odyssey_jax.cli.main import main
from odyssey_jax.report import breakdown, comparison, run_reader, style
from odyssey_jax.report.clip import Clip
from odyssey_jax.report.pictures import BirdsEye
from odyssey_jax.scene.corridor import corridor_scene
from tests.campaign.drivers import Fragile, evaluate

NAMES = "<script>", "=1+1", "</script><img src=x onerror=alert(1)><!--"
TAG = '"><b>tag'


def data_of(report):
    return json.loads(re.search(r'id="data">(.*?)</script>', report.read_text(encoding="utf-8"))[1])


def clip_of(results, name):
    return Clip.unpack(results.episode(name)._clip)


def box(x, y, heading, length, width):
    upright = shapely.box(x - length / 2, y - width / 2, x + length / 2, y + width / 2)
    return shapely.affinity.rotate(upright, heading, use_radians=True)


@pytest.fixture(scope="module")
def results(unbroken):
    return oj.load_results(unbroken)


@pytest.fixture(scope="module")
def faster(scenes):
    return evaluate(Fragile(speed_mps=12.0), scenes, width=2)


@pytest.fixture(scope="module")
def orphan(scenes, results, command, tmp_path_factory):
    """The folder of a run on awkwardly named scenes, which have since been moved to `moved` beside it."""
    root = tmp_path_factory.mktemp("orphan")
    eventful = results.events["scene"].value_counts().index
    for index, name in enumerate(NAMES):
        (scene,) = (scene for scene in scenes if scene.name == eventful[index])
        renamed = dataclasses.replace(scene, name=name, tags=(TAG,) * (index == 0))
        oj.save_scene(renamed, root / "scenes" / f"{index}.scene.npz")
    assert main(command(root / "out", scenes=root / "scenes")) == 0
    (root / "scenes").rename(root / "moved")
    return root / "out"


def test_a_loss_is_split_as_the_mean_over_all_orders():
    factors = np.array([0.0, 0.6, 0.93, 1.0, 0.35, 0.7])
    taken = np.zeros(6)
    for order in map(list, itertools.permutations(range(6))):
        taken[order] -= np.diff(np.cumprod(factors[order]), prepend=1) / math.factorial(6)
    assert breakdown.shares(factors[None])[0] == approx(taken)


def test_breakdowns_add_up_to_the_sheet(results):
    runs, sheet = results.runs, results.summary["RouteDS"][0]
    lost = breakdown.by_penalty(runs, results.events)
    assert lost["points"].sum() == approx(100 - sheet, abs=1e-3)
    assert lost.loc["no_score", "nr"].tolist() == approx([100 / 9, 1])
    tags = {name: ["all", "first"][: 1 + (index == 0)] for index, name in enumerate(runs["scene"])}
    expected = np.array([[sheet, 9], [runs["RouteDS"][0], 1]])
    assert breakdown.by_tag(runs, tags).to_numpy() == approx(expected, abs=1e-4)


def test_the_interval_is_that_of_the_paired_t_test_for_many_normal_pairs():
    rng = np.random.default_rng(1)
    before = rng.uniform(10, 90, 200)
    after = before + rng.normal(1, 2, 200)
    about = {"scene": range(200), "hash": "h", "react": "nr", "status": "complete"}
    one, two = (pd.DataFrame(about | dict.fromkeys(comparison.METRICS, v)) for v in (before, after))
    two.loc[0, "hash"], two.loc[1, "status"] = "another scene", "infra_fail"
    found = comparison.differences(comparison.paired(one, two[::-1])).iloc[0]
    assert (found["pairs"], found["difference"]) == (198, approx(np.mean((after - before)[2:])))
    expected = scipy.stats.ttest_rel(after[2:], before[2:]).confidence_interval()
    assert [found["low"], found["high"]] == approx(expected, abs=0.02)


def test_failing_raises_no_factor_in_a_comparison():
    about = {"scene": ["easy", "hard"], "hash": "h", "react": "nr", "status": "complete"}
    base = pd.DataFrame(about | dict.fromkeys(comparison.METRICS, (0.5, 0.5)))
    other = base.assign(status=["complete", "model_fail"], **dict.fromkeys(comparison.METRICS, (0.6, np.nan)))
    assert comparison.differences(comparison.paired(base, other))["difference"].tolist() == approx([-0.2] * 7)


def test_the_interval_is_as_wide_as_students_for_few_normal_pairs():
    values = scipy.stats.norm.ppf((np.arange(10) + 0.5) / 10)
    expected = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    assert list(comparison.interval(values)) == approx(expected, rel=0.05)


@pytest.mark.parametrize(
    ("changes", "answer", "reason"),
    [
        (
            [-30, -20, -25, -10, -40, -15, 0, 0],
            "Yes, worse.",
            "scores -17.5 against a: better in 0 and worse in 6",
        ),
        ([30, 20, 25, 10, 40, 15, -1], "Yes, better.", "The 95% interval is +"),
        ([30, -20, 25, -10, 40, -15], "Not certain.", "other scenes could reverse it"),
        ([30] * 5 + [0] * 95, "Not certain.", "Too few episodes differ"),
        ([30, 20], "Not certain.", "Too few episodes differ"),
        ([0] * 9, "No difference.", "score the same"),
    ],
)
def test_a_comparison_says_whether_the_difference_is_certain(changes, answer, reason):
    about = {"scene": range(len(changes)), "hash": "h", "react": "nr", "status": "complete"}
    one, two = (pd.DataFrame(about | dict.fromkeys(comparison.METRICS, v)) for v in (0.0, changes))
    row = next(comparison.differences(comparison.paired(one, two)).itertuples())
    found, _, why = comparison.verdict(row, "b", "a")
    assert found == answer and reason in why


def test_a_clip_shows_each_collision_where_the_score_found_it(faster):
    collisions = faster.events.query("rule == 'collision'")
    assert len(collisions)
    for event in collisions.itertuples():
        clip = clip_of(faster, event.scene)
        ego, boxes = clip.tables["ego"][event.tick], clip.tables["boxes"]
        (other,) = boxes[(boxes[:, 0] == event.tick) & (boxes[:, 1] == clip.actors[event.other])]
        assert ego[:2] + clip.origin == approx([event.x, event.y], abs=0.01)
        assert box(*ego[:3], 5.176, 2.297).distance(box(*other[3:])) < 0.05
        assert clip.note == ""


def test_a_clip_has_the_plans_that_were_driven_and_the_logged_lights(results, scenes):
    scene = scenes[7]
    clip, drive = clip_of(results, scene.name), results.drive(scene.name)
    half_a_second_on = drive[["x", "y"]].to_numpy()[35::5]
    planned = clip.tables["plans"][6 * 8 :: 8][: len(half_a_second_on)] + clip.origin
    assert np.median(np.hypot(*(planned - half_a_second_on).T)) < 0.3
    assert clip.tables["lights"].any() and clip.tables["opened"][0] == 1
    for shown, signal in zip(clip.tables["lights"].T, scene.signals, strict=True):
        assert bytes(shown.astype("u1")).strip(b"\0") in bytes(signal.state.astype("u1"))  # on a later clock


def test_traffic_that_does_not_repeat_is_pointed_out(unbroken, scenes, tmp_path):
    store = Store(shutil.copytree(unbroken, tmp_path / "out"))
    record = store.read((scenes[0].name, "nr"))
    record.drive.states[30:, 7] += 1
    store.add(record)
    assert clip_of(oj.load_results(store.folder), scenes[0].name).note.startswith("From 3.0 s on")


def test_rules_of_ones_own_come_back_from_a_manifest(unbroken):
    rules, manifest = oj.Rules.paper(), Store(unbroken).manifest
    rules = rules.replace(gate=rules.gate.replace(ahead_m=-math.inf))
    manifest.configuration["rules"]["values"] = json.loads(json.dumps(plain(rules)))
    assert run_reader.rules_of(manifest) == rules


def test_a_report_is_built_again_without_the_scenes(orphan, tmp_path):
    out, again = shutil.copytree(orphan, tmp_path / "out"), tmp_path / "again.html"
    command = ["report", str(out), "--out", str(again)]
    assert main(command) == 0
    assert again.read_bytes() == (orphan / "report.html").read_bytes()
    for table in "runs.csv", "events.csv":
        assert set(pd.read_csv(orphan / table)["scene"]) == {NAMES[0], "'=1+1", NAMES[2]}

    for clip in (out / "clips").iterdir():
        clip.write_bytes(clip.read_bytes()[:-9])
    assert main(command) == 2 and again.read_bytes() == (orphan / "report.html").read_bytes()
    assert main(command := [*command, "--overwrite"]) == 0
    bare = clip_of(oj.load_results(out), NAMES[0])
    assert set(bare.tables) == {"ego", "plans"} and "--scenes" in bare.note

    assert main([*command, "--scenes", str(orphan.parent / "moved")]) == 0
    assert again.read_bytes() == (orphan / "report.html").read_bytes()


def test_a_folder_of_format_1_has_a_report(tmp_path):
    old = shutil.copytree(Path(__file__).parents[1] / "released" / "results_1", tmp_path / "old")
    oj.load_results(old).report(tmp_path / "old.html")
    assert data_of(tmp_path / "old.html")["episodes"][0]["end"] == "model fail"


@pytest.mark.slow
def test_a_large_run_embeds_its_worst_episodes(unbroken, tmp_path):
    small = Store(unbroken)
    listed, record = small.manifest.scenes[0], small.read(small.manifest.episodes[0])
    many = tuple(listed._replace(name=str(number)) for number in range(200))
    with writing(tmp_path, dataclasses.replace(small.manifest, scenes=many)) as store:
        for number in range(200):
            row = record.row | {"scene": str(number), "RouteDS": 100 - number / 2}
            store.add(dataclasses.replace(record, row=row))
    oj.load_results(tmp_path).report(tmp_path / "report.html")
    episodes = data_of(tmp_path / "report.html")["episodes"]
    assert len(episodes) == 200
    assert {int(one["scene"]) for one in episodes if one["clip"] is not None} == set(range(184, 200))

    with writing(tmp_path / "one", dataclasses.replace(small.manifest, scenes=many[:1])) as store:
        store.add(dataclasses.replace(record, row=record.row | {"scene": "0"}))
    oj.load_results(tmp_path / "one").report(tmp_path / "both.html", others=oj.load_results(tmp_path))
    assert sum(one["clip"] is not None for one in data_of(tmp_path / "both.html")["episodes"]) == 32


def test_a_comparison_shows_a_flawless_run_and_how_it_was_made(results, unbroken, tmp_path):
    store = Store(unbroken)
    record = store.read(store.manifest.episodes[0])
    changes = {"traffic": {"nr": {"gap": 2}}, "sensor": {"name": "splats", "fixer": "random <weights>"}}
    manifest = dataclasses.replace(
        store.manifest,
        agent="flawless",
        scenes=store.manifest.scenes[:1],
        configuration=store.manifest.configuration | changes,
    )
    with writing(tmp_path, manifest) as flawless:
        flawless.add(dataclasses.replace(record, row=record.row | {"RouteDS": 100.0}, events=[]))
    results.report(tmp_path / "both.html", others=oj.load_results(tmp_path), players=0)
    page = (tmp_path / "both.html").read_text(encoding="utf-8")
    assert ">flawless</th>" in re.search(r'id="penalties".*?</thead>', page)[0]
    assert "refiner: random &lt;weights&gt;" in page and "traffic nr has other settings in flawless" in page


def test_a_partial_score_is_called_so_and_its_blanks_are_not_compared(scenes, tmp_path):
    scene = corridor_scene(name="unmapped", ego=scenes[0].ego, tracks=(), provenance={})
    one, two = (evaluate(Fragile(speed_mps=speed), scene, width=2) for speed in (8.0, 12.0))
    one.report(tmp_path / "both.html", others=two)
    page, episodes = (tmp_path / "both.html").read_text("utf-8"), data_of(tmp_path / "both.html")["episodes"]
    assert page.count('">RouteDS (partial)<') == 3 and all("(partial)" in row["about"] for row in episodes)
    assert re.search(r'id="differences".*>P_off<.*?<td class="number">(.*?)<', page)[1] == "\N{EN DASH}"
    assert all("RouteDS (partial)" in text for text in (repr(one), one.plot().axes[0].get_ylabel()))
    assert one.by_horizon([5])["partial"].all()
    assert {"corridor", "route_lanes", "road"} & set(clip_of(one, "unmapped").tables) == {"corridor"}


def test_a_report_that_fails_loses_nothing(command, assert_same_rows, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(run_reader, "episode_clip", lambda *_: 1 / 0)
    assert main(command(tmp_path)) == 0
    assert_same_rows(tmp_path)
    assert "results are saved, but their report failed (ZeroDivisionError" in capsys.readouterr().err
    assert not (tmp_path / "report.html").exists()


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--out {run}/runs.csv", "must end in .html"),
        ("{tmp} --out {tmp}/a.html", "not a results folder"),
        ("{other} --out {tmp}/a.html", "no episode of the same scene"),
        ("--out {tmp}/a.html --players -1", "not -1"),
        ("--out {tmp}/a.mp4", "need --episode"),
        ("--out {tmp}/a.png --episode procedural-0000/r", "no drive of the scene"),
        ("--out {tmp}/a.png --episode procedural-0000/nr --time-s 999", "has no 999.0 s"),
    ],
)
def test_bad_usage_writes_nothing(more, message, unbroken, orphan, tmp_path, capsys):
    before = (unbroken / "runs.csv").read_bytes()
    arguments = [word.format(run=unbroken, other=orphan, tmp=tmp_path) for word in more.split()]
    assert main(["report", str(unbroken), *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir()) and (unbroken / "runs.csv").read_bytes() == before


def test_pictures_and_videos(results, unbroken, scenes, tmp_path):
    results.episode(scenes[0].name).save(tmp_path / "moment.png", time_s=3)
    assert imread(tmp_path / "moment.png")[360, 480, :3] == approx(to_rgb(style.EGO), abs=0.01)
    assert [main(["report", str(unbroken), "--out", str(tmp_path / "chart.png")]) for _ in range(2)] == [0, 0]
    bars = sum(bar.get_width() for bar in results.plot().axes[1].patches)
    assert bars == approx(100 - results.summary["RouteDS"][0], abs=1e-3)

    av = pytest.importorskip("av")
    oj.Episode.from_log(scenes[0]).save(tmp_path / "log.mp4", time_s=(scenes[0].rows - 10) / 10)
    with av.open(tmp_path / "log.mp4") as video:
        assert [frame.time for frame in video.decode(video=0)] == approx(np.arange(10) / 10)


def test_a_plan_does_not_hide_the_ego_in_a_picture():
    tables = {"ego": np.zeros((1, 4)), "plans": np.zeros((8, 2))}
    image = BirdsEye(Clip((0, 0), tables), [], "").image(0)
    assert image[360, 480] / 255 == approx(to_rgb(style.EGO), abs=0.01)


@pytest.mark.parametrize(("rule", "red"), [("contact", True), ("red_light", False)])
def test_an_actor_with_a_roadblocks_id_turns_red_only_in_a_contact(rule, red):
    tables = {"ego": np.array([[0.0, -20, 0, 0]]), "boxes": np.array([[0.0, 0, 0, 9, -20, 0, 4, 2]])}
    event = {"rule": rule, "tick": 0, "other": "7", "description": "", "factor": 1}
    image = BirdsEye(Clip((0, 0), tables, {"7": 0}), [event], "").image(0)
    assert np.isclose(image / 255, to_rgb(style.ALARM), atol=0.003).all(axis=2).any() == red
