"""Refine rendered images. For Fixer they are resized to its size and back; a small refiner takes any."""

import os
from pathlib import Path

import torch
from jaxtyping import Float, UInt8
from torch import Tensor
from torch.nn import functional

from odyssey_jax.errors import InputError
from render_bridge.fixer.architecture import TINY
from render_bridge.fixer.backends import Backend, BackendName, open_backend
from render_bridge.fixer.conversion import UNVERIFIED
from render_bridge.fixer.network import RANDOM, Weights, default_weights, load_weights, random_weights
from render_bridge.fixer.published import BENCHMARK_REPOSITORY, CHECKPOINTS
from render_bridge.fixer.small import Small


class Fixer:
    """A function from RGB images to refined ones. Make one with `load`, `installed` or `random`.

    `load` also takes the small refiner of `odyssey fixer train`, and the label then says so.

    >>> fixer = Fixer.random(device="cpu")
    >>> fixer(torch.zeros(2, 54, 96, 3, dtype=torch.uint8)).shape, fixer.refines
    (torch.Size([2, 54, 96, 3]), False)
    """

    label: str  # what results should record: the weights, their checksum and the backend
    is_benchmark: bool  # whether the checkpoint has the name of the benchmark's
    refines: bool  # false for random weights, whose output is noise

    def __init__(
        self, weights: Weights, *, backend: BackendName = "torch", device: torch.device | str | None = None
    ) -> None:
        self._size = weights.sizes.image_size
        self._backends = {self._size: open_backend(backend, weights, device)}  # by the size of the images
        self._small = (weights, backend) if isinstance(weights.sizes, Small) else None
        self.refines = weights.origin != RANDOM
        name = weights.origin.removesuffix(UNVERIFIED)
        self.is_benchmark = name.lower() == Path(CHECKPOINTS[BENCHMARK_REPOSITORY]).stem
        self.label = f"{weights.origin} ({weights.digest}, {backend})"

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str] | None = None,
        *,
        backend: BackendName = "torch",
        device: torch.device | str | None = None,
    ) -> "Fixer":
        """The weights that `odyssey fixer` or `odyssey fixer train` wrote. The default is the cache's."""
        return cls(load_weights(Path(path or default_weights())), backend=backend, device=device)

    @classmethod
    def installed(
        cls, *, backend: BackendName = "torch", device: torch.device | str | None = None
    ) -> "Fixer | None":
        """As `load()`, but None if `odyssey fixer` has not been run."""
        return cls.load(backend=backend, device=device) if default_weights().exists() else None

    @classmethod
    def random(
        cls, *, seed: int = 0, backend: BackendName = "torch", device: torch.device | str | None = None
    ) -> "Fixer":
        """A tiny network with random weights, to test a pipeline with."""
        return cls(random_weights(TINY, seed), backend=backend, device=device)

    def __repr__(self) -> str:
        return f"Fixer({self.label})"

    @torch.no_grad()
    def __call__(
        self, images: UInt8[Tensor, "*batch rows columns 3"]
    ) -> UInt8[Tensor, "*batch rows columns 3"]:
        """A new contiguous tensor on the images' device. No image affects another."""
        if not isinstance(images, Tensor):
            raise InputError(f"Fixer takes a torch tensor, not {type(images).__name__}")
        if images.dtype != torch.uint8 or images.ndim < 3 or images.shape[-1] != 3 or 0 in images.shape[-3:]:
            raise InputError(
                f"Fixer takes uint8 images [..., rows, columns, 3], not {images.dtype} {list(images.shape)}"
            )
        flat = images.reshape(-1, *images.shape[-3:])
        refined = flat.new_empty(flat.shape)
        size, backend = self._backend_for((flat.shape[1], flat.shape[2]))
        for start in range(0, len(flat), backend.batch):
            part = slice(start, start + backend.batch)
            refined[part] = _refine(backend, flat[part].to(backend.device), size)
        return refined.view(images.shape)

    def _backend_for(self, size: tuple[int, int]) -> tuple[tuple[int, int], Backend]:
        """The size at which these images are refined, and a backend for it. A graph is of one size."""
        if self._small is None:
            return self._size, self._backends[self._size]
        if size not in self._backends:
            weights, name = self._small
            self._backends[size] = open_backend(
                name, weights.for_images(size), self._backends[self._size].device
            )
        return size, self._backends[size]


def _refine(
    backend: Backend, images: UInt8[Tensor, "batch rows columns 3"], size: tuple[int, int]
) -> UInt8[Tensor, "batch rows columns 3"]:
    colours = resize(images.permute(0, 3, 1, 2).contiguous() / 255, size)
    output = backend.run((2 * colours - 1).to(backend.dtype).contiguous())
    colours = resize((output.float() / 2 + 0.5).clamp(0, 1).contiguous(), images.shape[1:3])
    return (255 * colours).round().to(torch.uint8).permute(0, 2, 3, 1)


def resize(
    colours: Float[Tensor, "batch 3 y x"], size: tuple[int, ...]
) -> Float[Tensor, "batch 3 rows columns"]:
    """Colours are from 0 to 1."""
    if colours.shape[2:] == size:
        return colours
    return functional.interpolate(colours, size, mode="bilinear", antialias=True).clamp(0, 1)
