"""The code around gsplat's kernels, on a CPU. Its references and our compositor stand in for the kernels."""

import shutil
import sys
from types import SimpleNamespace
from unittest import mock

import filelock
import gsplat
import numpy as np
import pytest
import torch
from gsplat.cuda import _torch_impl as reference
from scipy.spatial.transform import Rotation

from odyssey_jax.errors import InputError
from render_bridge import SplatSensor
from render_bridge.raster import cpu, cuda, kernels
from render_bridge.raster.views import Chunks, Haze, Part, View
from render_bridge.rig import Rig, rigid
from tests.render import plain


def projection(means, covars, quats, scales, viewmats, lenses, width, height, *, opacities, **options):
    covars, _ = reference._quat_scale_to_covar_preci(quats, scales, True, False)
    radii, *rest = reference._fully_fused_projection(
        means, covars, viewmats, lenses, width, height, **options
    )
    return radii * (opacities >= 1 / 255)[:, None], *rest


def intersection(centres, radii, depths, *_, image_ids, n_images, **options):
    order = depths.argsort(stable=True)
    return None, None, [order[image_ids[order] == image] for image in range(n_images)]


def compositing(centres, conics, colours, opacities, width, height, tile, starts, members, *, packed):
    radii, limits = torch.full_like(centres, 1e6), (255 * opacities).log()
    splats = torch.column_stack([centres, radii, conics, opacities, limits, limits, colours])
    images = torch.empty(len(members), height, width, 4)
    for own, image in zip(members, images.numpy(), strict=True):
        tiles = kernels.bin_into_tiles(splats[own].numpy(), -(-width // tile), -(-height // tile))
        kernels.composite(splats[own].numpy(), *tiles, 0, 1, image)
    return images[..., :3], images[..., 3:]


@pytest.mark.parametrize("batch_gaussians", [2**24, 1500])
def test_views_with_their_own_pieces_and_lenses_match_the_cpu(batch_gaussians, monkeypatch):
    stand_ins = {
        "fully_fused_projection": projection,
        "spherical_harmonics": reference._spherical_harmonics,
        "isect_tiles": intersection,
        "isect_offset_encode": None,
        "rasterize_to_pixels": compositing,
    }
    for name, function in stand_ins.items():
        monkeypatch.setattr(gsplat, name, mock.create_autospec(getattr(gsplat, name), side_effect=function))
    monkeypatch.setattr(cuda, "MAX_BATCH_GAUSSIANS", batch_gaussians)

    chunks, model = Chunks.of(plain.cloud(2000, reach_m=30)), plain.cloud(90, reach_m=1, coefficients=4)
    poses = rigid(np.array([[7, 1, 1], [4, 5, 2], [9, -3, 1]]), Rotation.random(3, 0).as_quat())
    actors, views = Part(model, np.array([[0, 60], [5, 5], [30, 90]]), poses), []
    for index, mount in enumerate(Rig.nominal().camera_to_ego[0, :4]):
        view = View(
            mount,
            np.array([[60.0 + index % 2, 0, 35], [0, 64, 24], [0, 0, 1]]),
            haze=Haze((0.9, 0.5, 0.1), 20) if index > 1 else None,
        )
        views.append(view._replace(parts=(chunks.seen_by(view, 75, 43), actors) if index < 3 else ()))
    images = cuda.rasterize(views, 75, 43)
    assert (images - cpu.rasterize(views, 75, 43)).abs().max() <= 1 / 255
    assert images[:3, ..., 3].mean() > 0.1 and not images[3].any()


@pytest.fixture
def one_gpu(monkeypatch, tmp_path):
    """What torch and gsplat would say on a machine with a GPU and no CUDA toolkit."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "builds"))
    monkeypatch.setitem(sys.modules, "gsplat.cuda._backend", SimpleNamespace(_C=None))


def test_gsplat_is_shown_its_ninja_and_a_missing_compiler_is_named(one_gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="put nvcc on PATH"):
        SplatSensor(device="cuda").settings()
    assert shutil.which("ninja")


def test_nobody_else_may_load_gsplat_while_it_builds(one_gpu, monkeypatch, tmp_path):
    other = filelock.FileLock(tmp_path / "builds" / "gsplat.lock", timeout=0)

    def build(name):
        with pytest.raises(filelock.Timeout):
            other.acquire()
        return SimpleNamespace(_C=name)

    monkeypatch.setattr(cuda, "importlib", SimpleNamespace(import_module=build))
    cuda.load_kernels()
    other.acquire()


def test_a_gpu_that_cannot_hand_over_images_is_refused(one_gpu, monkeypatch):
    with pytest.raises(InputError, match=r"set_device\(1\)"):
        SplatSensor(device="cuda:1").settings()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="torch sees no GPU"):
        SplatSensor(device="cuda").settings()
