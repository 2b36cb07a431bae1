"""`--base-url` with a real pair behind it: our own server, and a mock that serves our engine's answers."""

import shutil

import pytest

pytest.importorskip("httpx2")

from dflash import SamplingParams
from dflash.eval import Server, check, evaluate, save_run
from dflash.eval.doctor import diagnose
from dflash.prompts import PromptRecord
from tests.eval import mock_servers as mocks
from tests.serve.servers import on_thread, user
from tests.support import faults, tiny
from tests.support.oracles import traces
from tests.support.trained import BLOCK_SIZE, trained_prompts

PROMPTS, PARAMS = trained_prompts(3), SamplingParams(max_tokens=40)


@pytest.fixture(scope="module")
def engine(trained_pair):
    return trained_pair.engine(max_batch=4)


@pytest.fixture(scope="module")
def baseline(engine):
    return evaluate(engine, PROMPTS, PARAMS)


def found(diagnosis):
    return {finding.name: finding.cause for finding in diagnosis.findings if finding.cause}


def test_a_remote_run_gives_a_local_runs_emitted(trained_pair, engine):
    talks = [PromptRecord(text, tuple(user(text)), (PROMPTS[0],)) for text in PROMPTS]
    params = SamplingParams(max_tokens=12, temperature=0.8, stop="kl")
    local = evaluate(engine, talks, params)
    with (
        on_thread(trained_pair.engine(), {"top_k": 1}, api_key="k") as own,
        Server(own.url, api_key="k", concurrency=3) as server,
    ):
        remote = evaluate(server, talks, params)
    assert traces(remote.requests) == traces(local.requests)
    assert [(r.text, r.checked_drafts) for r in remote.requests] == [(r.text, r.checked_drafts) for r in local.requests]
    assert (remote.settings["block_size"], check(remote, baseline=local, tolerance=0).passed) == (BLOCK_SIZE, True)


def test_padding_sent_to_slot_zero_shows_under_load_and_is_the_engines(
    cli, trained_pair, baseline, tmp_path, monkeypatch
):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    save_run(baseline, tmp_path / "base.json")
    faults.send_padding_to_slot_zero(monkeypatch)
    faulty, step = trained_pair.engine(max_batch=4), {}

    def once_all_have_come(**keywords):
        """Holds the first of several requests back, so that they are one batch whatever the threads do."""
        if faulty.core.current_stats().waiting >= step["wanted"]:
            step["wanted"] = 0
            return step["own"](**keywords)
        return None

    step.update(own=faulty.core.step, wanted=0)
    faulty.core.step = once_all_have_come
    with on_thread(faulty) as own:
        flags = (
            "--base-url",
            own.url,
            "--prompts",
            tmp_path / "prompts.txt",
            "--max-tokens",
            40,
            "--out",
            tmp_path / "run",
        )
        assert cli("check", *flags, "--baseline", tmp_path / "base.json")[0] == 0
        step["wanted"] = 3
        code, out, _ = cli("check", *flags, "--baseline", tmp_path / "base.json", "--concurrency", 3)
        assert code == 1
        assert "0 of 3 texts differ" in out
        assert any(f"collapsed: {name}\n" in out for name in "123"), out
        step["wanted"] = 3
        code, out, _ = cli("doctor", *flags, *trained_pair.flags, "--concurrency", 3)
    assert (code, "diagnosis: engine fault" in out, "padding disturbs real requests" in out) == (1, True, True), out


def served(run, shape):
    answers = {
        r.prompt: mocks.Answer(r.token_ids, [count - 1 for count in r.emitted], r.text, r.prompt_tokens)
        for r in run.requests
    }
    return mocks.serving(shape, answers, drafts=BLOCK_SIZE - 1)


def examined(engine, run, shape, **options):
    prompts = [request.prompt for request in run.requests]
    with served(run, shape) as mock, Server(mock.url, **options) as server:
        return diagnose(engine, prompts, PARAMS, reference=prompts, server=server)


@pytest.mark.parametrize(("shape", "concurrency"), [(mocks.vllm, 3), (mocks.tensorrt_average, 1)])
def test_a_sound_server_is_not_blamed(engine, baseline, shape, concurrency):
    diagnosis = examined(engine, baseline, shape, concurrency=concurrency)
    served_figure, _, local_figure = next(f.evidence for f in diagnosis.findings if f.name == "rescoring").partition(
        " on the server, "
    )
    assert (str(diagnosis).splitlines()[-1], local_figure[:4]) == ("diagnosis: nothing found", served_figure)


def test_wrong_taps_are_the_engines_unless_the_checkpoint_has_them_too(trained_pair, engine, tmp_path):
    draft = shutil.copytree(trained_pair.draft, tmp_path / "draft")
    tiny.edit_config(draft, dflash_config={"target_layer_ids": [0, 1], "mask_token_id": 0})
    shifted = trained_pair.engine(draft=draft)
    run = evaluate(shifted, trained_prompts(4), PARAMS)
    diagnosis = examined(engine, run, mocks.vllm)
    assert (found(diagnosis), "as if its taps were [0, 1]" in str(diagnosis)) == ({"rescoring": "engine"}, True)
    assert "bug in dflash-engine" not in str(diagnosis)
    assert found(examined(shifted, run, mocks.vllm)) == {"taps": "checkpoint"}


@pytest.mark.parametrize(
    ("change", "cause", "said"),
    [
        (lambda answer: answer._replace(accepted=[]), "engine", "the server reported none"),
        (lambda answer: answer._replace(token_ids=answer.token_ids[::-1]), "engine", "not the target's own"),
        (lambda answer: answer._replace(prompt_tokens=99), None, "99 tokens on the server"),
        (lambda answer: answer._replace(accepted=[12] * 3), None, "it accepts more"),
    ],
)
def test_a_server_that_is_not_set_up_alike(engine, baseline, change, cause, said):
    with served(baseline, mocks.sglang) as mock, Server(mock.url) as server:
        mock.answers = {prompt: change(answer) for prompt, answer in mock.answers.items()}
        diagnosis = diagnose(engine, PROMPTS, PARAMS, reference=PROMPTS, server=server)
    assert (diagnosis.cause, diagnosis.inconclusive, said in str(diagnosis)) == (cause, cause is None, True)
