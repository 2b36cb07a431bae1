"""Decoding under a grammar. The tiny pair's tokens are the letters `a` to `f`, and `f` stands for the end."""

import asyncio
import runpy
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import regex
import torch

from dflash import AsyncEngine, SamplingParams
from dflash.errors import OptionError
from dflash.runner import masks
from tests.support.cramped import with_room
from tests.support.mtp import write_mtp_pair
from tests.support.oracles import assert_idle, drain, plain_model, preempt, trace, traces
from tests.support.scripted import ScriptedPolicy, ScriptedProposer
from tests.support.tiny import END_OF_TURN, random_prompts, write_letter_tokenizer

END = 5
PATTERNS = ["([a-d][b-e]){9,14}", "(a[bc]|[b-e]){12}ab*", None, "[^f]{4}(dd|ce)[^af]{15}"]
PROMPTS = random_prompts([9, 17, 5, 12, 3, 14, 8, 6], seed=5)
PARAMS = [
    SamplingParams(
        24, temperature=n // 4 * 1.2, top_k=3, seed=n, regex=pattern, stop_token_ids=[END] if pattern else []
    )
    for n, pattern in enumerate(PATTERNS * 2)
]
TREE = {"speculation": "tree", "tree_size": 12}


@cache
def plain_under(target, number, count=24):
    """Greedy decoding by `transformers`, where the `regex` package tells which letters may come."""
    tokens, pattern = [], PATTERNS[number]
    while len(tokens) < count and not (pattern and END in tokens):
        logits = plain_model(target)(torch.tensor([PROMPTS[number] + tokens]), use_cache=False).logits[0, -1]
        if pattern:
            text = "".join("abcde"[token] for token in tokens)
            fits = [regex.fullmatch(pattern, text + letter, partial=True) for letter in "abcde"]
            logits[[fit is None for fit in (*fits, regex.fullmatch(pattern, text))]] = -torch.inf
        tokens.append(int(logits.argmax()))
    return tokens


@pytest.fixture(scope="module")
def plain(pair):
    answers = [tokens for tokens, _ in traces(pair.engine(draft=None).generate(PROMPTS, PARAMS))]
    assert answers[:4] == [plain_under(pair.target, number) for number in range(4)]
    return answers


@pytest.mark.parametrize("options", [{}, TREE], ids=["chain", "tree"])
def test_a_mixed_batch_has_the_tokens_of_plain_decoding_and_the_acceptance_of_each_alone(
    pair, plain, options, monkeypatch
):
    engine = pair.engine(max_batch=6, max_prefill_tokens=16, **options)
    alone = {number: trace(engine.generate([PROMPTS[number]], PARAMS[number])[0]) for number in (1, 2, 4, 7)}
    assert all(max(emitted) > 1 for _, emitted in alone.values())
    monkeypatch.setattr(masks, "_ROWS_FOR_A_THREAD", 1)
    together = traces(engine.generate(PROMPTS, PARAMS))
    assert [tokens for tokens, _ in together] == plain
    assert {number: together[number] for number in alone} == alone
    assert_idle(engine)


def test_a_grammar_costs_no_draft_that_it_allows(pair, plain):
    text = PROMPTS[0] + plain[0]
    (done,) = pair.engine(ScriptedProposer(text, accepted=[3, 1, 0])).generate(PROMPTS[:1], PARAMS[0])
    assert (done.token_ids, done.emitted[:6]) == (plain[0], [4, 2, 1] * 2)


def test_preemption_an_interrupt_and_every_shape_change_no_token(pair, plain):
    engine = with_room(pair.engine().pair, 2, policy=ScriptedPolicy(), speculation="auto")
    ids, done = [engine.add(prompt, own) for prompt, own in zip(PROMPTS, PARAMS, strict=True)], {}
    for step in range(30):
        engine.core._interrupted = step == 10
        pieces = preempt(engine) if step % 4 == 3 else engine.step()
        done |= {piece.request_id: piece.completion for piece in pieces if piece.completion}
    done |= drain(engine)
    assert engine.stats().preemptions > 5
    assert [done[request].token_ids for request in ids] == plain
    assert_idle(engine)


def test_trees_from_the_mtp_head_of_a_hybrid_target(tmp_path):
    pair = write_mtp_pair(tmp_path, "qwen3_5_text")
    write_letter_tokenizer(pair.target, 6)
    engine, params = pair.engine(**TREE), [replace(own, max_tokens=10) for own in PARAMS[:2]]
    done = traces(engine.generate(PROMPTS[:2], params))
    assert [tokens for tokens, _ in done] == [plain_under(pair.target, number, 10) for number in range(2)]
    assert done[:1] == traces(engine.generate(PROMPTS[:1], params[0]))


def test_drafts_that_are_copied_from_the_text(pair, plain):
    done = pair.engine(draft="lookup", **TREE).generate(PROMPTS[:2], PARAMS[:2])
    assert [one.token_ids for one in done] == plain[:2]
    assert all(max(one.emitted) > 1 for one in done)


def test_only_a_grammar_needs_the_extra(pair, monkeypatch):
    monkeypatch.setitem(sys.modules, "xgrammar", None)
    monkeypatch.delitem(sys.modules, "dflash.grammar.compiler", raising=False)
    engine = pair.engine()
    assert engine.generate([[0]], SamplingParams(3))[0].finish_reason == "length"
    with pytest.raises(OptionError, match="needs the grammar extra"):
        engine.generate([[0]], PARAMS[0])


