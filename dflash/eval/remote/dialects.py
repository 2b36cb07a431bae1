"""How each engine's server wants a request: OpenAI's API, with extensions that differ."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from dflash.errors import OptionError
from dflash.eval.workload import Turn
from dflash.prompts.record import Message
from dflash.request import SamplingParams

_OPENAI = ("max_tokens", "temperature", "top_p", "presence_penalty", "frequency_penalty")
# These are sent even at their defaults, or the server would take its own, as from generation_config.json.
_ALWAYS = (*_OPENAI, "top_k", "min_p", "repetition_penalty")
_COMMON = (*_ALWAYS, "seed", "stop", "ignore_eos", "logit_bias")
_LIKE_VLLM = (*_COMMON, "stop_token_ids", "min_tokens")


@dataclass(frozen=True)
class Dialect:
    name: str
    owner: str
    """The `owned_by` of its model cards."""
    sampling: tuple[str, ...] | None
    """The fields of `SamplingParams` that it takes. None is all of them, with seeds as wide as ours."""
    asks: tuple[str, ...] = ()
    """The switches that ask for counts and token ids. A version that refuses one is asked without it."""
    counters: str | None = None
    """The prefix of its Prometheus counters, if a reply may lack counts. No other server's `/metrics` is read."""
    always: tuple[str, ...] = _ALWAYS
    renamed: dict[str, str] = field(default_factory=dict)
    fixed: dict[str, Any] = field(default_factory=dict)
    no_top_k: int = 0
    tool_choice: str | None = None


DFLASH = Dialect("dflash", "dflash", None, ("return_emitted", "return_token_ids"), "dflash:", always=(*_ALWAYS, "stop"))
# It refuses "auto" unless it has a tool parser, and shows the model its tools under "none" too.
VLLM = Dialect("vLLM", "vllm", _LIKE_VLLM, ("return_token_ids",), "vllm:", tool_choice="none")
SGLANG = Dialect(
    "SGLang", "sglang", _LIKE_VLLM, ("return_spec_tokens_details", "return_token_ids"), "sglang:", no_top_k=-1
)
# Its `/metrics` is a queue that reading would empty.
TENSORRT_LLM = Dialect("TensorRT-LLM", "tensorrt_llm", _LIKE_VLLM)
LLAMA_CPP = Dialect(
    "llama.cpp", "llamacpp", _COMMON, renamed={"repetition_penalty": "repeat_penalty"}, fixed={"repeat_last_n": -1}
)
DIALECTS = DFLASH, VLLM, SGLANG, TENSORRT_LLM, LLAMA_CPP
# For the one request that tells which engine is behind a gateway.
UNKNOWN = Dialect("the server", "", _OPENAI, (*DFLASH.asks, *SGLANG.asks[:1]), always=_OPENAI)


def sampling_fields(dialect: Dialect, params: SamplingParams) -> dict[str, Any]:
    defaults, fields = asdict(SamplingParams()), dict(dialect.fixed)
    for name, value in asdict(params).items():
        if name in ("logprobs", "prompt_logprobs") or (value == defaults[name] and name not in dialect.always):
            continue  # a run records no logprobs
        if name == "json_schema":  # every engine takes it in this form
            schema = {"name": "answer", "schema": json.loads(value)}
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
            continue
        if dialect.sampling is not None and name not in dialect.sampling:
            raise OptionError(f"{name} cannot be sent to {dialect.name}; leave it out")
        fields[dialect.renamed.get(name, name)] = value
    if fields.get("top_k") == 0:
        fields["top_k"] = dialect.no_top_k
    if "seed" in fields and dialect.sampling is not None:
        fields["seed"] %= 2**31
    return fields


def prompt_fields(dialect: Dialect, turn: Turn, thinking: bool | None, raw: bool) -> dict[str, Any]:
    if raw:
        return {"prompt": turn.messages[0]["content"]} | turn.record.constraints
    fields: dict[str, Any] = {"messages": _wire_messages(turn.messages)}
    if turn.record.tools:
        fields["tools"] = turn.record.tools
        if dialect.tool_choice:
            fields["tool_choice"] = dialect.tool_choice
    if thinking is not None:
        fields["chat_template_kwargs"] = {"enable_thinking": thinking}
    return fields | turn.record.constraints


def _wire_messages(messages: tuple[Message, ...]) -> list[Message]:
    """Gives each tool call what the API asks for and a prompt file may lack: an id, and its arguments as JSON text."""
    sent, unanswered = [], list[str]()
    for number, message in enumerate(messages):
        if message.get("tool_calls"):
            calls = [_wire_call(call, f"call{number:03}{at:02}") for at, call in enumerate(message["tool_calls"])]
            message, unanswered = message | {"tool_calls": calls}, [call["id"] for call in calls]
        elif message["role"] == "tool" and unanswered:
            message = {"tool_call_id": unanswered.pop(0)} | message
        sent.append(message)
    return sent


def _wire_call(call: dict[str, Any], default_id: str) -> dict[str, Any]:
    arguments = call["function"].get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"id": default_id, "type": "function"} | call | {"function": call["function"] | {"arguments": text}}
