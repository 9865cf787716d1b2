"""`odyssey fixer`: convert the published weights, export ONNX graphs and build TensorRT engines."""

from pathlib import Path
from typing import TYPE_CHECKING

import tyro

from odyssey_jax.errors import InputError, import_extra
from odyssey_jax.files import OVERWRITE

if TYPE_CHECKING:
    from render_bridge.fixer.network import Weights


def run(
    source: tyro.conf.Positional[str | None] = None,
    *,
    out: Path | None = None,
    onnx: tyro.conf.FlagCreatePairsOff[bool] = False,
    tensorrt: tyro.conf.FlagCreatePairsOff[bool] = False,
    verify: bool = False,
    overwrite: tyro.conf.FlagCreatePairsOff[bool] = False,
) -> int:
    """Convert Fixer's published weights, and prepare them for ONNX Runtime or TensorRT.

    To train a refiner of your own, see `odyssey fixer pairs` and `odyssey fixer train`.

    Args:
        source: A folder that holds the published files, a .pkl checkpoint, or a repository on the
            Hugging Face hub: ADRLAB/odyssey-models or nvidia/Fixer. Without one, the weights already
            converted, or else the first repository, which has the benchmark's own (a download of 4.3 GB).
            A .safetensors file, as from `odyssey fixer train`, stays where it is and is only exported.
        out: The file of converted weights. By default it is in the cache, where the cameras look for it.
        onnx: Also export the float32 graphs that ONNX Runtime runs.
        tensorrt: Also export the bfloat16 graphs, and build TensorRT engines for this GPU.
        verify: Compare our tokenizer with the published TorchScript trace. This runs the program
            in tokenizer_fast.pth, so use it only on NVIDIA's own file.
        overwrite: Replace a different file at --out.
    """
    torch = import_extra("torch", "render")

    from render_bridge.fixer import engines, graphs, published
    from render_bridge.fixer.conversion import UNVERIFIED, convert
    from render_bridge.fixer.network import default_weights, load_weights, save_weights

    if source is not None and source.lower().endswith(".safetensors"):
        if out or not (out := Path(source).expanduser()).is_file():
            raise InputError(f"{source}: give an existing file, and no --out, since it needs no conversion")
        source = None
    path = out or default_weights()
    if path.suffix.lower() != ".safetensors" or path.is_dir():
        raise InputError(f"--out {path}: name a file that ends in .safetensors")
    if tensorrt:
        engines.library()  # a missing library should not be found out after the download
    if source is None and path.exists():
        weights = load_weights(path)
        if verify and weights.origin.endswith(UNVERIFIED):
            raise InputError(f"{path} is converted already: to verify it, name its source again")
    else:
        files = published.locate(published.BENCHMARK_REPOSITORY if source is None else source)
        print(
            f"Converting {files.checkpoint}. NVIDIA's Open Model License governs these weights.", flush=True
        )
        weights = convert(files, verify=verify)
        if out and not overwrite and out.exists() and not _holds(out, weights):
            raise InputError(f"{out} exists and has other content: {OVERWRITE}")
        save_weights(weights, path)
    print(f"Weights: {path}: {weights.origin} ({weights.digest})", flush=True)
    if onnx:
        for graph in graphs.export(weights, torch.float32):
            print(f"Graph: {graph.path}")
    if tensorrt:
        for _, engine in engines.build(weights):
            print(f"Engine: {engine}")
    return 0


def _holds(path: Path, weights: "Weights") -> bool:
    from render_bridge.fixer.network import load_weights

    try:
        return load_weights(path).digest == weights.digest
    except InputError:
        return False
