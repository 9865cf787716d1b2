"""The converter, and the networks at the published size.

`published.npz` has each network's keys and shapes in PyTorch, and what the two with the route give for
`cases.sample(1)` with the weights of `cases.seeded`. They come from NAVSIM's TransFuser and from
hustvl/DiffusionDrive, with route modules restated from the release. The maps keep every 16th row and column.
"""

import functools
import json
import os
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

import odyssey_jax as oj
from odyssey_jax.campaign.planner_lookup import resolve_planner
from planners.transfuser import PUBLISHED, from_checkpoint
from planners.transfuser.checkpoint import from_state_dict
from planners.transfuser.planner import KINDS
from planners.transfuser.torch_file import read_state_dict
from tests.planners.transfuser import cases

GOLDEN = dict(np.load(Path(__file__).with_name("published.npz")))


def shapes_of(kind):
    return json.loads(GOLDEN[f"{kind}.keys"].item())


@pytest.mark.slow
def test_every_key_is_accounted_for():
    state = {key: np.broadcast_to(np.float32(0), shape) for key, shape in shapes_of("ltf-command").items()}
    early = "_agent_head._mlp_states.0.weight"

    def without(key):
        return {name: array for name, array in state.items() if name != key}

    for changed, message in [
        (without("_bev_downscale.bias"), "as ltf-command, it lacks _bev_downscale.bias$"),
        (without("_backbone.lidar_latent"), "no camera-only"),
        (state | {"extra": np.zeros(1), "more": np.zeros(1)}, "no place for extra and 1 more"),
        (state | {early: state[early].T}, r"has the shape \(256, 1024\)"),
        (state | {"_backbone.lidar_latent": np.full((1, 1, 256, 256), np.nan)}, "latent is not finite"),
    ]:
        with pytest.raises(oj.InputError, match=message):
            from_state_dict(changed)


def test_tensors_are_read_without_torch_among_foreign_classes(tmp_path):
    whole = torch.arange(24.0).reshape(4, 6)
    state = {"view": whole[1:, 2:].T, "half": torch.nn.Parameter(whole.half()), "count": torch.tensor(7)}
    for content in state, {"state_dict": state, "hyper_parameters": torch.nn.ReLU(), "path": tmp_path}:
        torch.save(content, tmp_path / "model.ckpt")
        np.testing.assert_equal(
            read_state_dict(tmp_path / "model.ckpt"),
            {key: value.detach().numpy() for key, value in state.items()},
        )


def test_a_bad_checkpoint_is_explained_and_runs_nothing(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    def refused(message):
        with pytest.raises(oj.InputError, match=f"model.ckpt: .*{message}"):
            from_checkpoint(path)

    path = tmp_path / "model.ckpt"
    refused("no such file")
    torch.save({"state_dict": {}, "hook": MakesFolder()}, path)
    refused("would run code")
    assert not (tmp_path / "made").exists()
    torch.save({"weight": torch.ones(4, dtype=torch.bfloat16)}, path)
    refused("'weight' is not a tensor of")
    torch.save({"weight": torch.ones(4)}, path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    path.write_bytes(path.read_bytes()[:-100])
    refused("truncated")
    with zipfile.ZipFile(path, "w") as archive:  # the tensor reaches beyond its memory
        for name, content in members.items():
            archive.writestr(name, content[:8] if name.endswith("data/0") else content)
    refused("truncated")


@pytest.mark.slow
def test_checkpoints_give_what_pytorch_gives(tmp_path):
    seeded, path, planners = functools.cache(cases.seeded), tmp_path / "model.ckpt", []
    for kind in ("ltf", "diffusion-drive"):
        state = {key: torch.as_tensor(seeded(key, tuple(shape))) for key, shape in shapes_of(kind).items()}
        torch.save({"state_dict": {f"agent._transfuser_model.{key}": state[key] for key in state}}, path)
        planners.append(resolve_planner(path))
        assert (type(planners[-1]), planners[-1].config) == (KINDS[kind], PUBLISHED)
        assert planners[-1].from_release
        path.unlink()

    @jax.jit
    def predictions(ltf, other, sample):
        """The backbones have equal weights. With the same arrays, XLA compiles only one."""
        other = other.replace(
            weights=other.weights | {"backbone": ltf.weights["backbone"]}, buffers=other.buffers | ltf.buffers
        )
        with jax.default_matmul_precision("highest"):
            return {planner.kind: planner.predict(sample, jax.random.key(0)) for planner in (ltf, other)}

    found = jax.device_get(predictions(*planners, cases.sample(1)))
    for entry in (entry for entry in GOLDEN if not entry.endswith("keys")):
        kind, name = entry.split(".")
        value = getattr(found[kind].modes[-1] if name in ("poses", "logits") else found[kind], name)
        error = abs((value[::16, ::16] if name == "semantics" else value) - GOLDEN[entry]).max()
        # A box's centre is 32 m times a tanh, and PyTorch's own rounding moves it by 7e-5 m.
        assert error < (3e-4 if name == "boxes" else 1e-4), entry
