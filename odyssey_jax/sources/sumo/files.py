"""Read SUMO's XML files, plain or gzipped, and name the file when one is damaged."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal
from xml.etree.ElementTree import Element, iterparse
from xml.sax import SAXException

from odyssey_jax.errors import InputError
from odyssey_jax.scene.file import check_file

MAX_FILE_BYTES = 2**30  # on disk; about six million positions of plain FCD
_PARSER_ERRORS = (
    SyntaxError,
    SAXException,
    zlib.error,
    EOFError,
    OSError,
    ValueError,
    LookupError,
    TypeError,
)


@contextmanager
def reading(path: Path, what: str) -> Iterator[None]:
    """Turn whatever a parser raises on a bad file into an InputError that names the file."""
    try:
        check_file(path, max_bytes=MAX_FILE_BYTES)
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except KeyError as error:
        raise InputError(f"{path}: damaged, or not {what}: {error} is missing") from error
    except _PARSER_ERRORS as error:
        raise InputError(f"{path}: truncated, damaged or not {what} ({error})") from error


def elements(path: Path, *, on: Literal["start", "end"] = "end") -> Iterator[Element]:
    """The file's elements as they open or close. Callers clear those that they are done with."""
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as stream:
        yield from (node for _, node in iterparse(stream, (on,)))


def root_tag(path: Path) -> str:
    """The name of the outermost element, which says what a SUMO file holds."""
    with reading(path, "XML"):
        return next(elements(path, on="start")).tag
