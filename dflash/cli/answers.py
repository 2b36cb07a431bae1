"""What `generate` and `chat` share: the flags of a conversation, and the figures after an answer."""

from typing import Any

from dflash.cli.command import Given
from dflash.cli.flags import SWITCH, TEXT, Flag
from dflash.request import Completion

CONVERSATION_FLAGS = (
    Flag("system", TEXT, "A system message."),
    Flag("thinking", SWITCH, "The chat template's thinking mode. Default: the template's own."),
)


def opening_messages(given: Given) -> list[dict[str, str]]:
    return [{"role": "system", "content": given["system"]}] if "system" in given else []


def template_kwargs(given: Given) -> dict[str, Any]:
    return {"enable_thinking": given["thinking"]} if "thinking" in given else {}


def figures(completion: Completion, seconds: float) -> str:
    """The speed is that of decoding: the first token, which prefill makes, starts the clock."""
    count = len(completion.token_ids)
    parts = [f"{count} token{'' if count == 1 else 's'} ({completion.finish_reason})"]
    if completion.acceptance_length is not None:
        parts.append(f"acceptance length {completion.acceptance_length:.2f}")
        parts.append(f"{sum(completion.emitted) / seconds:.1f} tokens/s")
    if completion.nonfinite_drafts:
        parts.append(f"the drafter's logits were not finite in {completion.nonfinite_drafts} steps")
    return ", ".join(parts)
