"""Tokenises and checks prompts, and makes requests of them. Nothing here touches a running request."""

import logging
import secrets
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from dflash.chat.call import CLOSER, OPENER
from dflash.chat.history import fit_history
from dflash.chat.options import ChatOptionError, ChatOptions, constrains_calls
from dflash.chat.reply import THINK, THINK_END, ReplyFormat
from dflash.chat.template import ChatTemplate, opens_reasoning
from dflash.checks import is_integer
from dflash.errors import OptionError, PromptError
from dflash.models.tokenizer import Conversation, Tokenizer, check_conversation
from dflash.request import MAX_HELD_STOPS, SamplingParams
from dflash.scheduler.detokenizer import Detokenizer
from dflash.scheduler.request import Origin, Request

if TYPE_CHECKING:
    from dflash.grammar.compiler import Grammars
    from dflash.grammar.matcher import RequestGrammar

Prompt = str | Sequence[int]
Params = SamplingParams | Sequence[SamplingParams] | None

logger = logging.getLogger("dflash")

_TAGS = (THINK, THINK_END, OPENER, CLOSER)
_OPENING_TOKENS = 16  # these hold a tag and the white space after it


class PromptTooLongError(PromptError):
    """A prompt was refused before it was tokenised whole."""

    def __init__(self, limit: int) -> None:
        super().__init__(f"the prompt has more than {limit} tokens, which leaves no room under max_seq_len")


class Encoded(NamedTuple):
    """A prompt's tokens, and how its answer is read."""

    ids: list[int]
    reply: ReplyFormat | None = None  # None for an answer that is not parsed
    shown: frozenset[int] = frozenset()  # the special tokens that the answer's text keeps


