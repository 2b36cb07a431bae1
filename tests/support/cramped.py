"""Engines whose pools hold few requests."""

from dataclasses import replace

from dflash import Engine, KvCacheConfig
from dflash.config import EngineOptions
from tests.support.tiny import with_pages

PAGE, LONGEST = 4, 48


def with_room(loaded, requests, spare_states=0, policy=None, **given):
    """Each pool holds this many requests of `max_seq_len` tokens, and no more."""
    defaults = {"max_seq_len": LONGEST, "max_batch": 4, "speculation": "chain"}
    options = EngineOptions(kv_cache=KvCacheConfig(page_size=PAGE), **defaults | given)
    plan = Engine.from_options(options, loaded).core.plan
    pages = [1 + requests * plan.pages_for(pool, plan.max_seq_len) for pool in plan.pools]
    if plan.recurrent:
        pages[plan.pools.index(plan.recurrent)] += spare_states
    options = replace(options, kv_cache=with_pages(options.kv_cache, plan, pages))
    return Engine.from_options(options, loaded, policy=policy)
