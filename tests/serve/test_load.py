"""The queue, clients that leave or dawdle, the engine's death, shutting down, and the metrics."""

import json
import socket
import threading
from contextlib import closing

import pytest
import torch

from dflash import PromptError, SamplingParams
from dflash.models.target import Target
from dflash.models.tokenizer import Tokenizer
from tests.serve.servers import CHAT, PATIENCE, TEXT, Valve, events, on_thread, user, wait_until
from tests.support.oracles import assert_idle

LONG, BRIEF = {"prompt": "abc", "max_tokens": 200}, {"prompt": "abc", "max_tokens": 4}


@pytest.fixture
def engine(pair):
    return pair.engine(max_batch=1)


@pytest.fixture
def valve(engine):
    valve = Valve(engine)
    valve.steps = 3  # the first request gets a few tokens
    return valve


def outcome(connection):
    with closing(connection):
        response = connection.getresponse()
        streams = "event-stream" in response.getheader("content-type")
        return response.status, events(response)[-1] if streams else json.loads(response.read())


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_leavers_make_room(engine, valve, stream):
    with on_thread(engine, max_queue=3) as server:
        running = server.send(TEXT, LONG | {"stream": stream})
        server.wait_for(num_requests_running=1)
        waiting = server.send(TEXT, LONG | {"stream": stream, "n": 2})
        server.wait_for(num_requests_waiting=2)
        assert [server.ask(TEXT, BRIEF | {"n": n})[0] for n in (2, 5)] == [429, 400]  # five can never fit
        last = server.send(TEXT, BRIEF)
        server.wait_for(num_requests_waiting=3)
        assert server.metrics()["pool_used_bytes target"] > 0
        with closing(server.send(TEXT, BRIEF)) as refused:
            response = refused.getresponse()
            assert (response.status, response.getheader("retry-after")) == (429, "1")
        waiting.close()
        server.wait_for(num_requests_running=1, num_requests_waiting=1)
        running.close()
        server.wait_for(free_slots=1)
        valve.open()
        assert outcome(last)[0] == 200
        assert server.ask(TEXT, BRIEF | {"n": 4})[0] == 200
    assert_idle(engine)


def test_a_short_request_does_not_wait_for_the_choices_of_another(pair):
    engine = pair.engine(max_batch=2)
    valve = Valve(engine)
    valve.steps = 3
    with on_thread(engine) as server, closing(server.send(TEXT, LONG | {"n": 128})):
        server.wait_for(num_requests_running=2, num_requests_waiting=126)
        wait_until(lambda: valve.steps == 0)
        short = server.send(TEXT, BRIEF | {"max_tokens": 1})
        server.wait_for(num_requests_waiting=127)
        valve.steps = 2
        assert outcome(short)[0] == 200


def test_a_reader_that_stops_stalls_nobody_and_loses_nothing(pair):
    engine = pair.engine(max_batch=4)
    with on_thread(engine, max_queue=0) as server:
        # Small buffers at both ends, or the kernel would take the whole answer.
        server.server._listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        with closing(server.connect()) as slow:
            slow.sock = socket.socket()
            slow.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            slow.sock.connect((slow.host, slow.port))
            body = {"messages": user("a"), "n": 4, "max_tokens": 120, "logprobs": True, "top_logprobs": 6}
            server.send(CHAT, body | {"stream": True}, slow)
            server.wait_for(generation_tokens_total=480)
            wait_until(lambda: server.ask(TEXT, BRIEF | {"n": 4})[0] == 200)
            assert any(connection.flow.write_paused for connection in server.server._http.server_state.connections)
            *chunks, end = events(slow.getresponse())
    assert (sum(len(chunk["choices"][0]["delta"]["content"]) for chunk in chunks), end) == (480, "[DONE]")


