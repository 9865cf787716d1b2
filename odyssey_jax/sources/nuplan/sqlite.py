"""nuPlan's logs and maps are both SQLite files, and large enough to be left half downloaded."""

import struct
from pathlib import Path

from odyssey_jax.errors import InputError
from odyssey_jax.scene.file import check_file

MAX_DATABASE_BYTES = 16 * 2**30  # only the rows in use are read


def check_database(path: Path) -> None:
    """Refuse a file that is not SQLite, or is shorter than its header says. The caller names the file."""
    check_file(path, max_bytes=MAX_DATABASE_BYTES)
    with path.open("rb") as stream:
        header = stream.read(32).ljust(32, b"\0")
    if not header.startswith(b"SQLite format 3\0"):
        raise InputError("not an SQLite database; download it again")
    page_bytes, pages = struct.unpack(">H10xI", header[16:])
    expected, size = pages * (65536 if page_bytes == 1 else page_bytes), path.stat().st_size
    if size < expected:
        raise InputError(f"truncated at {size:,} of {expected:,} bytes; download or unpack it again")
