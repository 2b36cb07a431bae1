"""The traffic log: each request's prompt as a row of JSONL that `--prompts` reads. Answers and keys are never in it."""

import json
import logging
import os
import secrets
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dflash.errors import OptionError, PromptError
from dflash.models.tokenizer import Tokenizer
from dflash.prompts.rows import RowReader
from dflash.prompts.tools import read_response_format
from dflash.serve.bodies import ChatBody, Message, TextBody
from dflash.serve.protocol import prompts_of

logger = logging.getLogger("dflash")

_OWNER_ONLY = 0o600


def check_log(path: Path) -> None:
    """Creates the file, or refuses it."""
    try:
        with _opened(path):
            pass
    except OSError as error:
        raise OptionError(f"the traffic log {path} cannot be written: {error.strerror or error}") from None


class TrafficLog:
    """Threads can share it. The file is opened for each request, so moving it away starts a new one."""

    def __init__(self, path: Path, tokenizer: Tokenizer) -> None:
        self._path, self._tokenizer = path, tokenizer
        self._lock = threading.Lock()
        self._warned: set[str] = set()

    def add(self, body: ChatBody | TextBody) -> None:
        """Appends a row for each prompt. It raises nothing, since a request must not fail for its log."""
        lines = []
        for prompt in self._prompts(body):
            row = {"id": secrets.token_hex(8), "created": int(time.time())} | prompt
            try:
                RowReader(all_turns=False, prompt_format=None).read(row, 1)  # one bad row would spoil the file
                lines.append(json.dumps(row, ensure_ascii=False).encode() + b"\n")
            except (PromptError, UnicodeError, RecursionError):
                self._warn("a prompt that --prompts would refuse, such as one with no user message, is left out")
        try:
            with self._lock, _opened(self._path) as file:
                _append(file, b"".join(lines))
        except OSError as error:
            self._warn(f"requests are left out while it cannot be written: {error.strerror or error}")

    def _prompts(self, body: ChatBody | TextBody) -> list[dict[str, Any]]:
        if isinstance(body, TextBody):
            return [{"category": "completion", "prompt": self._text(prompt)} for prompt in prompts_of(body)]
        row: dict[str, Any] = {"category": "chat", "messages": [*map(_message, body.messages)]}
        if body.tools and body.tool_choice != "none":  # else the model does not see them
            row["tools"] = [{"type": tool.type, "function": tool.function} for tool in body.tools]
            if body.tool_choice != "auto":
                row["tool_choice"] = body.tool_choice
        if read_response_format(body.response_format):
            row["response_format"] = body.response_format
        return [row]

    def _text(self, prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        if self._tokenizer.backend is None:
            return ""
        return self._tokenizer.decode(prompt, shown=frozenset(self._tokenizer.token_bytes.special))

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(f"warning: the traffic log {self._path}: {message}")


def _message(given: Message) -> dict[str, Any]:
    message = {key: value for key, value in given.for_template().items() if value != []}
    if "reasoning" in message:
        message.setdefault("reasoning_content", message.pop("reasoning"))
    return message


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    file = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, _OWNER_ONLY)
    try:
        mode = os.fstat(file).st_mode
        if not stat.S_ISREG(mode):
            raise OSError("it is no ordinary file, so others might read it")
        if stat.S_IMODE(mode) != _OWNER_ONLY:
            os.fchmod(file, _OWNER_ONLY)
        yield file
    finally:
        os.close(file)


def _append(file: int, lines: bytes) -> None:
    """Writes all of the lines or none, as when the disk is full."""
    size = os.fstat(file).st_size
    if size and os.pread(file, 1, size - 1) != b"\n":
        lines = b"\n" + lines
    if os.write(file, lines) < len(lines):
        os.ftruncate(file, size)
        raise OSError("there is no room for a whole row")
