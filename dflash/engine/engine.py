"""The public engine."""

import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any, TypeVar

from dflash import checks
from dflash.config import DEFAULT_TARGET, EngineOptions
from dflash.engine.core import Abort, Add, AllowSteps, EngineCore, Stats
from dflash.engine.inputs import Params, Prompt
from dflash.engine.outputs import STREAM_LEAD, AnswerReader, Cursor, raise_internal_failure
from dflash.engine.startup import open_core, release_gpu_memory
from dflash.errors import DFlashError, OptionError
from dflash.models.pair import Pair, PairSpec
from dflash.models.tokenizer import Conversation
from dflash.request import Completion, Piece, SamplingNeeds, SamplingParams
from dflash.scheduler.request import Request
from dflash.speculation.policy import PolicyFactory
from dflash.speculation.proposer import ProposerSpec

Init = TypeVar("Init", bound=Callable[..., None])


def with_option_keywords(init: Init) -> Init:
    """Shows the fields of `EngineOptions` in place of a constructor's `**options`, to `help` and `inspect`."""
    *leading, _ = inspect.signature(init).parameters.values()
    keywords = [
        inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=option.default, annotation=option.type)
        for option in fields(EngineOptions)
        if option.name != "model"
    ]
    # The constructors take None for the default `kv_cache`.
    keywords = [keyword.replace(default=None) if keyword.name == "kv_cache" else keyword for keyword in keywords]
    init.__signature__ = inspect.Signature([*leading, *keywords])  # type: ignore[attr-defined]
    return init


