"""Export ONNX graphs, each for one image: Fixer's three stages, or a small refiner whole."""

import contextlib
import dataclasses
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from odyssey_jax.errors import import_extra
from render_bridge.fixer.architecture import Architecture
from render_bridge.fixer.network import Weights, derived_folder, written_whole

OPSET = 22  # the first whose convolutions take bfloat16
INPUT, OUTPUT = "input", "output"
WHOLE = "refiner"  # the one stage of a small refiner


@dataclasses.dataclass(frozen=True)
class Graph:
    stage: str
    path: Path
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]


def graphs(weights: Weights, dtype: torch.dtype) -> list[Graph]:
    """The stages in the order in which they run. `export` writes their files."""
    image = (1, 3, *weights.sizes.image_size)
    stages = {WHOLE: (image, image)}
    if isinstance(weights.sizes, Architecture):
        latent = (1, weights.sizes.latent_channels, *weights.sizes.latent_size)
        stages = {"encoder": (image, latent), "transformer": (latent, latent), "decoder": (latent, image)}
    folder, precision = derived_folder(weights.digest), str(dtype).removeprefix("torch.")
    return [Graph(stage, folder / f"{stage}-{precision}.onnx", *ends) for stage, ends in stages.items()]


def export(weights: Weights, dtype: torch.dtype) -> list[Graph]:
    """The graphs, written unless the cache has them. TensorRT takes its precision from the graph."""
    stages = graphs(weights, dtype)
    if missing := [graph for graph in stages if not graph.path.exists()]:
        import_extra("onnxscript", "render")
        network = weights.network(dtype)
        for graph in missing:
            with written_whole(graph.path) as draft, _quiet():
                torch.onnx.export(
                    network if graph.stage == WHOLE else network.get_submodule(graph.stage),
                    (torch.zeros(graph.input_shape, dtype=dtype),),
                    draft,
                    input_names=[INPUT],
                    output_names=[OUTPUT],
                    opset_version=OPSET,
                    dynamo=True,
                    verbose=False,
                )
    return stages


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals and of torchvision, none of which a user can act on."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logger.setLevel(level)
