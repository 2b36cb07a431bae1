"""Whatever the order of events, each request gets its solo answer, nothing is lost, and nothing hangs."""

import gc
from collections import Counter
from functools import cache

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine

from dflash import SamplingParams
from tests.support.cramped import with_room
from tests.support.oracles import assert_idle, plain, preempt, shared_solo
from tests.support.scripted import ScriptedPolicy
from tests.support.tiny import random_prompts

COUNT = 12


@pytest.mark.parametrize("speculation", ["chain", "auto"])
def test_any_order_of_events(any_pair, monkeypatch, speculation):
    monkeypatch.setattr("dflash.engine.engine.STREAM_LEAD", 3)
    loaded, stems = any_pair.engine().pair, random_prompts([36, 36])
    seen = Counter()

    @cache
    def unstopped(prompt):
        (alone,) = shared_solo(any_pair, [list(prompt)], SamplingParams(COUNT))
        assert alone[0] == plain(any_pair.target, list(prompt), COUNT)
        return alone

    def params_for(prompt, stop):
        """Stops at the answer's token number `stop`, or where that token first comes. Returns the length too."""
        if stop is None:
            return SamplingParams(COUNT), COUNT
        tokens = unstopped(tuple(prompt))[0]
        end = tokens.index(tokens[stop]) + 1
        if stop % 2 and loaded.tokenizer.backend:
            return SamplingParams(COUNT, stop=chr(97 + tokens[stop])), end
        return SamplingParams(COUNT, stop_token_ids=[tokens[stop]]), end

    def check(out, prompt, length):
        tokens, emitted = unstopped(tuple(prompt))
        assert out.token_ids == tokens[: len(out.token_ids) if out.finish_reason == "abort" else length]
        assert sum(out.emitted) == max(0, len(out.token_ids) - 1)
        if speculation == "chain" and out.emitted:
            whole = len(out.emitted) - (out.finish_reason == "stop")  # a stop may cut the last step
            assert out.emitted[:whole] == emitted[:whole]
        seen[out.finish_reason] += 1

    class Machine(RuleBasedStateMachine):
        @initialize(requests=st.integers(1, 2), states=st.sampled_from([1, 3, 6]), chunk=st.sampled_from([5, 64]))
        def start(self, requests, states, chunk):
            policy = ScriptedPolicy([-1, 0, 0, 2, 1, -2])  # the adaptive one follows the clock, and cannot be replayed
            self.engine = with_room(loaded, requests, states, policy, max_prefill_tokens=chunk, speculation=speculation)
            self.added, self.streams = {}, []
            self.prompts = [stem[:length] for stem in stems for length in (3, 8, 13, 21, 36)]

        @rule(choice=st.integers(0, 99), copies=st.integers(1, 3), stop=st.none() | st.integers(0, COUNT - 1))
        def add(self, choice, copies, stop):
            for prompt in (self.prompts * 101)[choice : choice + copies]:
                params, length = params_for(prompt, stop)
                self.added[self.engine.add(prompt, params)] = prompt, length

        @rule(count=st.integers(1, 6))
        def step(self, count):
            for _ in range(count):
                self.take(self.engine.step())
                self.engine.check_invariants()
                seen["parked"] += len(self.engine.core.scheduler.parked)

        @precondition(lambda self: self.added)
        @rule(choice=st.integers(0, 9))
        def abort(self, choice):
            self.engine.abort(list(self.added)[choice % len(self.added)])

        @rule(choice=st.integers(0, 9))
        def open_a_stream(self, choice):
            prompt = self.prompts[choice]
            self.streams.append((self.engine.stream(prompt, SamplingParams(COUNT)), prompt))
            next(self.streams[-1][0])

        @precondition(lambda self: self.streams)
        @rule()
        def read_a_stream_to_its_end(self):
            stream, prompt = self.streams.pop(0)
            for piece in stream:
                if piece.completion:
                    check(piece.completion, prompt, COUNT)

        @precondition(lambda self: self.streams)
        @rule(in_a_cycle=st.booleans())
        def drop_a_stream(self, in_a_cycle):
            holder = [self.streams.pop()]
            holder += [holder] * in_a_cycle
            seen["dropped"] += 1

        @rule()
        def preempt(self):
            self.take(preempt(self.engine))

        @rule(choice=st.integers(0, 3), count=st.integers(1, 4))
        def evict(self, choice, count):
            pools = list(self.engine.core.scheduler.kv_cache.allocators.values())
            pool = pools[choice % len(pools)]
            seen["evicted"] += min(count, pool.evictable)
            pool.give_back(pool.take(min(pool.free, pool.free - pool.evictable + count)))

        def take(self, pieces):
            for piece in pieces:
                if out := piece.completion:
                    prompt, length = self.added.pop(piece.request_id)
                    check(out, prompt, length)
                    if len(prompt) < 24 and len(out.token_ids) == COUNT:  # a chat's next turn
                        self.prompts.insert(0, [*prompt, *out.token_ids, 1])

        @invariant()
        def nothing_is_lost(self):
            self.engine.check_invariants()

        def teardown(self):
            for _ in range(2000):
                if self.added:
                    self.take(self.engine.step())
            assert not self.added
            self.streams.clear()
            gc.collect(1)
            if self.engine.stats().running or self.engine.stats().waiting:
                gc.collect()
            assert_idle(self.engine)
            seen.update(hits=self.engine.stats().prefix_hit_tokens, preemptions=self.engine.stats().preemptions)

    run_machine(Machine, settings=settings(max_examples=20, stateful_step_count=25))
    kinds = "hits", "preemptions", "evicted", "dropped", "parked", "stop", "length", "abort"
    assert min(seen[kind] for kind in kinds) > 0, seen
