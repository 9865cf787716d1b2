"""Score candidate plans with odyssey-jax from an environment that cannot hold JAX, such as NAVSIM's own.

Copy this file beside your training code. It needs only Python 3.9 and NumPy, on Linux or macOS.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import shutil
import socket
import subprocess
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

_FIND_PROTOCOL = "import planners.adapters.worker as protocol; print(protocol.__file__)"


class Scorer:
    """`odyssey_jax.score_plans` in a process of its own. A copy in another process starts another.

    Args:
        python: The interpreter that has odyssey-jax.
        scenes: A scene file or a folder, or several, such as the output of `odyssey import openscene`.
        device: "cpu", or "cuda" for JAX's GPU, whose memory it then takes only as needed.
        timeout_s: For one call. None waits for ever.
    """

    def __init__(
        self, python: str | os.PathLike, scenes: Any, *, device: str = "cpu", timeout_s: float | None = None
    ) -> None:
        if not (program := shutil.which(python)):
            raise ValueError(f"{python} is not a program")
        if timeout_s is not None and not 0 < timeout_s < 1e9:
            raise ValueError(f"timeout_s is a time in seconds or None, not {timeout_s!r}")
        # Paths are absolute, because a later process may start after Hydra has changed the folder.
        paths = [scenes] if isinstance(scenes, (str, os.PathLike)) else scenes
        program, *paths = (str(Path(path).absolute()) for path in (program, *paths))
        self._options = program, paths, device, timeout_s
        self._link: _Link | None = None
        self.tokens: list[str] = self._connected().tokens  # the names of the scenes

    def score(
        self, tokens: str | Sequence[str], plans: Any, *, previous: Any = None, **options: Any
    ) -> dict[str, np.ndarray]:
        """Subscores and "score", as arrays (tokens, candidates), or (candidates,) for one token.

        `plans` and the options are those of `score_plans`. Bad input raises a ValueError. If the process
        dies or takes too long, a RuntimeError says so, and the next call starts a new one.
        """
        request = {name: np.asarray(value).tolist() for name, value in options.items()}
        try:
            json.dumps(request)
        except TypeError as error:
            raise ValueError(f"options are numbers or text ({error})") from None
        request.update(
            tokens=tokens if isinstance(tokens, str) else list(map(str, tokens)), plans=_array(plans)
        )
        return self._connected().ask(
            request if previous is None else {**request, "previous": _array(previous)}
        )

    def close(self) -> None:
        """Stop the process. It also ends when this one does."""
        if self._link is not None and self._link.owner == os.getpid():
            self._link.stop()
        self._link = None

    def __enter__(self) -> Scorer:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_link": None}

    def _connected(self) -> _Link:
        if self._link is None or self._link.owner != os.getpid() or self._link.channel.fileno() < 0:
            self._link = _Link(*self._options)
        return self._link


class _Link:
    """The scoring process. The protocol is loaded from its installation, so both ends always agree."""

    def __init__(self, python: str, scenes: list[str], device: str, timeout_s: float | None) -> None:
        if device not in ("cpu", "cuda"):
            raise ValueError(f"the device is 'cpu' or 'cuda', not {device!r}")
        found = subprocess.run([python, "-P", "-c", _FIND_PROTOCOL], capture_output=True, text=True)
        if found.returncode:
            raise ValueError(f"{python} has no odyssey-jax:\n{found.stderr.strip()}")
        spec: Any = importlib.util.spec_from_file_location("_odyssey_protocol", found.stdout.splitlines()[-1])
        self._protocol = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self._protocol)

        self.owner, self._lock = os.getpid(), threading.Lock()
        self.channel, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [python, "-P", "-m", "planners.adapters.scorer", str(theirs.fileno())],
                env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ, "JAX_PLATFORMS": device},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is the caller's to handle
            )
        try:
            self.tokens = self.ask({"scenes": scenes})["tokens"]
        except ValueError:
            self.stop()
            raise
        self.channel.settimeout(timeout_s)

    def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        with self._lock:
            try:
                self._protocol.send(self.channel, request)
                reply = self._protocol.receive(self.channel)
            except BaseException as error:  # a late reply would be taken for that to the next question
                self.stop()
                if isinstance(error, (EOFError, OSError)):
                    what = (
                        "took too long"
                        if isinstance(error, socket.timeout)
                        else "died; its output is on stderr"
                    )
                    raise RuntimeError(f"the scoring process {what}") from error
                raise
        if "error" in reply:
            raise ValueError(reply["error"])
        return reply

    def stop(self) -> None:
        self.channel.close()
        with contextlib.suppress(OSError):
            self.process.kill()
        self.process.wait()


def _array(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):  # PyTorch
        values = values.detach().float().cpu().numpy()
    return np.asarray(values, np.float32)
