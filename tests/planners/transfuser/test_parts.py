"""The geometry, the plans and the losses of LTF and DiffusionDrive, against mathematics and plain NumPy."""

import dataclasses

import jax
import numpy as np
import pytest
import shapely
from scipy.optimize import linear_sum_assignment

import odyssey_jax as oj
from odyssey_jax.inputs import bev
from planners.transfuser import PUBLISHED, SMALL, lifting, losses, motion
from planners.transfuser.diffusion import along_paths, cluster_anchors
from planners.transfuser.layers import Grid, Inputs
from planners.transfuser.network import CLASSES, Prediction
from tests.planners.transfuser import cases

SAMPLE = cases.sample()


def inputs_of(sample):
    return Inputs(*map(sample.get, Inputs._fields))


def test_points_of_the_road_find_their_pixels():
    def paint(x, y):
        return np.stack([x / 30, 0.5 + y / 30, 0.5 + 0 * x], axis=-1)

    rows, columns = np.indices((68, 120)) + 0.5
    images = []
    for intrinsics, mount in zip(SAMPLE["intrinsics"], SAMPLE["camera_to_ego"], strict=True):
        rays = (
            np.stack([columns, rows, 1 + 0 * rows], axis=-1) @ (mount[:3, :3] @ np.linalg.inv(intrinsics)).T
        )
        ground = mount[:3, 3] + rays * (mount[2, 3] - lifting.ROAD_Z_M) / np.maximum(-rays[..., 2:], 1e-6)
        images.append(np.uint8(np.round(255 * paint(ground[..., 0], ground[..., 1]).clip(0, 1))))
    colours, visible = jax.jit(lambda inputs: lifting.looked_up(inputs, lifting.ROAD_Z_M))(
        inputs_of(SAMPLE | {"images": np.array(images)})
    )
    x, y, colours = lifting.POINTS_X, lifting.POINTS_Y, np.stack(colours, axis=-1)
    away = np.hypot(x - 1.7, y)
    near = (away > 7) & (x < 20) & (abs(y) < 12)
    assert visible[near].all() and not visible[away < 4].any() and not colours[away < 4].any()
    np.testing.assert_allclose(colours[near], paint(x, y)[near], atol=0.1 / 30)  # a decimetre


def test_a_mirrored_sample_shows_the_mirrored_world():
    @jax.jit
    def seen(side):
        sample = losses.mirrored(SAMPLE, side)
        colours, _ = lifting.looked_up(inputs_of(sample), lifting.SIGNAL_Z_M)
        return (
            sample,
            colours[0].reshape(12, 24, 4, 4),
            lifting.route_map(sample["route"], sample["route_mask"]),
        )

    (same, red, cells), (other, other_red, other_cells) = jax.device_get([seen(1.0), seen(-1.0)])
    jax.tree.map(np.testing.assert_array_equal, same, SAMPLE)
    np.testing.assert_allclose(other_red[:, ::-1, :, ::-1], red, atol=1e-3)
    np.testing.assert_allclose(other_cells[:, ::-1] * [-1, 1, 1, -1], cells, atol=1e-3)
    np.testing.assert_allclose(other["plan"], cases.arc(6.5, -0.02), atol=1e-5)
    np.testing.assert_array_equal(other["actors"], SAMPLE["actors"] * [1, -1, -1, 1, -1, 1, 1])
    assert other["command"].tolist() == [0, 0, 1, 0]

    points = shapely.points(*np.meshgrid(*lifting.grid(1), indexing="ij"))
    distance = shapely.distance(points, shapely.LineString(SAMPLE["route"][:83, :2]))
    near = distance < 10
    np.testing.assert_allclose(4 * abs(cells[near, 0]), distance[near], atol=0.05)


@jax.jit
def plan_and_errors(outputs, speed, curvature, plan, accel=0.0):
    velocity = jax.numpy.stack([speed, -1.461 * speed * curvature])
    return motion.poses_of(outputs, velocity), motion.errors(outputs, velocity, accel, plan)


def test_outputs_that_drive_the_teachers_plan_have_no_error():
    outputs, plan = np.repeat([0, 0.05 / motion.CURVATURE_UNIT], [8, 16]), cases.arc(6, 0.05)
    poses, errors = plan_and_errors(outputs, 6.0, 0.05, plan)
    np.testing.assert_allclose(poses, plan, atol=0.03)
    np.testing.assert_allclose(errors, 0, atol=1e-3)

    outputs[:8] = 1  # m/s^2, which moves no bend
    poses, (speed, heading) = plan_and_errors(outputs, 6.0, 0.05, plan)
    np.testing.assert_allclose(poses[:, 2] / 0.05, 6 * cases.TIMES + cases.TIMES**2 / 2, rtol=1e-4)
    assert speed > 0.2 and heading < 1e-3

    outputs[:8] = -1
    poses, errors = plan_and_errors(outputs, 0.3, 0.0, 0 * plan)
    assert not np.any(poses) and sum(errors) < 1e-3


def test_to_outdo_a_teacher_at_its_limit_of_jerk_is_no_error_at_first():
    outputs, plan = np.repeat([1.0, 0], [3, 21]), cases.arc(6, 1e-4)
    easing, steady, pressing = (
        plan_and_errors(outputs, 6.0, 0.0, plan, now)[1][0] for now in (-0.9, 0.0, 0.9)
    )
    assert easing < 1e-4 and steady == pressing > 0.05


