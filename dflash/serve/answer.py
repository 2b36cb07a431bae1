"""Formats one request's answer as OpenAI's API does, whole or as server-sent events."""

import json
import secrets
import time
from collections.abc import Mapping, Sequence
from typing import Any

from dflash.models.token_bytes import TokenBytes
from dflash.request import Completion, Piece
from dflash.serve.logprobs import ChatLogprobs, TextLogprobs
from dflash.serve.metrics import accepted_drafts
from dflash.serve.protocol import ApiRequest

# ASCII, since a client's text can hold half a surrogate pair, and some clients split lines at U+2028.
to_json = json.JSONEncoder(separators=(",", ":")).encode


def event(content: dict[str, Any]) -> str:
    return f"data: {to_json(content)}\n\n"


class Answer:
    def __init__(self, request: ApiRequest, model: str, token_bytes: TokenBytes) -> None:
        self._request, self._choices = request, request.n * len(request.prompts)
        prefix, kind = "cmpl", "text_completion"
        if request.chat:
            prefix, kind = "chatcmpl", "chat.completion.chunk" if request.stream else "chat.completion"
        self._head = {
            "id": f"{prefix}-{secrets.token_hex(16)}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        self._logprobs = [(ChatLogprobs if request.chat else TextLogprobs)(token_bytes) for _ in range(self._choices)]
        self._done: dict[int, Completion] = {}

    @property
    def finished(self) -> bool:
        return len(self._done) == self._choices

    def whole(self, news: Mapping[int, Sequence[Piece]]) -> str:
        """Returns the body of a response that does not stream. `news` holds all pieces of all choices."""
        # Encoding holds the GIL, so the engine gets a turn between choices.
        choices = ",".join(to_json(self._choice(index, news[index])) for index in range(self._choices))
        return f'{to_json(self._head | {"usage": self._usage()})[:-1]},"choices":[{choices}]}}'

    def opening(self) -> str:
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return "".join(self._chunk({"index": index} | role) for index in range(self._choices) if self._request.chat)

    def events(self, news: Mapping[int, Sequence[Piece]]) -> str:
        """Returns one chunk for each choice that has news, and after the last ones the stream's end."""
        text = "".join(self._chunk(self._choice(index, pieces)) for index, pieces in news.items())
        if self.finished and self._request.include_usage:
            text += event(self._head | {"choices": [], "usage": self._usage()})
        return text + "data: [DONE]\n\n" if self.finished else text

    def _chunk(self, choice: dict[str, Any]) -> str:
        return event(self._head | {"choices": [choice]} | ({"usage": None} if self._request.include_usage else {}))

    def _choice(self, index: int, pieces: Sequence[Piece]) -> dict[str, Any]:
        request, text = self._request, "".join(piece.text for piece in pieces)
        tokens = [token for piece in pieces for token in piece.token_ids]
        choice: dict[str, Any] = {"index": index, "logprobs": None, "finish_reason": None}
        if not request.chat:
            choice["text"] = text
        elif request.stream:
            choice["delta"] = {"content": text}
        else:
            choice["message"] = {"role": "assistant", "content": text, "refusal": None}
        if request.params.logprobs is not None:
            choice["logprobs"] = self._logprobs[index](tokens, [one for p in pieces for one in p.logprobs or ()])
        if request.return_token_ids:
            choice["token_ids"] = tokens
        if completion := pieces[-1].completion:
            self._done[index] = completion
            choice["finish_reason"] = completion.finish_reason
            if request.return_emitted:
                choice |= {name: getattr(completion, name) for name in ("emitted", "drafted", "nonfinite_drafts")}
        return choice

    def _usage(self) -> dict[str, Any]:
        done = self._done.values()
        prompt = sum(len(self._done[first].prompt_token_ids) for first in range(0, self._choices, self._request.n))
        generated, drafted = sum(len(one.token_ids) for one in done), sum(sum(one.drafted) for one in done)
        accepted = sum(sum(accepted_drafts(one)) for one in done)
        details = {"accepted_prediction_tokens": accepted, "rejected_prediction_tokens": drafted - accepted}
        counts = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
        return counts | {"completion_tokens_details": details}
