"""An episode that begins midway, against one that has come there along the log."""

import functools

import jax
import numpy as np
import pytest

import odyssey_jax as oj
from odyssey_jax.episode.midway import start_tick
from odyssey_jax.episode.tick import advance_traffic
from odyssey_jax.generate.procedural import procedural_scene
from odyssey_jax.geometry import polyline
from odyssey_jax.world.bodies import Ego
from odyssey_jax.world.log_table import rear_axle

RULES = oj.Rules.official()
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def scene():
    return procedural_scene(3, rows=600, live_actors=20)


@pytest.fixture(scope="module")
def world(scene):
    return oj.prepare(scene)


def places(actors):
    ids, x, y, present = map(np.asarray, (actors.id, actors.box.x, actors.box.y, actors.present))
    return dict(zip(ids[present].tolist(), np.column_stack([x, y])[present].tolist(), strict=True))


def test_the_end_of_the_warm_up_is_the_benchmarks_own(world):
    state = oj.reset(world, RULES)
    for _ in range(15):
        state = oj.step(world, state, np.zeros((8, 3), np.float32), RULES)
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=1e-4), oj.reset_at(world, RULES, 15), state
    )


def test_ego_sections_and_traffic_are_where_the_log_leaves_them(scene, world):
    @jax.jit
    def along_the_log(world, state):
        return advance_traffic(world, state, Ego.at(world.log.poses[:, state.tick + 1]), RULES)[0]

    logged, rear, sections = oj.reset(world, RULES), rear_axle(scene), set()
    arc = polyline.arc_lengths(rear[15:])
    for tick in range(1, 560):
        logged = along_the_log(world, logged)
        if tick % 23:
            continue
        state = oj.reset_at(world, RULES, tick)
        assert (state.tick, state.done) == (tick, False)
        assert np.hypot(*(state.ego.xy - rear[tick])) < 1.5
        assert state.progress == pytest.approx(arc[tick - 15] / arc[-1], abs=0.04)
        assert np.hypot(*oj.observe(world, state, RULES).route[0, :2]) < 10
        assert np.prod(oj.penalties(state, RULES)) > 0.99
        if not np.any(np.abs(logged.opened - (tick - 7)) < 10):  # else its own last 15 ticks decide
            np.testing.assert_array_equal(state.opened, logged.opened)
            assert places(state.actors) == places(logged.actors)
            sections.add(int(np.sum(state.opened < tick)))
    assert len(sections) >= 3


def test_random_starts_lie_between_the_warm_up_and_30_m_before_the_end(scene, world):
    first, last = (int(start_tick(world, RULES, np.float32(share))) for share in (0, 1))
    left = polyline.arc_lengths(rear_axle(scene)[last:])
    assert first == 15 and left[-1] > 30 > left[-1] - left[1]
    assert start_tick(world, RULES.with_options(max_steps=100), np.float32(1)) == 99