def test_a_prompt_that_takes_long_to_tokenise_stalls_nobody(engine, monkeypatch):
    encode, entered, release = Tokenizer.encode, threading.Event(), threading.Event()

    def slowly(self, text, *rest):
        if text == "fff":
            entered.set()
            release.wait(PATIENCE)
        return encode(self, text, *rest)

    monkeypatch.setattr(Tokenizer, "encode", slowly)
    with on_thread(engine) as server:
        slow = server.send(TEXT, BRIEF | {"prompt": "fff"})
        assert entered.wait(PATIENCE)
        assert server.ask(TEXT, BRIEF)[0] == 200
        assert server.metrics()["requests_finished_total length"] == 1
        release.set()
        assert outcome(slow)[0] == 200


def test_when_the_engine_dies_everyone_is_told(engine, valve, caplog):
    with on_thread(engine) as server:
        streaming, waiting = server.send(TEXT, LONG | {"stream": True}), server.send(TEXT, LONG | {"n": 3})
        server.wait_for(num_requests_running=1, num_requests_waiting=3)
        valve.error = RuntimeError("the device fell off")
        told = outcome(streaming), outcome(waiting), server.ask(TEXT, BRIEF), server.ask("/health")
        assert [status for status, _ in told] == [200, 503, 503, 503]
        assert all("engine has died (RuntimeError)" in answer["error"]["message"] for _, answer in told)
    assert server.lived.result() is False
    assert "the device fell off" in caplog.text


@pytest.mark.parametrize(("error", "code"), [(torch.OutOfMemoryError, "out_of_memory"), (KeyError, "internal")])
def test_a_step_that_raises_fails_its_own_batch_only(engine, monkeypatch, error, code):
    forward = Target.forward

    def failing(self, tokens, *rest):
        if tokens[:3].tolist() == [5, 5, 5]:
            raise error("a secret")
        return forward(self, tokens, *rest)

    monkeypatch.setattr(Target, "forward", failing)
    with on_thread(engine) as server:
        status, answer = server.ask(TEXT, BRIEF | {"prompt": "fff"})
        assert (status, answer["error"]["code"], "secret" in str(answer)) == (500, code, False)
        assert server.ask(TEXT, BRIEF | {"max_tokens": 1})[0] == server.ask("/health")[0] == 200
    assert server.lived.result() is True


def test_logits_that_are_not_finite_fail_that_request_only(engine):
    dict(engine.pair.target.named_parameters())["embed_tokens.weight"].data[5] = float("nan")
    with on_thread(engine) as server:
        status, answer = server.ask(TEXT, {"prompt": "af"})
        assert (status, answer["error"]["code"]) == (500, "not_finite")
        assert server.ask(TEXT, {"prompt": "ab", "max_tokens": 1})[0] == server.ask("/health")[0] == 200


@pytest.mark.parametrize("fault", ["raises", "not finite"])
def test_health_fails_while_every_pass_does_and_recovers_without_traffic(engine, monkeypatch, fault):
    norm = dict(engine.pair.target.named_parameters())["norm.weight"].data
    sound = norm.clone()
    with on_thread(engine) as server:
        if fault == "raises":
            monkeypatch.setattr(Target, "forward", lambda *_: {}["a secret"])
        else:
            norm.fill_(float("nan"))
        assert server.ask(TEXT, BRIEF)[0] == 500
        wait_until(lambda: server.ask("/health")[0] == 503)
        status, answer = server.ask("/health")
        assert (status, "secret" in str(answer)) == (503, False)
        assert {"raises": "raised KeyError", "not finite": "not finite"}[fault] in answer["error"]["message"]
        monkeypatch.undo()
        norm.copy_(sound)
        wait_until(lambda: server.ask("/health") == (200, {"status": "ok"}))
        assert server.metrics()["generation_tokens_total"] == 0
        assert server.ask(TEXT, BRIEF)[0] == 200


