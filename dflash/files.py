"""Writing a result file so that it is whole or untouched."""

import os
import secrets
from pathlib import Path

from dflash.errors import OptionError


def check_writable(path: Path) -> None:
    """Refuses a bad destination before the work that would go there is done."""
    try:
        if path.is_dir():
            raise OptionError(f"{path} is a folder; name a file")
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if not _is_special(path) and not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise OptionError(f"{path} cannot be written: {folder} is not a writable folder")
    except OSError as error:
        raise OptionError(f"{path} cannot be written: {error.strerror}") from None


def write_atomically(path: Path, content: str | bytes) -> None:
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    try:
        if _is_special(path):
            path.write_bytes(data)
        else:
            _replace(path.resolve(), data)
    except OSError as error:
        raise OptionError(f"{path} cannot be written: {error.strerror}") from None


def _is_special(path: Path) -> bool:
    """A device or a pipe must be written to, never replaced."""
    return path.exists() and not path.is_file()


def _replace(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