class Engine:
    """Decodes batches of requests, speculatively if it has a drafter. Calls from several threads share a batch.

    The keywords are the fields of `EngineOptions`, which `docs/api.md` describes.
    """

    @with_option_keywords
    def __init__(self, model: str | os.PathLike[str] = DEFAULT_TARGET, **options: Any) -> None:
        checks.known_keys("option", options, [option.name for option in fields(EngineOptions)])
        if options.get("kv_cache") is None:
            options.pop("kv_cache", None)
        self._open(EngineOptions(model, **options))  # type: ignore[arg-type]

    @classmethod
    def from_options(
        cls,
        options: EngineOptions,
        pair: Pair | PairSpec | None = None,
        *,
        proposer: ProposerSpec | None = None,
        policy: PolicyFactory | None = None,
    ) -> "Engine":
        """A `pair` stands in for `options.model` and `options.draft`; several engines can share a loaded one.
        A `proposer` and a `policy` stand in for those that the options choose."""
        engine = cls.__new__(cls)
        engine._open(options, pair, proposer, policy)
        return engine

    def _open(
        self,
        options: EngineOptions,
        pair: Pair | PairSpec | None = None,
        proposer: ProposerSpec | None = None,
        policy: PolicyFactory | None = None,
    ) -> None:
        self._core: EngineCore | None = open_core(options, pair, proposer, policy)
        self.options = self._core.config.options  # with the batch and the chunk size that fit the memory
        self._added: dict[int, AnswerReader] = {}  # the requests that `step` reports on
        self._inbox: set[Request] = set()  # those of them that have news

    @property
    def core(self) -> EngineCore:
        """The scheduler and the runner. Unlike the rest of this class, they may change in any release."""
        if (core := self._core) is None:
            raise DFlashError("the engine is closed")
        return core

    @property
    def pair(self) -> Pair:
        """The loaded target, drafter and tokenizer."""
        return self.core.pair

    @property
    def max_seq_len(self) -> int:
        return self.core.plan.max_seq_len

    @property
    def block_size(self) -> int:
        """The anchor and the drafter's drafts: 1 in plain decoding."""
        return self.core.config.block_size

    @property
    def step_tokens(self) -> int:
        """The most tokens that a step adds to a request. With lookup, that can be more than `block_size`."""
        return self.core.plan.step_tokens

    @property
    def busy(self) -> bool:
        """Whether a request from `add` has yet to give its last piece."""
        return bool(self._added)

    def generate(self, prompts: Sequence[Prompt], params: Params = None) -> list[Completion]:
        """Continues raw texts or lists of token ids. If one is refused, none runs."""
        return self._complete(self.core.inputs.from_prompts(prompts, params))

    def chat(
        self, conversations: Sequence[Conversation], params: Params = None, **template_kwargs: Any
    ) -> list[Completion]:
        """Answers conversations, each a list of messages, through the target's chat template.

        `tools`, `tool_choice`, `parallel_tool_calls`, `response_format` and `reasoning_effort` are as in OpenAI's API.
        Any other keyword is a variable of the template.
        """
        return self._complete(self.core.inputs.from_conversations(conversations, params, template_kwargs))

    def stream(
        self,
        prompt_or_conversation: Prompt | Conversation,
        params: SamplingParams | None = None,
        **template_kwargs: Any,
    ) -> Iterator[Piece]:
        """Yields the answer as it grows. Closing or dropping the iterator cancels the request."""
        return self._pieces(self.core.inputs.from_either(prompt_or_conversation, params, template_kwargs))

    def add(self, prompt: Prompt | Conversation, params: SamplingParams | None = None, **template_kwargs: Any) -> int:
        """Queues a request and returns its id. `step` reports on it."""
        request = self.core.inputs.from_either(prompt, params, template_kwargs)
        request.inbox = self._inbox
        commands = self.core.commands
        try:
            self._added[request.id] = AnswerReader(request)
            commands.append(Add(request))
            return request.id
        except BaseException:  # the caller gets no id, so nobody would wait for the request
            self._added.pop(request.id, None)
            commands.append(Abort(request))
            raise

    def abort(self, request_id: int) -> None:
        """Frees the request's slot and pages; the next `step` gives its last piece. It may have ended."""
        if not checks.is_integer(request_id) or not 0 <= request_id < self.core.inputs.issued:
            raise OptionError(f"there is no request with the id {request_id!r}")
        if reader := self._added.get(request_id):
            self.core.commands.append(Abort(reader.request))

    def step(self) -> list[Piece]:
        """Launches one step, and returns what the requests from `add` gained in the step before."""
        read: list[tuple[AnswerReader, Cursor]] = []
        try:
            return self.core.turns.take(partial(self._step, read))
        except BaseException:  # the caller gets no pieces, so the next call must give them
            for reader, cursor in read:
                reader.cursor = cursor
                self._added[reader.request.id] = reader
                self._inbox.add(reader.request)
            raise

    def stats(self) -> Stats:
        turns = self.core.turns
        return self.core.stats() if turns.is_mine else turns.take(lambda: self.core.current_stats())

    def check_invariants(self) -> None:
        """Raises `AssertionError` if a slot, a page or a request is lost, or the device's tables are not the host's."""
        self.core.turns.take(lambda: self.core.check_invariants())

    def warm_up(self, sampled: bool = False, params: SamplingParams | None = None) -> None:
        """On a GPU, compiles kernels and captures graphs now, which otherwise happens when each is first needed.

        It prepares for greedy requests, or `sampled` ones, or those with the sampling and penalties of `params`.
        """
        if self.pair.device.type != "cuda":
            return
        params = params or SamplingParams(temperature=float(sampled))
        params = replace(params, max_tokens=1, min_tokens=min(1, params.min_tokens))
        self.core.turns.take(lambda: self.core.warm_up(SamplingNeeds.of(params)))
        for length in (8, 24, 48, 96):  # GEMMs have a kernel for each size of tile
            request = self.core.inputs.request([0] * min(length, self.max_seq_len - 1), params)
            request.uses_prefix_cache = False
            self._complete([request])

    def close(self) -> None:
        """Releases the weights and the caches. Calls that wait on other threads raise an error."""
        if (core := self._core) is None:
            return
        on_gpu = core.pair.device.type == "cuda"
        self._core, self._added = None, {}
        if not core.turns.is_mine:
            core.turns.take(core.close)
        del core
        if on_gpu:
            release_gpu_memory()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _step(self, read: list[tuple[AnswerReader, Cursor]]) -> list[Piece]:
        self.core.step()
        pieces = []
        for request in sorted(self._inbox, key=lambda request: request.id):
            reader = self._added.get(request.id)
            if reader and reader.has_news():
                read.append((reader, reader.cursor))
                pieces.append(reader.read())
                if request.is_finished:
                    del self._added[request.id]
        self._inbox.clear()
        return pieces

    def _step_until(self, done: Callable[[], bool]) -> None:
        self.core.turns.repeat_until(done, lambda: self.core.step())

    def _complete(self, requests: list[Request]) -> list[Completion]:
        commands = self.core.commands
        try:
            commands.extend([Add(request) for request in requests])
            for request in requests:
                self._step_until(partial(getattr, request, "is_finished"))
                raise_internal_failure(request)
        finally:
            commands.extend([Abort(request) for request in requests if not request.is_finished])
        return [completion for request in requests if (completion := AnswerReader(request).read().completion)]

    def _pieces(self, request: Request) -> Iterator[Piece]:
        commands, reader = self.core.commands, AnswerReader(request)
        request.step_allowance = STREAM_LEAD
        try:
            commands.append(Add(request))
            while True:
                self._step_until(reader.has_news)
                piece = reader.read()
                raise_internal_failure(request)
                commands.append(AllowSteps(request, request.progress.steps + STREAM_LEAD))
                yield piece
                if piece.completion is not None:
                    return
        finally:
            commands.append(Abort(request))
