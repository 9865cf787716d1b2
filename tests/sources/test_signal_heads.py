import pytest

from odyssey_jax.errors import InputError
from odyssey_jax.sources.odyssey.signal_heads import read_heads, source_signals
from tests.reference.staging import along, lane, scene

# The route goes straight on from the right lane. From the left lane, one can bear left or turn left.
JUNCTION = scene(
    along((-50, 0), (20, 0)),
    lanes=[
        lane("right", (-50, 0), (0, 0), successors=("straight",)),
        lane("left", (-50, 3), (0, 3), successors=("turn", "bear")),
        lane("straight", (0, 0), (20, 0), is_connector=True, roadblock="on"),
        lane("turn", (0, 3), (10, 3), (10, 13), is_connector=True, roadblock="off"),
        lane("bear", (0, 3), (10, 3), (20, 8), is_connector=True, roadblock="off"),
    ],
    roadblocks=("road", "on"),
)


@pytest.mark.parametrize(
    ("heads", "from_the_left"),
    [
        ({"straight": {"a"}, "turn": {"a"}, "bear": {"a", "b"}}, {"straight": "bear"}),
        ({"straight": {"a"}, "turn": {"a"}, "bear": {"b"}}, {"straight": "turn"}),
        ({"straight": {"a"}, "turn": {"b"}}, {}),
    ],
)
def test_the_most_similar_turn_on_a_shared_head_is_the_source(heads, from_the_left):
    assert source_signals(JUNCTION, heads) == {"right": {}, "left": from_the_left}


def test_heads_are_read_only_for_their_own_scene(tmp_path):
    path = tmp_path / "tl_control.json"
    path.write_text('{"scene_id": "odyssey_scene011", "connectors": {"49662": ["a", "b"]}}')
    assert read_heads(path, "odyssey_scene011") == {"49662": {"a", "b"}}
    with pytest.raises(InputError, match="it is for odyssey_scene011"):
        read_heads(path, "odyssey_scene025")