class InputProcessor:
    """Any number of threads can use it at once."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, max_seq_len: int) -> None:
        self.tokenizer, self.max_seq_len = tokenizer, max_seq_len
        self.issued = 0  # the number of request ids so far
        self._vocabulary = vocabulary
        self._issuing = threading.Lock()
        self._template = lru_cache(8)(partial(_chat_template, tokenizer))
        self._warned: set[str] = set()

    def from_prompts(self, prompts: Sequence[Prompt], params: Params) -> list[Request]:
        entries = [prompts] if isinstance(prompts, str) else _as_list(prompts, "prompts must be a list")
        return self._requests(entries, params, self._encode)

    def from_conversations(
        self, conversations: Sequence[Conversation], params: Params, keywords: dict[str, Any]
    ) -> list[Request]:
        entries = _as_list(conversations, "conversations must be a list of conversations")
        options = self._options_with_warnings(keywords)
        return self._requests(entries, params, lambda chat: self.encode_chat(chat, options))

    def from_either(
        self, prompt: Prompt | Conversation, params: SamplingParams | None, keywords: dict[str, Any]
    ) -> Request:
        return self.requests_for(self._encode(prompt, keywords), [params])[0]

    def chat_options(self, keywords: Mapping[str, Any]) -> ChatOptions:
        source = keywords.get("chat_template")
        if source is not None and not isinstance(source, str):
            raise OptionError(f"chat_template must be text, not {source!r:.80}")
        return ChatOptions.read(keywords, self._template(source))

    def encode_text(self, text: str, add_special_tokens: bool = True, limit: int | None = None) -> Encoded:
        """A text with far more tokens than `limit`, by default `max_seq_len`, is refused at once."""
        self._refuse_if_huge(text, limit)
        return Encoded(self.tokenizer.encode(text, add_special_tokens))

    def encode_chat(self, conversation: Conversation, options: ChatOptions, limit: int | None = None) -> Encoded:
        """The `limit` is that of `encode_text`."""
        check_conversation(conversation)
        messages = fit_history(conversation, options.template)
        text = self.tokenizer.render_chat(messages, **options.variables)
        self._refuse_if_huge(text, limit)
        ids = self.tokenizer.encode_rendered(text, messages, options.variables)
        reply = options.reply_to(messages, text)
        return Encoded(ids, reply, self.special_tags(reply))

    def special_tags(self, reply: ReplyFormat) -> frozenset[int]:
        """The parser must see its tags, which some tokenizers mark as special."""
        return self._special_ids(_TAGS if reply.calls else (THINK, THINK_END))

    def request(self, ids: list[int], params: SamplingParams | None) -> Request:
        return self.requests_for(Encoded(ids), [params])[0]

    def choices(self, prompts: Sequence[Encoded], each: Sequence[SamplingParams]) -> list[Request]:
        """Returns one caller's requests, for each prompt with each of the params. They take turns with others'."""
        by_prompt = [self.requests_for(prompt, each) for prompt in prompts]
        if len(prompts) * len(each) > 1:
            for number, requests in enumerate(by_prompt):
                for request in requests:
                    request.origin = Origin(by_prompt[0][0].id, number)
        return [request for requests in by_prompt for request in requests]

    def requests_for(self, prompt: Encoded, each: Sequence[SamplingParams | None]) -> list[Request]:
        """Returns a request for each of the params. They share one list of the prompt's tokens."""
        given = [self._checked_params(params) for params in each]
        ids, spelling = self._checked_ids(prompt.ids), self.tokenizer.spelling(prompt.shown)
        grammars = [self._grammar(params, prompt._replace(ids=ids)) for params in given]
        with self._issuing:
            first, self.issued = self.issued, self.issued + len(given)
        return [
            Request(
                id=number,
                prompt=ids,
                params=params,
                seed=_device_seed(params),
                max_tokens=min(params.max_tokens, self.max_seq_len - len(ids)),
                stop_ids=frozenset(params.stop_token_ids).union(() if params.ignore_eos else self.tokenizer.eos_ids),
                detokenizer=Detokenizer(spelling, ids, params.stop, params.min_tokens),
                reply=prompt.reply,
                shown=prompt.shown,
                grammar=grammar,
            )
            for number, (params, grammar) in enumerate(zip(given, grammars, strict=True), first)
        ]

    def _grammar(self, params: SamplingParams, prompt: Encoded) -> "RequestGrammar | None":
        if not needs_grammar(params, prompt):
            return None
        reply, tags = prompt.reply or ReplyFormat("content"), prompt.shown & self._special_ids(_TAGS)
        if prompt.reply is None and self.opens_reasoning(prompt.ids):  # a caller has rendered the chat itself
            reply = ReplyFormat("reasoning")
            tags |= self.special_tags(reply)
        return self._grammars.compile(params, reply, tags)

    def opens_reasoning(self, prompt: list[int]) -> bool:
        return opens_reasoning(self.tokenizer.decode(prompt[-_OPENING_TOKENS:], shown=self._special_ids(_TAGS)))

    @cached_property
    def _grammars(self) -> "Grammars":
        try:
            from dflash.grammar.compiler import Grammars
        except ModuleNotFoundError as error:
            message = f"structured output needs the grammar extra (pip install '.[grammar]'): {error}"
            raise ChatOptionError(message, unsupported=True) from None
        return Grammars(self.tokenizer, self._vocabulary)

    def _special_ids(self, spellings: Sequence[str]) -> frozenset[int]:
        return frozenset(token for token, own in self.tokenizer.token_bytes.special.items() if own in spellings)

    def check_ids(self, ids: list[int]) -> None:
        last_id = self._vocabulary - 1
        for token in ids:
            if not (type(token) is int or is_integer(token)) or not 0 <= token <= last_id:
                raise PromptError(f"the prompt holds {token!r:.40}, which is no token id from 0 to {last_id}")

    def _encode(self, prompt: Prompt | Conversation, keywords: dict[str, Any] | None = None) -> Encoded:
        """Takes raw text, a list of token ids, or a conversation."""
        if not isinstance(prompt, str):
            entries = _as_list(prompt, "a prompt must be text, a list of token ids or a conversation")
            if entries and isinstance(entries[0], Mapping):
                return self.encode_chat(entries, self._options_with_warnings(keywords or {}))
        if keywords:
            raise OptionError(f"{', '.join(keywords)} is for the chat template, but the prompt is no conversation")
        return self.encode_text(prompt) if isinstance(prompt, str) else Encoded(entries)

    def _options_with_warnings(self, keywords: Mapping[str, Any]) -> ChatOptions:
        """A caller may give any template any variable, and parse the text itself. So these are not errors."""
        options = self.chat_options(keywords)
        for option, reason in options.unheeded.items():
            if reason not in self._warned:
                self._warned.add(reason)
                logger.warning(f"warning: {option} cannot be honoured: {reason}")
        return options

    def _refuse_if_huge(self, text: str, limit: int | None) -> None:
        if self.tokenizer.far_exceeds(text, limit or self.max_seq_len):
            raise PromptTooLongError(limit or self.max_seq_len)

    def _requests(self, entries: list[Any], params: Params, encode: Callable[[Any], Encoded]) -> list[Request]:
        requests = []
        for index, (entry, own) in enumerate(zip(entries, _params_for_each(params, len(entries)), strict=True)):
            try:
                requests += self.requests_for(encode(entry), [own])
            except PromptError as error:
                raise PromptError(f"prompt {index}: {error}" if len(entries) > 1 else str(error)) from None
        return requests

    def _checked_ids(self, ids: list[int]) -> list[int]:
        if not ids:
            raise PromptError("the prompt is empty")
        if len(ids) >= self.max_seq_len:
            raise PromptError(
                f"the prompt has {len(ids)} tokens, which leaves no room under max_seq_len ({self.max_seq_len})"
            )
        self.check_ids(ids)
        return list(map(int, ids))

    def _checked_params(self, params: SamplingParams | None) -> SamplingParams:
        params, last_id = SamplingParams() if params is None else params, self._vocabulary - 1
        if not isinstance(params, SamplingParams):
            raise OptionError(f"params must be a SamplingParams, not {params!r:.80}")
        for name, ids in (("stop_token_ids", params.stop_token_ids), ("logit_bias", params.logit_bias or ())):
            if max(ids, default=0) > last_id:
                raise OptionError(f"{name} holds {max(ids)}; the last token id is {last_id}")
        if params.min_tokens > params.max_tokens:
            raise OptionError(f"min_tokens ({params.min_tokens}) is above max_tokens ({params.max_tokens})")
        if params.min_tokens and len(self.tokenizer.eos_ids.union(params.stop_token_ids)) > MAX_HELD_STOPS:
            raise OptionError(f"min_tokens can hold back at most {MAX_HELD_STOPS} stop tokens")
        if params.stop and self.tokenizer.backend is None:
            raise OptionError("stop strings need a tokenizer, and the target has none; use stop_token_ids")
        return params


