"""Checks a prompt and its options, and makes a request of them. Nothing here touches a running request."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dflash.checks import is_integer
from dflash.engine.state import Request
from dflash.engine.text import TextStream
from dflash.errors import OptionError, PromptError
from dflash.models.pair import Pair
from dflash.models.tokenizer import Conversation
from dflash.request import SamplingParams
from dflash.sampling.sampler import Needs

Prompt = str | Sequence[int]
Params = SamplingParams | Sequence[SamplingParams] | None


def as_list(value: Any, what: str) -> list[Any]:
    if hasattr(value, "tolist"):  # arrays and tensors
        value = value.tolist()
    if isinstance(value, str | bytes | Mapping | set) or not isinstance(value, Iterable):
        raise PromptError(f"{what}, not {value!r:.80}")
    return list(value)


def params_for_each(params: Params, count: int) -> Sequence[SamplingParams | None]:
    if not isinstance(params, list | tuple):
        return [params] * count  # type: ignore[list-item]
    if len(params) != count:
        raise OptionError(f"there are {count} prompts, but params holds {len(params)} entries")
    return params


def prompt_ids(pair: Pair, prompt: Prompt | Conversation, template_kwargs: dict[str, Any]) -> list[int]:
    """The tokens of raw text, of a list of token ids, or of a conversation."""
    if not isinstance(prompt, str):
        entries = as_list(prompt, "a prompt must be text, a list of token ids or a conversation")
        if entries and isinstance(entries[0], Mapping):
            return pair.tokenizer.encode_chat(entries, **template_kwargs)
    if template_kwargs:
        raise OptionError(f"{', '.join(template_kwargs)} is for the chat template, but the prompt is no conversation")
    return pair.tokenizer.encode(prompt) if isinstance(prompt, str) else entries


def new_request(number: int, ids: list[int], params: SamplingParams | None, pair: Pair, max_seq_len: int) -> Request:
    params = SamplingParams() if params is None else params
    if not isinstance(params, SamplingParams):
        raise OptionError(f"params must be a SamplingParams, not {params!r:.80}")
    vocabulary, tokenizer = pair.target.spec.vocab_size, pair.tokenizer
    if not ids:
        raise PromptError("the prompt is empty")
    if len(ids) >= max_seq_len:
        raise PromptError(f"the prompt has {len(ids)} tokens, which leaves no room under max_seq_len ({max_seq_len})")
    for token in ids:
        if not (type(token) is int or is_integer(token)) or not 0 <= token < vocabulary:
            raise PromptError(f"the prompt holds {token!r:.40}, which is no token id from 0 to {vocabulary - 1}")
    if max(params.stop_token_ids, default=0) >= vocabulary:
        raise OptionError(f"stop_token_ids holds {max(params.stop_token_ids)}; the last token id is {vocabulary - 1}")
    if params.stop and tokenizer.backend is None:
        raise OptionError("stop strings need a tokenizer, and the target has none; use stop_token_ids")
    seed = secrets.randbits(64) if params.seed is None else params.seed
    return Request(
        id=number,
        prompt=list(map(int, ids)),
        params=params,
        needs=Needs.of(params),
        seed=(seed + 2**63) % 2**64 - 2**63,  # its 64 bits, as the device's signed integer
        cap=min(params.max_tokens, max_seq_len - len(ids)),
        stop_ids=frozenset(params.stop_token_ids) | (frozenset() if params.ignore_eos else tokenizer.eos_ids),
        stream=TextStream(tokenizer.decode, params.stop),
    )
