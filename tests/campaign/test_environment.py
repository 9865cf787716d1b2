"""The options of an environment: its actions, flat observations, starts and dense reward, in both forms."""

import dataclasses
import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import odyssey_jax as oj
from odyssey_jax.ego import control
from odyssey_jax.scene.types import Light
from odyssey_jax.scoring.comfort import comfort
from odyssey_jax.scoring.off_road import OffRoad
from odyssey_jax.scoring.red_lights import RedLights
from odyssey_jax.training.actions import plan_for
from odyssey_jax.training.environment import PLACES
from odyssey_jax.world.bodies import Ego
from odyssey_jax.world.tables import ByType
from tests.campaign.test_training import ID, STRAIGHT
from tests.planners.straight_road import straight_road

RULES = oj.Rules.official()
OPTIONS = {"action": "control", "observation": "flat", "start": "random", "repeat": 4, "reward": "dense"}
flat = jax.jit(oj.flat_observation)


@pytest.fixture(scope="module")
def world(scenes):
    return oj.prepare(scenes[0])


@jax.jit
def held(log, speed, action):
    """The ego on each tick of 4 s, through the benchmark's controller."""

    def tick(ego, _):
        plan = plan_for(action, jnp.abs(ego.speed), ego.accel, ego.steer, smooth=False)
        return (control.follow(log, jnp.int32(50), ego, plan, 0.5, RULES),) * 2

    return jax.lax.scan(tick, Ego.at(jnp.zeros(3), speed=speed), length=40)[1]


def test_the_car_does_what_an_action_says(world):
    for pedal, accel in (1.0, 3.0), (0.3, 0.9), (-0.5, -3.0), (-7.0, -6.0):
        assert held(world.log, 20.0, np.array([pedal, 0.0])).accel[15] == pytest.approx(accel, rel=0.02)
    for speed, wheel, curvature in (4.0, 0.4, 0.1), (10.0, -1.0, -0.05), (25.0, 0.5, 0.004):
        ego = held(world.log, speed, np.array([0.0, wheel]))
        assert ego.yaw_rate[12] / ego.speed[12] == pytest.approx(curvature, rel=0.1)
        assert ego.speed[12] == pytest.approx(speed, rel=0.1)


def test_braking_ends_in_a_stop_and_never_in_reversing(world):
    ego = held(world.log, 6.0, np.array([-1.0, 0.0]))
    assert abs(ego.speed[-1]) < 0.03 and ego.xy[-1, 0] > ego.xy[:, 0].max() - 0.05


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, 0, 0))
def smoothly(log, speed, actions):
    """The ego on each tick of these smooth actions, and by how much it exceeds each limit of Comf."""

    def tick(ego, action):
        plan = plan_for(action, jnp.abs(ego.speed), ego.accel, ego.steer, smooth=True)
        return (control.follow(log, jnp.int32(50), ego, plan, 0.5, RULES),) * 2

    ego = jax.lax.scan(tick, Ego.at(jnp.zeros(3), speed=speed), actions)[1]
    return ego, comfort(ego.accel, 0 * ego.accel, ego.heading, len(actions), RULES.comfort).excess


def test_smooth_actions_are_comfortable_however_wild_but_in_an_emergency(world):
    rng = np.random.default_rng(0)
    holds = rng.choice([1, 4, 10, 40], 400)
    actions = np.stack([rng.uniform(-2, 2, (200, 2)).repeat(hold, axis=0)[:200] for hold in holds])
    actions = actions.clip([-0.75, -1], 1)
    actions[:, :4], actions[:, -8:] = 0, 0  # at both ends, Comf's filter extrapolates
    actions[:3] = np.array([[0.5, 0.5], [-0.75, 0], [-1, 0]])[:, None]
    speeds = np.append([5, 15, 15], rng.uniform(0, 20, len(holds) - 3))
    ego, excess = jax.device_get(smoothly(world.log, speeds, actions))
    assert (np.delete(excess, 2, axis=0).max(axis=0) < 0).all(), np.delete(excess, 2, axis=0).max(axis=0)
    np.testing.assert_allclose(ego.accel[:3, 18], [1.5, -3.8, -6], rtol=0.03)
    assert ego.yaw_rate[0, 50] * ego.speed[0, 50] == pytest.approx(2.5, rel=0.15)
    assert abs(ego.speed[1, -1]) < 0.01


