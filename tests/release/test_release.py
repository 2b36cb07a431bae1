"""What a release offered still works. Its folder holds files that its own commit wrote: never write them again."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from dflash import Engine
from dflash.bench.steps import StepTiming
from dflash.eval import load_run, save_run
from tests.release import surface
from tests.serve.servers import CHAT, TEXT, events, on_thread, user

RELEASE = Path(__file__).with_name("beba175")
SURFACE = json.loads((RELEASE / "surface.json").read_text())
SHARED_FIELDS = {
    "model": "tiny",
    "max_tokens": 4,
    "temperature": 0.5,
    "top_k": 3,
    "top_p": 0.9,
    "min_p": 0.1,
    "seed": 1,
    "stop": ["zz"],
    "stop_token_ids": [],
    "ignore_eos": True,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "n": 2,
    "return_token_ids": True,
    "user": "u",
    "metadata": {},
    "safety_identifier": "s",
    "prompt_cache_key": "k",
}


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(RELEASE, tmp_path / "release")


def assert_takes_the_same_calls(old, new):
    def positional(parameters):
        return [entry["name"] for entry in parameters if entry["kind"].startswith("POSITIONAL")]

    assert positional(new)[: len(positional(old))] == positional(old)
    now = {entry["name"]: entry for entry in new if not entry["kind"].startswith("VAR")}
    for entry in old:
        if not entry["kind"].startswith("VAR"):
            current = now.pop(entry["name"])
            assert current["required"] <= entry["required"], entry["name"]
            assert entry["required"] or current.get("default") == entry.get("default"), entry["name"]
    assert not [name for name, entry in now.items() if entry["required"]]


@pytest.mark.parametrize("path", SURFACE["python"])
def test_each_python_name(path):
    old, new = SURFACE["python"][path], surface.describe(surface.look_up(path))
    assert set(old.get("bases", ())) <= set(new.get("bases", ()))
    assert_takes_the_same_calls(old.get("parameters", []), new.get("parameters", []))
    for name, parameters in old.get("members", {}).items():
        assert (new["members"][name] is None) == (parameters is None), name
        assert_takes_the_same_calls(parameters or [], new["members"][name] or [])


@pytest.mark.parametrize("command", SURFACE["commands"])
def test_each_command_keeps_its_flags(command):
    assert set(SURFACE["commands"][command]) <= set(surface.commands()[command])


def test_the_attributes_that_only_an_open_engine_has(stored):
    with Engine(stored / "target", draft=stored / "drafter", device="cpu", max_batch=3) as engine:
        stats = engine.stats()
        assert (engine.options.max_batch, engine.block_size, engine.max_seq_len) == (3, 4, 256)
        assert (engine.pair.device.type, engine.pair.tokenizer.decode([0, 1])) == ("cpu", "ab")
    assert (stats.free_slots, stats.running, stats.waiting, stats.preemptions, stats.prefix_hit_tokens) == (
        3,
        0,
        0,
        0,
        0,
    )
    assert [(pool.name, pool.free_bytes == pool.bytes) for pool in stats.pools] == [("target", True), ("draft", True)]


def test_the_config_the_drafter_and_the_baseline_give_the_same_run(cli, stored):
    assert cli("check", "--config", stored / "gate.yaml", "--out", stored / "new.json")[0] == 0
    old, new = (load_run(stored / name) for name in ("run.json", "new.json"))
    assert new.requests == old.requests
    assert cli("compare", stored / "run.json", stored / "new.json")[0] == 0


def test_the_exit_codes(cli, stored):
    gate = "check", "--config", stored / "gate.yaml"
    assert [cli(*gate, *flags)[0] for flags in (("--min-acceptance", 3.9), ("--max-batch", 0))] == [1, 2]


def test_a_run_file_loses_nothing_when_it_is_saved_again(stored):
    save_run(load_run(stored / "run.json"), stored / "again.json")
    assert load_run(stored / "again.json") == load_run(stored / "run.json")
    old, again = (json.loads((stored / name).read_text()) for name in ("run.json", "again.json"))
    assert all(own.items() <= kept.items() for own, kept in zip(old["requests"], again["requests"], strict=True))


def test_an_unfinished_training_run_goes_on_from_its_checkpoint_and_answers(cli, stored):
    code, _, log = cli("train", "--config", stored / "train.yaml", "--resume")
    assert (code, "resuming after step 85" in log, "answers: writing" in log) == (0, True, False)
    resumed, unbroken = (load_file(stored / name / "model.safetensors") for name in ("unfinished", "drafter"))
    for name, tensor in unbroken.items():  # another processor may round the last steps differently
        assert (resumed[name].float() - tensor.float()).norm() < 0.02 * tensor.float().norm(), name


def test_the_bench_json_keeps_its_keys(cli, stored):
    models = "--model", stored / "target", "--draft", stored / "drafter", "--device", "cpu"
    assert cli("bench", *models, "--context", 16, "--steps", 2, "--json", stored / "new.json")[0] == 0
    old, new = (json.loads((stored / name).read_text()) for name in ("bench.json", "new.json"))
    assert old.keys() <= new.keys()
    assert old["results"][0].keys() <= new["results"][0].keys()
    assert StepTiming(**old["results"][0]).rows == new["results"][0]["rows"]


def test_the_routes_their_fields_and_the_metrics(stored):
    chat = {"messages": user("abc"), "max_completion_tokens": 4, "logprobs": True, "top_logprobs": 2}
    chat["chat_template_kwargs"] = {"enable_thinking": False}
    with on_thread(Engine(stored / "target", draft=stored / "drafter", device="cpu")) as server:
        for route, own in ((CHAT, chat), (TEXT, {"prompt": "abc", "logprobs": 2})):
            status, answer = server.ask(route, SHARED_FIELDS | own)
            assert (status, [len(choice["token_ids"]) for choice in answer["choices"]]) == (200, [4, 4])
            streamed = SHARED_FIELDS | own | {"stream": True, "stream_options": {"include_usage": True}}
            *_, usage, end = events(server.send(route, streamed).getresponse())
            assert (usage["usage"]["completion_tokens"], end) == (8, "[DONE]")
        statuses = [server.ask(route)[0] for route in ("/v1/models", "/v1/models/tiny", "/health", "/nothing")]
        assert statuses == [200, 200, 200, 404]
        assert set((RELEASE / "metrics.txt").read_text().split()) <= {key.split()[0] for key in server.metrics()}
