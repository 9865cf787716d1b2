import numpy as np
import pytest
import torch
from gsplat.cuda import _torch_impl as gsplat
from scipy.spatial.transform import Rotation

from odyssey_jax.errors import InputError
from render_bridge import sky, to_jax, to_torch
from render_bridge.gaussians import Gaussians, plain_harmonics
from render_bridge.raster import cpu, kernels, rasterize
from render_bridge.raster.views import Chunks, Part, View
from render_bridge.rig import Rig, rigid
from render_bridge.scene import on_device
from tests.render import plain

WIDTH, HEIGHT = 75, 43  # neither is a multiple of the tile
RIG = Rig.nominal()
LENS = np.array([[60.0, 0, 35], [0, 64, 24], [0, 0, 1]])


def view_of(camera, *parts, lens=LENS):
    return View(RIG.camera_to_ego[0, camera], lens, parts)


@pytest.mark.parametrize(("threads", "cameras"), [(1, (0, 3)), (3, (7,)), (2, (1, 6))])
def test_it_matches_the_brute_force_compositor(threads, cameras, device):
    still, moving = on_device((plain.cloud(1500), plain.cloud(90, seed=1, reach_m=1, coefficients=4)), device)
    poses = rigid(np.array([[7, 1, 1], [-2, 5, 2], [-6, -3, 1]]), Rotation.random(3, 0).as_quat())
    parts = Part.whole(still), Part(moving, np.array([[0, 60], [0, 60], [30, 90]]), poses)
    views = [view_of(camera, *parts, lens=LENS * [[1 + camera / 9], [1], [1]]) for camera in cameras]
    torch.set_num_threads(threads)
    images = rasterize(views, width=WIDTH, height=HEIGHT).numpy(force=True)
    torch.set_num_threads(1)
    for view, image in zip(views, images, strict=True):
        expected = plain.splat(*plain.in_world(parts), *view[:2], WIDTH, HEIGHT)
        assert expected[..., 3].max() > 0.9998  # some pixels stop early
        assert np.abs(image - expected).max() <= 1 / 255
        assert np.abs(image - expected).mean() < 1e-4


def test_each_stage_matches_gsplat():
    gaussians = plain.cloud(600, seed=2)
    gaussians.opacities.fill_(1)  # its reference gives the radii of opaque Gaussians
    view = view_of(1, Part.whole(gaussians))
    splats = cpu.sorted_splats(view, WIDTH, HEIGHT)

    spreads, _ = gsplat._quat_scale_to_covar_preci(
        gaussians.quats.double(), gaussians.scales.double(), True, False
    )
    camera = torch.tensor(np.linalg.inv(view.camera_to_world))[None], torch.tensor(LENS)[None]
    (radii,), (centres,), (depths,), (conics,), _ = gsplat._fully_fused_projection(
        gaussians.means.double(), spreads, *camera, WIDTH, HEIGHT, near_plane=0.1
    )
    kept = radii.all(dim=1).nonzero()[:, 0]
    kept = kept[depths[kept].argsort()]
    assert len(kept) == len(splats) > 60
    np.testing.assert_allclose(splats[:, [kernels.X, kernels.Y]], centres[kept], rtol=1e-5, atol=1e-4)
    np.testing.assert_allclose(splats[:, kernels.DEPTH], depths[kept], rtol=1e-6)
    np.testing.assert_allclose(
        splats[:, kernels.CONIC_XX : kernels.CONIC_YY + 1], conics[kept], rtol=1e-3, atol=1e-6
    )
    own_radii = torch.tensor(splats[:, [kernels.RADIUS_X, kernels.RADIUS_Y]]).int()
    np.testing.assert_allclose(own_radii, radii[kept], atol=1, rtol=1e-3)  # 3.329 sigmas against its 3.33

    rays = gaussians.means[kept] - torch.tensor(view.camera_to_world[:3, 3]).float()
    tints = (gsplat._spherical_harmonics(3, rays, gaussians.harmonics[kept]) + 0.5).clamp(0, 1)
    np.testing.assert_allclose(splats[:, kernels.RED :], tints, atol=1e-5)

    starts, members = kernels.bin_into_tiles(splats, 5, 3)
    _, keys, ids = gsplat._isect_tiles(
        centres[None, kept].float(), own_radii[None], depths[None, kept].float(), 16, 5, 3
    )
    np.testing.assert_array_equal(members, ids)
    np.testing.assert_array_equal(starts[:-1], gsplat._isect_offset_encode(keys, 1, 5, 3).ravel())


