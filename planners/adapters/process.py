"""The worker's process, as the simulator sees it."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections import deque
from pathlib import Path
from typing import IO

from odyssey_jax.engine.failures import Failure
from planners.adapters import worker
from planners.adapters.worker import Message

_TAIL_LINES = 60  # of the worker's output, kept to explain a crash
_GRACE_S = 5.0  # for a dying worker to write its traceback


class Process:
    """A running worker. Its output goes to our stderr, and it ends when we do."""

    def __init__(self, python: str, folder: Path) -> None:
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [python, "-u", worker.__file__, str(theirs.fileno())],
                cwd=folder,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                start_new_session=True,  # Ctrl-C is ours to handle, and its children can be stopped with it
            )
        self._tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self._echo = threading.Thread(target=_echo, args=(self._process.stdout, self._tail), daemon=True)
        self._echo.start()
        self.stop = weakref.finalize(self, _stop, self._process, self._channel)

    def ask(self, message: Message, timeout_s: float) -> Message | Failure:
        """The worker's reply. After a Failure the worker is gone."""
        self._channel.settimeout(timeout_s)
        try:
            worker.send(self._channel, message)
            return worker.receive(self._channel)
        except TimeoutError:
            self._process.send_signal(signal.SIGABRT)  # it then prints where it was stuck
            return self._lost("timeout", f"the worker gave no answer within {timeout_s:g} s")
        except (EOFError, ConnectionError):
            return self._lost("infra_fail", "the worker died")
        except BaseException:  # its reply would be taken for that to the next question
            self.stop()
            raise

    def _lost(self, status: str, reason: str) -> Failure:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE_S)
        self.stop()
        self._echo.join(_GRACE_S)
        if status != "timeout":
            code = self._process.returncode
            reason += f" with exit code {code}" if code >= 0 else f": {signal.strsignal(-code)}"
        return Failure(status, reason, "".join(self._tail))


def _echo(output: IO[str], tail: deque[str]) -> None:
    with output:
        for line in output:
            tail.append(line)
            sys.stderr.write(line)


def _stop(process: subprocess.Popen, channel: socket.socket) -> None:
    channel.close()
    with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS says the latter of a zombie
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
