"""Reads a server's reply: the answer, and the request's own counts in whichever engine's shape they come."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dflash.eval.remote import dialects
from dflash.eval.remote.counts import Counts
from dflash.eval.run import are_parts_of
from dflash.eval.run import setting as nested
from dflash.request import FinishReason

_SLACK = 4096  # no count of tokens or steps is this far above the token limit
_FINISH_REASONS: dict[str, FinishReason] = {
    **dict.fromkeys(("stop", "tool_calls", "function_call"), "stop"),
    **dict.fromkeys(("abort", "cancelled"), "abort"),
    "length": "length",
}


@dataclass(frozen=True)
class Reply:
    text: str = ""
    token_ids: list[int] | None = None
    tokens: int = 0
    prompt_tokens: int = 0
    finish_reason: FinishReason = "error"
    counts: Counts | None = None
    """None if the reply says nothing of speculation."""
    dialect: dialects.Dialect | None = None
    """The engine whose shape the counts have."""
    parts: str = ""


def read_reply(content: dict[str, Any], max_tokens: int) -> Reply:
    """Raises `ValueError`, naming the field, if the reply is not in a shape that any engine documents."""
    choices = content.get("choices")
    if not (isinstance(choices, list) and len(choices) == 1 and isinstance(choice := choices[0], dict)):
        raise ValueError("choices must hold one object")
    token_ids = _numbers(choice, "token_ids") or _numbers(choice, "response_token_ids")
    tokens = _number(content.get("usage"), "completion_tokens", max_tokens + _SLACK, len(token_ids) or None)
    found = ((dialect, read(content, choice, tokens)) for dialect, read in _READERS)
    dialect, counts = next((entry for entry in found if entry[1] is not None), (None, None))
    return Reply(
        text=_text(choice),
        token_ids=token_ids if len(token_ids) == tokens else None,  # a parser of reasoning can hold some back
        tokens=tokens,
        prompt_tokens=_number(content.get("usage"), "prompt_tokens", default=0),
        finish_reason=_FINISH_REASONS.get(str(choice.get("finish_reason")), "error"),
        counts=counts,
        dialect=dialect,
        parts=_parts(choice) if dialect is dialects.DFLASH else "",
    )


def _text(choice: dict[str, Any]) -> str:
    """Returns the whole answer, with the reasoning and tool calls that the server's parsers took out of it."""
    message = choice.get("message")
    if not isinstance(message, dict):
        message = {"content": choice.get("text")}
    text, reasoning = message.get("content") or "", message.get("reasoning_content") or message.get("reasoning") or ""
    calls = message.get("tool_calls") or []
    if not (isinstance(text, str) and isinstance(reasoning, str) and isinstance(calls, list)):
        raise ValueError("the choice's content must be text")
    # A call's id is left out: it is random, and no part of what the model wrote.
    parts = [text, *(json.dumps(nested(call, "function"), ensure_ascii=False) for call in calls)]
    text = "\n".join(filter(None, parts))
    return "<think>\n" + reasoning.strip("\n") + "\n</think>\n\n" + text.lstrip("\n") if reasoning else text


def _parts(choice: dict[str, Any]) -> str:
    if not are_parts_of(choice["emitted"], parts := choice.get("parts") or ""):
        raise ValueError("parts must have one of the letters r, a and t for each entry of emitted")
    return parts


def _dflash(content: dict[str, Any], choice: dict[str, Any], tokens: int) -> Counts | None:
    if choice.get("emitted") is None:
        return None
    emitted, details = _numbers(choice, "emitted"), nested(content, "usage", "completion_tokens_details")
    if 0 in emitted or sum(emitted) != max(tokens - 1, 0):
        raise ValueError("emitted must add up to the tokens after the first")
    drafted = sum(_number(details, f"{kind}_prediction_tokens", default=0) for kind in ("accepted", "rejected"))
    return Counts(emitted, "steps", drafted) if drafted or max(emitted, default=1) > 1 else Counts()


