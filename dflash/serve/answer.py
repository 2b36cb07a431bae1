"""Formats one request's answer as OpenAI's API does, whole or as server-sent events."""

import json
import secrets
import time
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from dflash.engine.inputs import InputProcessor
from dflash.engine.parts import parts_of_steps
from dflash.request import Completion, Piece, ToolCallDelta
from dflash.scheduler.request import Request
from dflash.serve.bodies import ChatBody, TextBody
from dflash.serve.logprobs import ChatLogprobs, TextLogprobs, by_token_id
from dflash.serve.metrics import accepted_drafts
from dflash.serve.protocol import prompts_of

# ASCII, since a client's text can hold half a surrogate pair, and some clients split lines at U+2028.
to_json = json.JSONEncoder(separators=(",", ":")).encode


def event(content: dict[str, Any]) -> str:
    return f"data: {to_json(content)}\n\n"


class Answer:
    def __init__(
        self, body: ChatBody | TextBody, requests: Sequence[Request], model: str, inputs: InputProcessor
    ) -> None:
        """`requests` has one for each choice."""
        self._body, self._requests, self._chat = body, requests, isinstance(body, ChatBody)
        prefix, kind = "cmpl", "text_completion"
        if self._chat:
            prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": f"{prefix}-{secrets.token_hex(16)}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        shape = ChatLogprobs if self._chat else TextLogprobs
        self._logprobs = [shape(inputs.tokenizer.spelling(request.shown)) for request in requests]
        self._prompt_tokens = sum(len(request.prompt) for request in requests[:: body.n])
        self._inputs, self._tokenizer = inputs, inputs.tokenizer
        self._only_echoes = isinstance(body, TextBody) and body.only_echoes
        self._begun: set[int] = set()  # the choices whose first piece has been sent
        self._generated = 0
        self._done: list[Completion] = []

    @property
    def finished(self) -> bool:
        return len(self._done) == len(self._requests)

    def whole(self, news: Mapping[int, Sequence[Piece]]) -> str:
        """Returns the body of a response that does not stream. `news` holds all pieces of all choices."""
        choices = [self._choice(index, news[index]) for index in range(len(self._requests))]
        head = self._head | {"usage": self._usage()} | self._meta_info()
        if self._chat and "prompt_logprobs" in choices[0]:  # vLLM has a chat's here
            head["prompt_logprobs"] = choices[0]["prompt_logprobs"]
        # Encoding holds the GIL, so the engine gets a turn between choices.
        return f'{to_json(head)[:-1]},"choices":[{",".join(map(to_json, choices))}]}}'

    def opening(self) -> str:
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return "".join(self._chunk({"index": index} | role) for index in range(len(self._requests)) if self._chat)

    def events(self, news: Mapping[int, Sequence[Piece]]) -> str:
        """Returns one chunk for each choice that has news, and after the last ones the stream's end."""
        text = "".join(self._chunk(self._choice(index, pieces)) for index, pieces in news.items())
        if self.finished and self._body.stream_options.include_usage:
            text += event(self._head | {"choices": [], "usage": self._usage()})
        return text + "data: [DONE]\n\n" if self.finished else text

    def _chunk(self, choice: dict[str, Any]) -> str:
        chunk, options = self._head | {"choices": [choice]} | self._meta_info(), self._body.stream_options
        if options.continuous_usage_stats:
            chunk["usage"] = self._counts()
        elif options.include_usage:
            chunk["usage"] = None
        return event(chunk)

    def _choice(self, index: int, pieces: Sequence[Piece]) -> dict[str, Any]:
        body, completion = self._body, pieces[-1].completion
        pieces = [] if self._only_echoes else pieces
        tokens = [token for piece in pieces for token in piece.token_ids]
        self._generated += len(tokens)
        choice: dict[str, Any] = {"index": index, "logprobs": None, "finish_reason": None}
        if not self._chat:
            choice["text"] = "".join(piece.text for piece in pieces)
        elif completion and not body.stream:
            choice["message"] = _message(completion)
        else:
            choice["delta"] = _delta(pieces)
        if index not in self._begun:
            self._begun.add(index)
            self._add_prompt(index, choice)
        if self._requests[index].params.logprobs is not None:
            own = self._logprobs[index](tokens, [one for piece in pieces for one in piece.logprobs or ()])
            echoed = choice["logprobs"]
            choice["logprobs"] = {name: echoed[name] + column for name, column in own.items()} if echoed else own
        if body.return_token_ids:
            choice["token_ids"] = tokens
        if completion:
            self._done.append(completion)
            choice["finish_reason"] = "length" if self._only_echoes else _finish_reason(completion)
            if body.return_emitted:
                choice |= {name: getattr(completion, name) for name in ("emitted", "drafted", "nonfinite_drafts")}
                if self._chat and (parts := parts_of_steps(self._inputs, self._requests[index].reply, completion)):
                    choice["parts"] = parts
        return choice

    def _add_prompt(self, index: int, choice: dict[str, Any]) -> None:
        """Adds what `echo` and `prompt_logprobs` ask for."""
        body, request, logprobs = self._body, self._requests[index], self._logprobs[index]
        if (top := (body.model_extra or {}).get("prompt_logprobs")) is not None:
            spelling = self._tokenizer.spelling(request.shown)
            choice["prompt_logprobs"] = by_token_id(spelling, request.prompt, request.prompt_logprobs, top)
        if isinstance(body, TextBody) and body.echo:
            given = prompts_of(body)[index // body.n]
            text = given if isinstance(given, str) else self._tokenizer.decode(given, shown=request.shown)
            choice["text"] = text + choice["text"]
            if body.logprobs is not None and isinstance(logprobs, TextLogprobs):
                choice["logprobs"] = logprobs.of_prompt(request.prompt, request.prompt_logprobs, len(text))

    def _counts(self) -> dict[str, Any]:
        prompt, generated = self._prompt_tokens, self._generated
        return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}

    def _usage(self) -> dict[str, Any]:
        drafted = sum(sum(one.drafted) for one in self._done)
        accepted = sum(sum(accepted_drafts(one)) for one in self._done)
        details = {"accepted_prediction_tokens": accepted, "rejected_prediction_tokens": drafted - accepted}
        return self._counts() | {"completion_tokens_details": details}

    def _meta_info(self) -> dict[str, Any]:
        """Returns the acceptance of all choices under SGLang's names, once they have ended."""
        if not (self._body.return_meta_info and self.finished):
            return {}
        emitted = [count for one in self._done for count in one.emitted]
        mean = {"spec_accept_length": sum(emitted) / len(emitted)} if emitted else {}
        return {"meta_info": {"spec_verify_ct": len(emitted)} | mean}


