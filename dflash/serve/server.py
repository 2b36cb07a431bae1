"""Starts and stops the server. HTTP keeps the calling thread, and is a client of an `AsyncEngine`."""

import asyncio
import gc
import ipaddress
import math
import signal
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import uvicorn

from dflash.config import EngineOptions
from dflash.engine.async_engine import AsyncEngine
from dflash.engine.engine import Engine
from dflash.engine.fallback import read_pair
from dflash.errors import OptionError, RankError
from dflash.request import SamplingParams
from dflash.serve.app import Service, make_app
from dflash.serve.defaults import FILE, sampling_defaults
from dflash.serve.health import Health
from dflash.serve.jobs import JobQueue
from dflash.serve.metrics import Metrics
from dflash.serve.options import ServeOptions
from dflash.serve.reader import RequestReader
from dflash.serve.traffic import TrafficLog

_BACKLOG = 2048  # connections
_LAST_WORDS_SECONDS = 2  # after the drain, for clients to read their errors
# Torch gives up the GIL in every call. By default, getting it back can take 5 ms: a whole step.
_SWITCH_SECONDS = 0.0005
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_RANK_CHECK_SECONDS = 0.25

_say = partial(print, file=sys.stderr, flush=True)


def serve(
    engine_options: EngineOptions, options: ServeOptions, sampling: Mapping[str, Any], listener: socket.socket | None
) -> bool:
    """Serves until SIGTERM or SIGINT. Returns whether the engine lived to the end.

    Every rank calls it, and only the first has a `listener`.
    """
    engine_options, spec = read_pair(engine_options)
    assert spec.target_source is not None
    defaults, unapplied = sampling_defaults(spec.target_source, sampling)
    for key, value in unapplied.items():
        _say(f"warning: {FILE} sets {key} to {value!r:.80}, which is not supported and will not be applied")
    if listener and options.api_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        _say(f"warning: with no --api-key, anyone who can reach {options.host} can use the model")
    with Engine.from_options(engine_options, spec) as engine:
        usual = SamplingParams(**defaults)
        for temperature in (1.0, 0.0):  # a request that sets its own temperature keeps the default penalties
            engine.warm_up(params=replace(usual, temperature=temperature))
        if listener is None:
            _follow(engine)
            return True
        server = Server(engine, options, defaults, listener)
        for number in _STOP_SIGNALS:
            signal.signal(number, lambda *_: server.stop())
        _say("sampling defaults: " + ", ".join(f"{key}={value!r}" for key, value in defaults.items()))
        _say(f"serving {options.served_model_name} at {server.url}/v1")
        return server.run()


def _follow(engine: Engine) -> None:
    """Steps with the first rank until that one closes. `torchrun` signals all ranks, but the drain needs them."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    AsyncEngine.from_engine(engine).close()


def bind(options: ServeOptions) -> socket.socket:
    """Connections are refused until a `Server` has it."""
    with _explained(options):
        addresses = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(addresses, key=lambda found: found[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)  # asyncio turns Nagle's delay off only if it sees `protocol`
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except OSError:
            listener.close()
            raise
    return listener


@contextmanager
def _explained(options: ServeOptions) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise OptionError(f"cannot listen on {options.host}, port {options.port}: {cause}") from None


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves the signals to `serve`, which drains the queue first."""
        yield


class Server:
    def __init__(
        self, engine: Engine, options: ServeOptions, defaults: Mapping[str, Any], listener: socket.socket
    ) -> None:
        self._engine, self._listener = AsyncEngine.from_engine(engine), listener
        metrics = Metrics(engine.block_size, self._engine.stats)
        health = Health(self._engine, SamplingParams(**defaults))
        reader = RequestReader(self._engine.inputs, options, defaults)
        jobs = JobQueue(self._engine, metrics, health, engine.options.max_batch + options.max_queue)
        traffic = TrafficLog(options.log_traffic, engine.pair.tokenizer) if options.log_traffic else None
        self._service = Service(options, self._engine, reader, jobs, health, metrics, traffic)
        config = uvicorn.Config(
            make_app(self._service),
            backlog=_BACKLOG,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=75,  # longer than clients keep an idle connection, so that they close first
            timeout_graceful_shutdown=math.ceil(options.drain_seconds) + _LAST_WORDS_SECONDS,
        )
        self._http = _HttpServer(config)
        with _explained(options):
            listener.listen(_BACKLOG)
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()

    def run(self) -> bool:
        """Serves until `stop`, and returns whether the engine lived. If one of several ranks fails, it raises."""
        has_ranks = self._engine.options.ranks > 1
        with _short_pauses(), closing(self._runner), closing(self._engine):
            if has_ranks:
                self._loop.call_soon(self._stop_with_the_engine)
            self._runner.run(self._http.serve([self._listener]))
        if has_ranks and (error := self._engine.error):
            raise error if isinstance(error, RankError) else RankError(self._engine.stopped)
        return self._engine.error is None

    def _stop_with_the_engine(self) -> None:
        """The other ranks cannot go on or start again while this one stays up."""
        if self._engine.stopped:
            self._drain()
        else:
            self._loop.call_later(_RANK_CHECK_SECONDS, self._stop_with_the_engine)

    def stop(self) -> None:
        """Lets running requests end; a second call cuts them off. Any thread or signal handler may call it."""
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._drain)

    def _drain(self) -> None:
        again = self._http.should_exit
        self._http.should_exit = True
        seconds = 0 if again else self._service.options.drain_seconds
        self._loop.call_later(seconds, self._service.jobs.close, "the server is shutting down")
        if again:
            self._loop.call_later(_LAST_WORDS_SECONDS, setattr, self._http, "force_exit", True)


@contextmanager
def _short_pauses() -> Iterator[None]:
    """A full garbage collection would stop all threads to walk the objects of torch and `transformers`."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        sys.setswitchinterval(interval)
