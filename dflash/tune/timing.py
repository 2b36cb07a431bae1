"""Times an engine under a steady load: `max_batch` clients, each of which asks again as soon as it has its answer.

The batch is then always full, so by Little's law the throughput is `max_batch` times tokens over latency. Timing a
whole list of prompts would count its start and its end, where the batch is smaller and other settings win.
"""

import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, cycle

from dflash.engine.engine import Engine
from dflash.errors import InternalError
from dflash.eval.local import LocalBackend
from dflash.eval.run import RequestResult
from dflash.eval.workload import Turn, Workload
from dflash.request import Completion
from dflash.tune.candidate import Timing

_WARM_UP_STEPS = 32  # in which `speculation="auto"` times its shapes


def time_workload(engine: Engine, workload: Workload) -> Timing:
    """Leaves requests running, so close the engine afterwards."""
    backend = LocalBackend(engine, speedup=False, data_parallel=False)
    backend.compile_grammars(workload)
    engine.warm_up(params=workload.params)

    def add(turn: Turn, share: float = 1) -> int:
        prompt, params, keywords = backend.request_for(workload, turn)
        max_tokens = max(math.ceil(share * params.max_tokens), params.min_tokens)
        return engine.add(prompt, replace(params, max_tokens=max_tokens), **keywords)

    waiting, fillers = deque(workload.first_turns), _fillers(engine, workload)
    running: dict[int, tuple[Turn, float] | None] = {}  # None for a filler
    ended: dict[str, tuple[RequestResult, float]] = {}
    steps = 0
    while len(ended) < len(workload.hashes):
        while len(running) < engine.options.max_batch:
            if waiting and steps >= _WARM_UP_STEPS:
                turn = waiting.popleft()
                running[add(turn)] = turn, time.perf_counter()
            else:
                running[add(*next(fillers))] = None
        pieces, now = engine.step(), time.perf_counter()
        steps += 1
        for piece in pieces:
            if piece.completion and (measured := running.pop(piece.request_id)):
                turn, started = measured
                ended[turn.id] = _result(workload, turn, piece.completion), now - started
                if following := workload.after(turn, piece.completion.text):
                    waiting.appendleft(following)
    return Timing([ended[name][0] for name in workload.hashes], [ended[name][1] for name in workload.hashes])


def _fillers(engine: Engine, workload: Workload) -> Iterator[tuple[Turn, float]]:
    """Yields the requests that keep the batch full before and after those that are timed, with a share of `max_tokens`.

    They open differently, so that they put no timed prompt into the prefix cache. The first of them end one after
    another, as the requests of a running server do.
    """
    for number, turn in zip(count(1), cycle(workload.first_turns)):
        first, *later = turn.messages
        messages = first | {"content": f". {first['content']}"}, *later
        token_ids = (turn.token_ids[:1] + turn.token_ids)[: engine.max_seq_len - 1]
        yield replace(turn, messages=messages, token_ids=token_ids), min(1, number / engine.options.max_batch)


def _result(workload: Workload, turn: Turn, completion: Completion) -> RequestResult:
    if completion.error or completion.nonfinite_drafts:
        raise InternalError(f"prompt {turn.id!r:.60}: {completion.error or 'the drafts were not finite'}")
    token_ids, emitted = completion.token_ids, completion.emitted
    return RequestResult(turn.id, token_ids, emitted, completion.finish_reason, prompt_hash=workload.hashes[turn.id])
