"""The public engine for `asyncio`."""

import asyncio
import os
import weakref
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from dflash.config import DEFAULT_TARGET
from dflash.engine.core import Abort, AllowSteps, Stats
from dflash.engine.engine import Engine, with_option_keywords
from dflash.engine.engine_thread import EngineStoppedError, EngineThread, Listener, Subscription
from dflash.engine.inputs import Params, Prompt, may_compile
from dflash.engine.outputs import STREAM_LEAD, AnswerReader, raise_internal_failure
from dflash.errors import DFlashError
from dflash.models.tokenizer import Conversation
from dflash.request import Completion, Piece, SamplingParams
from dflash.scheduler.request import Request

T = TypeVar("T")

_TOKENIZER_THREADS = 2  # so that one huge prompt holds up no other
_GRAMMAR_THREADS = 2  # a large schema takes seconds to compile, and must not hold up the prompts that have none


class AsyncEngine:
    """Serves concurrent calls from one batch. Cancelling a call frees its requests.

    One thread steps the engine and others tokenise, so neither holds up the event loop. The constructor takes the
    keywords of `Engine`, and blocks while the weights load.
    """

    @with_option_keywords
    def __init__(self, model: str | os.PathLike[str] = DEFAULT_TARGET, **options: Any) -> None:
        self._start(Engine(model, **options), owns_engine=True)

    @classmethod
    def from_engine(cls, engine: Engine) -> "AsyncEngine":
        """Steps an engine that is open already. Closing the result leaves that engine open."""
        wrapper = cls.__new__(cls)
        wrapper._start(engine, owns_engine=False)
        return wrapper

    def _start(self, engine: Engine, owns_engine: bool) -> None:
        self.engine, self._owns_engine = engine, owns_engine
        self.options, self.max_seq_len, self.block_size = engine.options, engine.max_seq_len, engine.block_size
        self.inputs = engine.core.inputs
        self._thread = EngineThread(engine.core)
        self._tokenizers = ThreadPoolExecutor(_TOKENIZER_THREADS, "dflash-tokenizer")
        self._compilers = ThreadPoolExecutor(_GRAMMAR_THREADS, "dflash-grammar")
        weakref.finalize(self, self._thread.close)

    @property
    def is_first_rank(self) -> bool:
        """Whether this process takes the calls. The other ranks only open the engine and close it."""
        return self._thread.takes_calls

    @property
    def stopped(self) -> str | None:
        """Why the engine takes no more requests, if it is closed or has died."""
        return self._thread.stopped

    @property
    def error(self) -> BaseException | None:
        """What the engine has died of."""
        return self._thread.error

    async def generate(self, prompts: Sequence[Prompt], params: Params = None) -> list[Completion]:
        """Continues raw texts or lists of token ids. If one is refused, none runs."""
        requests = await self.off_loop(self.inputs.from_prompts, prompts, params, compiles=may_compile(params, {}))
        return await self._complete(requests)

    async def chat(
        self, conversations: Sequence[Conversation], params: Params = None, **template_kwargs: Any
    ) -> list[Completion]:
        """Answers conversations, each a list of messages, through the target's chat template.

        `tools`, `tool_choice`, `parallel_tool_calls`, `response_format` and `reasoning_effort` are as in OpenAI's API.
        Any other keyword is a variable of the template.
        """
        make = partial(self.inputs.from_conversations, conversations, params, template_kwargs)
        return await self._complete(await self.off_loop(make, compiles=may_compile(params, template_kwargs)))

    async def stream(
        self,
        prompt_or_conversation: Prompt | Conversation,
        params: SamplingParams | None = None,
        **template_kwargs: Any,
    ) -> AsyncIterator[Piece]:
        """Yields the answer as it grows. Closing or dropping the iterator cancels the request."""
        make = partial(self.inputs.from_either, prompt_or_conversation, params, template_kwargs)
        request = await self.off_loop(make, compiles=may_compile(params, template_kwargs))
        request.step_allowance = allowance = STREAM_LEAD
        arrivals: asyncio.Queue[Piece | DFlashError] = asyncio.Queue()
        try:
            self.submit([request], [arrivals.put_nowait])
            while True:
                piece = _checked(await arrivals.get(), request)
                if arrivals.empty() and request.progress.steps + STREAM_LEAD // 2 >= allowance:
                    allowance = request.progress.steps + STREAM_LEAD
                    self._thread.send([AllowSteps(request, allowance)])
                yield piece
                if piece.completion is not None:
                    return
        finally:
            self.abort([request])

    def submit(self, requests: Sequence[Request], listeners: Sequence[Listener], incremental: bool = True) -> None:
        """Starts requests that `inputs` has made. Each one's listener gets its pieces, on the running event loop."""
        loop = asyncio.get_running_loop()
        pairs = zip(requests, listeners, strict=True)
        self._thread.submit(
            [Subscription(AnswerReader(request), listener, loop, incremental) for request, listener in pairs]
        )

    def abort(self, requests: Sequence[Request]) -> None:
        """Frees the requests that have not ended. Their listeners get a last piece."""
        submitted = [request for request in requests if request.inbox is not None]
        self._thread.send([Abort(request) for request in submitted if not request.is_finished])

    async def off_loop(self, work: Callable[..., T], *arguments: Any, compiles: bool = False) -> T:
        """Runs `work` on one of the threads that tokenise, or on one of those that compile grammars."""
        if self.stopped:
            raise EngineStoppedError(self.stopped)
        threads = self._compilers if compiles else self._tokenizers
        return await asyncio.get_running_loop().run_in_executor(threads, work, *arguments)

    async def warm_up(self, sampled: bool = False, params: SamplingParams | None = None) -> None:
        """Does what `Engine.warm_up` does. With several ranks, warm an `Engine` and use `from_engine`."""
        if self.options.ranks > 1:
            raise DFlashError("with several ranks, call warm_up on an Engine, and then AsyncEngine.from_engine")
        await asyncio.to_thread(self.engine.warm_up, sampled, params)

    def stats(self) -> Stats:
        """Counts every call made so far, for which it may wait until the present step has ended."""
        return self._thread.stats()

    def close(self) -> None:
        """Stops the engine, and fails the calls that still wait. It blocks until the present step has ended."""
        self._thread.close()
        self._tokenizers.shutdown(wait=False)
        self._compilers.shutdown(wait=False)
        if self._owns_engine:
            self.engine.close()
        if self._thread.error and not self.is_first_rank:  # such a rank has no calls that could have told of it
            raise self._thread.error

    async def __aenter__(self) -> "AsyncEngine":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    async def _complete(self, requests: list[Request]) -> list[Completion]:
        loop = asyncio.get_running_loop()
        ends: list[asyncio.Future[Piece | DFlashError]] = [loop.create_future() for _ in requests]
        try:
            self.submit(requests, [partial(_resolve, end) for end in ends], incremental=False)
            pieces = [_checked(await end, request) for end, request in zip(ends, requests, strict=True)]
        finally:
            self.abort(requests)
        return [piece.completion for piece in pieces if piece.completion]


def _resolve(end: asyncio.Future[Piece | DFlashError], news: Piece | DFlashError) -> None:
    if not end.cancelled():
        end.set_result(news)


def _checked(news: Piece | DFlashError, request: Request) -> Piece:
    if isinstance(news, DFlashError):
        raise news
    if news.completion is not None:
        raise_internal_failure(request)
    return news
