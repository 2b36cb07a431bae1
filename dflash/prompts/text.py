"""From a file's bytes to its text: compression, encoding and line ends."""

import codecs
import gzip
import io
import re
import zlib
from pathlib import Path

from dflash.errors import PromptError

MAX_BYTES = 2**29  # of a file, and of what it unpacks to

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_BINARY = {
    b"PK\x03\x04": "a workbook or a zip archive; save the prompts as CSV or JSONL",
    b"\xd0\xcf\x11\xe0": "an Office document; save the prompts as CSV or JSONL",
    b"PAR1\x15": "Parquet; pass the folder that holds it",
    b"%PDF-": "a PDF; save the prompts as text",
    b"BZh91AY": "packed with bzip2; unpack it, or use gzip",
    b"\xfd7zXZ": "packed with xz; unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "packed with zstd; unpack it, or use gzip",
    b"version https://git-lfs.": "a Git LFS pointer; fetch the file with `git lfs pull`",
}


def read_text(path: Path) -> str:
    """The file's text, with `\\n` for every line end and no byte-order mark."""
    data = _read_bytes(path)
    for start, kind in _BINARY.items():
        if data.startswith(start):
            raise PromptError(f"{path} is {kind}")
    text = _one_line_end(_decode(data, path)).lstrip("\ufeff")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise PromptError(f"{path}, line {line}: there is a NUL character, so the file is damaged or is not text")
    return text


def _one_line_end(text: str) -> str:
    # Python's csv module ends rows with \r\r\n on Windows when the file was opened without newline="".
    return re.sub(r"\r\r?\n|\r", "\n", text)


def _read_bytes(path: Path) -> bytes:
    too_large = PromptError(f"{path} holds more than {MAX_BYTES:,} bytes; split it")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise too_large
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)  # a pipe has no size
        if data.startswith(b"\x1f\x8b") and len(data) <= MAX_BYTES:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise PromptError(f"{path} is a damaged gzip file: {error}") from None
    except OSError as error:
        raise PromptError(f"the prompt file {path} cannot be read: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise too_large
    return data


def _decode(data: bytes, path: Path) -> str:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None) or _unmarked_utf16(data)
    try:
        return data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        if encoding is None and _is_western(data):
            return data.decode("cp1252")
        line = _one_line_end(data[: error.start].decode(encoding or "utf-8", "replace")).count("\n") + 1
        cause = f"valid {encoding.upper()}" if encoding else "UTF-8, nor is the whole file Windows-1252"
        raise PromptError(f"{path}, line {line}: this is not {cause}; save the file as UTF-8") from None


def _unmarked_utf16(data: bytes) -> str | None:
    """In UTF-16, each ASCII character has a zero byte, always on the same side."""
    head = data[:4096]
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) <= max(len(head) / 50, 4 * min(even, odd), 1):
        return None
    return "utf-16-be" if even > odd else "utf-16-le"


def _is_western(data: bytes) -> bool:
    """Nearly any bytes decode as Windows-1252, so this rules out damaged UTF-8 and the code pages of other scripts."""
    if re.search(rb"[\x81\x8d\x8f\x90\x9d]", data):
        return False
    lines = [line for line in data.splitlines() if not line.isascii()]
    high = in_words = invalid = 0
    for line in lines:
        lost = len(line) - len(line.decode(errors="ignore").encode())
        if not lost:
            return False
        runs = re.findall(rb"[\x80-\xff]+", line)
        invalid += lost
        high += sum(map(len, runs))
        in_words += sum(len(run) for run in runs if len(run) > 3 and sum(byte >= 0xB0 for byte in set(run)) > 1)
    return 2 * invalid >= high and 2 * in_words < high
