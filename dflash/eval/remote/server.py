"""The backend for a running server."""

import logging
import os
import threading
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from queue import SimpleQueue
from typing import Any

from dflash import __version__, checks, known
from dflash.errors import OptionError
from dflash.eval.backend import Backend, Ended
from dflash.eval.remote import dialects
from dflash.eval.remote.client import Client, ServerError, StatusError
from dflash.eval.remote.counters import Counters
from dflash.eval.remote.counts import Counts, Steps, fitted, shared_out
from dflash.eval.remote.replies import Reply, read_reply
from dflash.eval.run import RequestResult
from dflash.eval.text import listed, printable
from dflash.eval.workload import Turn, Workload
from dflash.prompts.record import PromptRecord
from dflash.request import SamplingParams

logger = logging.getLogger("dflash")

KEY_VARIABLE = "DFLASH_API_KEY"
MAX_CONCURRENCY = 1024
_PROBE = SamplingParams(max_tokens=16)


class Server(Backend):
    """An OpenAI-compatible server of dflash, vLLM, SGLang, TensorRT-LLM or llama.cpp, which `evaluate` can measure.

    `model` is the served name: by default the only one that the server lists. `api_key` defaults to `DFLASH_API_KEY`.
    `concurrency` requests are under way at once. One that takes over `timeout` seconds, is turned away for now or
    loses its connection is sent again, up to `retries` times.
    """

    def __init__(
        self,
        base_url: str,
        model: str | None = None,
        *,
        api_key: str | None = None,
        concurrency: int = 1,
        timeout: float = 600,
        retries: int = 4,
    ) -> None:
        self.concurrency = checks.integer("concurrency", concurrency, 1, MAX_CONCURRENCY)
        key = os.environ.get(KEY_VARIABLE) or None if api_key is None else api_key
        self._client = Client(base_url, key, timeout, retries)
        try:
            card = self._card(model)
        except BaseException:
            self.close()
            raise
        self.model: str = card["id"]
        self.target: str = card["root"] if isinstance(card.get("root"), str) else self.model
        """The hub id or folder of the served weights, where the server tells it; else the served name."""
        self._dialect = next((one for one in dialects.DIALECTS if one.owner == card.get("owned_by")), dialects.UNKNOWN)
        self._refused: set[str] = set()  # switches that this version of the server does not know
        self._counters: Counters | None = None  # set until a reply brings its own counts
        self._is_silent = False  # whether a reply without counts may have drafted all the same

    def close(self) -> None:
        self._client.close()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def default_thinking(self) -> bool | None:
        pair = known.by_target(self.target)
        return pair.thinking if pair else None

    def workload(
        self, records: Sequence[PromptRecord], params: SamplingParams, thinking: bool | None, raw: bool
    ) -> Workload:
        workload = Workload(records, params, thinking, raw)
        if self._dialect is dialects.UNKNOWN:
            self._dialect = self._identify(workload)
        dialects.sampling_fields(self._dialect, params)
        return workload

    def describe(self, workload: Workload) -> dict[str, Any]:
        counters = Counters(self._client, self._dialect.counters) if self._dialect.counters else None
        reading = counters and counters.read()
        self._counters = counters if reading else None
        self._is_silent = self._dialect is dialects.VLLM and not reading
        return workload.settings | {
            "server": {"url": self._client.url, "engine": self._dialect.name, "concurrency": self.concurrency},
            "model": {"name": self.model, "hash": None},
            "draft": None,
            "template": None if workload.raw else "server",
            "block_size": reading.block_size if reading else None,
            "versions": {"dflash-engine": __version__},
        }

    def answer(self, workload: Workload, waiting: deque[Turn]) -> Generator[Ended, None, None]:
        while waiting and self._counters:
            wave = [waiting.popleft() for _ in range(min(self.concurrency, len(waiting)))]
            yield from self._counted_wave(workload, wave, self._counters)
        for turn, reply in self._replies(workload, waiting):
            if reply.counts is not None:
                self._is_silent = False
            elif self._is_silent and reply.tokens > 1:
                raise self._no_counts()
            yield [(turn, _own_result(workload, turn, reply))]

    def _card(self, model: str | None) -> dict[str, Any]:
        try:
            cards = self._client.json("v1/models").get("data")
        except StatusError as error:
            if model is None or error.status != 404:
                raise
            return {"id": model}  # a gateway may not pass this route on
        cards = cards if isinstance(cards, list) else []
        by_name = {card["id"]: card for card in cards if isinstance(card, dict) and isinstance(card.get("id"), str)}
        if model in by_name or (model is None and len(by_name) == 1):
            return by_name[next(iter(by_name)) if model is None else model]
        advice = "name the one to measure" if model is None else f"it has no {model!r:.200}"
        raise OptionError(f"the models of {self._client.url} are {listed(list(by_name)) or 'none'}: {advice}")

    def _identify(self, workload: Workload) -> dialects.Dialect:
        """Tells the engine by the shape of a reply, or else by its counters' names."""
        if dialect := self._ask(workload, workload.first_turns[0], _PROBE).dialect:
            return dialect
        for dialect in dialects.DIALECTS:
            if dialect.counters and Counters(self._client, dialect.counters).read():
                return dialect
        raise self._no_counts()

    def _counted_wave(self, workload: Workload, wave: list[Turn], counters: Counters) -> Iterator[Ended]:
        """Sends the turns together, between two readings of the counters. It does so again if others came between."""
        for attempt in range(self._client.retries + 1):
            before, uncounted = counters.read(), {}
            for turn, reply in self._replies(workload, deque(wave)):
                if reply.counts is not None:
                    self._counters = None
                if reply.counts is None and reply.finish_reason in ("stop", "length"):
                    uncounted[turn.id] = reply
                else:
                    yield [(turn, _own_result(workload, turn, reply))]
            whole, wave = len(uncounted) == len(wave), [turn for turn in wave if turn.id in uncounted]
            tokens = [uncounted[turn.id].tokens for turn in wave]
            if not wave or self._counters is None:  # this server counts each request, so these drafted nothing
                steps, name = [fitted(Counts(), count) for count in tokens], None
            elif whole and before and (counts := counters.since(before, tokens)):
                steps, name = shared_out(counts, tokens), wave[0].id if len(wave) > 1 else None
            else:
                if attempt < self._client.retries:
                    self._client.pause(attempt)
                continue
            yield [(t, _result(workload, t, uncounted[t.id], own, name)) for t, own in zip(wave, steps, strict=True)]
            return
        raise ServerError(
            f"{self._client.url} gives no counts for each request, and its counters did not rise by prompt "
            f"{wave[0].id!r:.60} alone: it has other traffic, or several servers stand behind that address. "
            "Measure one server while it is idle, or turn on its counts for each request"
        )

    def _replies(self, workload: Workload, waiting: deque[Turn]) -> Iterator[tuple[Turn, Reply]]:
        """Keeps `concurrency` requests under way. Their threads are daemons, so that Ctrl-C waits for none."""
        done: SimpleQueue[tuple[Turn, Reply | Exception]] = SimpleQueue()

        def ask(turn: Turn) -> None:
            try:
                done.put((turn, self._ask(workload, turn, workload.params_for(turn))))
            except Exception as error:
                done.put((turn, error))

        under_way, failure = 0, None
        while under_way or (waiting and not failure):
            while waiting and not failure and under_way < self.concurrency:
                threading.Thread(target=ask, args=[waiting.popleft()], daemon=True).start()
                under_way += 1
            (turn, reply), under_way = done.get(), under_way - 1
            if isinstance(reply, Exception):
                failure = failure or reply  # the others may still end well, and are saved
            else:
                yield turn, reply
        if failure:
            raise failure

    def _ask(self, workload: Workload, turn: Turn, params: SamplingParams) -> Reply:
        dialect, where = self._dialect, f"prompt {turn.id!r:.60}"
        asks = [name for name in dialect.asks if name not in self._refused]
        body = {"model": self.model} | dialects.prompt_fields(dialect, turn, workload.thinking, workload.raw)
        body |= dialects.sampling_fields(dialect, params) | dict.fromkeys(asks, True)
        try:
            content = self._client.json("v1/completions" if workload.raw else "v1/chat/completions", body)
        except StatusError as error:
            if error.status in (400, 422) and (unknown := [name for name in asks if name in str(error)]):
                self._refused.update(unknown)
                return self._ask(workload, turn, params)
            if error.status != 500 or dialect is dialects.UNKNOWN:
                raise ServerError(f"{where}: {error}") from None
            logger.warning(f"warning: {where}: {error}")  # a second try could hide a fault that comes now and then
            return Reply()
        except ServerError as error:
            raise ServerError(f"{where}: {error}") from None
        try:
            return read_reply(content, params.max_tokens)
        except ValueError as error:
            raise ServerError(
                f"{where}: the reply of {self._client.url} cannot be used: {printable(str(error))}"
            ) from None

    def _no_counts(self) -> ServerError:
        return ServerError(
            f"{self._client.url} tells nothing of speculation, neither in its replies nor at /metrics: "
            "address the engine itself and not a gateway, and turn on its metrics"
        )


def _own_result(workload: Workload, turn: Turn, reply: Reply) -> RequestResult:
    return _result(workload, turn, reply, fitted(reply.counts or Counts(), reply.tokens), None)


def _result(workload: Workload, turn: Turn, reply: Reply, steps: Steps, wave: str | None) -> RequestResult:
    result = RequestResult(
        id=turn.id,
        token_ids=reply.token_ids or [],
        finish_reason=reply.finish_reason,
        category=turn.record.category,
        prompt_hash=workload.hashes[turn.id],
        prompt_tokens=reply.prompt_tokens,
        prompt=turn.text,
        text=reply.text,
        wave=wave,
        parts=reply.parts,
        **steps._asdict(),
    )
    return replace(result, answer_tokens=reply.tokens) if reply.token_ids is None else result
