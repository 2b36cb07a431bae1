"""The scheduler against a fake runner, which stores token ids where the real one stores K/V.

A fake token is a hash of what the request's pages and state hold, so any wrong page, snapshot or length changes it.
"""

import math
import random
from collections import Counter

import pytest

from dflash import KvCacheConfig, SamplingParams
from dflash.cache.groups import CacheGroup, CacheKind, CacheOwner
from dflash.cache.plan import CachePlanner
from dflash.config import EngineOptions
from dflash.models.token_bytes import TokenBytes
from dflash.scheduler import prefill_budget
from dflash.scheduler.detokenizer import Detokenizer
from dflash.scheduler.kv_cache_manager import KVCacheManager
from dflash.scheduler.request import NewTokens, Origin, Request
from dflash.scheduler.scheduler import Scheduler
from dflash.scheduler.snapshots import Snapshots

LONGEST, STEP_TOKENS, STEP_ROWS, WINDOW, STOP = 60, 4, 6, 9, 10
TARGET = CacheGroup("target", CacheKind.FULL_ATTENTION, CacheOwner.TARGET, 1, "float16", 1, 1)
WINDOWED = CacheGroup("draft_window", CacheKind.SLIDING_WINDOW, CacheOwner.PROPOSER, 1, "float16", 1, 1, WINDOW)
STATES = CacheGroup("recurrent", CacheKind.RECURRENT, CacheOwner.TARGET, 1, "float16", state_bytes=40)


@pytest.fixture(autouse=True)
def chunks_that_time_can_cut(monkeypatch):
    monkeypatch.setattr(prefill_budget, "_GRANULE", 2)


def next_token(text):
    return hash(tuple(text)) % 23


def answer_to(request):
    text = list(request.prompt)
    while len(text) < len(request.prompt) + request.max_tokens:
        text.append(next_token(text))
        if text[-1] in request.stop_ids:
            break
    return text[len(request.prompt) :]


