"""The public engine."""

import gc
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from typing import Any

import torch

from dflash import checks
from dflash.config import DEFAULT_TARGET, EngineOptions, KvCacheConfig
from dflash.engine.core import Core, Stats
from dflash.engine.intake import Params, Prompt, as_list, new_request, params_for_each, prompt_ids
from dflash.engine.lockstep import open_in_lockstep
from dflash.engine.sizing import plan_for
from dflash.engine.state import Request
from dflash.errors import DFlashError, OptionError, PromptError
from dflash.models.pair import Pair, PairSpec, placement
from dflash.models.tokenizer import Conversation
from dflash.parallel.mesh import mesh_for
from dflash.request import Completion, Piece, SamplingParams


class Engine:
    """Decodes batches of requests, speculatively if it has a drafter. Use it from one thread at a time.

    `docs/api.md` describes the options.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_TARGET,
        *,
        draft: str | os.PathLike[str] | None = "auto",
        device: str = "auto",
        dtype: str = "auto",
        max_batch: int = EngineOptions.max_batch,
        max_seq_len: int | None = None,
        block_size: int | None = None,
        speculation: str = "auto",
        tree_size: int | None = None,
        max_prefill_tokens: int = EngineOptions.max_prefill_tokens,
        kv_cache: KvCacheConfig | None = None,
        deterministic: bool = False,
        tensor_parallel: int = 1,
        context_parallel: int = 1,
        **unknown: Any,
    ) -> None:
        given: dict[str, Any] = locals() | {"kv_cache": KvCacheConfig() if kv_cache is None else kv_cache}
        names = [option.name for option in fields(EngineOptions)]
        checks.known_keys("option", unknown, names)
        self._open(EngineOptions(**{name: given[name] for name in names}), None)

    @classmethod
    def from_options(cls, options: EngineOptions, pair: Pair | PairSpec | None = None) -> "Engine":
        """A `pair` stands in for `options.model` and `options.draft`. Several engines can share a loaded one."""
        engine = cls.__new__(cls)
        engine._open(options, pair)
        return engine

    def _open(self, options: EngineOptions, pair: Pair | PairSpec | None) -> None:
        try:
            self._open_core: Core | None = _load(options, pair)
        except BaseException as error:
            _drop_tensors_of(error)
            if isinstance(error, torch.OutOfMemoryError):
                raise OptionError(f"the models and their caches do not fit the device: {error}") from None
            raise
        self.options = options
        self._issued = 0
        self._added: dict[int, Request] = {}  # those that `step` reports on

    @property
    def _core(self) -> Core:
        if self._open_core is None:
            raise DFlashError("the engine is closed")
        return self._open_core

    @property
    def pair(self) -> Pair:
        """The loaded target, drafter and tokenizer."""
        return self._core.pair

    @property
    def max_seq_len(self) -> int:
        return self._core.plan.max_seq_len

    @property
    def block_size(self) -> int:
        """1 without a drafter."""
        return self._core.plan.block_size

    @property
    def busy(self) -> bool:
        """Whether a request from `add` has yet to give its last piece."""
        return bool(self._added)

    def generate(self, prompts: Sequence[Prompt], params: Params = None) -> list[Completion]:
        """Continues raw texts or lists of token ids. If one is refused, none runs."""
        entries = [prompts] if isinstance(prompts, str) else as_list(prompts, "prompts must be a list")
        return self._run_all(entries, params, lambda prompt: prompt_ids(self.pair, prompt, {}))

    def chat(
        self, conversations: Sequence[Conversation], params: Params = None, **template_kwargs: Any
    ) -> list[Completion]:
        """Answers conversations, each a list of messages, through the target's chat template."""
        entries = as_list(conversations, "conversations must be a list of conversations")
        return self._run_all(entries, params, lambda chat: self.pair.tokenizer.encode_chat(chat, **template_kwargs))

    def stream(
        self,
        prompt_or_conversation: Prompt | Conversation,
        params: SamplingParams | None = None,
        **template_kwargs: Any,
    ) -> Iterator[Piece]:
        """Yields the answer as it grows. Closing or dropping the iterator cancels the request."""
        return self._pieces(self._request(prompt_ids(self.pair, prompt_or_conversation, template_kwargs), params))

    def add(self, prompt: Prompt | Conversation, params: SamplingParams | None = None, **template_kwargs: Any) -> int:
        """Queues a request and returns its id. `step` reports on it."""
        request = self._request(prompt_ids(self.pair, prompt, template_kwargs), params)
        self._core.add(request)
        self._added[request.id] = request
        return request.id

    def abort(self, request_id: int) -> None:
        """Frees the request's slot and pages at once; the next `step` gives its last piece. It may have ended."""
        if not checks.is_integer(request_id) or not 0 <= request_id < self._issued:
            raise OptionError(f"there is no request with the id {request_id!r}")
        if request_id in self._added:
            self._core.abort(self._added[request_id])

    def step(self) -> list[Piece]:
        """Launches one step, and returns what the requests from `add` gained in the step before."""
        self._core.advance()
        pieces = [request.take_piece() for request in self._added.values() if request.has_news]
        for piece in pieces:
            if piece.completion is not None:
                del self._added[piece.request_id]
        return pieces

    def stats(self) -> Stats:
        return self._core.stats()

    def warm_up(self, sampled: bool = False) -> None:
        """On a GPU, compiles kernels and captures graphs now, which otherwise happens when each is first needed."""
        if self.pair.device.type == "cuda":
            self._core.warm_up(sampled)
            for length in (8, 24, 48, 96):  # products have a kernel for each size of tile
                prompt = [0] * min(length, self.max_seq_len - 1)
                self.generate([prompt], SamplingParams(max_tokens=1, temperature=float(sampled)))

    def close(self) -> None:
        """Releases the weights and the caches."""
        on_gpu = self._open_core is not None and self.pair.device.type == "cuda"
        if self._open_core is not None:
            self._open_core.close()
        self._open_core, self._added = None, {}
        if on_gpu:
            gc.collect()
            torch.cuda.empty_cache()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _request(self, ids: list[int], params: SamplingParams | None) -> Request:
        request = new_request(self._issued, ids, params, self.pair, self.max_seq_len)
        self._issued += 1
        return request

    def _run_all(self, entries: list[Any], params: Params, encode: Callable[[Any], list[int]]) -> list[Completion]:
        requests = []
        for index, (entry, own) in enumerate(zip(entries, params_for_each(params, len(entries)), strict=True)):
            try:
                requests.append(self._request(encode(entry), own))
            except PromptError as error:
                raise PromptError(f"prompt {index}: {error}" if len(entries) > 1 else str(error)) from None
        core = self._core
        for request in requests:
            core.add(request)
        try:
            for request in requests:
                while request.finish_reason is None:
                    core.advance()
        finally:
            for request in requests:
                core.abort(request)
        return [completion for request in requests if (completion := request.take_piece().completion)]

    def _pieces(self, request: Request) -> Iterator[Piece]:
        self._core.add(request)
        try:
            while True:
                while not request.has_news:
                    self._core.advance()
                piece = request.take_piece()
                yield piece
                if piece.completion is not None:
                    return
        finally:
            if self._open_core is not None:
                self._core.abort(request)


def _load(options: EngineOptions, pair: Pair | PairSpec | None) -> Core:
    dtype, device = (pair.dtype, pair.device) if isinstance(pair, Pair) else placement(options)
    mesh = mesh_for(options.tensor_parallel, options.context_parallel, device)

    def load() -> Pair:
        if isinstance(pair, Pair):
            if pair.ranks != mesh.tensor:
                raise OptionError(
                    f"the pair was not loaded for tensor_parallel={options.tensor_parallel} on these ranks"
                )
            return pair
        spec = pair or PairSpec.read(options.model, options.draft)
        part = spec.part(options.tensor_parallel)
        plan_for(part.target, part.draft, options, dtype, 0)  # refuses bad sizes before the weights load
        return spec.build(dtype, device, mesh.tensor)

    return Core(load(), options) if mesh.replica.alone else open_in_lockstep(load, options, mesh)


def _drop_tensors_of(error: BaseException) -> None:
    """A traceback keeps its frames' variables alive, and with them the weights, for as long as the caller keeps it."""
    for cause in filter(None, (error, error.__context__)):
        traceback.clear_frames(cause.__traceback__)
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
