"""An episode that outgrows its size class is run again in the next one. Only this module does so."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from odyssey_jax.errors import InputError
from odyssey_jax.world.sizes import SIZE_CLASSES

Job = TypeVar("Job")
Result = TypeVar("Result")

TOO_LARGE = "the episode overflows the largest size class"


def retry_overflows(
    jobs: Iterable[tuple[Job, str]],
    run: Callable[[Iterable[tuple[Job, str]]], Iterable[tuple[Job, str, Result | None]]],
) -> Iterator[tuple[Job, Result | None]]:
    """Each job's result from the first class, starting at its own, in which `run` does not give None.

    `run` takes jobs with their classes, and may finish them in any order. One that fits none gets None.
    """
    while jobs:
        again = []
        for job, size, result in run(jobs):
            if result is None and size != SIZE_CLASSES[-1]:
                again.append((job, SIZE_CLASSES[SIZE_CLASSES.index(size) + 1]))
            else:
                yield job, result
        jobs = again


def without_overflow(size: str, attempt: Callable[[str], Result | None], what: str = "an episode") -> Result:
    """`retry_overflows` for a single job.

    >>> without_overflow("short", lambda size: size if size == "large" else None)
    'large'
    """

    def run(jobs: Iterable[tuple[str, str]]) -> list[tuple[str, str, Result | None]]:
        return [(job, size, attempt(size)) for job, size in jobs]

    ((_, result),) = retry_overflows([(what, size)], run)
    if result is None:
        raise InputError(f"{what} is too long for the largest size class, or has too many actors or contacts")
    return result
