"""What the engine must equal. *Plain* is `transformers` alone; *Solo* is one request on a fresh engine."""

from functools import cache

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText


@cache
def plain_model(target):
    multimodal = hasattr(AutoConfig.from_pretrained(target), "vision_config")
    loader = AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
    return loader.from_pretrained(target, dtype=torch.float32).eval().requires_grad_(False)


def plain(target, prompt, count):
    """`count` greedy tokens, whatever they are: no token stops it."""
    tokens = []
    for _ in range(count):
        tokens.append(_next_token(target, (*prompt, *tokens)))
    return tokens


@cache
def _next_token(target, text):
    return int(plain_model(target)(torch.tensor([text]), use_cache=False).logits[0, -1].argmax())


def trace(completion):
    """The text shows the target's faults; only `emitted` shows the drafter's."""
    return completion.token_ids, completion.emitted


def traces(completions):
    return [trace(completion) for completion in completions]


def solo(pair, prompts, params, **options):
    """Call it before planting a fault."""
    each = params if isinstance(params, list) else [params] * len(prompts)
    return [
        trace(pair.engine(max_batch=1, **options).generate([prompt], own)[0])
        for prompt, own in zip(prompts, each, strict=True)
    ]


_solos = {}


def shared_solo(pair, prompts, params, **options):
    """Runs each request once for all tests. So the pair's files must not change, and no fault may be planted yet."""
    each = params if isinstance(params, list) else [params] * len(prompts)
    keys = [repr((pair, prompt, own, options)) for prompt, own in zip(prompts, each, strict=True)]
    for key, prompt, own in zip(keys, prompts, each, strict=True):
        if key not in _solos:
            (_solos[key],) = solo(pair, [prompt], own, **options)
    return [_solos[key] for key in keys]


def drain(engine):
    """Steps until every added request has ended; returns their completions by id."""
    done = {}
    for _ in range(100_000):
        if not engine.busy:
            return done
        done |= {piece.request_id: piece.completion for piece in engine.step() if piece.completion}
    raise AssertionError("the engine hangs")


def preempt(engine):
    """As when a pool runs out, with a step in flight."""
    if engine.stats().running:
        engine.core.scheduler.preempt()
    return engine.step()


def assert_idle(engine):
    engine.check_invariants()
    stats = engine.stats()
    assert (stats.free_slots, stats.running, stats.waiting) == (engine.options.max_batch, 0, 0)
    assert [pool.free_bytes for pool in stats.pools] == [pool.bytes for pool in stats.pools]