def needs_grammar(params: SamplingParams, prompt: Encoded) -> bool:
    return params.grammar_option is not None or (prompt.reply is not None and prompt.reply.is_constrained)


def may_compile(params: Params, keywords: Mapping[str, Any]) -> bool:
    """Tells from a call's arguments, before they are checked, whether it could need a grammar."""
    each = params if isinstance(params, list | tuple) else [params]
    return (
        constrains_calls(keywords)
        or keywords.get("response_format") is not None
        or any(getattr(one, "grammar_option", None) for one in each)
    )


def _chat_template(tokenizer: Tokenizer, source: str | None) -> ChatTemplate:
    has_tag = tokenizer.backend is not None and THINK in tokenizer.backend.get_added_vocab()
    return ChatTemplate(partial(tokenizer.render_chat, chat_template=source), has_tag)


def _device_seed(params: SamplingParams) -> int:
    """Returns the seed's 64 bits, as the device's signed integer."""
    seed = secrets.randbits(64) if params.seed is None else params.seed
    return (seed + 2**63) % 2**64 - 2**63


def _as_list(value: Any, what: str) -> list[Any]:
    if hasattr(value, "tolist"):  # arrays and tensors
        value = value.tolist()
    if isinstance(value, str | bytes | Mapping | set) or not isinstance(value, Iterable):
        raise PromptError(f"{what}, not {value!r:.80}")
    return list(value)


def _params_for_each(params: Params, count: int) -> Sequence[SamplingParams | None]:
    if not isinstance(params, list | tuple):
        return [params] * count  # type: ignore[list-item]
    if len(params) != count:
        raise OptionError(f"there are {count} prompts, but params holds {len(params)} entries")
    return params
