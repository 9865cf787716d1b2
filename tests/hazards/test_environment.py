"""Scenes with and without hazards in one environment, with random starts."""

import dataclasses

import gymnasium
import numpy as np
import pytest

import odyssey_jax as oj
from odyssey_jax.episode.midway import start_tick
from odyssey_jax.loops import take
from tests.campaign.test_training import ID
from tests.hazards.junction import PLACES, RULES, Meeting, plain, with_hazard

SHARES = np.linspace(0, 1, 250, dtype=np.float32)


def starts(world):
    return np.asarray(start_tick(world, RULES, SHARES))


@pytest.mark.parametrize("hazard", ["cut-in", "jaywalker", "oncoming-vehicle"])
def test_a_start_that_would_be_doomed_moves_back_and_the_others_stay(hazard):
    impact = int(Meeting(with_hazard(hazard)).nearest_tick)
    drawn, moved = starts(oj.prepare(plain())), starts(oj.prepare(with_hazard(hazard)))
    doomed, far = (
        (drawn > impact - 50) & (drawn <= impact + 15),
        (drawn < impact - 60) | (drawn > impact + 60),
    )
    assert (
        doomed.any() and (moved[doomed] <= max(impact - 50, 15)).all() and moved[doomed].min() > impact - 60
    )
    np.testing.assert_array_equal(moved[far], drawn[far])


def test_a_scene_without_hazards_keeps_its_starts_among_those_with_some():
    both = oj.prepare([plain(), with_hazard("cut-in")])
    np.testing.assert_array_equal(starts(take(both, 0)), starts(oj.prepare(plain())))


@pytest.fixture(scope="module")
def env():
    scenes = {name: with_hazard(name) for name in PLACES} | {"plain": plain()}
    scenes["late"] = oj.set_parameters(scenes["braking-leader"], "braking-leader", brake_s=4)
    named = [dataclasses.replace(scene, name=name) for name, scene in scenes.items()]
    options = {"action": "smooth", "observation": "flat", "start": "random", "repeat": 4, "reward": "dense"}
    return gymnasium.make(ID, scenes=named, **options)


def drive(env, scene, place, pedal, steps):
    env.reset(options={"scene": scene, "place": float(place)})
    return map(np.array, zip(*(env.step(np.array([pedal, 0]))[:2] for _ in range(steps)), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("hazard", PLACES)
def test_from_every_random_start_braking_avoids_the_hazard(env, hazard):
    for place in SHARES[::8]:
        _, rewards = drive(env, hazard, place, -1, 6)
        assert rewards.min() > -0.5, place


@pytest.mark.slow
def test_a_hazard_shows_and_costs_only_once_it_has_happened(env):
    (plain_obs, plain_rewards), (obs, rewards), (late_obs, _) = (
        drive(env, name, 0, 0, 24) for name in ("plain", "braking-leader", "late")
    )
    assert plain_rewards.min() > 0 and rewards.min() == pytest.approx(4 * np.log(0.6), abs=0.1)
    seconds = 1.5 + 0.4 * np.arange(1, 25)
    appears_s = float(Meeting(with_hazard("braking-leader")).started_s)
    for other, from_s in (plain_obs, appears_s), (late_obs, appears_s + 2):
        differs = np.abs(obs - other).max(axis=1) > 1e-3
        assert seconds[np.argmax(differs)] == pytest.approx(from_s + 0.2, abs=0.25)
