"""Tells whether the engine still answers, once a request has failed in it.

A failure may be that request's own, so counting failures would let one client take a server out of service. And a
server that gets no more traffic could never show that it has recovered. So a small request of our own decides.
"""

import asyncio
from dataclasses import replace

from dflash.engine.async_engine import AsyncEngine
from dflash.request import SamplingParams

_PATIENCE_SECONDS = 2  # the probe may wait for a slot; the last verdict stands meanwhile


class Health:
    """All of it runs on the event loop. The probe samples as a request with the server's `defaults` does."""

    def __init__(self, engine: AsyncEngine, defaults: SamplingParams) -> None:
        self._engine = engine
        # It takes a prefill and one step.
        self._params = replace(defaults, max_tokens=2, min_tokens=0, seed=0, stop=(), ignore_eos=True)
        self._in_doubt = False
        self._fault: str | None = None
        self._probe: asyncio.Task[None] | None = None

    def doubt(self) -> None:
        self._in_doubt = True

    async def fault(self) -> str | None:
        """Returns why the engine cannot answer, if so."""
        if self._probe is None and (self._in_doubt or self._fault):
            self._in_doubt = False
            self._probe = asyncio.create_task(self._run_probe())
        if self._probe:
            await asyncio.wait([self._probe], timeout=_PATIENCE_SECONDS)
        return self._fault

    async def _run_probe(self) -> None:
        try:
            (answer,) = await self._engine.generate([[0]], self._params)
            cause = answer.error
        except Exception as error:  # its text could quote a prompt of the same batch
            cause = f"a step raised {type(error).__name__}"
        self._probe, self._fault = None, cause and f"the engine fails even on a request of one token: {cause}"
