"""The bodies of the requests. A field is declared, is refused by name, or is unknown and passed over."""

from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationInfo, field_validator, model_validator

from dflash.request import SamplingParams
from dflash.serve.fields import Body, invalid, unsupported

SAMPLING = tuple(option.name for option in fields(SamplingParams) if option.name != "logprobs")
"""These keep their names in a request, and `SamplingParams` checks them."""

GRAMMAR_ALIASES = {
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "ebnf": "grammar",
}
"""The names that vLLM and SGLang have for some of those."""

_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")
# These would change the result, in OpenAI's API or on other servers. Each has the values that ask for nothing.
_NOT_BUILT: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("structural_tag", "guided_whitespace_pattern"), ()),
    **dict.fromkeys(("audio", "prediction", "verbosity", "web_search_options", "reasoning", "thinking"), ()),
    **dict.fromkeys(("prompt_embeds", "truncate_prompt_tokens", "thinking_token_budget"), ()),
    **dict.fromkeys(("chat_template", "lora_path", "max_new_tokens", "n_predict", "stop_regex"), ()),
    **dict.fromkeys(("functions", "documents", "bad_words", "allowed_token_ids", "logits_processors"), ([],)),
    **dict.fromkeys(("store", "use_beam_search", "include_stop_str_in_output", "no_stop_trim"), (False,)),
    **dict.fromkeys(("min_new_tokens", "top_a", "mirostat", "no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("best_of", "length_penalty", "typical_p", "tfs_z", "repeat_penalty"), (1,)),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
    "suffix": ("",),
}
_ONLY_FOR_CHATS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("messages", "reasoning_effort", "top_logprobs", "chat_template_kwargs"), ()),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
}


class _OfOneType(Body):
    """An object whose `type` must be the default of that field."""

    type: str

    @model_validator(mode="before")
    @classmethod
    def _check_type(cls, value: Any) -> Any:
        own = cls.model_fields["type"].default
        if isinstance(value, dict) and value.get("type") not in (None, own):
            raise invalid("type", f"is {value['type']!r:.80}, and only {own} is supported")
        return value


class TextPart(_OfOneType):
    what = "a part of a message"

    type: str = "text"
    text: str


_PARTS = TypeAdapter[list[TextPart]](Annotated[list[TextPart], Field(fail_fast=True)])


def _joined(content: Any, info: ValidationInfo) -> Any:
    if not isinstance(content, list):
        return content
    return "\n".join(part.text for part in _PARTS.validate_python(content, context=info.context))


class CalledFunction(Body):
    what = "a tool call's function"

    name: str
    arguments: Any = ""  # JSON text, or the object itself


class PastCall(_OfOneType):
    what = "a tool call"

    id: str | None = None
    type: str = "function"
    function: CalledFunction
    index: int | None = Field(None, exclude=True)  # it stays in a call that a client has joined from a stream


class Message(Body):
    what = "a message"
    refused: ClassVar = {"audio": (), "function_call": (), "refusal": (), "annotations": ([],)}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | None, BeforeValidator(_joined)] = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[PastCall] = Field(default_factory=list, fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.tool_calls and self.role != "assistant":
            raise invalid("tool_calls", "is only for the role assistant")
        if self.content is None and self.role not in ("assistant", "tool"):
            raise invalid("content", "must be text, not None")
        return self

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role, "content": self.content or ""}


class Tool(_OfOneType):
    what = "a tool"

    type: str = "function"
    function: dict[str, Any]  # the template prints it, so its keys keep their order

    @field_validator("function")
    @classmethod
    def _check_function(cls, function: dict[str, Any]) -> dict[str, Any]:
        function = {key: value for key, value in function.items() if value is not None}
        kinds = ("description", str, "text"), ("parameters", dict, "a JSON object"), ("strict", bool, "true or false")
        for key, kind, expected in kinds:
            if key in function and not isinstance(function[key], kind):
                raise invalid(key, f"must be {expected}, not {function[key]!r:.80}")
        return function


class StreamOptions(Body):
    what = "stream_options"
    refused: ClassVar = {"include_obfuscation": (False,)}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class StructuredOutputs(Body):
    """vLLM's way to give a grammar."""

    what = "structured_outputs"
    kept = ("json", "regex", "choice", "grammar")
    refused: ClassVar = {"structural_tag": (), "whitespace_pattern": (), "disable_any_whitespace": (False,)}

    json_object: bool = False

    def as_options(self) -> list[tuple[str, Any]]:
        given = [("json_schema" if key == "json" else key, value) for key, value in (self.model_extra or {}).items()]
        return [*given, ("json_schema", {"type": "object"})] if self.json_object else given


class ChatPrompt(Body):
    """The fields that make a chat's prompt."""

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    tools: list[Tool] = Field(default_factory=list, fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    enable_thinking: Any = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False

    @model_validator(mode="after")
    def _check_ending(self) -> Self:
        if self.continue_final_message and self.add_generation_prompt:
            raise invalid("continue_final_message", "and add_generation_prompt cannot both be true")
        if self.continue_final_message and self.messages[-1].tool_calls:
            raise unsupported("continue_final_message", " for a message with tool calls")
        return self


class Generation(Body):
    """The fields that both routes have."""

    kept = (*SAMPLING, *GRAMMAR_ALIASES, *_LABELS)

    model: str | None = None
    n: int = 1
    max_completion_tokens: int | None = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions.model_construct)
    response_format: dict[str, Any] | None = None
    structured_outputs: StructuredOutputs | None = None
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    return_emitted: bool = False
    return_meta_info: bool = False


class ChatBody(ChatPrompt, Generation):
    refused: ClassVar = _NOT_BUILT | {"prompt": (), "echo": (False,)}

    logprobs: bool = False
    top_logprobs: int = 0


class TextBody(Generation):
    refused: ClassVar = _NOT_BUILT | _ONLY_FOR_CHATS

    prompt: Any = None  # the engine checks each token id
    logprobs: int | None = None
    echo: bool = False
    add_special_tokens: bool = True

    @property
    def only_echoes(self) -> bool:
        """Whether no answer is wanted, as when a client scores a text."""
        limit = (self.model_extra or {}).get("max_tokens")
        return self.echo and type(limit) is int and limit == 0


class TokenizeChatBody(ChatPrompt):
    refused: ClassVar = {"prompt": (), "chat_template": (), "documents": ([],)}

    model: str | None = None
    return_token_strs: bool = False


class TokenizeTextBody(Body):
    refused: ClassVar = _ONLY_FOR_CHATS

    model: str | None = None
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(Body):
    model: str | None = None
    tokens: list[int] = Field(fail_fast=True)
