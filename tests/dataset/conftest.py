import pytest

from odyssey_jax.generate.procedural import procedural_scene
from tests.dataset.stand_ins import record


@pytest.fixture(scope="session")
def scenes():
    return [procedural_scene(seed, rows=120 + 10 * seed, live_actors=8) for seed in range(3)]


@pytest.fixture(scope="session")
def plain(scenes, tmp_path_factory):
    """The folder of a recording that nothing disturbed."""
    out = tmp_path_factory.mktemp("plain")
    assert (record(scenes, out=out)["status"] == "complete").all()
    return out
