"""Writes that leave a whole file or the old one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from imgx.errors import ImgxError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk, or any other failure to write, into a clean stop."""
    try:
        yield
    except OSError as error:
        raise ImgxError(
            f"cannot write {path}: {error.strerror or error}. What is done is kept; put that right and run again"
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A stream that becomes `path` when the block ends well, and otherwise leaves nothing behind."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            with partial.open("wb") as stream:
                with suppress(OSError):  # there is no old file, or this file system has no modes
                    shutil.copymode(path, partial)
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def append(descriptor: int, line: bytes) -> None:
    """Add all of `line` to a file that is open for appending, or none of it."""
    size = os.fstat(descriptor).st_size
    try:
        while line:
            line = line[os.write(descriptor, line) :]
    except BaseException:
        os.ftruncate(descriptor, size)
        raise
