"""`--base-url`, against mocks of the other engines."""

import re
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("httpx2")

from dflash import OptionError, SamplingParams
from dflash.eval import (
    ComparisonError,
    Server,
    ServerError,
    check,
    compare,
    evaluate,
    load_run,
    render_junit,
    save_run,
    summarize,
)
from dflash.eval.remote import client, counters
from dflash.eval.remote.counts import Counts, fitted, shared_out
from dflash.eval.report import render_report
from dflash.prompts import PromptRecord
from tests.eval import mock_servers as mocks
from tests.eval.mock_servers import Answer

ROOT = Path(__file__).parents[2]
KEY = "sk-not-for-files"
# The limit cuts the last step of "a" from 4 tokens to 2.
ANSWERS = {"a": Answer([*range(10)], [3, 0, 1, 3]), "b": Answer([*range(20, 28)], [1, 0, 3], finish_reason="stop")}
EMITTED = [[4, 1, 2, 2], [2, 1, 4]]
LONG = {name: Answer([*range(49)], [3] * 12) for name in "abcdef"}


@pytest.fixture
def serve(monkeypatch, tmp_path):
    monkeypatch.setattr(client, "FIRST_WAIT", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("DFLASH_API_KEY", raising=False)
    with ExitStack() as stack:
        yield lambda shape=mocks.vllm_detailed, answers=ANSWERS: stack.enter_context(mocks.serving(shape, answers))


@pytest.fixture
def command(cli, tmp_path):
    (tmp_path / "prompts.txt").write_text("a\nb\n")
    return lambda name, mock, *flags: cli(name, "--base-url", mock.url, "--prompts", tmp_path / "prompts.txt", *flags)


def measure(mock, prompts=None, params=None, raw=False, thinking=None, **options):
    with Server(mock.url, **options) as server:
        return evaluate(server, prompts or list(mock.answers), params, raw=raw, thinking=thinking)


def labels(verdict):
    return {outcome.name: outcome.label for outcome in verdict.outcomes}


def status(code, message="no", **headers):
    return lambda handler: handler.send(code, {"error": {"message": message}}, **headers)


@pytest.mark.parametrize("gateway", [False, True])
@pytest.mark.parametrize(
    ("shape", "engine", "resolution"),
    [
        (mocks.vllm_detailed, "vLLM", "steps"),
        (mocks.vllm_summary, "vLLM", "histogram"),
        (mocks.vllm, "vLLM", "histogram"),
        (mocks.sglang, "SGLang", "histogram"),
        (mocks.sglang_counters, "SGLang", "totals"),
        (mocks.tensorrt, "TensorRT-LLM", "histogram"),
        (mocks.tensorrt_average, "TensorRT-LLM", "totals"),
    ],
)
def test_every_engines_figures_become_our_definition(serve, tmp_path, shape, engine, resolution, gateway):
    mock = serve(shape)
    if gateway:
        mock.owner = "someone"
    run = measure(mock, raw=gateway)
    assert [(entry.acceptance_length, entry.resolution) for entry in run.requests] == [
        (9 / 4, resolution),
        (7 / 3, resolution),
    ]
    if resolution != "totals":
        order = list if resolution == "steps" else sorted
        assert [order(entry.emitted) for entry in run.requests] == [order(emitted) for emitted in EMITTED]
    summary = summarize(run)
    assert (summary.tokens, bool(summary.reach), bool(summary.by_context)) == (
        18,
        resolution != "totals",
        resolution == "steps",
    )
    assert (run.settings["server"]["engine"], "/metrics" in mock.paths) == (engine, engine != "TensorRT-LLM")
    save_run(run, tmp_path / "run.json")
    assert load_run(tmp_path / "run.json") == run
    assert check(run, baseline=measure(serve(), raw=gateway)).comparison.different_texts == 0
    assert "w21 w22" in render_report(run)


def test_llama_cpp_has_a_step_for_each_token_that_is_no_accepted_draft(serve):
    (entry,) = measure(serve(mocks.llama_cpp, {"a": Answer([*range(12)], [3, 2])})).requests
    assert (len(entry.emitted), sum(entry.emitted), entry.token_ids, entry.token_count) == (6, 11, [], 12)


def test_steps_that_drafted_nothing_count_as_one_token(serve):
    (entry,) = measure(serve(mocks.vllm_detailed, {"a": Answer([*range(10)], [3, 1])})).requests
    assert (sorted(entry.emitted), entry.plain_steps, entry.resolution) == ([1, 1, 1, 2, 4], 3, "histogram")


@given(st.lists(st.integers(1, 9), max_size=12), st.lists(st.integers(0, 30), min_size=1, max_size=4))
def test_any_counts_fit_their_answers(steps, tokens):
    for resolution in ("steps", "histogram", "totals"):
        counts = Counts(steps, resolution)
        for own, count in zip(
            [fitted(counts, tokens[0]), *shared_out(counts, tokens)], tokens[:1] + tokens, strict=True
        ):
            assert (sum(own.emitted), 0 in own.emitted) == (max(count - 1, 0), False)


@pytest.mark.parametrize("shape", mocks.OWNERS)
def test_a_server_that_does_not_speculate_never_passes(serve, command, shape):
    mock = serve(shape, {name: answer._replace(accepted=[]) for name, answer in ANSWERS.items()})
    code, out, _ = command("check", mock, "--min-acceptance", 1, "--concurrency", 2)
    assert (code, "FAIL  speculation" in out) == (1, True)
    with pytest.raises(ComparisonError, match="drafted nothing"):
        compare(*[measure(mock)] * 2)


@pytest.mark.parametrize("owner", ["vllm", "someone"])
def test_a_server_that_tells_nothing_gets_no_figure(serve, command, owner):
    mock = serve(mocks.vllm)
    mock.owner, mock.has_metrics = owner, False
    code, out, err = command("eval", mock)
    assert (code, out, "tells nothing of speculation" in err) == (2, "", True)


def test_other_traffic_is_noticed_and_not_counted(serve):
    def with_a_stranger(handler):
        handler.server.mock.count(Answer([1, 2], [0]))
        handler.answer()

    mock = serve(mocks.vllm)
    mock.mishaps = [with_a_stranger] * 2
    assert [entry.acceptance_length for entry in measure(mock).requests] == [9 / 4, 7 / 3]
    assert len(mock.bodies) == 4
    mock.mishaps = [with_a_stranger] * 2
    with pytest.raises(ServerError, match="other traffic"):
        measure(mock, retries=1)


def test_counters_that_lag_are_awaited_and_those_of_another_server_refused(serve, monkeypatch):
    mock = serve(mocks.vllm)
    count = mock.count
    mock.count = lambda answer: threading.Timer(0.02, count, [answer]).start()
    assert ([entry.acceptance_length for entry in measure(mock).requests], len(mock.bodies)) == ([9 / 4, 7 / 3], 2)
    mock.count = lambda answer: None
    monkeypatch.setattr(counters, "SETTLE_SECONDS", 0)
    with pytest.raises(ServerError, match="several servers"):
        measure(mock)


@pytest.mark.parametrize("shape", [mocks.sglang, mocks.vllm])
def test_concurrency_loads_the_server(serve, shape):
    mock, together = serve(shape, LONG), threading.Barrier(3, timeout=60)
    mock.mishaps = [lambda handler: (together.wait(), handler.answer())] * 6
    assert (summarize(measure(mock, concurrency=3)).acceptance_length, len(mock.bodies)) == (4, 6)


def test_under_load_counters_give_sums_and_the_verdict_names_what_it_left_out(serve):
    base = measure(serve(mocks.vllm, LONG))
    sound = check(measure(serve(mocks.vllm, LONG), concurrency=3), baseline=base, min_request_acceptance=9)
    skipped = ["finite drafts", "request acceptance", "same target", "request collapse"]
    assert (sound.passed, str(sound).splitlines()[-1]) == (
        True,
        f"the gate passed; it could not apply: {', '.join(skipped)}",
    )
    assert len(ElementTree.fromstring(render_junit(sound).encode()).findall(".//skipped")) == 4
    slow = LONG | {"b": Answer([*range(40), *range(9)], [0] * 48)}
    run = measure(serve(mocks.vllm, slow), concurrency=6)
    summary = summarize(run)
    assert (summary.acceptance_length, summary.interval, summary.worst, summary.mean_of_requests) == (
        288 / 108,
        None,
        [],
        None,
    )
    assert labels(check(run, baseline=base))["baseline"] == "FAIL"


@pytest.mark.parametrize("shape", [mocks.vllm, mocks.tensorrt_average, mocks.llama_cpp])
def test_a_collapse_and_garbage_are_named_with_or_without_token_ids(serve, shape):
    broken = LONG | {"b": Answer([*range(49)], [1] * 24), "e": Answer([0] * 49, [3] * 12, "!" * 49)}
    result = compare(measure(serve(shape, LONG)), measure(serve(shape, broken)))
    assert ([fall.id for fall in result.collapsed], result.degenerated, result.different_texts) == (["2"], ["5"], 1)


def test_what_must_agree_with_a_server(serve):
    base = measure(serve())
    other_template = serve(answers={name: answer._replace(prompt_tokens=9) for name, answer in ANSWERS.items()})
    other_block = serve()
    other_block.drafts = 5
    for run, named in (
        (measure(other_template), "prompt '1' has 5 tokens in the baseline and 9"),
        (measure(other_block), "block_size is 4"),
        (measure(serve(), raw=True), "template"),
        (measure(serve(), thinking=False), "thinking"),
    ):
        with pytest.raises(ComparisonError, match=named):
            compare(base, run)
    sampled = measure(serve(), params=SamplingParams(temperature=1))
    assert labels(check(sampled, baseline=sampled))["parting texts"] == "skip"


def test_each_server_gets_the_sampling_in_its_own_words(serve):
    params, sent = SamplingParams(temperature=0.5, repetition_penalty=1.1), {}
    for shape in (mocks.vllm, mocks.sglang, mocks.tensorrt, mocks.llama_cpp):
        measure(mock := serve(shape), ["a"], params, thinking=False)
        sent[mock.owner] = mock.bodies[0]
    for body in sent.values():
        assert (body["top_p"], body["min_p"], body["chat_template_kwargs"]) == (1, 0, {"enable_thinking": False})
        assert 0 <= body["seed"] < 2**31
    assert [body["top_k"] for body in sent.values()] == [0, -1, 0, 0]
    assert (sent["llamacpp"]["repeat_penalty"], sent["sglang"]["return_spec_tokens_details"]) == (1.1, True)
    assert not [key for key in sent["tensorrt_llm"] if key.startswith("return_")]  # it refuses unknown fields
    with pytest.raises(OptionError, match=r"stop_token_ids cannot be sent to llama\.cpp"):
        measure(serve(mocks.llama_cpp), params=SamplingParams(stop_token_ids=[1]))


def test_tools_reasoning_and_later_turns(serve):
    def reasoning(handler):
        reply = handler.server.mock.reply(handler.body)
        reply["choices"][0]["message"] = {"content": "Yes.", "reasoning": "Hm."}
        handler.send(200, reply)

    call = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
    history = ({"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "a"})
    tools = ({"type": "function", "function": {"name": "f"}},)
    mock = serve()
    mock.mishaps = [reasoning]
    first, second = measure(mock, [PromptRecord("q", history, ("b",), tools=tools)]).requests
    calling, result, answer, _ = mock.bodies[1]["messages"]
    assert (first.text, second.id, mock.bodies[1]["tools"]) == ("<think>\nHm.\n</think>\n\nYes.", "q#2", list(tools))
    assert answer == {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}
    assert calling["tool_calls"] == [
        call | {"id": result["tool_call_id"], "function": {"name": "f", "arguments": '{"x": 1}'}}
    ]


def test_time_outs_429s_and_dropped_connections_are_retried_within_limits(serve, monkeypatch):
    mock, released, waits = serve(), threading.Event(), []
    pause = client.Client.pause
    monkeypatch.setattr(client.Client, "pause", lambda self, *told: waits.append(told) or pause(self, 0))
    mock.mishaps = [status(429, Retry_After="7"), lambda handler: None, status(503)]
    assert [entry.emitted for entry in measure(mock, retries=3).requests] == EMITTED
    assert waits == [(0, "7"), (1, ""), (2, "")]
    mock.mishaps = [status(429)] * 3
    with pytest.raises(ServerError, match=r"prompt '1'.* answered 429: no \(3 tries\)"):
        measure(mock, retries=2)
    with Server(mock.url, retries=1) as server:
        server._client._http.timeout = 0.2
        mock.mishaps = [lambda handler: released.wait(60)] * 2
        with pytest.raises(ServerError, match=r"within the timeout.*2 tries"):
            evaluate(server, ["a"])
    released.set()


def test_a_500_is_a_failed_request_and_an_unknown_switch_is_left_out(serve, command):
    mock = serve(mocks.vllm)
    mock.mishaps = [status(400, "return_token_ids is not supported"), status(500, "NaN")]
    code, out, _ = command("check", mock)
    assert (code, "unfinished: 1 (error)" in out) == (1, True)
    assert ["return_token_ids" in body for body in mock.bodies] == [True, False, False]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("<html>", "not answer with a JSON object"),
        ({"choices": []}, "choices must hold one"),
        ({"choices": [{"text": "x"}]}, "completion_tokens must be"),
        ({"choices": [{"text": 3, "token_ids": [1]}]}, "content must be text"),
        ({"choices": [{"token_ids": [1, 2], "emitted": [4]}]}, "emitted must add up"),
        ({"choices": [{"token_ids": [1], "speculative_decoding": {"num_spec_steps": 10**12}}]}, "num_spec_steps"),
    ],
)
def test_a_reply_that_cannot_be_used_is_named_and_the_run_resumes(serve, command, content, cause):
    mock = serve()
    mock.mishaps = [mocks.Handler.answer, lambda handler: handler.send(200, content)]
    code, out, err = command("eval", mock)
    assert (code, out, "prompt '2'" in err, cause in err) == (2, "", True, True)
    assert (command("check", mock, "--resume")[0], len(mock.bodies)) == (0, 3)


def test_only_the_request_that_failed_is_asked_again(serve, command, tmp_path, caplog):
    mock, out = serve(), ("--out", tmp_path / "run.json")
    mock.mishaps = [mocks.Handler.answer, status(500)]
    code, _, err = command("eval", mock, *out)
    assert (code, "1 answers, with an acceptance length of 2.25, are saved" in err) == (1, True)
    code, _, err = command("eval", mock, *out, "--resume", "--concurrency", 2)
    assert (code, len(mock.bodies), "1 answers are taken from" in caplog.text) == (0, 3, True)
    assert [request.emitted for request in load_run(out[1]).requests] == EMITTED
    assert not list(tmp_path.glob("*.partial"))


def test_an_answer_that_a_smaller_context_cut_is_named(serve):
    whole, cut = measure(serve(answers=LONG)), measure(serve(answers=LONG | {"c": Answer([*range(41)], [3] * 10)}))
    for runs in ((whole, cut), (cut, whole)):
        with pytest.raises(ComparisonError, match="a limit cut the answer to prompt '3' after 41 tokens"):
            compare(*runs)


def test_the_key_is_never_written_nor_sent_to_another_host(serve, command, tmp_path, monkeypatch):
    mock, other = serve(), serve()
    for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, other.url)
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    files = [part for key in ("out", "report", "junit", "markdown") for part in (f"--{key}", tmp_path / key)]
    ended = [command("check", mock, "--api-key", KEY, *files)]
    monkeypatch.setenv("DFLASH_API_KEY", KEY)
    for mishap in (status(401, f"wrong key {KEY}"), status(307, Location=f"{other.url}/v1/chat/completions")):
        mock.mishaps = [status(307, Location="/v1/chat/completions/"), mocks.Handler.answer, mishap]
        ended.append(command("check", mock, *files))
    ended.append(command("check", mock, "--api-key", f"{KEY}\n"))
    mock.url = mock.url.replace("//", f"//me:{KEY}@")
    ended.append(command("check", mock))
    assert ([code for code, _, _ in ended], mock.keys, other.paths) == ([0, 2, 2, 2, 2], {f"Bearer {KEY}"}, [])
    written = [path.read_text() for path in tmp_path.rglob("*") if path.is_file()]
    assert (len(written), KEY in str([ended, written])) == (6, False)


