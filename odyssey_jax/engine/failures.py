"""Why an episode has no score, and whose fault that is."""

import contextlib
import inspect
import os
import re
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

from odyssey_jax.errors import InputError
from odyssey_jax.world.interfaces import FunctionPlanner

_NOT_THE_USERS = ("odyssey_jax", "jax", "importlib", "contextlib")  # packages left out of a traceback
# How PyTorch, CUDA and XLA say it, often in a plain RuntimeError.
_NO_MEMORY = re.compile("OutOfMemoryError|out of memory|can't allocate memory|RESOURCE_EXHAUSTED")


class Failure(NamedTuple):
    """Why an episode has no metrics."""

    status: str
    reason: str
    traceback: str = ""

    @classmethod
    def of(cls, status: str, error: BaseException) -> "Failure":
        """The failure that an exception stands for."""
        headline = str(error).partition("\n")[0]
        return cls(status, f"{type(error).__name__}: {headline}", "".join(traceback.format_exception(error)))


# The outcome of an episode whose planner lost its memory through no fault of that episode. It starts again.
ABORTED = Failure("aborted", "the planner lost its memory")


def blamed(error: Exception) -> Failure:
    """Running out of memory is the machine's failure. Any other exception of a planner is its own."""
    machine = isinstance(error, MemoryError) or _NO_MEMORY.search(f"{type(error).__name__}: {error}")
    return Failure.of("infra_fail" if machine else "model_fail", error)


def name_of(planner: Any) -> str:
    """What results call a planner."""
    if isinstance(planner, FunctionPlanner):
        planner = planner.function
    if isinstance(planner, str | os.PathLike):
        return os.fsdecode(planner)
    return getattr(planner, "__name__", type(planner).__name__)


@contextlib.contextmanager
def blaming(planner: Any) -> Iterator[None]:
    """An exception that comes out of the planner's `init` or `plan`, as in tracing, becomes an InputError."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        methods = [getattr(inspect.unwrap(one), "__code__", None) for one in (planner.init, planner.plan)]
        if any(frame.f_code in methods for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise explained(f"cannot run the planner {name_of(planner)}", error) from error
        raise


def explained(failure: str, error: Exception) -> InputError:
    """The failure, with the user's own part of the traceback."""
    frames = traceback.StackSummary.extract(
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_USERS
    )
    where = "\n" + "".join(frames.format()) if frames else " "
    return InputError(f"{failure}:{where}{type(error).__name__}: {error}")
