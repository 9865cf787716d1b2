"""Fixer's three stages, the weights of a refiner, and where they and what is made of them are kept."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from odyssey_jax.errors import InputError, import_extra
from render_bridge.fixer.architecture import Architecture
from render_bridge.fixer.small import Small, SmallNetwork
from render_bridge.fixer.tokenizer import Decoder, Encoder
from render_bridge.fixer.transformer import Transformer

FORMAT, SMALL_FORMAT = "odyssey-jax fixer 1", "odyssey-jax small refiner 1"
SMALL = "small refiner"
RANDOM = "random weights, no refinement"

_GRAPH_SOURCES = ("architecture.py", "tokenizer.py", "transformer.py", "small.py", "network.py", "graphs.py")


class Network(nn.Sequential):
    """Images to images, with colours from -1 to 1, at the architecture's own size."""

    def __init__(self, sizes: Architecture) -> None:
        super().__init__()
        self.encoder = Encoder(sizes)
        self.transformer = Transformer(sizes)
        self.decoder = Decoder(sizes)


@dataclasses.dataclass(frozen=True, eq=False)
class Weights:
    """Of Fixer, or of a small refiner."""

    sizes: Architecture | Small
    tensors: dict[str, Tensor]  # the network's state, in bfloat16
    origin: str  # the checkpoint's name, SMALL or RANDOM, and how it was trained since

    @functools.cached_property
    def digest(self) -> str:
        """Names these very weights, in results and in the cache of graphs and engines."""
        digest = hashlib.sha256(repr(self.sizes).encode())
        for _, tensor in sorted(self.tensors.items()):
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()[:12]

    def network(self, dtype: torch.dtype, device: torch.device | str = "cpu") -> nn.Module:
        network = _empty(self.sizes)
        state = {key: tensor.to(device, dtype) for key, tensor in self.tensors.items()}
        network.load_state_dict(state, assign=True)
        for half in (network.encoder, network.decoder) if isinstance(network, Network) else ():
            half.to(dtype)  # the Haar filters; the transformer's rotations stay in float32
        return network.to(device).eval().requires_grad_(False)

    def for_images(self, size: tuple[int, int]) -> "Weights":
        """What refines images of this size. Fixer has a size of its own, and a small refiner takes any."""
        if isinstance(self.sizes, Architecture):
            return self
        return dataclasses.replace(self, sizes=dataclasses.replace(self.sizes, image_size=size))


def _empty(sizes: Architecture | Small) -> nn.Module:
    with torch.device("meta"):
        return Network(sizes) if isinstance(sizes, Architecture) else SmallNetwork(sizes)


def shapes(sizes: Architecture | Small) -> dict[str, tuple[int, ...]]:
    """The key and shape of every tensor that a network of these sizes needs."""
    return {key: tuple(tensor.shape) for key, tensor in _empty(sizes).state_dict().items()}


def random_weights(sizes: Architecture | Small, seed: int = 0) -> Weights:
    """Weights that keep activations near unit size. They leave torch's global generator alone."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for key, shape in shapes(sizes).items():
        noise = torch.randn(shape, generator=generator)
        if key.endswith(("bias", "latent_mean")):
            noise *= 0.1
        elif len(shape) == 1 or key.endswith("latent_std"):
            noise = 1 + 0.1 * noise
        else:
            noise *= noise[0].numel() ** -0.5
        tensors[key] = noise.bfloat16()
    return Weights(sizes, tensors, RANDOM)


def identity_weights(sizes: Small, seed: int = 0) -> Weights:
    """A small refiner that changes no image yet."""
    tensors = random_weights(sizes, seed).tensors
    return Weights(sizes, tensors | {key: 0 * tensors[key] for key in ("last.weight", "last.bias")}, SMALL)


def save_weights(weights: Weights, path: Path) -> None:
    metadata = {
        "format": SMALL_FORMAT if isinstance(weights.sizes, Small) else FORMAT,
        "sizes": json.dumps(dataclasses.asdict(weights.sizes)),
        "origin": weights.origin,
        "digest": weights.digest,
    }
    with written_whole(path) as draft:
        import_extra("safetensors.torch", "render").save_file(weights.tensors, draft, metadata)


def load_weights(path: Path) -> Weights:
    safetensors = import_extra("safetensors", "render")
    if not path.is_file():
        raise InputError(f"{path}: no such file of Fixer weights; `odyssey fixer` makes one")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") not in (FORMAT, SMALL_FORMAT):
                raise ValueError(f"its format is not {FORMAT!r} or {SMALL_FORMAT!r}")
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        kind = Architecture if metadata["format"] == FORMAT else Small
        weights = Weights(kind.from_dict(json.loads(metadata["sizes"])), tensors, metadata["origin"])
        if weights.digest != metadata["digest"]:
            raise ValueError("its checksum is wrong")
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: damaged, or not a file that `odyssey fixer` wrote ({error})") from error
    return weights


def default_weights() -> Path:
    from odyssey_jax.episode.cache import folder

    return folder() / "fixer" / "weights.safetensors"


def derived_folder(digest: str) -> Path:
    """The folder for what this very code makes from the weights with this digest."""
    code = b"".join(Path(__file__).with_name(name).read_bytes() for name in _GRAPH_SOURCES)
    return default_weights().with_name(f"{digest}-{hashlib.sha256(code).hexdigest()[:8]}")


@contextlib.contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """A draft to write in place of `path`. If the block succeeds, its side files move there, then itself."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".draft-") as folder:
        draft = Path(folder, path.name)
        yield draft
        for file in sorted(draft.parent.iterdir(), key=lambda file: file == draft):
            file.replace(path.with_name(file.name))
