"""An answer ends where it should, wherever that falls in a block."""

import pytest

from dflash import KvCacheConfig, PromptError, SamplingParams
from tests.support import tiny
from tests.support.oracles import assert_idle, plain, shared_solo, trace, traces
from tests.support.reference_drafter import reference_trace
from tests.support.scripted import ScriptedProposer, script_target

PROMPT = list(b"go:")
ANSWER = "abcdefghijklmnopqrstuvwxyz"


@pytest.fixture
def scripted(byte_pair, monkeypatch):
    """An engine whose target says `answer`, and whose drafts are all right."""

    def make(answer=ANSWER, accepted=(3,)):
        text = PROMPT + list(answer.encode() if isinstance(answer, str) else answer)
        script_target(monkeypatch, text)
        return byte_pair.engine(ScriptedProposer(text, accepted))

    return make


def full_blocks(tokens):
    return [4] * ((tokens - 1) // 4) + [(tokens - 1) % 4] * ((tokens - 1) % 4 > 0)


@pytest.mark.parametrize("at", range(10))
def test_a_stop_id_at_each_offset(scripted, at):
    (out,) = scripted().generate([PROMPT], SamplingParams(stop_token_ids=[ord(ANSWER[at])]))
    assert (out.text, bytes(out.token_ids).decode(), out.finish_reason) == (ANSWER[:at], ANSWER[: at + 1], "stop")
    assert out.emitted == full_blocks(at + 1)


@pytest.mark.parametrize("at", range(10))
def test_a_stop_string_of_two_tokens_at_each_offset(scripted, at):
    pieces = list(scripted().stream(PROMPT, SamplingParams(stop=["never", ANSWER[at : at + 2]])))
    out = pieces[-1].completion
    assert (out.text, bytes(out.token_ids).decode(), out.finish_reason) == (ANSWER[:at], ANSWER[: at + 2], "stop")
    assert out.emitted == full_blocks(at + 2)
    assert "".join(piece.text for piece in pieces) == out.text
    assert [token for piece in pieces for token in piece.token_ids] == out.token_ids


@pytest.mark.parametrize("stop", [{"stop_token_ids": [ord("e")]}, {"stop": "de"}])
def test_a_stop_at_the_cap_is_a_stop(scripted, stop):
    (out,) = scripted().generate([PROMPT], SamplingParams(max_tokens=5, **stop))
    assert (len(out.token_ids), out.finish_reason) == (5, "stop")


@pytest.mark.parametrize("stop", [{"stop_token_ids": [ord("f")]}, {"stop": "ef"}])
def test_a_stop_after_the_cap_is_not_reached(scripted, stop):
    (out,) = scripted(accepted=(2,)).generate([PROMPT], SamplingParams(max_tokens=5, **stop))
    assert (out.text, out.emitted, out.finish_reason) == ("abcde", [3, 1], "length")


def test_the_end_of_turn_stops_unless_ignored(scripted):
    engine = scripted([*b"ab", tiny.END_OF_TURN, *b"cdefghij"])
    stopped, ignored = engine.generate([PROMPT] * 2, [SamplingParams(), SamplingParams(max_tokens=5, ignore_eos=True)])
    assert (stopped.text, stopped.token_ids[-1], stopped.finish_reason) == ("ab", tiny.END_OF_TURN, "stop")
    assert (ignored.text, ignored.finish_reason) == ("abcd", "length")


@pytest.mark.parametrize("accepted", range(4))
def test_pieces_hold_whole_characters(scripted, accepted):
    answer = "é海🌊 a🙂🙂ñ"
    params = SamplingParams(max_tokens=len(answer.encode()))
    assert "".join(piece.text for piece in scripted(answer, [accepted]).stream(PROMPT, params)) == answer


@pytest.mark.parametrize("accepted", [[0], [1], [2], [3], [3, 0, 2, 1]])
def test_every_accept_count_leaves_the_cache_right(pair, accepted):
    (prompt,) = tiny.random_prompts([14])
    tokens = plain(pair.target, prompt, 41)
    (out,) = pair.engine(ScriptedProposer(prompt + tokens, accepted)).generate([prompt], SamplingParams(max_tokens=41))
    assert out.token_ids == tokens
    assert out.emitted[:-1] == [right + 1 for right in accepted * 40][: len(out.emitted) - 1]


@pytest.mark.parametrize("cap", range(1, 6))
def test_the_last_block_is_drafted_whole_and_cut(pair, cap):
    prompts = tiny.random_prompts([6, 11, 20])
    done = pair.engine().generate(prompts, SamplingParams(max_tokens=cap))
    assert traces(done) == [reference_trace(pair, prompt, cap) for prompt in prompts]
    assert [out.acceptance_length is None for out in done] == [cap == 1] * 3


@pytest.mark.parametrize("page_size", [1, 16])
def test_requests_at_the_context_limit_harm_no_neighbour(pair, page_size):
    short, params = [1, 2], SamplingParams(max_tokens=30)
    engine = pair.engine(max_batch=2, max_seq_len=32, kv_cache=KvCacheConfig(page_size=page_size))
    (alone,) = shared_solo(pair, [short], params)
    for prompt in tiny.random_prompts(range(24, 32)):
        long, beside = engine.generate([prompt, short], params)
        assert trace(long) == reference_trace(pair, prompt, 32 - len(prompt))
        assert (long.finish_reason, trace(beside)) == ("length", alone)
    with pytest.raises(PromptError, match="max_seq_len"):
        engine.generate([[1] * 32])
    assert_idle(engine)


def test_a_drafter_with_fewer_positions_than_the_target(pair, tmp_path):
    limited = tiny.TinyPair(pair.target, tiny.write_drafter(tmp_path, pair.target, max_position_embeddings=16))
    (prompt,) = tiny.random_prompts([236])
    assert traces(limited.engine().generate([prompt])) == [reference_trace(pair, prompt, 20)]
