"""The learned planners: what they make of a staged crossroads, their files, and the shipped weights."""

import io
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import odyssey_jax as oj
from odyssey_jax.campaign.planner_lookup import resolve_planner
from odyssey_jax.cli.main import main
from odyssey_jax.scene.types import Command
from planners.learned import Learned, LearnedCommand, load
from planners.learned.augmentation import displaced, mirrored
from planners.learned.candidates import ARC, find_candidates
from planners.learned.imitation import UNBOUNDED_MPS2, wanted_accel
from planners.learned.planner import EMERGENCY_MPS2, SHIPPED, decide, plan_of

WIDTH, RADIUS = 3.7, 12.0


def piece(x, y, heading, *, connector=0):
    return np.column_stack(np.broadcast_arrays(x, y, heading, WIDTH, 10.0, connector))


def junction(*, command=Command.STRAIGHT, speed=6.0, lanes=True):
    """The ego's lane forks 6 m ahead, to the left and straight on. One lane runs beside it, one against."""
    steps, angles = np.linspace(0, 20, 11), np.linspace(0, np.pi / 2, 11)
    pieces = [
        (piece(steps - 14, 0, 0), [3, 4]),
        (piece(steps - 14, -WIDTH, 0), [5]),
        (piece(6 - steps, WIDTH, -np.pi), []),
        (piece(6 + RADIUS * np.sin(angles), RADIUS * (1 - np.cos(angles)), angles, connector=1), [6]),
        (piece(6 + steps, 0, 0, connector=1), [7]),
        (piece(6 + steps, -WIDTH, 0, connector=1), []),
        (piece(6 + RADIUS, RADIUS + steps, np.pi / 2), [8]),
        (piece(26 + steps, 0, 0), [9]),
        (piece(6 + RADIUS, RADIUS + 20 + steps, np.pi / 2), []),
        (piece(46 + steps, 0, 0), []),
    ][: None if lanes else 0]
    points, successors = np.zeros((128, 11, 6)), np.full((128, 4), -1)
    for row, (one, following) in enumerate(pieces):
        points[row], successors[row, : len(following)] = one, following
    obs = oj.Observation(
        tick=50,
        speed=speed,
        velocity=np.array([speed, 0.0]),
        acceleration=np.zeros(2),
        history=np.zeros((4, 7)),
        command=np.eye(4)[command],
        route=np.zeros((120, 5)),
        route_mask=np.zeros(120, bool),
        actors=np.zeros((64, 7)),
        actors_kind=np.full(64, -1),
        actors_id=np.full(64, -1),
        actors_mask=np.zeros(64, bool),
        lanes=points,
        lanes_successors=successors,
        lanes_mask=np.arange(128) < len(pieces),
        signals=np.zeros((64, 6)),
        signals_light=np.full(64, -1),
        signals_mask=np.zeros(64, bool),
    )
    return jax.tree.map(lambda leaf: jnp.asarray(np.asarray(leaf)), obs)


candidates_of = jax.jit(find_candidates)


def test_a_candidate_for_each_branch_of_each_lane_that_runs_the_egos_way():
    candidates = candidates_of(junction())
    assert candidates.exists.tolist() == [True] * 3 + [False] * 5
    (left, straight, beside), bend = (
        np.stack([candidates.path.x, candidates.path.y], axis=-1)[:3],
        RADIUS * np.pi / 2,
    )
    np.testing.assert_allclose(straight, np.column_stack([ARC, 0 * ARC]), atol=1e-4)
    np.testing.assert_allclose(beside, np.column_stack([ARC, 0 * ARC - WIDTH]), atol=1e-4)
    angle = np.clip(ARC - 6, 0, bend) / RADIUS
    x, y = ARC.clip(max=6) + RADIUS * np.sin(angle), RADIUS * (1 - np.cos(angle)) + (ARC - 6 - bend).clip(0)
    np.testing.assert_allclose(left, np.column_stack([x, y]), atol=0.06)
    np.testing.assert_allclose(candidates.curvature[0, 5:11], 1 / RADIUS, rtol=0.01)
    assert ARC[candidates.known[2]].max() in (24, 26)  # its last piece ends at 26 m


