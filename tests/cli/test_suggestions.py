"""An error suggests the next step, and never a name that means something else."""

import pytest

from dflash import Engine, OptionError, checks
from dflash.cli.commands.generate import COMMAND
from dflash.config import EngineOptions

KEYS = [flag.key for flag in COMMAND.flags]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("temprature", "temperature"),
        ("tempertuer", "temperature"),
        ("temp", "temperature"),
        ("max_token", "max_tokens"),
        ("mxa_tokens", "max_tokens"),
        ("maxTokens", "max_tokens"),
        ("max_new_tokens", "max_tokens"),
        ("min_new_tokens", "min_tokens"),
        ("topk", "top_k"),
        ("TOP-P", "top_p"),
        ("max_model_len", "max_seq_len"),
        ("max_seq_length", "max_seq_len"),
        ("tensor_parallel_size", "tensor_parallel"),
        ("enable_thinking", "thinking"),
        ("repeat_penalty", "repetition_penalty"),
        ("stop_sequences", "stop"),
        ("drafter", "draft"),
    ],
)
def test_a_slip_or_another_engines_name_gets_a_suggestion(typed, meant):
    with pytest.raises(OptionError, match=f"did you mean '{meant}'"):
        checks.known_keys("key", [typed], KEYS)


@pytest.mark.parametrize(
    "typed",
    [
        *("min_batch", "min_prefill_tokens", "min_seq_len", "max_p", "top_a", "top_n", "min_k", "typical_p"),
        *("no_prefix_caching", "disable_prefix_caching", "nondeterministic", "non_deterministic", "unthinking"),
        *("draft_logprobs", "length_penalty", "skip_special_tokens", "pipeline_parallel", "eos", "", "size"),
    ],
)
def test_another_thing_is_called_unsupported(typed):
    with pytest.raises(OptionError, match="is not supported") as refusal:
        checks.known_keys("key", [typed], KEYS)
    assert "did you mean" not in str(refusal.value)


def test_no_name_is_offered_for_its_sibling():
    for key in KEYS:
        with pytest.raises(OptionError, match="is not supported"):
            checks.known_keys("key", [key], [other for other in KEYS if other != key])


@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("--min-batch", "It is not supported by `dflash generate`."),
        ("--top-a=1", "It is not supported by `dflash generate`."),
        ("--max-token", "Did you mean --max-tokens?"),
        ("--no-thinkng", "Did you mean --no-thinking?"),
        ("--disable-prefix-caching", "Did you mean --no-prefix-caching?"),
        ("--enable-prefix-caching", "Did you mean --prefix-caching?"),
        ("--max_tokens", "Did you mean --max-tokens?"),
    ],
)
def test_unknown_flags(cli, flag, advice):
    code, _, err = cli("generate", "a", flag, "3")
    assert (code, err.endswith(f". {advice}\n")) == (2, True), err


@pytest.mark.parametrize("word", ["none", "None", "off", "false"])
def test_a_word_for_none_decodes_plainly(cli, pair, tmp_path, monkeypatch, word):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (tmp_path / "c.yaml").write_text(f"draft: {word}")
    flags = "generate", "abc", "--model", pair.target, "--device", "cpu", "--max-tokens", 20
    for how in (["--draft", word], ["--draft", word, "--no-draft"], ["--config", tmp_path / "c.yaml"]):
        assert "acceptance length 1.00" in cli(*flags, *how)[1]
    assert Engine(pair.target, draft=word, device="cpu").pair.drafter is None


def test_a_folder_of_that_name_is_a_drafter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "none").mkdir()
    assert EngineOptions(draft="none").draft == "none"


def test_other_ways_to_ask_for_none_are_told_how(cli):
    assert "or pass --no-draft (decode plainly)" in cli("generate", "a", "--draft", "")[2]
    assert "or pass --no-steps" in cli("train", "--steps", "none")[2]
    with pytest.raises(OptionError, match=r"or pass draft=None \(decode plainly\)"):
        Engine(draft=False)


def test_a_lora_is_an_adapter(cli):
    code, _, error = cli("generate", "a", "--lora", "mine")
    assert code == 2
    assert "--adapter" in error
