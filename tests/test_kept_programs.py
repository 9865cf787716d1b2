"""A program that was traced once is reused, and must never stand in for another."""

from typing import NamedTuple

import jax
import numpy as np
import pytest

import odyssey_jax as oj
from odyssey_jax.episode.programs import kept_call

RULES = oj.Rules.official()
X = np.arange(3, dtype=np.float32)


class Theirs(NamedTuple):
    value: float


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Calls as a new process would, and says whether the function was traced."""
    monkeypatch.setenv("ODYSSEY_CACHE_DIR", str(tmp_path))

    def run(x, rules=RULES, by=2.0):
        traced = []

        def scaled(x, rules, *, by):
            traced.append(True)
            return by * jax.tree.leaves(x)[0] * rules.penalty.red_light + rules.sections.enabled

        return jax.jit(lambda *given: kept_call(scaled, 0, *given, by=by))(x, rules).tolist(), bool(traced)

    return run


def test_other_values_reuse_the_program(run):
    half = RULES.replace(penalty=RULES.penalty.replace(red_light=0.5))
    assert run(X)[1]
    assert run(X + 1, half) == ([2, 3, 4], False)


def test_other_shapes_options_and_settings_are_traced_anew(run):
    run(X)
    assert run(X[:2])[1] and run(X.astype(np.int32))[1] and run(X, by=3.0)[1]
    assert run(X, RULES.replace(sections=RULES.sections.replace(enabled=False)))[1]
    with jax.default_matmul_precision("highest"):
        assert run(X)[1]


def test_a_users_types_are_never_kept(run):
    assert run(Theirs(X))[1] and run(Theirs(X))[1]


def test_a_damaged_program_is_traced_again(run, tmp_path):
    first = run(X)
    (kept,) = (tmp_path / "traces").iterdir()
    content = bytearray(kept.read_bytes())
    content[len(content) // 2] ^= 1
    kept.write_bytes(content)
    assert run(X) == first
    assert run(X) == (first[0], False)
