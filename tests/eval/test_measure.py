import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from dflash import Engine, OptionError, PromptError, SamplingParams, known
from dflash.eval import ComparisonError, compare, evaluate, load_run, save_run, summarize
from dflash.eval.fingerprint import checkpoint_hash
from dflash.eval.run import Span
from dflash.eval.text import format_run
from dflash.models.loading.source import Source
from dflash.prompts import PromptRecord
from dflash.runner.step import ModelStep
from dflash.sampling.sampler import Choices, Sampler
from tests.support import tiny
from tests.support.oracles import assert_idle, plain, plain_model, solo, traces
from tests.support.scripted import ScriptedProposer, script_target

TEXTS = ["abc", "fedfed", "cab", "e", "beef", "dd", "face"]
SHORT = SamplingParams(max_tokens=12)


def user(text):
    return {"role": "user", "content": text}


def test_each_request_equals_solo(pair):
    engine = pair.engine(max_batch=3)
    run = evaluate(engine, TEXTS, SHORT)
    prompts = [engine.pair.tokenizer.encode_chat([user(text)]) for text in TEXTS]
    assert traces(run.requests) == solo(pair, prompts, SHORT)
    assert [(r.prompt, r.prompt_tokens) for r in run.requests] == [(text, len(text) + 3) for text in TEXTS]
    assert_idle(engine)


def test_raw_leaves_the_template_out(pair):
    run = evaluate(pair.engine(), ["abc"], SHORT, raw=True)
    assert run.requests[0].token_ids == plain(pair.target, [0, 1, 2], 12)
    with pytest.raises(ComparisonError, match="template"):
        compare(run, evaluate(pair.engine(), ["abc"], SHORT))


def test_follow_ups_come_after_the_models_own_answer(pair):
    record = PromptRecord("q", (user("abc"),), follow_ups=("fe",), category="chat")
    first, second = evaluate(pair.engine(), [record], SHORT).requests
    chat = [user("abc"), {"role": "assistant", "content": first.text}, user("fe")]
    assert traces([second]) == traces(pair.engine().chat([chat], SHORT))
    assert (second.id, second.prompt, second.category) == ("q#2", "fe", "chat")


def test_few_requests_are_queued_at_a_time(pair, monkeypatch):
    engine, queued, step = pair.engine(max_batch=2), [], Engine.step
    monkeypatch.setattr(Engine, "step", lambda self: queued.append(self.stats().waiting) or step(self))
    assert len(evaluate(engine, TEXTS * 5, SamplingParams(max_tokens=2)).requests) == 35
    assert 0 < max(queued) <= 4


def test_sampled_answers_follow_neither_order_nor_batch(pair):
    params, texts = replace(SHORT, temperature=1.0), [*TEXTS, "abc"]
    run = evaluate(pair.engine(max_batch=1), texts, params)
    assert compare(run, evaluate(pair.engine(max_batch=5), texts[::-1], params)).different_texts == 0
    assert run.requests[0].token_ids != run.requests[-1].token_ids
    assert traces(evaluate(pair.engine(), texts, replace(params, seed=1)).requests) != traces(run.requests)


