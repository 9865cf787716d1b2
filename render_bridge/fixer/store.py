"""Where converted weights, ONNX graphs and TensorRT engines are kept."""

import contextlib
import hashlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

_GRAPH_SOURCES = ("architecture.py", "tokenizer.py", "transformer.py", "network.py", "graphs.py")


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
