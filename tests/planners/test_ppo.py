from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.stats import norm

import odyssey_jax as oj
from odyssey_jax.generate.procedural import procedural_scene
from odyssey_jax.scene.types import Light
from planners.learned import load, train
from planners.ppo import PPO, learner
from planners.ppo.planner import FIRST_STD, initial_weights, perceptron
from planners.training.checkpoints import RunFolder
from planners.training.settings import Settings
from tests.planners.straight_road import straight_road

RELEASED = Path(__file__).parents[1] / "released" / "ppo_1.npz"


def test_advantages_are_discounted_sums_that_stop_at_an_episodes_end():
    rng = np.random.default_rng(0)
    reward, value = rng.normal(size=(9, 1)), rng.normal(size=(10, 1))
    terminated, ended = np.arange(9)[:, None] == 2, np.isin(np.arange(9), [2, 6])[:, None]
    found = learner.advantages(reward, value, terminated, ended)
    gamma, lam = learner.DISCOUNT, learner.GAE_LAMBDA
    for first, last in (0, 2), (4, 6), (8, 8):
        # The definition: a mean of the returns of 1, 2, ... steps, with weights that fall by lambda.
        returns = [
            sum(gamma**k * reward[first + k, 0] for k in range(n))
            + gamma**n * value[first + n, 0] * (first + n != 3)
            for n in range(1, last - first + 2)
        ]
        shares = np.append((1 - lam) * lam ** np.arange(len(returns) - 1), lam ** (len(returns) - 1))
        assert found[first, 0] == pytest.approx(shares @ returns - value[first, 0])


class Countdowns:
    """In the place of `Episodes`: each lasts three steps, and ends in its row's way. It shows its age."""

    ENDS = np.resize([oj.End.DESTINATION_ARRIVAL, oj.End.TIME_LIMIT, oj.End.OVERFLOW], learner.WIDTH)

    def __init__(self, *_):
        self.age = np.zeros(learner.WIDTH)

    def place(self, row, *_):
        self.age[row] = -1

    def step(self, actions=None):
        self.age += 1
        return (self.age > 0).astype(np.float32), np.where(self.age == 3, self.ENDS, oj.End.RUNNING)

    def observe(self):
        return np.outer(self.age, np.eye(56)[0]).astype(np.float32)


def test_only_a_truncated_episode_is_bootstrapped_and_from_its_own_last_observation(monkeypatch):
    monkeypatch.setattr(learner, "Episodes", Countdowns)
    monkeypatch.setattr(learner, "EPISODE_STEPS", np.inf)
    weights = initial_weights(0)
    weights["value"]["2"]["kernel"] *= 100
    samples, _ = learner.Collector(None, [None], "short", np.random.default_rng(0)).collect(weights)
    age, arrives = samples.obs[:, 0], np.tile(Countdowns.ENDS == oj.End.DESTINATION_ARRIVAL, learner.HORIZON)
    np.testing.assert_array_equal(samples.counts, age < 3)

    last_value = float(perceptron(weights["value"], 3 * np.eye(56)[0])[0])
    earned = 1 - learner.EMERGENCY_COST * np.clip(-4 * samples.action[:, 0] - 3, 0, 1)
    expected = earned + learner.DISCOUNT * last_value * ~arrives
    assert abs(last_value) > 0.05 and earned.min() < 0.95
    np.testing.assert_allclose(samples.target[age == 2], expected[age == 2], atol=1e-5)

    # The world clips an action. Its probability is of the one that was drawn.
    mean = np.asarray(perceptron(weights["policy"], samples.obs))
    density = norm.logpdf(samples.action, mean, FIRST_STD).sum(axis=1)
    assert np.abs(samples.action).max() > 1
    np.testing.assert_allclose(samples.log_prob, density + np.log(2 * np.pi), atol=1e-4)


def test_the_policy_gains_nothing_beyond_the_clip_or_from_steps_that_do_not_count():
    weights, rng = initial_weights(0), np.random.default_rng(0)
    obs, advantage = rng.normal(size=(3, 56)), np.array([1.0, -1.0, 50.0])
    action, log_prob, value = learner.act(weights, obs, rng.normal(size=(3, 2)))
    gradient = jax.jit(jax.grad(learner.loss, has_aux=True))

    def pull(ratio):
        batch = learner.Samples(obs, action, log_prob - np.log(ratio), advantage, value, advantage < 9)
        return np.abs(gradient(weights, batch)[0]["policy"]["2"]["bias"]).max()

    assert pull([1.3, 0.7, 1.0]) == 0
    assert min(pull([1.1, 0.7, 1.0]), pull([1.3, 0.9, 1.0]), pull([0.5, 0.7, 1.0])) > 0


def test_a_planner_of_format_1_drives_as_it_did():
    """The flat observation and the actions are part of the format."""
    planner = load(RELEASED)
    last_pose = jax.jit(lambda planner, obs: planner.plan(None, obs)[1][-1])
    moments = {}, {"light": Light.RED}, {"actor": [19, -3, 1.2, 1, 2, 4.5, 2]}
    found = [last_pose(planner, straight_road(**moment)) for moment in moments]
    np.testing.assert_allclose(
        found, [[6.178, 24.956, 2.656], [12.354, 7.267, 1.063], [5.43, 1.182, 0.429]], atol=1e-2
    )
    smooth = last_pose(planner.replace(action="smooth"), straight_road(light=Light.RED))
    np.testing.assert_allclose(smooth, [12.998, 19.687, 1.975], atol=1e-2)


def test_training_goes_on_with_the_actions_of_its_start():
    start = load(RELEASED)
    assert learner.PPOLearner(Settings(planner="ppo"), [], start).planner(start.weights).action == "control"


def test_a_file_holds_plain_arrays_and_a_damaged_one_is_refused(tmp_path):
    PPO(initial_weights(1)).save(path := tmp_path / "planner.npz")
    jax.tree.map(np.testing.assert_array_equal, load(path).weights, initial_weights(1))
    with np.load(path, allow_pickle=False) as archive:
        arrays = dict(archive)
    assert (arrays["format"], arrays["network"], load(path).action) == (1, "ppo", "smooth")
    for damage in {"log_std": np.zeros(3, np.float32)}, {"action": "plan"}:
        np.savez(path, **arrays | damage)
        with pytest.raises(oj.InputError, match=f"damaged: .*{next(iter(damage))}"):
            load(path)


@pytest.mark.slow
def test_it_learns_and_a_killed_run_reaches_the_same_weights(tmp_path, monkeypatch):
    scenes = [procedural_scene(seed, rows=250, live_actors=8) for seed in range(2)]
    scenes[1] = oj.add_hazard(scenes[1], "braking-leader", at_m=60)  # scenes with and without share a batch
    options = {"planner": "ppo", "rounds": 2, "steps": 150, "traffic": "nr"}
    planner, history = train(scenes, **options)
    assert (
        len(history) == 300
        and history["reward"].iloc[-64:].mean() > history["reward"].iloc[:64].mean() + 0.02
    )

    def killed(*arguments, save=RunFolder.save):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, "save", killed)
        train(scenes, **options, out=tmp_path)
    train(scenes, **options, out=tmp_path)
    jax.tree.map(np.testing.assert_array_equal, load(tmp_path / "planner.npz"), planner)