def _finish_reason(completion: Completion) -> str:
    """A client runs the calls on seeing "tool_calls", so that needs an answer in which all are whole."""
    has_only_good_calls = completion.tool_calls and not completion.malformed_calls
    return "tool_calls" if has_only_good_calls and completion.finish_reason == "stop" else completion.finish_reason


def _message(completion: Completion) -> dict[str, Any]:
    message = completion.as_message() | {"refusal": None}
    if completion.reasoning is not None:
        message["reasoning"] = completion.reasoning
    if completion.tool_calls and not completion.content:
        message["content"] = None
    return message


def _delta(pieces: Sequence[Piece]) -> dict[str, Any]:
    delta: dict[str, Any] = {}
    if reasoning := "".join(piece.reasoning for piece in pieces):
        delta |= {"reasoning_content": reasoning, "reasoning": reasoning}
    if calls := [call for piece in pieces for call in piece.tool_calls]:
        delta["tool_calls"] = [_call_delta(list(own)) for _, own in groupby(calls, key=lambda call: call.index)]
    content = "".join(piece.content for piece in pieces)
    return delta | {"content": content} if content or not delta else delta


def _call_delta(deltas: list[ToolCallDelta]) -> dict[str, Any]:
    first, function = deltas[0], {"arguments": "".join(delta.arguments for delta in deltas)}
    if first.name is None:
        return {"index": first.index, "function": function}
    return {"index": first.index, "id": first.id, "type": "function", "function": {"name": first.name} | function}
