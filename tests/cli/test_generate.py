"""`dflash generate`, and what every command does with bad input."""

import re
import shutil
from dataclasses import fields

import pytest
import torch
from safetensors.torch import load_file, save_file

from dflash import Engine, KvCacheConfig, SamplingParams, __version__
from dflash.cli.commands.generate import COMMAND
from dflash.config import EngineOptions

PARAMS = SamplingParams(max_tokens=30)
CHAIN = "--speculation", "chain"  # the steps of "auto" follow the clock
USER = {"role": "user", "content": "abc"}


@pytest.mark.parametrize(
    ("flags", "prompt", "params", "template"),
    [
        ([], [USER], {}, {}),
        (["--raw"], "abc", {}, {}),
        (["--system", "fe"], [{"role": "system", "content": "fe"}, USER], {}, {}),
        (["--no-thinking"], [USER], {}, {"enable_thinking": False}),
        (
            ["--temperature", "2", "--top-k", "4", "--seed", "-3"],
            [USER],
            {"temperature": 2, "top_k": 4, "seed": -3},
            {},
        ),
        (["--stop", "zz", "--stop", "f"], [USER], {"stop": "f"}, {}),
    ],
)
def test_prints_what_the_engine_gives(cli, pair, flags, prompt, params, template):
    *_, last = pair.engine().stream(prompt, SamplingParams(max_tokens=30, **params), **template)
    done = last.completion
    code, out, err = cli("generate", "abc", *pair.flags, *CHAIN, "--max-tokens", 30, *flags)
    text, figures = out.split("\n\n")
    assert (code, text, err) == (0, done.text, "")
    assert figures.startswith(f"{len(done.token_ids)} tokens ({done.finish_reason})")
    assert re.search(rf"acceptance length {done.acceptance_length:.2f}, \d+\.\d tokens/s\n", figures)


def test_without_a_drafter_and_without_a_step(cli, pair):
    text = pair.engine().generate(["abc"], PARAMS)[0].text
    flags = ["generate", "abc", "--raw", "--model", pair.target, "--no-draft", "--device", "cpu", "--max-tokens"]
    assert cli(*flags, 30)[1].startswith(f"{text}\n\n30 tokens (length), acceptance length 1.00")
    assert cli(*flags, 1) == (0, f"{text[0]}\n\n1 token (length)\n", "")


def test_a_grammar_a_bias_and_prompt_logprobs_are_flags(cli, pair):
    flags = "--regex", "[ab]{3}", "--stop-token-ids", 5, "--logit-bias", '{"1": 100}', "--prompt-logprobs", 0
    code, out, _ = cli("generate", "dec", "--raw", *pair.flags, *flags)
    text, *_, second, third = out.splitlines()
    assert (code, text, second[:5], third[:5]) == (0, "bbb", "'e' -", "'c' -")


def test_every_option_has_a_flag():
    names = {option.name for kind in (EngineOptions, KvCacheConfig, SamplingParams) for option in fields(kind)}
    assert {flag.key for flag in COMMAND.flags} >= names - {"kv_cache"} | {"kv_cache_dtype"}


def test_logprobs_are_listed_by_generate_and_refused_by_eval(cli, pair):
    (done,) = pair.engine().generate(["abc"], SamplingParams(max_tokens=3, logprobs=2))
    out = cli("generate", "abc", "--raw", *pair.flags, "--max-tokens", 3, "--logprobs", 2)[1]
    for line, token, entry in zip(out.splitlines()[-3:], done.token_ids, done.logprobs, strict=True):
        letters, figures = zip(*(cell.split() for cell in line.split("\t")), strict=True)
        assert letters == tuple(repr(chr(97 + own)) for own in (token, *entry.top))
        assert [*map(float, figures)] == pytest.approx([entry.logprob, *entry.top.values()], abs=1e-3)
    code, _, err = cli("eval", *pair.flags, "--logprobs", 2)
    assert (code, "--logprobs" in err) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([""], "the prompt is empty"),
        (["a" * 300], "max_seq_len"),
        (["a\udcff"], "not valid Unicode"),
        (["a", "--max-tokens", "many"], "--max-tokens must be a whole number, not 'many'"),
        (["a", "--temperature", "nan"], "temperature"),
        (["a", "--top-p", "0,9"], "--top-p must be a number"),
        (["a", "--pool-ratio", "0.8,0.3"], "pool_ratio must sum to 1"),
        (["a", "--stop-token-ids", "1,6"], "stop_token_ids holds 6"),
        (["a", "--no-draft"], "contradict"),
        (["a", "--draft", "auto", "--no-lookup"], "--draft"),
        (["a", "--draft", "./absent"], "no such folder"),
        (["a", "--draft", ""], "--draft must be"),
        (["a", "--raw", "--system", "b"], "--system"),
        (["a", "--config", "absent.yaml"], "absent.yaml cannot be read"),
    ],
)
def test_bad_input_gives_one_message(cli, pair, arguments, words):
    code, out, err = cli("generate", *pair.flags, *arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("error: ")
    assert words in err


@pytest.mark.parametrize("arguments", [["generate"], ["generate", "a", "--max-token", "3"], ["generat"]])
def test_bad_usage(cli, arguments):
    code, out, err = cli(*arguments)
    assert (code, out, err.count("Error: ")) == (2, "", 1)


@pytest.mark.parametrize(("role", "name"), [("target", "model.norm.weight"), ("draft", "norm.weight")])
def test_nan_in_the_weights_is_reported(cli, pair, tmp_path, role, name):
    file = shutil.copytree(getattr(pair, role), tmp_path / role) / "model.safetensors"
    save_file({key: t * (torch.nan if key == name else 1) for key, t in load_file(file).items()}, file)
    flag = "--model" if role == "target" else "--draft"
    code, out, err = cli("generate", "abc", *pair.flags, *CHAIN, flag, file.parent, "--max-tokens", 5)
    if role == "target":
        assert (code, "the target's logits are not finite" in err) == (2, True)
    else:
        assert (code, "the drafter's logits were not finite in 4 steps" in out) == (0, True)


def test_ctrl_c_while_loading(cli, pair, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Engine, "from_options", interrupt)
    assert cli("generate", "abc", *pair.flags)[:2] == (130, "")


def test_version(cli):
    assert cli("--version") == (0, f"dflash-engine {__version__}\n", "")