def test_with_no_lane_in_sight_the_only_candidate_is_straight_on():
    candidates = candidates_of(junction(lanes=False))
    assert candidates.exists.sum() == 1 and not candidates.known.any()
    np.testing.assert_array_equal([candidates.path.x[0], candidates.path.y[0]], [ARC, 0 * ARC])


def test_a_mirror_swaps_left_and_right():
    obs = junction(command=Command.LEFT)
    image = mirrored(obs, jnp.float32(-1))
    assert image.command.argmax() == Command.RIGHT
    np.testing.assert_allclose(candidates_of(image).path.y, -candidates_of(obs).path.y, atol=1e-5)
    jax.tree.map(np.testing.assert_array_equal, mirrored(image, jnp.float32(-1)), obs)
    jax.tree.map(np.testing.assert_array_equal, mirrored(obs, jnp.float32(1)), obs)


@pytest.mark.parametrize("shift", [(0, 0), (0, -7), (4, 3), (-4, 3)])
def test_a_displaced_route_keeps_its_shape_and_begins_beside_the_ego(shift):
    obs = stored_moment()  # its route runs straight ahead for 6 m, and then turns left
    moved = displaced(obs, jnp.array(shift, jnp.float32))
    before, after = obs.route[obs.route_mask], moved.route[moved.route_mask]
    np.testing.assert_allclose(after[0, :2], before[0, :2] + np.array([0, shift[1]]), atol=1e-5)
    np.testing.assert_allclose(np.hypot(*np.diff(after[:, :2], axis=0).T), 1, atol=1e-4)
    np.testing.assert_allclose(after[50 + shift[0]], before[50] + np.array([*shift, 0, 0, 0]), atol=1e-5)
    assert len(after) == 119 + min(shift[0], 0) and not moved.route[len(after) :].any()


def moving(speed, accel):
    return junction(speed=speed).replace(acceleration=jnp.array([accel, 0.0]))


@pytest.mark.parametrize(("now", "accel"), [(0.0, 0.3), (-1.8, -2.0), (1.2, 1.5)])
def test_the_label_is_the_experts_acceleration(now, accel):
    np.testing.assert_allclose(wanted_accel(moving(6.0, now), accel, 0), [accel, accel])


@pytest.mark.parametrize(("now", "accel", "alarms"), [(0.0, 1.8, 0), (0.5, -3.0, 0), (-1.0, -8.0, 3)])
def test_beyond_the_limit_of_jerk_the_label_is_all_that_gives_the_same_plan(now, accel, alarms):
    obs, planner = moving(6.0, now), Learned()
    decision = jax.jit(decide)(planner, planner.init(None), obs)
    low, high = wanted_accel(obs, accel, alarms)
    plans = jax.jit(jax.vmap(lambda accel: plan_of(decision._replace(accel=accel), obs)))(
        jnp.array([accel, low + 1e-4, high - 1e-4, low - 1, high + 1])
    )
    same = np.abs(plans - plans[:1]).max(axis=(1, 2)) < 1e-3
    assert high - low > 1 and same[:3].all() and not same[3:].all()


def test_an_alarm_that_the_expert_meets_in_comfort_is_no_emergency_in_the_label():
    assert (
        wanted_accel(moving(6.0, 0.0), -8.0, 2)[0]
        > EMERGENCY_MPS2
        >= wanted_accel(moving(6.0, 0.0), -8.0, 3)[1]
    )


def test_any_braking_will_do_for_a_halt():
    np.testing.assert_array_equal(wanted_accel(moving(0.2, 0.0), -0.5, 0), [-UNBOUNDED_MPS2, 0])


def test_the_shipped_planners_are_small_and_do_not_see_the_routes_lanes():
    by_route, by_command = resolve_planner("learned"), resolve_planner("learned-command")
    assert set(by_route.inputs) == {"actors", "lanes", "signals", "route"}
    assert set(by_command.inputs) == {"actors", "lanes", "signals"}
    assert sum(file.stat().st_size for file in SHIPPED.iterdir()) < 5e6


@pytest.mark.slow
def test_learned_drives_the_bundled_scenes():
    sheet = oj.evaluate("learned", oj.load_scenes()[::2], traffic="nr", width=1).summary.iloc[0]
    assert sheet["final"] and sheet["RouteDS"] > 70 and sheet["SDC"] > 80


