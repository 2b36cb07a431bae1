"""`dflash generate`."""

import sys
import time
from collections.abc import Callable

from dflash.cli.command import Command, Given
from dflash.cli.flags import INTEGER, SWITCH, TEXT, Flag
from dflash.cli.options import ENGINE_FLAGS, SAMPLING_FLAGS, engine_options, sampling_params
from dflash.errors import OptionError, PromptError
from dflash.request import Completion

_FLAGS = (
    Flag("raw", SWITCH, "Continue the text as it is, with no chat template."),
    Flag("system", TEXT, "A system message."),
    Flag("thinking", SWITCH, "The chat template's thinking mode. Default: the template's own."),
    Flag("logprobs", INTEGER, "Then list each token's log-probability, and this many of the likeliest tokens."),
)


def generate(given: Given) -> None:
    """Stream an answer, then its acceptance length and speed."""
    options, params, text = engine_options(given, max_batch=1), sampling_params(given), given["prompt"]
    if not text:
        raise PromptError("the prompt is empty")
    if given.get("raw") and given.keys() & {"system", "thinking"}:
        raise OptionError("--system and --thinking are for the chat template, which --raw leaves out")
    chat = [{"role": "system", "content": given["system"]}] if "system" in given else []
    chat.append({"role": "user", "content": text})
    template = {"enable_thinking": given["thinking"]} if "thinking" in given else {}

    from dflash.engine.engine import Engine
    from dflash.engine.outputs import require_no_error

    with Engine.from_options(options) as engine:
        pieces = engine.stream(text if given.get("raw") else chat, params, **template)
        engine.warm_up(params=params)
        first = None
        for piece in pieces:
            first = first or time.perf_counter()
            sys.stdout.write(piece.text)
            sys.stdout.flush()
            if piece.completion is not None:
                print()
                require_no_error(piece.completion)
                print(f"\n{_figures(piece.completion, time.perf_counter() - first)}")
                _print_logprobs(piece.completion, engine.pair.tokenizer.decode)


def _print_logprobs(completion: Completion, decode: Callable[[list[int]], str]) -> None:
    for token, entry in zip(completion.token_ids, completion.logprobs or (), strict=False):
        scored = (token, entry.logprob), *entry.top.items()
        print(*(f"{decode([own])!r} {logprob:.3f}" for own, logprob in scored), sep="\t")


def _figures(completion: Completion, seconds: float) -> str:
    """The speed is that of decoding: the first token, which prefill makes, starts the clock."""
    count = len(completion.token_ids)
    parts = [f"{count} token{'' if count == 1 else 's'} ({completion.finish_reason})"]
    if completion.acceptance_length is not None:
        parts.append(f"acceptance length {completion.acceptance_length:.2f}")
        parts.append(f"{sum(completion.emitted) / seconds:.1f} tokens/s")
    if completion.nonfinite_drafts:
        parts.append(f"the drafter's logits were not finite in {completion.nonfinite_drafts} steps")
    return ", ".join(parts)


COMMAND = Command(generate, _FLAGS + ENGINE_FLAGS + SAMPLING_FLAGS, {"prompt": "The user's message."})
