"""Files that appear whole or not at all, in folders that one process writes to."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import filelock

from odyssey_jax.errors import InputError

DRAFTS = ".*.part"  # what a process that was killed while writing leaves behind


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block has ended and its bytes are on the disk."""
    draft = path.with_name(DRAFTS.replace("*", uuid.uuid4().hex))
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def locked(folder: Path) -> contextlib.AbstractContextManager:
    """Make a folder, and keep other writers out of it until the block ends."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: this is a file, not a folder")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(
            f"{folder}: another process is writing here; wait for it, or choose another folder"
        ) from None