def test_an_ego_at_another_speed_is_to_return_to_the_teachers():
    keys = jax.random.split(jax.random.key(0), 200)
    velocity, added = map(
        np.asarray, jax.vmap(lambda key: motion.other_speed(jax.numpy.array([2.0, 0]), key))(keys)
    )
    surplus = velocity[:, 0] - 2
    left = surplus[:, None] + added[:, :8] * (cases.TIMES - 0.25)
    assert surplus.min() == -2 and 3.5 < surplus.max() <= 4 and 0.4 < np.mean(surplus == 0) < 0.6
    assert (np.diff(abs(left)) <= 0).all() and (abs(left[:, -1]) <= abs(surplus) / 4).all()
    assert (left * surplus[:, None] >= 0).all() and not added[:, 8:].any()


def test_an_ego_that_turns_off_a_straight_path_is_steered_back_and_the_path_stays():
    poses, _ = plan_and_errors(np.zeros(24), 6.0, 0.005, cases.arc(6, 0.05))
    assert (poses[:2, 2] < -0.01).all() and not np.any(poses[:, 1]) and poses[-1, 2] == 0


def test_boxes_are_matched_at_the_least_cost():
    rng = np.random.default_rng(0)
    guesses, logits = rng.normal(0, 10, (12, 5)), rng.normal(size=12)
    guesses[:, 2:] = 1  # so that matchings of equal cost have equal losses

    @jax.jit
    def found(guesses):
        labels = losses.box_labels(jax.numpy.asarray(SAMPLE["actors"]), SAMPLE["actors_kind"], 12)
        return losses.box_losses(Prediction([], guesses, logits, None), *labels)

    boxes = [
        [x, y, heading, length, width]
        for (x, y, heading, _, _, length, width), kind in zip(
            SAMPLE["actors"], SAMPLE["actors_kind"], strict=True
        )
        if kind == 0 and max(abs(x), abs(y)) < 32 and x > abs(y) * np.tan(np.radians(10))
    ]
    assert 2 < len(boxes) < 12
    errors = abs(np.array(boxes)[:, None] - guesses)
    labels, queries = linear_sum_assignment(errors[..., :2].sum(-1) - 10 * logits)
    chance = 1 / (1 + np.exp(-logits))
    entropy = -np.log(np.where(np.isin(np.arange(12), queries), chance, 1 - chance)).mean()
    assert found(guesses) == pytest.approx(
        {"agent_class": entropy, "agent_box": errors[labels, queries].sum()}, rel=1e-5
    )
    assert np.isnan(found(guesses * np.nan)["agent_box"])


def test_semantic_labels_come_from_the_recorded_map():
    bits = np.zeros((128, 128), np.uint8)
    bits[:, :64] = 1 << bev.CHANNELS.index("road")  # all to the left
    bits[70:80] |= 1 << bev.CHANNELS.index("vehicles")  # from 8 to 13 m ahead
    bits |= 1 << bev.CHANNELS.index("route")
    grid = Grid(np.array([7.9, 8.1, 12.9, 13.1, 50]), np.array([-0.1, 0.1]))
    road, vehicle = CLASSES.index("road"), CLASSES.index("vehicles")
    labels = jax.jit(lambda bits: losses.semantic_labels(bits, grid, 8))(bits)
    assert labels.tolist() == [[0, road], [vehicle] * 2, [vehicle] * 2, [0, road], [-1, -1]]
    assert jax.jit(losses.semantic_loss)(np.zeros((5, 2, 8)), labels) == pytest.approx(np.log(8))


def test_paths_sample_an_uneven_grid():
    grid = lifting.grid(1)
    places = np.stack(np.meshgrid(*grid, indexing="ij"), axis=-1)
    paths = np.random.default_rng(0).uniform([5, -15], [50, 15], (3, 8, 2))
    paths[2] = -30
    found = jax.jit(lambda paths: along_paths(places, grid, paths, np.full((3, 8), 1 / 8)))(paths)
    np.testing.assert_allclose(found, [*paths[:2].mean(axis=1), [0, 0]], atol=1e-4)


def test_anchors_are_the_centres_of_the_plans_and_their_mirror_images():
    plans = np.array([cases.arc(2, 0), cases.arc(8, 0.05)] * 50) + np.random.default_rng(0).normal(
        0, 0.1, (100, 8, 3)
    )
    slow, *turns = cluster_anchors(plans, 3)
    np.testing.assert_allclose(slow, cases.arc(2, 0)[:, :2], atol=0.1)
    wanted = [cases.arc(8, curvature)[:, :2] for curvature in (-0.05, 0.05)]
    np.testing.assert_allclose(sorted(turns, key=lambda path: path[-1, 1]), wanted, atol=0.1)
    for bad, message in (
        (0 * plans, "only 1"),
        (plans[:0], "only 0"),
        (plans[0], "shape"),
        (plans * np.nan, "finite"),
    ):
        with pytest.raises(oj.InputError, match=message):
            cluster_anchors(bad, 3)


@pytest.mark.parametrize(
    ("config", "change", "message"),
    [
        (SMALL, {"heads": 3}, "3 heads"),
        (SMALL, {"layers": 10**9}, "from 1 to 16"),
        (SMALL, {"width": 64.0}, "whole numbers"),
        (SMALL, {"channels": (8, 8, 8)}, "2 stages"),
        (SMALL, {"image_scale": 0}, "scale"),
        (PUBLISHED, {"image_scale": 0.5}, "1920"),
    ],
)
def test_an_impossible_size_is_refused(config, change, message):
    with pytest.raises(oj.InputError, match=message):
        dataclasses.replace(config, **change)
