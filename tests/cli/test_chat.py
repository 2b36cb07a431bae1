"""`dflash chat`, with piped input and with a stand-in for the keyboard."""

import io
import re
import sys

import pytest

from dflash import SamplingParams
from dflash.cli.app import main
from dflash.eval import evaluate
from dflash.runner.step import ModelStep
from tests.support.ranks import launch
from tests.support.scripted import script_target

CHAIN = "--speculation", "chain", "--max-tokens", 20
PARAMS = SamplingParams(max_tokens=20)


class Keyboard(io.StringIO):
    """A line of `^C` stands for that key at the prompt."""

    def isatty(self):
        return True

    def readline(self):
        if (line := super().readline()) == "^C\n":
            raise KeyboardInterrupt
        return line


def stdin_of(given):
    """Bytes are piped, and text is typed."""
    return io.TextIOWrapper(io.BytesIO(given)) if isinstance(given, bytes) else Keyboard(given)


@pytest.fixture
def chat(cli, pair, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(given, *flags, pair=pair):
        monkeypatch.setattr(sys, "stdin", stdin_of(given))
        return cli("chat", *pair.flags, *CHAIN, *flags)

    return run


def answers(out):
    return out.split("\n\n")[:-1:2]


def replies(pair, texts, params=PARAMS, system=None, **template):
    engine, messages, done = pair.engine(), [{"role": "system", "content": system}] if system else [], []
    for text in texts:
        messages.append({"role": "user", "content": text})
        done += engine.chat([messages], params, **template)
        messages.append({"role": "assistant", "content": done[-1].text})
    return done


@pytest.mark.parametrize("given", [b"abc\nfe\n", b"\xef\xbb\xbfabc\r\n\r\nfe", "abc\n^C\n \nfe\n/exit\nd\n"])
def test_each_answer_follows_the_conversation(chat, pair, given):
    code, out, _ = chat(given, "--system", "dd", "--no-thinking", "--temperature", 1, "--seed", 3)
    done = replies(pair, ["abc", "fe"], SamplingParams(20, temperature=1, seed=3), "dd", enable_thinking=False)
    assert (code, answers(out)) == (0, [one.text for one in done])
    shown = re.findall(r"20 tokens \(length\), acceptance length (\S+), \d+\.\d tokens/s", out)
    assert shown == [f"{one.acceptance_length:.2f}" for one in done]


def test_undo_and_clear(chat, pair):
    first, second = (one.text for one in replies(pair, ["abc", "fe"]))
    assert answers(chat(b"abc\nfe\n/undo\nfe\n/clear\nabc\n")[1]) == [first, second, second, first]


@pytest.mark.parametrize("stop", [[], ["--stop", "abz", "--stop", "cz", "--stop", "dz", "--stop", "ez"]])
def test_the_drafted_characters_are_green(chat, pair, monkeypatch, stop):
    (request,) = evaluate(pair.engine(), ["abc"], PARAMS).requests
    expected = "".join(span.text.upper() if span.drafted else span.text for span in request.spans)
    assert expected not in (request.text, request.text.upper())
    monkeypatch.setenv("FORCE_COLOR", "1")
    (answer,) = answers(chat(b"abc", *stop)[1])
    assert re.sub(r"\x1b\[32m(\w+)\x1b\[0m", lambda green: green[1].upper(), answer) == expected
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in chat(b"abc")[1]


def interrupt_at(monkeypatch, *steps):
    decode, calls = ModelStep.decode, []

    def interrupted(*arguments, **keywords):
        calls.append(None)
        if len(calls) in steps:
            raise KeyboardInterrupt
        return decode(*arguments, **keywords)

    monkeypatch.setattr(ModelStep, "decode", interrupted)


@pytest.mark.parametrize("given", ["abc\nfe\n", b"abc\nfe\n"])
def test_ctrl_c_stops_an_answer_and_keeps_the_conversation(chat, pair, monkeypatch, given):
    interrupt_at(monkeypatch, 4)
    code, out, _ = chat(given)
    stopped, following = answers(out)
    whole = replies(pair, ["abc"])[0].text
    assert (code, whole.startswith(stopped), 2 < len(stopped) < len(whole)) == (0, True, True)
    assert f"{len(stopped)} tokens (abort), acceptance length" in out
    roles = ("user", "abc"), ("assistant", stopped), ("user", "fe")
    (done,) = pair.engine().chat([[{"role": role, "content": text} for role, text in roles]], PARAMS)
    assert (following, f"(length), acceptance length {done.acceptance_length:.2f}" in out) == (done.text, True)


def test_a_second_ctrl_c_ends_a_pipe(chat, monkeypatch):
    interrupt_at(monkeypatch, 4, 8)
    code, out, _ = chat(b"a\nb\nc\n")
    assert (code, len(answers(out))) == (130, 2)


def test_a_full_context(chat, pair):
    code, out, err = chat(b"abc\nfe\nd\nd\n", "--max-seq-len", 40)
    assert (code, len(answers(out))) == (2, 2)
    assert "The context of 40 tokens is full; make room with /undo or /clear" in err
    assert "error: the context is full: it holds 40 tokens, and this takes 45; shorten the message, or make room" in err
    code, out, err = chat("a" * 50 + "\nabc\n", "--max-seq-len", 40)
    assert (code, answers(out)) == (0, [replies(pair, ["abc"])[0].text])
    assert "shorten the message, or raise --max-seq-len" in err


def test_the_models_text_cannot_drive_the_terminal(chat, cli, byte_pair, monkeypatch):
    prompt = byte_pair.engine().chat([[{"role": "user", "content": "a"}]], SamplingParams(1))[0].prompt_token_ids
    script_target(monkeypatch, [*prompt, *"\x1b[2J\a\r\x9bé\tb".encode(), 257])
    shown = "\\x1b[2J\\x07\\x0d\\x9bé\tb"
    assert answers(chat(b"a", pair=byte_pair)[1]) == [shown]
    assert cli("generate", "a", *byte_pair.flags)[1].startswith("\x1b[2J")  # a file gets the text as it is
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert cli("generate", "a", *byte_pair.flags)[1].startswith(shown)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_piped_bytes_that_are_not_utf_8(chat, encoding):
    assert chat("café\n".encode(encoding)) == (2, "", "error: line 1 of the input is not UTF-8 text\n")


def test_refusals_come_before_the_first_message(chat):
    assert "shorten the message" in chat("", "--system", "a" * 50, "--max-seq-len", 40)[2]
    assert "needs 2 ranks" in chat("a\n", "--tensor-parallel", 2)[2]


def chat_as_rank(rank, inputs, flags):
    """Only the first rank has any input."""
    codes = []
    for given in inputs:
        sys.stdin = stdin_of(given[:0] if rank else given)
        with pytest.raises(SystemExit) as stop:
            main(["chat", *map(str, flags)])
        codes.append(stop.value.code)
    return codes


def test_ranks_hold_the_conversation_that_one_process_does(chat, pair):
    """A message that is too long costs a typed chat nothing, and ends a piped one."""
    typed = "abc\n" + "a" * 70 + "\nfe\n/undo\nd\n"
    inputs, flags = [typed, typed.encode(), b"abc\n\xff\n"], ["--max-seq-len", 64]
    alone = [chat(given, *flags) for given in inputs]
    first, second = launch(2, chat_as_rank, inputs, [*pair.flags, *CHAIN, *flags, "--tensor-parallel", 2])
    assert first.result == second.result == [code for code, *_ in alone] == [0, 2, 2], first.err
    speed = re.compile(r"[\d.]+ tokens/s")
    assert speed.sub("", first.out) == speed.sub("", "".join(out for _, out, _ in alone))
    assert re.findall("error: .*", first.err) == [re.search("error: .*", err)[0] for *_, err in alone]
    assert (second.out, second.err) == ("", "")