@pytest.mark.slow
def test_learned_drives_the_real_logs(data_dir, tmp_path):
    for format_ in ("scenarionet", "av2"):
        assert main(["import", format_, str(data_dir / format_), "--out", str(tmp_path)]) == 0
    sheet = oj.evaluate("learned", tmp_path, traffic="nr", width=1).summary.iloc[0]
    assert sheet["RouteDS"] >= 95 and sheet["SDC"] == 100


@pytest.mark.slow
def test_learned_command_obeys_and_copes_with_an_empty_world():
    planner = LearnedCommand()
    whole = jax.jit(lambda planner, obs: planner._whole_plan(planner.init(None), obs))
    _, y, heading = whole(planner, junction(command=Command.LEFT))[-1]
    assert y > 2 and heading > 1
    x, y, heading = whole(planner, junction(command=Command.STRAIGHT))[-1]
    assert x > 20 and abs(heading) < 0.1 and min(abs(y), abs(y + WIDTH)) < 1  # both lanes go straight on
    assert np.isfinite(whole(planner, junction(speed=0.0, lanes=False))).all()


@pytest.mark.parametrize("kind", [Learned, LearnedCommand])
def test_a_saved_planner_is_found_by_its_file(tmp_path, kind):
    kind().save(path := tmp_path / "mine.npz")
    found = resolve_planner(path)
    assert type(found) is kind
    jax.tree.map(np.testing.assert_array_equal, found, kind())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 2}, "has format 2"),
        ({"format": None}, "not a planner"),
        ({"guidance": "stars"}, "its guidance is 'stars'"),
        ({"guidance": "command"}, "is damaged"),
        ({"rivals.bias": None}, r"rivals.bias is not a finite float32\[48\]"),
        ({"rivals.bias": np.full(48, np.nan, np.float32)}, "rivals.bias"),
        ({"rivals.bias": np.zeros(48)}, "rivals.bias"),
    ],
)
def test_a_changed_file_is_refused(tmp_path, changes, message):
    with np.load(SHIPPED / "route.npz") as archive:
        arrays = {name: array for name, array in (dict(archive) | changes).items() if array is not None}
    np.savez(tmp_path / "planner.npz", **arrays)
    with pytest.raises(oj.InputError, match=message):
        load(tmp_path / "planner.npz")


def test_other_files_are_refused(tmp_path):
    path, objects = tmp_path / "planner.npz", io.BytesIO()
    with pytest.raises(oj.InputError, match="cannot read"):
        load(path)
    with zipfile.ZipFile(objects, "w") as archive, archive.open("format.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "|O", "fortran_order": False, "shape": ()})
    for content in (b"", b"weights", (SHIPPED / "route.npz").read_bytes()[:9999], objects.getvalue()):
        path.write_bytes(content)
        with pytest.raises(oj.InputError, match="not a planner"):
            load(path)


def stored_moment():
    """A route that turns left at the junction, and a slow car ahead."""
    obs, metres = junction(command=Command.LEFT), np.arange(120.0)
    angle = np.clip((metres - 6) / RADIUS, 0, np.pi / 2)
    route = [np.cumsum(np.cos(angle)), np.cumsum(np.sin(angle)), np.cos(angle), np.sin(angle), angle]
    return obs.replace(
        route=jnp.asarray(np.column_stack(route)),
        route_mask=jnp.asarray(metres < 119),
        actors=obs.actors.at[0].set(jnp.array([17.0, 6.0, 1.0, 2.0, 3.0, 4.5, 2.0])),
        actors_kind=obs.actors_kind.at[0].set(0),
        actors_id=obs.actors_id.at[0].set(7),
        actors_mask=obs.actors_mask.at[0].set(True),
    )


@pytest.mark.slow
def test_a_planner_of_format_1_drives_as_it_did():
    """Its features and its steering are part of the format, and so are the constants that they borrow."""
    planner = load(Path(__file__).parents[1] / "released" / "planner_1.npz")

    @jax.jit
    def decided(planner, obs):
        decision = decide(planner, planner.init(None), obs)
        return jnp.append(plan_of(decision, obs)[-1], jnp.array([decision.accel, decision.aside]))

    np.testing.assert_allclose(
        decided(planner, stored_moment()), [22.7052, 0.4043, 0.0356, -0.1955, 0.0213], atol=1e-3
    )