def test_the_flat_observation_measures_along_the_path():
    empty = np.asarray(flat(straight_road()))
    assert empty.shape == (56,) and np.abs(empty[23:]).max() < 0.05
    np.testing.assert_allclose(empty[4:6], [-0.5 / 3, np.tanh(-0.5)], rtol=1e-5)  # the lane is to the left

    # A car stands 20 m beyond the bumper, and the ego drives at 8 m/s.
    standing = flat(straight_road(actor=[26.299, 0.5, 0, 0, 0, 4.5, 2]))
    np.testing.assert_allclose(standing[30:34], 2 * np.exp(-1), rtol=1e-3)
    assert standing[36] == pytest.approx(2 * (8**2 / 40) / 6, rel=1e-3)

    # A walker is on the path only in 2 s, and a follower is never a leader.
    crossing = flat(straight_road(actor=[18, -4.5, np.pi / 2, 0, 2.5, 0.5, 0.5]))
    assert (crossing[30:34] > 0.1).tolist() == [False, False, True, False] and crossing[54] == 2
    assert np.abs(flat(straight_road(actor=[-9, 0.5, 0, 12, 0, 4.5, 2]))[30:44]).max() < 0.05

    red = flat(straight_road(light=Light.RED))
    assert (red[23:30] > 0).tolist() == [False, False, True, False, False, True, True]


def test_without_lanes_the_path_is_the_route():
    obs = straight_road()
    lost = obs.replace(route_lanes=0 * obs.route_lanes, route_lanes_mask=jnp.zeros((6, 60), bool))
    np.testing.assert_allclose(flat(lost)[:17], flat(obs)[:17], atol=1e-6)
    assert np.isfinite(flat(lost.replace(route=0 * obs.route, route_mask=jnp.zeros(120, bool)))).all()


def test_the_dense_reward_is_the_sum_that_the_manual_gives(world):
    before, reward = oj.reset(world, RULES), jax.jit(oj.DenseReward())

    def after(metres=0.0, end=oj.End.RUNNING, parts=()):
        arrival = before.arrival.replace(progress=metres / world.route.finish_length)
        tally = before.tally.replace(parts=ByType(before.tally.parts.by_name | ByType.of(parts).by_name))
        state = before.replace(tick=before.tick + 10, arrival=arrival, end=jnp.int32(end), tally=tally)
        return reward(world, before, state, RULES)

    lights = before.tally.parts[RedLights]
    ran_red = lights.replace(charged_tick=lights.charged_tick.at[0].set(3))
    assert after(5.0) == pytest.approx(0.1) and after(30.0) == after(20.0) < 0.3
    assert after(5.0, parts=[OffRoad(jnp.float32(4), jnp.array(True))]) == pytest.approx(0.1 - 0.12)
    assert after(parts=[ran_red]) == pytest.approx(4 * np.log(0.7))
    assert (after(end=oj.End.DESTINATION_ARRIVAL), after(end=oj.End.ROUTE_DEVIATION)) == (1.5, -2)


@pytest.mark.parametrize("make", [oj.environment, functools.partial(gymnasium.make_vec, ID)])
@pytest.mark.parametrize(
    "wrong",
    [
        {"action": "steer"},
        {"observation": None},
        {"start": 15},
        {"repeat": 0},
        {"repeat": 1.5},
        {"reward": len},
        {"max_episode_steps": 0},
    ],
    ids=str,
)
def test_wrong_options_are_refused(make, wrong):
    with pytest.raises(oj.InputError, match=f"{next(iter(wrong))} is "):
        make(**wrong)


