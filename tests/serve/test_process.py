"""`dflash serve` as a real process. It takes seconds to start, so the tests share one, and the last one ends it."""

import json
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest
import torch

from dflash import SamplingParams
from tests.serve.servers import PATIENCE, TEXT, Client, Process, events, user, wait_until
from tests.support import tiny
from tests.support.oracles import plain_model

BATCH, LONGEST = 24, 12
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 30}
MALFORMED = (
    b'{"prompt": "abc',
    b"\xff\xfe\xfd",
    b"[" * 5000,
    {"prompt": [99]},
    {"prompt": "a" * 300},
    {"prompt": "abc", "n": 1000},
    {"prompt": "abc", "temperature": "hot", "stream": True},
    {"prompt": "abc", "tools": [{}]},
)


@pytest.fixture(scope="module")
def server(pair, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    target = shutil.copytree(pair.target, folder / "target")
    tiny.edit_config(target, "generation_config.json", do_sample=True, temperature=0.6, top_k=3, num_beams=4)
    flags = "--served-model-name", "tiny", "--speculation", "chain", "--max-batch", BATCH, "--drain-seconds", PATIENCE
    with closing(Process(folder / "log", *tiny.TinyPair(target, pair.draft).flags, *flags, key="s3cret")) as process:
        process.wait_for_start()
        yield process


@pytest.fixture(scope="module")
def engine(pair):
    return pair.engine(max_batch=128)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client's, about /v1/completions
def test_the_openai_client_gets_the_engines_text(server, engine):
    (chat,) = engine.chat([user("fade")], SamplingParams(max_tokens=30))
    (text,) = engine.generate(["fade"], SamplingParams(max_tokens=30))
    assert chat.text != text.text
    with server.openai() as client:
        assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
        whole = client.chat.completions.create(messages=user("fade"), **GREEDY)
        assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (chat.text, "length")
        with client.chat.completions.stream(messages=user("fade"), **GREEDY) as stream:
            assert len(list(stream)) > 10
            message = stream.current_completion_snapshot.choices[0].message
        assert (message.role, message.content) == ("assistant", chat.text)
        assert client.completions.create(prompt="fade", **GREEDY).choices[0].text == text.text
        chunks = client.completions.create(prompt="fade", stream=True, **GREEDY)
        assert "".join(chunk.choices[0].text for chunk in chunks) == text.text
        with pytest.raises(openai.BadRequestError, match="response_format cannot be used: the target has no end-of"):
            client.chat.completions.create(messages=user("a"), response_format={"type": "json_object"}, **GREEDY)


def test_the_defaults_come_from_the_generation_config(server, engine):
    own, usual = ({"temperature": 0.6, "top_k": 3}, {"temperature": 1})
    own, usual = engine.generate(["fade"] * 2, [SamplingParams(max_tokens=40, seed=1, **keys) for keys in (own, usual)])
    _, answer = server.ask(TEXT, {"prompt": "fade", "max_tokens": 40, "seed": 1})
    assert answer["choices"][0]["text"] == own.text != usual.text
    assert "warning: generation_config.json sets num_beams to 4" in server.log.read_text()


def test_the_key_from_the_environment_guards_all_but_health_and_metrics(server):
    assert server.url.startswith("http://127.0.0.1:")
    for key in (None, "s3cre", "s3cret1", "s3crét"):
        for path, body in (("/v1/models", None), ("/v1/other", None), (TEXT, {"prompt": "a"}), ("/tokenize", {})):
            status, answer = Client(server.url, key).ask(path, body)
            assert (status, answer["error"]["code"]) == (401, "invalid_api_key")
    assert server.ask("/v1/models", Authorization="Basic s3cret")[0] == 401
    assert Client(server.url).ask("/health") == (200, {"status": "ok"})
    assert Client(server.url).metrics()["free_slots"] == BATCH


def plain_answers(target, count):
    """Returns distinct prompts with their tokens under plain decoding. Those with a near tie are left out."""
    generator, found = random.Random(0), {}
    for length in (5, 9, 14, 19):
        ids = torch.tensor([generator.choices(range(6), k=length) for _ in range(count // 3)])
        clear = torch.ones(len(ids), dtype=torch.bool)
        for _ in range(LONGEST):
            best = plain_model(target)(ids, use_cache=False).logits[:, -1].topk(2)
            clear &= best.values[:, 0] - best.values[:, 1] > 1e-3
            ids = torch.cat((ids, best.indices[:, :1]), dim=1)
        found |= {tuple(row[:length]): row[length:] for row in ids[clear].tolist()}
    return generator.sample(list(found.items()), count)


def letters(ids):
    return "".join(chr(97 + token) for token in ids)


def test_a_crowd(server, pair, engine):
    cases = plain_answers(pair.target, 1000)
    caps = [3 + number % (LONGEST - 2) for number in range(len(cases))]
    alone = engine.generate([prompt for prompt, _ in cases], [SamplingParams(max_tokens=cap) for cap in caps])

    def good(number, connection):
        (prompt, tokens), stream = cases[number], number % 2 == 0
        body = GREEDY | {"prompt": letters(prompt), "max_tokens": caps[number], "stream": stream}
        response = server.send(TEXT, body | {"stream_options": {"include_usage": True}}, connection).getresponse()
        assert response.status == 200
        chunks = events(response)[:-1] if stream else [json.loads(response.read())]
        text = "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])
        usage, emitted = chunks[-1]["usage"], alone[number].emitted
        assert (text, usage["prompt_tokens"]) == (letters(tokens[: caps[number]]), len(prompt))
        assert usage["completion_tokens_details"]["accepted_prediction_tokens"] == sum(emitted) - len(emitted)

    def leave(number):
        """While it sends, while it waits, or in the middle of a stream."""
        when, body = number % 4, GREEDY | {"prompt": letters(cases[number][0]), "max_tokens": 230}
        headers = {"Content-Length": "9999"} if when == 0 else {}
        with closing(server.send(TEXT, body | {"stream": when > 1}, **headers)) as connection:
            if when == 3:
                with connection.getresponse() as response:
                    assert response.readline().startswith(b"data: ")

    def client(numbers):
        with closing(server.connect()) as connection:
            for number in numbers:
                if number % 5:
                    good(number, connection)
                elif number % 15:
                    leave(number // 5)
                else:
                    response = server.send(TEXT, MALFORMED[number % len(MALFORMED)], connection).getresponse()
                    assert (response.status, "message" in json.loads(response.read())["error"]) == (400, True)

    def crowd(numbers):
        with ThreadPoolExecutor(64) as threads:
            list(threads.map(client, [numbers[first::64] for first in range(64)]))
        return server.wait_for(free_slots=BATCH, num_requests_running=0, num_requests_waiting=0)

    warm, blocks = crowd(range(400)), server.blocks()
    after, later_blocks = crowd(range(400, 1000)), server.blocks()
    assert after["pool_used_bytes target"] == after["pool_used_bytes draft"] == 0
    assert after["requests_finished_total abort"] > 0
    assert {key.split()[1] for key in after if key.startswith("request_errors_total")} <= {"400", "401", "499"}
    assert "Traceback" not in server.log.read_text()
    # Python's blocks are counted, so load does not move them. The resident size is coarse, and is there for tensors.
    assert later_blocks - blocks < 600 * 3
    assert after.get("process_resident_memory_bytes", 0) - warm.get("process_resident_memory_bytes", 0) < 64 * 2**20


def test_sigterm_drains_and_no_prompt_was_logged(server, engine):
    (expected,) = engine.generate(["decade"], SamplingParams(max_tokens=150))
    with closing(server.send(TEXT, GREEDY | {"prompt": "decade", "max_tokens": 150, "stream": True})) as connection:
        response = connection.getresponse()
        server.process.send_signal(signal.SIGTERM)
        *chunks, end = events(response)
    assert ("".join(chunk["choices"][0]["text"] for chunk in chunks), end) == (expected.text, "[DONE]")
    wait_until(lambda: server.process.poll() is not None)
    assert (server.process.returncode, server.process.stdout.read()) == (0, b"")
    assert [word for word in ("decade", "fade", "s3cret") if word in server.log.read_text()] == []