def test_bad_input(serve, command, cli):
    mock = serve()
    mock.models = ["served", "other"]
    for (code, out, err), cause in (
        (command("eval", mock), "are served, other: name the one"),
        (command("eval", mock, "--model", "third"), "it has no 'third'"),
        (command("eval", mock, "--max-batch", 4), "--max-batch cannot be set on a running server"),
        (command("eval", mock, "--speedup"), "--speedup needs"),
        (command("eval", mock, "--concurrency", 0), "concurrency"),
        (cli("eval", "--concurrency", 2), "give --base-url"),
        (cli("eval", "--base-url", "localhost:8000"), "must be a URL"),
    ):
        assert (code, out, cause in err) == (2, "", True), err
    mock.url += "/v1/"
    assert (command("eval", mock, "--model", "other")[0], mock.bodies[0]["model"]) == (0, "other")


def test_the_packages_that_the_docs_list_are_enough(serve, tmp_path):
    (tmp_path / "prompts.txt").write_text("a\nb\n")
    flags = [
        "--base-url",
        serve(mocks.vllm).url,
        "--prompts",
        tmp_path / "prompts.txt",
        "--report",
        tmp_path / "r.html",
    ]
    command = [sys.executable, "-X", "importtime", "-m", "dflash", "check", *map(str, flags)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    imported = set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))
    listed = re.search(r"pip install (chardet .*)", (ROOT / "docs" / "remote.md").read_text())[1].split()
    assert not imported & {"torch", "triton", "transformers", "accelerate", "safetensors", "huggingface_hub", "psutil"}
    assert {name.replace("pyyaml", "yaml").replace("-", "_") for name in listed} - imported <= {"chardet"}