def test_a_huge_prompt_is_refused_without_being_tokenised_whole(engine, monkeypatch):
    backend, sizes = engine.pair.tokenizer.backend, []
    encode = backend.encode
    monkeypatch.setattr(backend, "encode", lambda text, **keys: sizes.append(len(text)) or encode(text, **keys))
    huge = "fade" * 1_000_000
    with on_thread(engine) as server:
        for path, body in ((TEXT, {"prompt": huge}), (CHAT, {"messages": user(huge)}), ("/tokenize", {"prompt": huge})):
            status, answer = server.ask(path, body)
            assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
        assert "more than 256 tokens" in server.ask(CHAT, {"messages": user("") * 300})[1]["error"]["message"]
    with pytest.raises(PromptError, match="more than 256 tokens"):
        engine.generate([huge])
    assert 0 < sum(sizes) < 100_000


def refuses_connections(server):
    try:
        return not server.ask("/health")
    except ConnectionError:
        return True


def test_stopping_refuses_newcomers_and_lets_the_queue_end(engine, valve):
    with on_thread(engine, drain_seconds=PATIENCE) as server:
        asked = [server.send(TEXT, LONG | {"max_tokens": 20, "stream": stream}) for stream in (False, True)]
        server.wait_for(num_requests_running=1, num_requests_waiting=1)
        server.server.stop()
        wait_until(lambda: refuses_connections(server))
        valve.open()
        assert outcome(asked[0])[1]["usage"]["completion_tokens"] == 20
        assert outcome(asked[1]) == (200, "[DONE]")
        assert server.lived.result(PATIENCE) is True


@pytest.mark.parametrize(("seconds", "stops"), [(0.1, 1), (10 * PATIENCE, 2)])
def test_the_drain_ends_in_time_or_when_told_again(engine, valve, seconds, stops):
    with on_thread(engine, drain_seconds=seconds) as server:
        asked = server.send(TEXT, LONG)
        server.wait_for(num_requests_running=1)
        for _ in range(stops):
            server.server.stop()
        status, answer = outcome(asked)
    assert (status, answer["error"]["message"]) == (503, "the server is shutting down")


@pytest.mark.parametrize(("options", "drafts"), [({}, 3), ({"speculation": "tree", "tree_size": 8}, 7)])
def test_usage_and_metrics_count_drafts(pair, options, drafts):
    prompts = ["abc", "fade", "cab", "deed"]
    done = pair.engine(**options).generate(prompts, SamplingParams(max_tokens=40))
    accepted = [count - 1 for one in done for count in one.emitted]
    assert len(set(accepted)) > 2
    with on_thread(pair.engine(**options)) as server:
        usage, metrics = server.ask(TEXT, {"prompt": prompts, "max_tokens": 40})[1]["usage"], server.metrics()
    details = usage["completion_tokens_details"]
    assert details["accepted_prediction_tokens"] == metrics["spec_decode_num_accepted_tokens_total"] == sum(accepted)
    assert details["rejected_prediction_tokens"] == drafts * len(accepted) - sum(accepted)
    assert metrics["spec_decode_num_drafts_total"] == len(accepted)
    assert metrics["spec_decode_num_draft_tokens_total"] == drafts * len(accepted)
    by_position = [metrics[f"spec_decode_num_accepted_tokens_per_pos_total {position}"] for position in range(3)]
    assert by_position == [sum(count >= least for count in accepted) for least in (1, 2, 3)]
    assert metrics["request_acceptance_length_sum"] == pytest.approx(sum(one.acceptance_length for one in done))
    assert metrics["request_acceptance_length_count"] == metrics["time_to_first_token_seconds_count"] == 4
    assert (metrics["prompt_tokens_total"], metrics["generation_tokens_total"]) == (14, 160)


def test_plain_steps_are_no_drafts(pair):
    with on_thread(pair.engine(draft=None)) as server:
        usage, metrics = server.ask(TEXT, BRIEF)[1]["usage"], server.metrics()
    assert set(usage["completion_tokens_details"].values()) == {metrics["spec_decode_num_drafts_total"]} == {0}