def _vllm(content: dict[str, Any], choice: dict[str, Any], tokens: int) -> Counts | None:
    if not (own := nested(content, "metrics", "speculative_decoding")):
        return None
    counts = _counted(own, tokens, "num_spec_steps", "num_accepted_draft_tokens", "num_draft_tokens")
    in_order = [1 + accepted for accepted in _numbers(own, "per_step_accepted")]
    if in_order and (len(in_order), sum(in_order)) == (len(counts.steps), sum(counts.steps)):
        return Counts(in_order, "steps", counts.drafted)
    return counts


def _sglang(content: dict[str, Any], choice: dict[str, Any], tokens: int) -> Counts | None:
    own = nested(content, "sglext", "spec_tokens_details")
    if not (own := own[0] if isinstance(own, list) and own else own):
        return None
    names = "spec_verify_ct", "spec_num_correct_drafts", "spec_num_proposed_drafts", "spec_correct_drafts_histogram"
    return _counted(own, tokens, *names)


def _tensorrt_llm(content: dict[str, Any], choice: dict[str, Any], tokens: int) -> Counts | None:
    if own := choice.get("speculative_decoding"):
        return _counted(own, tokens, "num_spec_steps", "total_accepted_draft_tokens", "total_draft_tokens")
    if "avg_decoded_tokens_per_iter" not in choice:
        return None
    average = choice["avg_decoded_tokens_per_iter"] or 1
    if type(average) not in (int, float) or not 0 < average < _SLACK:
        raise ValueError(f"avg_decoded_tokens_per_iter must be a number above 0, not {average!r:.60}")
    if average <= 1:
        return Counts()
    return Counts.of_totals(max(round(tokens / average) - 1, 1), tokens - 1, 0)  # prefill is one of its iterations


def _llama_cpp(content: dict[str, Any], choice: dict[str, Any], tokens: int) -> Counts | None:
    if nested(own := content.get("timings"), "predicted_n") is None:
        return None
    if not (drafted := _number(own, "draft_n", default=0)):
        return Counts()
    accepted = _number(own, "draft_n_accepted", tokens + _SLACK, 0)
    # With no count of steps, each token that is no accepted draft stands for one.
    steps = _number(own, "draft_n_verif_steps", tokens + _SLACK, 0) or max(tokens - 1 - accepted, 1)
    return Counts.of_totals(steps, steps + accepted, drafted)


_READERS: tuple[tuple[dialects.Dialect, Callable[[dict[str, Any], dict[str, Any], int], Counts | None]], ...] = (
    (dialects.DFLASH, _dflash),
    (dialects.VLLM, _vllm),
    (dialects.SGLANG, _sglang),
    (dialects.TENSORRT_LLM, _tensorrt_llm),
    (dialects.LLAMA_CPP, _llama_cpp),
)


def _counted(
    own: Any,
    tokens: int,
    steps_key: str,
    accepted_key: str,
    drafted_key: str,
    histogram_key: str = "acceptance_histogram",
) -> Counts:
    """Reads the totals that three engines give under their own names, and the histogram if it agrees with them."""
    steps, accepted = (_number(own, key, tokens + _SLACK) for key in (steps_key, accepted_key))
    drafted, histogram = _number(own, drafted_key, default=0), _numbers(own, histogram_key)
    if (sum(histogram), sum(drafts * count for drafts, count in enumerate(histogram))) == (steps, accepted):
        return Counts.of_histogram(histogram, drafted)
    return Counts.of_totals(steps, steps + accepted, drafted)


def _number(holder: Any, key: str, most: int = 2**40, default: int | None = None) -> int:
    value = nested(holder, key)
    if value is None and default is not None:
        return default
    if type(value) is not int or not 0 <= value <= most:
        raise ValueError(f"{key} must be a whole number from 0 to {most}, not {value!r:.60}")
    return value


def _numbers(holder: Any, key: str) -> list[int]:
    values = nested(holder, key) or []
    if not isinstance(values, list) or not all(type(value) is int and 0 <= value <= 2**40 for value in values):
        raise ValueError(f"{key} must be a list of whole numbers, not {values!r:.60}")
    return values