@pytest.mark.parametrize("weight", [np.nan, "much", None, [1, 2]], ids=str)
def test_a_weight_that_is_no_number_is_refused(weight):
    with pytest.raises(oj.InputError, match="arrival is a finite number"):
        oj.environment(reward=oj.DenseReward(arrival=weight))


def test_missing_inputs_are_named():
    obs = dataclasses.replace(straight_road(), steering_angle=None, yaw_rate=None)
    for call in oj.flat_observation, lambda obs: oj.control_plan(obs, jnp.zeros(2)):
        with pytest.raises(oj.InputError, match="steering"):
            call(obs)


@pytest.mark.slow
def test_gymnasium_accepts_the_options_and_draws_places(scenes):
    env = gymnasium.make(ID, scenes=scenes[:3], **OPTIONS).unwrapped
    check_env(env, skip_render_check=True)
    name = scenes[2].name
    firsts = [env.reset(seed=seed, options={"scene": name})[0] for seed in (0, 0, 1)]
    assert np.array_equal(*firsts[:2]) and not np.array_equal(*firsts[1:])
    with pytest.raises(oj.InputError, match="from 0 to 1"):
        env.reset(options={"place": 2})
    with pytest.raises(oj.InputError, match=r"of shape \(2,\)"):
        env.step(np.zeros((8, 3)))
    assert env.step(np.array([np.nan, 0]))[1:3] == (-2, True)


@pytest.mark.slow
def test_jax_draws_scenes_inside_jit_and_drives_as_gymnasium_does(scenes):
    env, action = oj.environment(scenes[:3], max_episode_steps=3, **OPTIONS), jnp.array([0.2, 0.05])

    def collect(env, key):
        def act(state, _):
            following, led_to = env.step(state, action)
            ended = led_to.terminated | led_to.truncated
            return following, (state.scene, state.tick, env.observe(led_to.state), led_to.reward, ended)

        return jax.lax.scan(act, env.reset(key), length=24)[1]

    keys = jax.random.split(jax.random.key(0), 2)
    scene, tick, obs, reward, ended = jax.device_get(jax.jit(jax.vmap(collect, (None, 0)))(env, keys))
    assert (ended == (np.arange(24) % 3 == 2)[None]).all() and (tick[:, 1::3] == tick[:, ::3] + 4).all()
    assert set(scene[0]) == {0, 1, 2} and tick.min() >= 15 and len(set(tick[:, ::3].ravel())) > 8

    twin, ticks = gymnasium.make(ID, scenes=scenes[:3], **OPTIONS), env._starts.unpacked().tick
    for first in range(0, 24, 3):
        number = scene[0, first]
        place = np.linspace(0, 1, PLACES, dtype=np.float32)[np.argmax(ticks[number] == tick[0, first])]
        twin.reset(options={"scene": env.scene_names[number], "place": float(place)})
        for step in range(first, first + 3):
            seen, earned, *_ = twin.step(action)
            np.testing.assert_allclose(seen, obs[0, step], atol=1e-2)
            assert earned == pytest.approx(reward[0, step], abs=1e-4)


@pytest.mark.slow
def test_a_start_after_the_warm_up_is_tick_15_of_the_benchmark(scenes):
    late, whole = (gymnasium.make(ID, scenes=scenes[:3], start=start) for start in ("after_warmup", "warmup"))
    (first, _), _ = late.reset(seed=0), whole.reset(seed=0)
    steps = [whole.step(STRAIGHT)[:2] for _ in range(16)]
    assert first["tick"] == 15 and steps[15][1] > 0
    close = functools.partial(np.testing.assert_allclose, atol=1e-3)
    jax.tree.map(close, (first, late.step(STRAIGHT)[:2]), (steps[14][0], steps[15]))