@pytest.mark.hub
def test_the_default_pair_keeps_to_a_schema(monkeypatch, capsys):
    script = runpy.run_path(Path(__file__).parents[2] / "scripts" / "check_grammar.py")["main"].__globals__
    script.update(SUBJECTS=["a cat"], SCHEMAS={"whether it is big": script["SCHEMAS"]["whether it is big"]})
    script.update(PREEMPT_EVERY=3)
    monkeypatch.setattr(sys, "argv", ["check_grammar", "--max-tokens", "10", "--rows", "3"])
    assert script["main"]() == 0
    assert "2 of 2 answers end, and 2 of those validate" in capsys.readouterr().out


def test_logprobs_are_those_before_the_mask(pair):
    (done,) = pair.engine().generate(PROMPTS[:1], replace(PARAMS[0], logprobs=6, max_tokens=5))
    wanted = plain_model(pair.target)(torch.tensor([PROMPTS[0] + done.token_ids])).logits[0, 8:-1].log_softmax(-1)
    got = [[report.top[token] for token in range(6)] for report in done.logprobs]
    torch.testing.assert_close(torch.tensor(got), wanted, atol=1e-4, rtol=0)


def test_the_ways_in_which_a_grammar_ends(pair, byte_pair):
    engine = pair.engine()
    with pytest.raises(OptionError, match="no end-of-sequence token"):
        engine.generate([[0]], SamplingParams(regex="ab"))
    ends = SamplingParams(regex="ab", stop_token_ids=[END], min_tokens=9)
    stuck, short, cut = engine.generate(
        [[0]] * 3, [replace(ends, regex="abz"), ends, replace(ends, regex="a{20}", max_tokens=9)]
    )
    assert (stuck.text, stuck.finish_reason) == ("ab", "error")
    assert "the grammar allows no token" in stuck.error
    assert (short.text, short.finish_reason, cut.finish_reason) == ("ab", "stop", "length")

    params = SamplingParams(12, choice=["ok"], ignore_eos=True)
    (plain,) = byte_pair.engine(draft=None).generate([[1]], params)
    assert (plain.token_ids[:3], len(plain.token_ids)) == ([*b"ok", END_OF_TURN], 12)
    (drafted,) = byte_pair.engine(ScriptedProposer([1, *plain.token_ids], [3])).generate([[1]], params)
    assert trace(drafted) == (plain.token_ids, [4, 4, 3])


def test_the_reasoning_may_end_inside_a_block(byte_pair):
    """The target spells a reasoning and its end, and would then go on with the letter n."""
    params = SamplingParams(30, choice=["yes"])
    template = "{{ messages[0].content }}<think>"
    text = [*b"?<think>", *b"a</think>\n\nyes", END_OF_TURN]

    def logits(hidden, batch_invariant=False):
        rows = torch.zeros(len(hidden), 259)
        rows[:, ord("n")] = 1  # which the grammar must overrule once the reasoning has ended
        for row, position in enumerate(positions[-1].tolist()[-len(hidden) :]):
            rows[row, text[min(position + 1, len(text) - 1)]] = 2 if position < 18 else 0.5
        return rows

    engine, positions = byte_pair.engine(ScriptedProposer(text, [3])), []
    engine.pair.target.register_forward_pre_hook(lambda _, given: positions.append(given[1]))
    engine.pair.target.logits = logits
    (done,) = engine.chat([[{"role": "user", "content": "?"}]], params, chat_template=template)
    assert (done.reasoning, done.content, done.emitted) == ("a", "yes", [4, 4, 4, 2])


def test_a_slow_compilation_holds_up_no_other_call(pair, monkeypatch):
    async def run(engine):
        loop, release, compile_now = asyncio.get_running_loop(), asyncio.Event(), engine.inputs._grammars.compile

        def held(*arguments):
            asyncio.run_coroutine_threadsafe(release.wait(), loop).result(60)
            return compile_now(*arguments)

        monkeypatch.setattr(engine.inputs._grammars, "compile", held)
        slow = [asyncio.create_task(engine.generate(PROMPTS[:1], PARAMS[0])) for _ in range(3)]
        await asyncio.sleep(0)
        await asyncio.wait_for(engine.generate(PROMPTS[:1], SamplingParams(2)), 30)
        release.set()
        assert {answers[0].finish_reason for answers in await asyncio.gather(*slow)} <= {"stop", "length"}
        engine.close()

    asyncio.run(run(AsyncEngine.from_engine(pair.engine())))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"draft": None}, {}, TREE], ids=["plain", "chain", "tree"])
def test_three_graphs_give_the_tokens_and_acceptance_of_the_cpu(pair, options):
    wanted = traces(pair.engine(**options).generate(PROMPTS, PARAMS))
    engine = pair.engine(device="cuda", max_batch=6, max_prefill_tokens=16, **options)
    assert traces(engine.generate(PROMPTS, PARAMS)) == wanted
    assert {len(graph.phases) for graph in engine.core.runner.graphs.captured.values()} == {1, 3}
    torch.cuda.set_sync_debug_mode("error")  # waiting on an event is not counted
    try:
        assert traces(engine.generate(PROMPTS, PARAMS)) == wanted
    finally:
        torch.cuda.set_sync_debug_mode("default")
    engine.core.runner.graphs = None
    assert traces(engine.generate(PROMPTS, PARAMS)) == wanted


@pytest.mark.gpu
def test_every_shape_under_graphs_after_a_warm_up(pair, plain):
    engine = pair.engine(device="cuda", max_batch=2, speculation="auto", tree_size=16, policy=ScriptedPolicy())
    engine.warm_up(params=PARAMS[0])
    assert [done.token_ids for done in engine.generate(PROMPTS[:4], PARAMS[:4])] == plain[:4]
