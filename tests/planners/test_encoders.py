"""The route encoders against plain NumPy, one point and one head at a time, and the sentence by example."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import odyssey_jax as oj
from planners.encoders import RouteAttention, SegmentEncoder, SingleTokenEncoder, navigation_sentence

WIDTH = 16
RNG = np.random.default_rng(0)
ROUTE = (RNG.normal(size=(120, 5)) * [[20, 20, 1, 1, 2]]).astype(np.float32)
COUNTS = [0, 1, 13, 119]  # of valid points

run = nnx.jit(lambda module, *inputs: module(*inputs))


def randomised(make):
    """A module in which no weight is zero or one, and those weights in float64."""
    structure, shapes = nnx.split(nnx.eval_shape(lambda: make(nnx.Rngs(0))))
    weights = jax.tree.map(lambda leaf: RNG.normal(0, 0.3, leaf.shape), nnx.to_pure_dict(shapes))
    return nnx.merge(structure, jax.tree.map(jnp.float32, weights)), weights


def linear(layer, x):
    return x @ layer["kernel"] + layer["bias"]


def norm(layer, x):
    return (x - x.mean()) / np.sqrt(x.var() + 1e-5) * layer["scale"] + layer["bias"]


def block(layers, x):
    return linear(layers["second"], norm(layers["norm"], linear(layers["first"], x)).clip(0))


def fourier(layers, row):
    total = 0
    for index, z in enumerate(row[[0, 1, 4]]):
        phase = 2 * np.pi * layers["frequencies"][index] * z
        assert len(phase) == 64
        total += block(layers["blocks"][index], np.array([*np.cos(phase), *np.sin(phase), z]))
    return linear(layers["out"], norm(layers["norm"], total).clip(0))


def point(index):
    x, y, dx, dy, heading = ROUTE[index]
    return np.array([x - ROUTE[0, 0], y - ROUTE[0, 1], dx, dy, np.cos(heading), np.sin(heading)])


@pytest.mark.parametrize("count", COUNTS)
def test_segment_encoder(count):
    encoder, weights = randomised(lambda rngs: SegmentEncoder(WIDTH, rngs=rngs))
    tokens, valid = run(encoder, ROUTE, np.arange(120) < count)
    assert tokens.shape == (24, WIDTH)
    for group in range(24):
        points = [linear(weights["point"], point(i)) for i in range(5 * group, min(5 * group + 5, count))]
        token = np.max(points, axis=0) + fourier(weights["pose"], ROUTE[5 * group]) if points else 0
        assert valid[group] == bool(points)
        np.testing.assert_allclose(
            tokens[group], norm(weights["norm"], token + weights["order"][group]), atol=1e-4
        )


@pytest.mark.parametrize("count", COUNTS)
def test_single_token_encoder(count):
    encoder, weights = randomised(lambda rngs: SingleTokenEncoder(WIDTH, rngs=rngs))
    local = [block(weights["local"], point(i)) for i in range(count)]
    whole = np.max([*local, np.zeros(256)], axis=0)
    joint = [block(weights["joint"], np.concatenate([one, whole])) for one in local]
    token = np.max([*joint, np.zeros(WIDTH)], axis=0) + fourier(weights["pose"], ROUTE[0]) if count else 0
    np.testing.assert_allclose(run(encoder, ROUTE, np.arange(120) < count), token, atol=2e-4)


@pytest.mark.parametrize("count", [0, 3, 24])
def test_route_attention(count):
    attention, weights = randomised(lambda rngs: RouteAttention(WIDTH, rngs=rngs))
    assert weights["expand"]["kernel"].shape == (WIDTH, 4 * WIDTH)
    queries, tokens = RNG.normal(size=(3, WIDTH)), RNG.normal(size=(24, WIDTH))
    memory = np.vstack([weights["no_route"], tokens[:count]])
    keys, values = linear(weights["key"], memory), linear(weights["value"], memory)
    for query, found in zip(queries, run(attention, queries, tokens, np.arange(24) < count), strict=True):
        asked, read = linear(weights["query"], norm(weights["attention_norm"], query)), []
        for head in np.split(np.arange(WIDTH), 8):
            shares = np.exp(keys[:, head] @ asked[head] / np.sqrt(len(head)))
            read += [*(shares / shares.sum() @ values[:, head])]
        query = query + linear(weights["attention_gate"], linear(weights["out"], np.array(read)))
        hidden = linear(weights["expand"], norm(weights["forward_norm"], query)).clip(0)
        query = query + linear(weights["forward_gate"], linear(weights["reduce"], hidden))
        np.testing.assert_allclose(found, query, atol=1e-4)


def test_new_route_attention_changes_nothing():
    queries, tokens = ROUTE[:3, :4], ROUTE[3:27, :4]
    attention = RouteAttention(4, heads=2, hidden=4, rngs=nnx.Rngs(0))
    np.testing.assert_array_equal(run(attention, queries, tokens, np.ones(24, bool)), queries)
    with pytest.raises(oj.InputError, match="8 heads"):
        RouteAttention(12, rngs=nnx.Rngs(0))


def test_masked_rows_reach_neither_tokens_nor_gradients():
    encoder, _ = randomised(lambda rngs: SegmentEncoder(4, frequencies=2, rngs=rngs))
    mask = np.arange(120) < 13
    gradient = nnx.jit(nnx.grad(lambda encoder, route: jnp.sum(encoder(route, mask)[0] ** 2)))
    clean, spoilt = (gradient(encoder, np.where(mask[:, None], ROUTE, fill)) for fill in (0.0, np.nan))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(spoilt))
    jax.tree.map(np.testing.assert_array_equal, clean, spoilt)


def road(*corners, heading=0.0):
    """120 points 1 m apart, which turn by some degrees at some metres."""
    course = np.radians(heading + sum(angle * (np.arange(119) >= metre) for metre, angle in corners))
    steps = np.column_stack([np.cos(course), np.sin(course)]) * np.ones((119, 1))
    return np.vstack([[0, 0], np.cumsum(steps, axis=0)])


# Smoothing and widening put a sharp corner's start 5 m before it.
@pytest.mark.parametrize(
    ("points", "sentence"),
    [
        (road(), "follow the road"),
        (road((35, 90)), "turn left in 30 m, then follow the road"),
        (road((35, -90), heading=360), "turn right in 30 m, then follow the road"),
        (road((65, -90), (95, 90)), "follow the road"),  # a jog
        (road((25, -90), (85, 90)), "turn right in 20 m, then turn left"),
        (road((25, 90), (55, 90), (100, -90)), "turn left in 20 m, then turn left"),
        (road((42, 90)), "turn left in 35 m, then follow the road"),
        (road((70, 90)), "turn left in 60 m, then follow the road"),  # 65 rounds to even
        (road((80, 90)), "turn left in 80 m, then follow the road"),  # and so does 75
        (road((6, -90)), "turn right now, then follow the road"),
        (road(heading=80), "turn left now, then follow the road"),  # the ego has yet to turn into it
        (road((40, 30)), "follow the road"),
        (road((40, 25), (52, 25)), "turn left in 35 m, then follow the road"),  # two bends merge
        (road((40, 25), (70, 25)), "follow the road"),
        (road((35, 90), (45, 90)), "turn left in 30 m, then follow the road"),  # a U-turn
        (road(*((metre, 0.9) for metre in range(10, 110))), "follow the road"),  # a long, gentle curve
    ],
)
def test_sentence(points, sentence):
    assert navigation_sentence(points, np.arange(120) < 119) == sentence


def test_too_little_route_has_no_sentence():
    rows = np.arange(120)
    assert navigation_sentence(road(), rows < 11) == "follow the road"
    assert navigation_sentence(road(), rows < 10) is None  # 9 m
    assert navigation_sentence(2 * road(), rows < 9) is None
    assert navigation_sentence(road(), rows != 50) is None
    assert navigation_sentence(road(), rows < 0) is None


def test_sentence_refuses_what_is_no_route():
    with pytest.raises(oj.InputError, match="shapes"):
        navigation_sentence(road()[None], np.ones((1, 120), bool))
    with pytest.raises(oj.InputError, match="not finite"):
        navigation_sentence(road() * np.nan, np.ones(120, bool))