class FakeRunner:
    def __init__(self, plan, generator):
        self.plan, self.generator = plan, generator
        self.pools = {pool.name: {} for pool in plan.paged}
        self.states, self.slots = {0: ()}, {}

    def launch(self, output):
        for one in output.admitted:
            self.states[one.state] = self.states[one.snapshot] if one.snapshot else ()
            tables = {name: {} for name in self.pools}
            own = {"length": one.cached, "room": one.request.max_length - one.cached, "state": one.state}
            self.slots[one.slot] = own | {"tables": tables, "marks": {}}
        for name, new in output.new_pages.items():
            for slot, number, page in zip(new.slots, new.numbers, new.pages, strict=True):
                self.slots[slot]["tables"][name][number] = page
        for (slot, entry), mark in output.marks.items():
            self.slots[slot]["marks"][entry] = mark
        results = [(request, self.decode(self.slots[request.slot])) for request in output.decodes]
        for chunk in output.chunks:
            slot = self.slots[chunk.slot]
            self.append(slot, chunk.tokens)
            slot["anchor"] = chunk.request.tokens[-1] if chunk.request.tokens else next_token(self.text(slot))
            results += [(chunk.request, NewTokens([slot["anchor"]]))] * chunk.gives_token
        return results

    def decode(self, slot):
        text, tokens = self.text(slot), [slot["anchor"]]
        for name, table in slot["tables"].items():
            for position in range(slot["length"], slot["length"] + STEP_ROWS):  # all rows are written, and must fit
                assert position // self.plan.page_size in table
                self.pools[name][self.address(table, position)] = "rejected"
        if "draft_window" in self.pools:
            first = max(0, len(text) - WINDOW + 1)
            assert self.read(slot, "draft_window", first) == text[first:]
        for _ in range(self.generator.randint(1, STEP_TOKENS)):
            tokens.append(next_token(text + tokens))
        self.append(slot, tokens[:-1][: slot["room"]])
        slot["anchor"] = tokens[-1]
        return NewTokens(tokens[1:], STEP_ROWS - 1)

    def append(self, slot, tokens):
        for token in tokens:
            for name, table in slot["tables"].items():
                self.pools[name][self.address(table, slot["length"])] = token
            slot["length"], slot["room"] = slot["length"] + 1, slot["room"] - 1
            if self.plan.recurrent:
                self.states[slot["state"]] += (token,)
                for position, state in slot["marks"].values():
                    if position == slot["length"]:
                        self.states[state] = self.states[slot["state"]]

    def text(self, slot):
        text = self.read(slot, "target", 0)
        assert not self.plan.recurrent or list(self.states[slot["state"]]) == text
        return text

    def read(self, slot, name, first):
        return [self.pools[name].get(self.address(slot["tables"][name], at)) for at in range(first, slot["length"])]

    def address(self, table, position):
        return table.get(position // self.plan.page_size, 0), position % self.plan.page_size


def fuzz(seed):
    generator, seen = random.Random(seed), Counter()
    groups = generator.choice([[TARGET], [TARGET, WINDOWED], [TARGET, WINDOWED, STATES]])
    cache = KvCacheConfig(page_size=generator.choice([1, 2, 4, 8]), prefix_caching=generator.random() < 0.85)
    sizes = {"max_batch": generator.randint(1, 6), "max_prefill_tokens": generator.choice([1, 7, 100])}
    options = EngineOptions(max_seq_len=LONGEST, kv_cache=cache, **sizes)
    planner = CachePlanner(groups, options, STEP_ROWS, STEP_TOKENS, LONGEST)
    plan = planner.plan(int(planner.least_bytes(LONGEST) * generator.choice([1, 1.5, 2.5, 6])))
    break_even = generator.choice([math.inf, 3.0, 30.0])
    scheduler, runner = Scheduler(plan, *sizes.values(), break_even), FakeRunner(plan, generator)
    requests, pending, texts = [], [], [[generator.randrange(23) for _ in range(40)] for _ in range(2)]

    def step():
        launched = runner.launch(scheduler.schedule())
        for request, new in pending:
            scheduler.update(request, new)
        pending[:] = launched
        scheduler.check_invariants()
        seen["parked"] += len(scheduler.parked)

    for _ in range(150):
        event, live = generator.random(), list(scheduler.unfinished)
        if event < 0.15:
            texts += [one.prompt + one.tokens for one in requests[-2:] if one.is_finished]
            prompt = generator.choice(texts)[: generator.randint(1, 50)]
            most, stops = min(generator.randint(1, 30), LONGEST - len(prompt)), generator.choice([[], [STOP]])
            detokenizer = Detokenizer(TokenBytes(None), prompt)
            requests.append(Request(len(requests), prompt, SamplingParams(), 0, most, frozenset(stops), detokenizer))
            requests[-1].step_allowance = generator.choice([None, None, 2])
            scheduler.add(requests[-1])
            if generator.random() < 0.07:
                first = requests[-1]
                first.origin = Origin(first.id, 0)
                requests += [Request(0, prompt, first.params, 0, most, first.stop_ids, detokenizer) for _ in range(3)]
                for choice in requests[-3:]:
                    choice.origin = first.origin
                    scheduler.add(choice)
        elif event < 0.18 and live:
            scheduler.finish(generator.choice(live), "abort")
        elif event < 0.22 and scheduler.running:
            scheduler.preempt()
        elif event < 0.23:
            pending.clear()
            scheduler.reset()
        elif event < 0.3 and live and (stream := generator.choice(live)).step_allowance:
            scheduler.allow_steps(stream, stream.step_allowance + 2)
        else:
            step()
    for request in list(scheduler.unfinished):
        scheduler.allow_steps(request, 1000)
    for _ in range(5000):
        if scheduler.has_work or pending:
            step()
    assert not scheduler.unfinished
    assert all(allocator.free == allocator.capacity for allocator in scheduler.kv_cache.allocators.values())
    for request in requests:
        cut = len(request.tokens) if request.progress.finish_reason == "abort" else None
        assert request.tokens == answer_to(request)[:cut]
        seen[request.progress.finish_reason] += 1
    return seen + Counter(hits=scheduler.prefix_hit_tokens, preemptions=scheduler.preemptions)


def test_random_events_on_random_pools():
    seen = sum(map(fuzz, range(300)), Counter())
    assert min(seen[kind] for kind in ("hits", "preemptions", "parked", "stop", "length", "abort")) > 100


@pytest.mark.parametrize("fault", ["window", "early pages", "wrong snapshot"])
def test_planted_faults_are_seen(monkeypatch, fault):
    settle, admit = KVCacheManager.settle, Snapshots.admit

    def settle_ahead(self, request):
        unfilled, request.unfilled = request.unfilled, 0
        settle(self, request)
        request.unfilled = unfilled

    if fault == "window":
        monkeypatch.setattr(f"{__name__}.WINDOW", WINDOW + 1)
    elif fault == "early pages":
        monkeypatch.setattr(KVCacheManager, "settle", settle_ahead)
    else:
        monkeypatch.setattr(Snapshots, "admit", lambda *arguments: (admit(*arguments)[0], 0))
    with pytest.raises(AssertionError):
        list(map(fuzz, range(300)))
