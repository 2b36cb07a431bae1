"""Writes result files atomically: each is either complete or untouched."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dflash.errors import OptionError


def check_writable(path: Path) -> None:
    """Refuses a bad destination before the work that would go there is done."""
    with _as_option_error(path):
        if path.is_dir():
            raise OSError("it is a folder; name a file")
        if not _is_special(path):
            folder = next(parent for parent in _resolved(path).parents if parent.exists())
            if not (folder.is_dir() and os.access(folder, os.W_OK)):
                raise OSError(f"{folder} is not a writable folder")


def write_atomically(path: Path, content: str | bytes) -> None:
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    with _as_option_error(path):
        if _is_special(path):
            with path.open("ab") as stream:
                stream.write(data)
        else:
            _replace(_resolved(path), data)


@contextmanager
def _as_option_error(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise OptionError(f"{path} cannot be written: {getattr(error, 'strerror', None) or error}") from None


def _resolved(path: Path) -> Path:
    """Resolves the path's symbolic links."""
    with suppress(FileNotFoundError):
        path.stat()  # raises on a loop of links, and below a file
    return path.resolve()


def _is_special(path: Path) -> bool:
    """Tells whether this is a device, a pipe or an open stream, which must be written to and never replaced."""
    is_stream = str(path).startswith(("/dev/stdout", "/dev/stderr", "/dev/fd/"))
    return path.exists() and (is_stream or not path.is_file())


def _replace(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("wb") as file:
            with suppress(OSError):  # there may be no old file, or a file system without modes
                shutil.copymode(path, partial)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
