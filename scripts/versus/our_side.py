"""Runs a job on this engine."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from dflash import Engine, KvCacheConfig, SamplingParams
from dflash.config import EngineOptions
from dflash.engine.outputs import require_no_error
from dflash.errors import DFlashError, OptionError
from dflash.models.drafters.spec import draft_spec
from dflash.models.pair import Pair, PairSpec, placement
from dflash.models.spec import target_spec
from versus.jobs import CHUNK_SIZE, MAX_SEQ_LEN, Answer
from versus.order import OURS, OURS_FP8, Order


def pair_spec(order: Order) -> PairSpec:
    target = target_spec(order.target, order.job.shape)
    return PairSpec(target, draft_spec(order.draft, target, order.job.shape) if order.draft else None)


def our_engines(order: Order) -> Iterator[tuple[str, Answer]]:
    """Yields the engine with its drafter as stored, and then in FP8. Only one is open at a time, to save memory."""
    stored = EngineOptions(
        max_batch=order.job.max_batch,
        max_seq_len=MAX_SEQ_LEN,
        speculation="chain",
        max_prefill_tokens=CHUNK_SIZE,
        kv_cache=KvCacheConfig(max_bytes=order.cache_bytes, prefix_caching=False),
    )
    pair, columns = pair_spec(order).build(*placement(stored)), {OURS: stored}
    if order.draft:
        fp8 = replace(stored, draft_quantization="fp8")
        try:
            with _warm_engine(order, fp8, pair):  # compiles its kernels while the other processes compile theirs
                columns[OURS_FP8] = fp8
        except DFlashError as error:
            order.report(note=f"there is no FP8 drafter: {error}")
    for column, options in columns.items():
        with _warm_engine(order, options, pair) as answer:
            yield column, answer


@contextmanager
def _warm_engine(order: Order, options: EngineOptions, pair: Pair) -> Iterator[Answer]:
    with Engine.from_options(options, pair) as engine:
        if engine.options != options:
            raise OptionError(f"the job does not fit the device: {engine.core.memory.notice}")

        def answer(prompts: list[list[int]], tokens: list[int]) -> list[int]:
            done = engine.generate(prompts, [SamplingParams(max_tokens=count, ignore_eos=True) for count in tokens])
            for completion in done:
                require_no_error(completion)
            return [len(completion.emitted) for completion in done]

        engine.warm_up()
        order.warm_up(answer)
        yield answer