def test_a_gaussian_ten_metres_ahead_and_one_to_the_left_lands_on_its_pixel(device):
    level = np.array([[0.0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]])
    white = plain_harmonics(torch.ones(1, 3))
    one = Gaussians(
        torch.tensor([[10.0, 1, 0]]), torch.eye(1, 4), torch.full((1, 3), 0.02), torch.ones(1) / 2, white
    )
    view = View(level, RIG.intrinsics[0], (Part.whole(on_device(one, device)),))
    coverage = rasterize([view], width=1920, height=1080)[0, ..., 3].numpy(force=True)
    centre = [
        np.average(np.arange(size) + 0.5, weights=coverage.sum(axis))
        for axis, size in enumerate((1920, 1080))
    ]
    assert centre == pytest.approx([960 - 1545 / 10, 560], abs=1e-3)


def test_nothing_in_view_gives_an_empty_image(device):
    gaussians = on_device(plain.cloud(10, reach_m=0.1), device)
    views = [
        view_of(0, Part.whole(gaussians)),
        view_of(0, Part(gaussians, np.zeros((0, 2), int), np.eye(4)[None])),
    ]
    assert not rasterize(views, width=WIDTH, height=HEIGHT).any()


def test_culling_by_place_drops_most_gaussians_and_changes_no_pixel():
    chunks = Chunks.of(plain.cloud(60_000, reach_m=150, coefficients=1))
    for camera in range(8):
        part = chunks.seen_by(view_of(camera), WIDTH, HEIGHT)
        views = [view_of(camera, part), view_of(camera, Part.whole(chunks.gaussians))]
        assert torch.equal(*rasterize(views, width=WIDTH, height=HEIGHT))
        assert len(part.ranges) < 0.55 * len(chunks.ranges)


def test_a_sphere_is_culled_only_if_its_gaussians_touch_no_pixel():
    gaussians, view = plain.cloud(3000, seed=3, reach_m=6), view_of(2)
    spheres = np.column_stack([gaussians.means, np.zeros(len(gaussians)), gaussians.scales.amax(dim=1)])
    culled = gaussians[torch.from_numpy(~view.sees(spheres, WIDTH, HEIGHT))]
    assert len(culled) > 1500 and not len(cpu.sorted_splats(view_of(2, Part.whole(culled)), WIDTH, HEIGHT))


def test_misshapen_gaussians_never_reach_the_kernels():
    fields = vars(plain.cloud(4))
    with pytest.raises(InputError, match=r"scales have the shape \(3, 3\)"):
        Gaussians(**fields | {"scales": torch.ones(3, 3)})
    with pytest.raises(InputError, match="degree 0 to 3"):
        Gaussians(**fields | {"harmonics": torch.ones(4, 25, 3)})


def test_the_sky_has_the_published_faces_and_no_seams():
    """Each texel holds its own direction, by the table that nvdiffrast's cube maps follow."""
    a, b = np.meshgrid(*[(np.arange(32) + 0.5) / 16 - 1] * 2)
    one = np.ones_like(a)
    faces = [(one, -b, -a), (-one, -b, a), (a, one, b), (a, -one, -b), (a, -b, one), (-a, -b, -one)]
    cube = torch.tensor(np.array([np.dstack([x, -z, y]) for x, y, z in faces]))
    atlas = sky.atlas_of(cube / cube.norm(dim=-1, keepdim=True))
    to_ray = Rotation.random(12, 0).as_matrix() @ np.linalg.inv(LENS)
    pixels = np.dstack(
        [*np.meshgrid(np.arange(WIDTH) + 0.5, np.arange(HEIGHT) + 0.5), np.ones((HEIGHT, WIDTH))]
    )
    rays = np.einsum("vij,hwj->vhwi", to_ray, pixels)
    error = sky.sample(atlas, torch.tensor(to_ray).float(), WIDTH, HEIGHT).numpy() - rays / np.linalg.norm(
        rays, axis=-1, keepdims=True
    )
    assert np.abs(error).max() < 0.01 and np.abs(error).mean() < 1e-3


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.bfloat16])
def test_both_sides_of_dlpack_share_their_memory(dtype):
    tensor = torch.ones(5, 7, dtype=dtype)
    array = to_jax(tensor)
    assert array.unsafe_buffer_pointer() == tensor.data_ptr() == to_torch(array).data_ptr()
    np.testing.assert_array_equal(to_jax(tensor.cumsum(1).float()[:, ::2].requires_grad_())[0], [1, 3, 5, 7])
