"""`dflash chat`."""

import io
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from dflash.cli.answers import CONVERSATION_FLAGS, opening_messages, template_kwargs
from dflash.cli.command import Command, Given
from dflash.cli.options import ENGINE_FLAGS, SAMPLING_FLAGS, engine_options, sampling_params
from dflash.cli.terminal import GREEN, styled, wants_colour
from dflash.errors import DFlashError, OptionError, RankError
from dflash.parallel.environment import launched_rank, launched_ranks

if TYPE_CHECKING:
    from dflash.cli.chat_session import ChatSession

Take = Callable[[str], bool]
"""Carries out one line of input, and returns False if Ctrl-C stopped its answer."""

_MAX_TOKENS = 2048
_COMMANDS = "Ctrl-D or /exit ends. /undo takes back the last turn, and /clear starts anew."
_SAMPLING_FLAGS = tuple(
    replace(flag, help=f"The most tokens in an answer. Default: {_MAX_TOKENS}.") if flag.key == "max_tokens" else flag
    for flag in SAMPLING_FLAGS
)


def chat(given: Given) -> None:
    """Talk with the model, and see which tokens were drafted. Piped input gives one message for each line."""
    options, params = engine_options(given, max_batch=1), sampling_params({"max_tokens": _MAX_TOKENS} | given)
    is_typed = sys.stdin.isatty()
    if is_typed:
        print(f"Loading {options.model} ...", file=sys.stderr)

    from dflash.cli.chat_session import ChatSession
    from dflash.engine.engine import Engine

    with Engine.from_options(options) as engine:
        session = ChatSession(engine, params, opening_messages(given), template_kwargs(given))
        engine.warm_up(params=params)
        if is_typed and engine.block_size > 1 and wants_colour():
            print(f"Drafted text is {styled('green', GREEN)}.")
        read = _read_the_keyboard if is_typed else _read_the_pipe
        if launched_ranks() > 1:
            _read_on_ranks(read, partial(_take, session))
        else:
            read(partial(_take, session))


def _read_on_ranks(read: Callable[[Take], None], take: Take) -> None:
    """Only the first rank reads. Ctrl-C ends the chat, because the launcher then ends every rank."""
    from dflash.cli.shared_lines import SharedLines

    lines = SharedLines()

    def take_together(line: str) -> bool:
        lines.broadcast(line)
        if not take(line):
            raise KeyboardInterrupt
        return True

    if launched_rank() == 0:
        try:
            read(take_together)
        except DFlashError as error:
            if not isinstance(error, RankError):
                lines.broadcast(None)
            raise
        lines.broadcast(None)
        return
    while (line := lines.broadcast()) is not None:
        try:
            if not take(line):
                raise KeyboardInterrupt
        except RankError:
            raise
        except DFlashError:  # the first rank has met it too, and decides whether the chat goes on
            pass


def _help() -> str:
    return _COMMANDS if launched_ranks() > 1 else f"Ctrl-C stops an answer, and {_COMMANDS}"


def _read_the_keyboard(take: Take) -> None:
    """An error costs only its message."""
    with suppress(ImportError):  # not every build of Python has it
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message
    print(_help(), file=sys.stderr)
    while True:
        try:
            if not sys.stdout.isatty():  # `input` would write its prompt among the answers
                print("> ", end="", file=sys.stderr, flush=True)
            line = input("> " if sys.stdout.isatty() else "")
            if line.strip() == "/exit":
                return
            take(line)
        except KeyboardInterrupt:
            if launched_ranks() > 1:
                raise
            print("\n(Ctrl-D ends the chat)", file=sys.stderr)
        except EOFError:
            print(file=sys.stderr)
            return
        except RankError:
            raise
        except DFlashError as error:
            print(f"error: {error}", file=sys.stderr)


def _read_the_pipe(take: Take) -> None:
    """An error ends the command, since later messages build on the one that failed. So does Ctrl-C twice in a row."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    was_stopped = False
    for number, line in enumerate(sys.stdin, 1):
        if line.strip() == "/exit":
            return
        if any(letter == "\0" or "\udc80" <= letter <= "\udcff" for letter in line):
            raise OptionError(f"line {number} of the input is not UTF-8 text")
        is_stopped = not take(line.removesuffix("\n"))
        if is_stopped and was_stopped:
            raise KeyboardInterrupt
        was_stopped = is_stopped


def _take(session: "ChatSession", line: str) -> bool:
    match line.strip():
        case "":
            pass
        case "/help":
            print(_help(), file=sys.stderr)
        case "/clear":
            session.clear()
        case "/undo":
            session.undo()
        case _:
            return session.answer(line)
    return True


COMMAND = Command(chat, CONVERSATION_FLAGS + ENGINE_FLAGS + _SAMPLING_FLAGS)