@pytest.mark.parametrize(
    ("prompts", "options", "error", "message"),
    [
        (["ab", "a" * 61], {}, PromptError, "prompt '2': it has 64 tokens"),
        ([PromptRecord("q", (user("a"),), ("b",) * 4)], {}, PromptError, "prompt 'q': with its earlier answers"),
        ([PromptRecord("q", (user("a"),), ("b",))], {"raw": True}, PromptError, "prompt 'q': it is a conversation"),
        ([PromptRecord("q", (user("a"),))] * 2, {}, PromptError, "two prompts have the id 'q'"),
        (["a", ""], {"raw": True}, PromptError, "prompt '2': it is empty"),
        ([], {}, PromptError, "no prompts"),
        ([3], {}, PromptError, "prompt 1 must be text"),
        (["a"], {"raw": True, "thinking": False}, OptionError, "thinking is for the chat template"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(pair, monkeypatch, prompts, options, error, message):
    monkeypatch.delattr(ModelStep, "prefill")
    with pytest.raises(error, match=message):
        evaluate(pair.engine(max_seq_len=64), prompts, SHORT, **options)


def test_a_run_that_could_not_be_compared_does_not_start(pair, monkeypatch):
    engine = pair.engine()
    base = evaluate(engine, TEXTS[:2], SHORT)
    monkeypatch.delattr(ModelStep, "prefill")
    for prompts, options, named in ((TEXTS[1:3], {}, "prompts differ"), (TEXTS[:2], {"thinking": False}, "thinking")):
        with pytest.raises(ComparisonError, match=named):
            evaluate(engine, prompts, SHORT, comparable_to=base, **options)


def test_max_seq_len_counts_only_where_it_can_cut(pair):
    base, roomy, tight = (evaluate(pair.engine(max_seq_len=n), ["abc"], SHORT) for n in (None, 18, 17))
    assert not compare(base, roomy).regression
    with pytest.raises(ComparisonError, match="max_seq_len"):
        compare(base, tight)


def test_thinking_defaults_to_what_the_drafter_was_trained_for(pair, tmp_path):
    published = shutil.copytree(pair.draft, tmp_path / "Qwen3-4B-DFlash-b16")
    runs = [evaluate(pair.engine(draft=draft), ["abc"], SHORT) for draft in (pair.draft, published)]
    runs.append(evaluate(pair.engine(draft=published), ["abc"], SHORT, thinking=True))
    assert [(run.settings["thinking"], run.requests[0].prompt_tokens) for run in runs] == [
        (None, 6),
        (False, 7),
        (True, 6),
    ]


def test_known_pairs_by_id_and_by_folder(tmp_path):
    (snapshot := tmp_path / "models--z-lab--Qwen3-8B-DFlash-b16" / "snapshots" / "0a1b").mkdir(parents=True)
    assert known.by_target("qwen/qwen3.5-4b").drafter == "z-lab/Qwen3.5-4B-DFlash"
    assert known.by_drafter(f"{snapshot}/").target == "Qwen/Qwen3-8B"
    assert known.by_target("someone/Qwen3-4B") is known.by_drafter(str(tmp_path)) is None


def test_a_target_is_known_by_its_content(pair, tmp_path):
    def of(folder):
        return checkpoint_hash(Source(str(folder), "target"))

    sharded = tiny.write_target(tmp_path / "sharded", shard_size="20KB")
    assert of(sharded) == of(pair.target) != of(tiny.write_target(tmp_path / "other", seed=8))
    tiny.edit_config(sharded, transformers_version="9")
    assert of(sharded) == of(pair.target)
    tiny.edit_config(sharded, rms_norm_eps=0.1)
    assert of(sharded) != of(pair.target)


def test_stored_hashes_never_change(pair, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3"}')
    save_file({"large": torch.arange(2e5), "small": torch.ones(3)}, tmp_path / "model.safetensors")
    run = evaluate(pair.engine(), ["abc"], replace(SHORT, max_tokens=1))
    hashes = checkpoint_hash(Source(str(tmp_path), "target")), run.settings["template"], run.requests[0].prompt_hash
    assert (*hashes, run.settings["prompts"]["hash"]) == (
        "8d296ecb60b9f4f7",
        "2ebabc5bd2b94a1a",
        "1724698c7712fe09",
        "216d9b46e64dfada",
    )
    weights = load_file(tmp_path / "model.safetensors")
    weights["large"][-1] = 0
    save_file(weights, tmp_path / "model.safetensors")
    assert checkpoint_hash(Source(str(tmp_path), "target")) != hashes[0]


@pytest.mark.parametrize(
    ("answer", "accepted", "params", "spans"),
    [
        ("abcdefgh", [2], {}, [("a", False), ("bc", True), ("d", False), ("ef", True), ("g", False), ("h", None)]),
        ("abcde", [3], {}, [("a", False), ("bcd", True), ("e", False)]),
        ("abc", [3], {}, [("a", False), ("b", True), ("c", None)]),
        ("a日b語cd", [3], {}, [("a", False), ("日", True), ("b", False), ("語", True), ("c", False), ("d", None)]),
        ("abc日", [3], {}, [("a", False), ("bc", True), ("日", False)]),
        ("abcdefgh", [3], {"stop": "de"}, [("a", False), ("bc", True)]),
        ("abcdefgh", [3], {"stop_token_ids": [ord("d")]}, [("a", False), ("bc", True)]),
    ],
)
def test_the_answer_is_cut_into_drafted_and_corrected(byte_pair, monkeypatch, answer, accepted, params, spans):
    text = list(f">{answer}....".encode())
    script_target(monkeypatch, text)
    engine = byte_pair.engine(ScriptedProposer(text, accepted))
    limit = len(answer.encode())
    (result,) = evaluate(engine, [">"], SamplingParams(max_tokens=limit, **params), raw=True).requests
    assert result.spans == [Span(*span) for span in spans]


def test_speedup_finds_the_same_text(pair, tmp_path):
    run = evaluate(pair.engine(), TEXTS[:3], SHORT, speedup=True)
    assert (run.speedup.plain_tokens, run.speedup.differences) == (36, {})
    assert summarize(run).speedup == pytest.approx(run.speedup.plain_seconds / run.seconds)
    save_run(run, tmp_path / "run.json")
    assert load_run(tmp_path / "run.json") == run
    with pytest.raises(OptionError, match="needs a drafter"):
        evaluate(pair.engine(draft=None), TEXTS, SHORT, speedup=True)


def test_a_corrupted_text_shows_its_first_difference_and_margin(pair, monkeypatch):
    choose, prompt = Sampler.choose, [0, 1, 2]

    def corrupt(self, head, hidden, slots, positions, *rest):
        tokens, _ = choose(self, head, hidden, slots, positions, *rest)
        return Choices(tokens.where(positions != 7, (tokens + 1) % 6) if len(hidden) > len(slots) else tokens)

    monkeypatch.setattr(Sampler, "choose", corrupt)
    engine, right = pair.engine(), plain(pair.target, prompt, 12)
    run = evaluate(engine, ["abc"], SHORT, raw=True, speedup=True)
    found = run.speedup.differences["1"]
    logits = plain_model(pair.target)(torch.tensor([prompt + right[:5]])).logits[0, -1]
    assert (found.position, found.expected, found.token) == (5, right[5], (right[5] + 1) % 6)
    assert found.margin == pytest.approx(float(logits[found.expected] - logits[found.token]), abs=1e-4)
    assert f"1: from token 5, logit margin {found.margin:.4f}" in format_run(run)


def test_an_interrupt_leaves_the_run_file_and_the_engine_intact(pair, cli, tmp_path, monkeypatch):
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(TEXTS))
    (out := tmp_path / "run.json").write_text("the last run")
    calls, step = iter(range(10**6)), ModelStep.decode

    def interrupted(*arguments):
        if next(calls) in (5, 10):
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(ModelStep, "decode", interrupted)
    assert cli("eval", *pair.flags, "--prompts", prompts, "--out", out)[0] == 130
    assert (out.read_text(), len(list(tmp_path.iterdir()))) == ("the last run", 2)
    engine = pair.engine(max_batch=2)
    with pytest.raises(KeyboardInterrupt):
        evaluate(engine, TEXTS, SHORT)
    assert traces(evaluate(engine, TEXTS, SHORT).requests) == traces(evaluate(pair.engine(), TEXTS, SHORT).requests)
