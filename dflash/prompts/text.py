"""From a file's bytes to its text: compression, encoding and line ends."""

import gzip
import io
import logging
import re
import zlib
from pathlib import Path

from dflash.errors import OptionError, PromptError

MAX_BYTES = 2**29  # of a file, and of what it unpacks to

# A line with one or two accents fits several code pages about equally well. The commonest one wins such a tie.
_WESTERN, _TIE = "Windows-1252", 0.01
_LATIN = ("cp1250", "cp1252", "cp1254", "cp1257", "cp1258", "utf-8")
_CERTAIN = ("utf-8", "utf-8-sig", "utf-16", "utf-32")  # chardet names a byte order only where no mark gave it
_ENCODING_HINT = "save the file as UTF-8, or name its encoding with encoding (--encoding)"

logger = logging.getLogger("dflash")


def read_bytes(path: Path) -> bytes:
    """Returns the file's content, unpacked if it is gzipped."""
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
    if data.startswith(b"version https://git-lfs."):
        raise PromptError(f"{path} is a Git LFS pointer; fetch the file with `git lfs pull`")
    return data


def check_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding)
    except (LookupError, TypeError, ValueError):
        raise OptionError(f"encoding must name a text encoding, such as cp1250, not {encoding!r:.80}") from None


def decode(data: bytes, label: str, encoding: str | None) -> str:
    """Returns the text, with `\\n` for every line end and no byte-order mark."""
    codec = encoding or _detect(data, label)
    try:
        text = one_line_end(data.decode(codec)).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = one_line_end(data[: error.start].decode(codec, "replace")).count("\n") + 1
        raise PromptError(f"{label}, line {line}: this is not valid {codec.upper()}; {_ENCODING_HINT}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise PromptError(f"{label}, line {line}: there is a NUL character. If this is text, {_ENCODING_HINT}")
    is_guess = encoding is None and codec.lower() not in _CERTAIN
    if is_guess and (sample := re.search(r"[^\0-\x7f]", text)):
        excerpt = text[max(sample.start() - 20, 0) : sample.end() + 30]
        logger.warning(f"warning: {label} was read as {codec}, as in {excerpt!r}. If that is wrong, {_ENCODING_HINT}")
    return text


def one_line_end(text: str) -> str:
    # Python's csv module ends rows with \r\r\n on Windows when the file was opened without newline="".
    return re.sub(r"\r\r?\n|\r", "\n", text)


def _detect(data: bytes, label: str) -> str:
    if _is_mostly_utf8(data):
        return "utf-8"
    import chardet

    is_plain = not re.search(rb"[\0-\x08]", data)  # unlike UTF-16, and unlike any image or archive
    if is_plain and data[:1].isalpha():
        data = b" " + data  # or else "BMI" is taken for the start of an image
    # Other scripts spell whole words outside ASCII. Yet chardet often takes a lone "è" or "à" for a Cyrillic word.
    is_latin = is_plain and not re.search(rb"[\x80-\xff]{2}", data)
    # With the DOS, Mac and mainframe code pages as candidates, short Windows-1252 files are often taken for those.
    found, *others = chardet.detect_all(
        data,
        ignore_threshold=True,
        max_bytes=len(data),
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        include_encodings=_LATIN if is_latin else None,
        prefer_superset=True,
        no_match_encoding="utf-8",
    )
    if found["encoding"] is None and found["mime_type"] != "application/octet-stream":
        raise PromptError(
            f"{label} is not text, but {found['mime_type']}: it is damaged, or in a format that is not read. "
            "Save the prompts as JSONL, CSV, .parquet or .xlsx"
        )
    if any(other["encoding"] == _WESTERN and other["confidence"] >= found["confidence"] - _TIE for other in others):
        return _WESTERN
    return found["encoding"] or "utf-8"  # decoding then names the first line that is not text


def _is_mostly_utf8(data: bytes) -> bool:
    """Says whether the data is UTF-8, whole or with a few damaged bytes, which are then reported by their line.

    chardet misjudges both. It takes valid text that starts with "BM" or "ID3" for an image or a song, and text that
    holds "+AGEAYgBj-" for UTF-7. For one stray byte, it reads a whole file in a code page.
    """
    if data.count(b"\0") > 1:  # UTF-16 without a byte-order mark can be valid UTF-8; one NUL is damage
        return False
    valid = data.decode(errors="ignore")
    damaged_bytes = len(data) - len(valid.encode())
    multibyte_characters = len(valid) - len(valid.encode("ascii", "ignore"))
    return damaged_bytes <= multibyte_characters
