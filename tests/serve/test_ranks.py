"""`dflash serve` on two ranks."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import count

import pytest

from dflash import OptionError, SamplingParams
from dflash.cli.commands.serve import serve
from dflash.engine.lockstep import LockstepCore
from tests.serve.servers import TEXT, Forked, events

SHARDED = "--tensor-parallel", 2, "--speculation", "chain", "--max-batch", 3
LONG = {"prompt": "decade", "temperature": 0, "max_tokens": 60, "stream": True}


def test_two_ranks_serve_the_answers_of_one_process_and_drain(pair, tmp_path):
    prompts, engine = ["abcabc", "fed", "ccccaf" * 4, "b"], pair.engine()
    options = [
        {"temperature": 0},
        {"temperature": 1.1, "seed": 4, "regex": "([a-d][b-e]){6}", "stop_token_ids": [5]},
        {"temperature": 0, "prompt_logprobs": 1, "logit_bias": {"2": -1}},
        {"temperature": 0, "stop": "ab"},
    ]
    expected = engine.generate(prompts, [SamplingParams(max_tokens=16, **own) for own in options])
    (long,) = engine.generate([LONG["prompt"]], SamplingParams(max_tokens=60))
    counts = [1, 1, 4, 1]  # more choices than slots
    bodies = [
        own | {"prompt": prompt, "n": n, "return_emitted": True}
        for prompt, own, n in zip(prompts, options, counts, strict=True)
    ]
    with closing(Forked(tmp_path, *pair.flags, *SHARDED, ranks=2)) as server, ThreadPoolExecutor(4) as threads:
        server.wait_for_start()
        answers = threads.map(lambda body: server.ask(TEXT, body)[1]["choices"], bodies)
        for choices, done, n in zip(answers, expected, counts, strict=True):
            assert [(one["text"], one["emitted"]) for one in choices] == [(done.text, done.emitted)] * n
        with closing(server.send(TEXT, LONG)) as connection:
            response = connection.getresponse()
            for process in server.processes:  # as `torchrun` does
                os.kill(process.pid, signal.SIGTERM)
            *chunks, end = events(response)
        assert ("".join(chunk["choices"][0]["text"] for chunk in chunks), end) == (long.text, "[DONE]")
        (first, _), second = server.ends()
    assert (first, second) == (0, (0, ""))


def die_in_a_request(victim):
    step, steps = LockstepCore.step, count()

    def fatal(core, **keywords):
        if os.environ["RANK"] == str(victim) and core.scheduler.running and next(steps) == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        step(core, **keywords)

    LockstepCore.step = fatal


@pytest.mark.parametrize("victim", [0, 1])
def test_a_lost_rank_ends_the_server(pair, tmp_path, victim):
    prepare = partial(die_in_a_request, victim)
    with closing(Forked(tmp_path, *pair.flags, *SHARDED, ranks=2, prepare=prepare)) as server:
        server.wait_for_start()
        with closing(server.send(TEXT, LONG)) as connection:
            if victim:
                assert "rank 0 lost contact" in events(connection.getresponse())[-1]["error"]["message"]
            code, log = server.ends()[1 - victim]
    assert (code, f"error: rank {1 - victim} lost contact with another rank" in log) == (2, True), log
    assert "Traceback" not in log


def test_a_port_in_use_ends_all_ranks(pair, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = *pair.flags, *SHARDED, "--port", taken.getsockname()[1]
        with closing(Forked(tmp_path, *flags, ranks=2)) as server:
            (code, log), second = server.ends()
    assert (code, "Address already in use" in log, second) == (2, True, (2, ""))


def test_ranks_that_the_engine_would_not_use_are_refused(monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(OptionError, match="4 ranks were launched where it uses 2"):
        serve({"tensor_parallel": 2})
