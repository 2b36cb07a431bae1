"""`dflash generate`."""

import sys
import time
from collections.abc import Callable

from dflash.cli.answers import CONVERSATION_FLAGS, figures, opening_messages, template_kwargs
from dflash.cli.command import Command, Given
from dflash.cli.flags import INTEGER, SWITCH, Flag
from dflash.cli.options import ENGINE_FLAGS, SAMPLING_FLAGS, engine_options, sampling_params
from dflash.cli.terminal import harmless
from dflash.errors import OptionError, PromptError
from dflash.request import Completion

_FLAGS = (
    Flag("raw", SWITCH, "Continue the text as it is, with no chat template."),
    *CONVERSATION_FLAGS,
    Flag("logprobs", INTEGER, "Then list each token's log-probability, and this many of the likeliest tokens."),
    Flag("prompt_logprobs", INTEGER, "The same for the prompt's tokens, which are listed first."),
)


def generate(given: Given) -> None:
    """Stream an answer, then its acceptance length and speed."""
    options, params, text = engine_options(given, max_batch=1), sampling_params(given), given["prompt"]
    if not text:
        raise PromptError("the prompt is empty")
    if given.get("raw") and given.keys() & {"system", "thinking"}:
        raise OptionError("--system and --thinking are for the chat template, which --raw leaves out")
    chat = [*opening_messages(given), {"role": "user", "content": text}]

    from dflash.engine.engine import Engine
    from dflash.engine.outputs import require_no_error

    with Engine.from_options(options) as engine:
        pieces = engine.stream(text if given.get("raw") else chat, params, **template_kwargs(given))
        engine.warm_up(params=params)
        first = None
        for piece in pieces:
            first = first or time.perf_counter()
            sys.stdout.write(harmless(piece.text) if sys.stdout.isatty() else piece.text)
            sys.stdout.flush()
            if piece.completion is not None:
                print()
                require_no_error(piece.completion)
                print(f"\n{figures(piece.completion, time.perf_counter() - first)}")
                _print_logprobs(piece.completion, engine.pair.tokenizer.token_bytes.shown)


def _print_logprobs(completion: Completion, spell: Callable[[int], bytes]) -> None:
    of_prompt = zip(completion.prompt_token_ids, completion.prompt_logprobs or (), strict=False)
    for token, entry in (*of_prompt, *zip(completion.token_ids, completion.logprobs or (), strict=False)):
        if entry is None:  # nothing predicts the prompt's first token
            continue
        scored = (token, entry.logprob), *entry.top.items()
        print(*(f"{spell(own).decode(errors='replace')!r} {logprob:.3f}" for own, logprob in scored), sep="\t")


COMMAND = Command(generate, _FLAGS + ENGINE_FLAGS + SAMPLING_FLAGS, {"prompt": "The user's message."})
