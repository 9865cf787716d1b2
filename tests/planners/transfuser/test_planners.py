import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import odyssey_jax as oj
from odyssey_jax.campaign.planner_lookup import resolve_planner
from odyssey_jax.cli.main import main
from odyssey_jax.engine.sensor_choice import Rendering, sensor_for
from planners.learned import Learned
from planners.transfuser import SMALL, DiffusionDrive, DiffusionDriveCommand, Ltf, LtfCommand, load
from planners.transfuser.layers import Inputs
from planners.transfuser.planner import SHIPPED
from tests.planners.transfuser import cases

SAMPLE, KEY = cases.sample(), jax.random.key(0)


@pytest.mark.parametrize("kind", [Ltf, LtfCommand, DiffusionDrive, DiffusionDriveCommand])
def test_a_file_keeps_the_planner(kind, tmp_path):
    planner = kind.untrained(3, plans=cases.PLANS)
    for dtype, tolerance in (np.float32, 0), (np.float16, 1e-3):
        planner.save(tmp_path / "planner.npz", dtype)
        loaded = resolve_planner(tmp_path / "planner.npz")
        assert jax.tree.structure(loaded) == jax.tree.structure(planner)
        for found, wanted in zip(jax.tree.leaves(loaded), jax.tree.leaves(planner), strict=True):
            np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance / 1e3)
    assert ("route" in planner.columns()) == ("route" in planner.inputs) == ("command" not in planner.kind)


def test_a_file_keeps_its_size_and_is_checked(tmp_path):
    config = dataclasses.replace(SMALL, width=8, image_scale=0.125)
    LtfCommand.untrained(config=config).save(path := tmp_path / "planner.npz")
    assert (load(path).config, load(path).cameras.width) == (config, 240)
    arrays = dict(np.load(path))
    for change, message in [
        ({"config": '{"depth": 2}'}, "config cannot be read"),
        ({"config": "[2"}, "config cannot be read"),
        ({"config": '{"layers": 1000000}'}, "from 1 to 16"),
        ({"weights.queries": arrays["weights.queries"] * np.nan}, "weights.queries is not a finite"),
        ({"network": "ltf"}, "damaged"),
    ]:
        np.savez(path, **arrays | change)
        with pytest.raises(oj.InputError, match=message):
            load(path)
    Learned().save(path)
    with pytest.raises(oj.InputError, match="none of ltf"):
        load(path)


def test_a_file_that_could_not_be_loaded_is_not_written(tmp_path):
    planner = Ltf()
    planner.save(path := tmp_path / "planner.npz")
    before = path.read_bytes()
    with pytest.raises(oj.InputError, match="float32 or float16, not float64"):
        planner.save(path, np.float64)
    large = planner.replace(weights=planner.weights | {"queries": np.full((5, 64), 1e5)})
    with pytest.raises(oj.InputError, match=r"weights\.queries is not finite as float16"):
        large.save(path, np.float16)
    assert path.read_bytes() == before


def test_the_releases_planners_get_the_benchmarks_cameras_unless_others_are_asked_for(
    tmp_path, monkeypatch, capsys
):
    pytest.importorskip("torch")
    monkeypatch.delenv("ODYSSEY_SCENES_ROOT", raising=False)
    Ltf().replace(from_release=True).save(path := tmp_path / "planner.npz")
    for command in "eval", "pseudo":
        assert main([command, "--planner", str(path)]) == 2
        assert "--gaussians FOLDER" in capsys.readouterr().err
    assert sensor_for(load(path), Rendering(gaussians=tmp_path, fixer="off")).settings()["jpeg"]
    assert not sensor_for(Ltf(), None).settings()["jpeg"]


def test_wrong_use_is_explained():
    with pytest.raises(oj.InputError, match="no weights are shipped"):
        DiffusionDriveCommand()
    with pytest.raises(oj.InputError, match="needs recorded `plans`"):
        DiffusionDrive.untrained()
    with pytest.raises(oj.InputError, match=r"at 120x68.*\(3, 108, 192, 3\)"):
        Ltf.untrained().predict(cases.sample(0.1), KEY)
    with pytest.raises(oj.InputError, match=r"lacks the columns plan$"):
        Ltf.untrained().loss({name: value for name, value in SAMPLE.items() if name != "plan"}, KEY)
    batch = {name: value[None] for name, value in (SAMPLE | {"plan": np.zeros((16, 3))}).items()}
    with pytest.raises(oj.InputError, match=r"these have \(16, 3\)"):
        Ltf().loss(batch, KEY)


@jax.jit
def plans_of(planner, samples, seeds):
    def one(sample, seed):
        fields = {name: sample[name] for name in Inputs._fields}
        obs = oj.Observation(tick=20, speed=sample["velocity"][0], history=None, **fields)
        return planner.plan(planner.init(jax.random.key(seed)), obs)[1]

    return jax.vmap(one)(jax.tree.map(lambda *rows: jnp.stack(rows), *samples), jnp.array(seeds))


@pytest.mark.slow
def test_noise_depends_on_the_episodes_key_and_on_no_other_episode():
    planner, dark = DiffusionDrive.untrained(plans=cases.PLANS), SAMPLE | {"images": 0 * SAMPLE["images"]}
    first, second = plans_of(planner, [SAMPLE, SAMPLE], [0, 1])
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(plans_of(planner, [SAMPLE, dark], [0, 2])[0], first)
    np.testing.assert_allclose(plans_of(planner, [dark, SAMPLE], [2, 0])[1], first, atol=1e-5)


@pytest.mark.slow
def test_a_small_network_reads_the_images_and_the_route_but_not_the_teachers_decision():
    planner = DiffusionDrive.untrained(plans=cases.PLANS)
    usual, _ = plans_of(planner, [SAMPLE, SAMPLE], [0, 0])
    np.testing.assert_allclose(usual, cases.arc(6, 0), atol=2)  # untrained, it carries on
    masked = np.where(SAMPLE["route_mask"][:, None], SAMPLE["route"], np.float32("nan"))
    for name, value, matters in [
        ("images", 0 * SAMPLE["images"], True),
        ("route_mask", np.zeros(120, bool), True),
        ("route", masked, False),
        ("command", SAMPLE["command"][::-1], False),
        ("acceleration", -SAMPLE["acceleration"], False),
        ("velocity", np.float32([6, 1]), False),
    ]:
        changed, _ = plans_of(planner, [SAMPLE | {name: value}, SAMPLE], [0, 0])
        assert np.isfinite(changed).all() and np.array_equal(changed[:, :2], usual[:, :2]) != matters, name


@pytest.mark.slow
def test_a_file_of_format_1_plans_as_it_did():
    plan, _ = plans_of(DiffusionDrive(), [SAMPLE, SAMPLE], [0, 0])
    np.testing.assert_allclose(
        plan[np.array([1, 7])], [[6.255, 0.817, 0.383], [30.318, 9.136, 0.356]], atol=5e-3
    )


def test_the_shipped_planners_have_their_names_and_are_small():
    kinds = Ltf, LtfCommand, DiffusionDrive
    assert all(type(resolve_planner(kind.kind)) is kind for kind in kinds)
    assert sum(file.stat().st_size for file in SHIPPED.iterdir()) < 10e6


def test_the_loss_has_named_parts():
    planner = DiffusionDriveCommand.untrained(plans=cases.PLANS)
    parts = jax.eval_shape(planner.loss, jax.tree.map(lambda column: column[None], SAMPLE), KEY)
    names = "speed", "heading", "mode", "agent_class", "agent_box", "bev_semantic"
    assert {name: part.shape for name, part in parts.items()} == dict.fromkeys(names, ())
