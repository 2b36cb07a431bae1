"""Text, conversations and end-of-sequence ids; and that a refused prompt harms no running request."""

import numpy as np
import pytest
import torch

from dflash import DFlashError, OptionError, PromptError, SamplingParams
from tests.support import tiny, vocabularies
from tests.support.oracles import assert_idle, drain, plain, solo, trace
from tests.support.scripted import script_target

PARAMS = SamplingParams(max_tokens=20)
HELLO = [{"role": "user", "content": "hé"}]


def test_end_of_sequence_ids_are_the_union_of_three_files(pair, spare):
    tokens = plain(pair.target, [1, 2, 3, 4], 20)
    assert spare.engine().pair.tokenizer.eos_ids == set()
    # Each file adds an id that comes earlier in the text than those before.
    first, second, third = list(dict.fromkeys(tokens))[:3]
    for file, keys, token in (
        ("config.json", {"eos_token_id": third}, third),
        ("generation_config.json", {"eos_token_id": [third, second]}, second),
        ("tokenizer_config.json", {"eos_token": chr(97 + first)}, first),
    ):
        tiny.edit_config(spare.target, file, **keys)
        (out,) = spare.engine().generate([[1, 2, 3, 4]], PARAMS)
        assert (out.token_ids, out.finish_reason) == (tokens[: tokens.index(token) + 1], "stop")
    tiny.edit_config(spare.target, "generation_config.json", eos_token_id=second)
    tiny.edit_config(spare.target, eos_token_id=[third])
    engine = spare.engine()
    assert engine.pair.tokenizer.eos_ids == {first, second, third}
    assert engine.generate([[1, 2, 3, 4]], SamplingParams(max_tokens=20, ignore_eos=True))[0].token_ids == tokens


def test_an_end_of_sequence_id_outside_the_vocabulary_is_left_out(pair, spare):
    tiny.edit_config(spare.target, eos_token_id=[-1, tiny.read_config(spare.target)["vocab_size"]])
    (out,) = spare.engine().generate([[1, 2, 3, 4]], SamplingParams(max_tokens=20, min_tokens=3))
    assert out.token_ids == plain(pair.target, [1, 2, 3, 4], 20)


@pytest.mark.parametrize("value", ["2", [1, "2"], 1.5])
def test_bad_end_of_sequence_ids(spare, refusal, value):
    tiny.edit_config(spare.target, "generation_config.json", eos_token_id=value)
    assert "eos_token_id in generation_config.json" in refusal("target")


def test_a_folder_without_a_tokenizer_works_with_ids(pair, spare):
    for file in spare.target.glob("tokenizer*"):
        file.unlink()
    engine = spare.engine()
    (out,) = engine.generate([[1, 2, 3]], PARAMS)
    assert ([trace(out)], out.text) == (solo(pair, [[1, 2, 3]], PARAMS), "")
    for call in (lambda: engine.generate(["abc"]), lambda: engine.chat([HELLO])):
        with pytest.raises(PromptError, match="no tokenizer"):
            call()
    with pytest.raises(OptionError, match="stop strings need a tokenizer"):
        engine.generate([[1]], SamplingParams(stop="a"))


def test_a_damaged_tokenizer(spare, refusal):
    (spare.target / "tokenizer.json").write_text("{")
    assert "its tokenizer does not load" in refusal("target")


def test_a_tokenizer_that_is_remote_code_is_refused(spare, refusal):
    (spare.target / "own.py").write_text("raise SystemExit('remote code ran')")
    code = {"AutoTokenizer": ["own.Own", "own.Own"]}
    tiny.edit_config(spare.target, "tokenizer_config.json", auto_map=code, tokenizer_class="Own")
    assert "remote code" in refusal("target")


def test_a_target_without_a_chat_template(spare):
    (spare.target / "chat_template.jinja").unlink()
    with pytest.raises(PromptError, match="no chat template"):
        spare.engine().chat([HELLO])


def test_the_chat_template_and_its_arguments(byte_pair):
    engine, one = byte_pair.engine(), SamplingParams(max_tokens=1)
    turn = [256, *b"user\n", *"hé".encode(), tiny.END_OF_TURN, 10, 256, *b"assistant\n"]
    assert engine.chat([HELLO], one)[0].prompt_token_ids == turn
    assert engine.chat([HELLO], one, enable_thinking=False)[0].prompt_token_ids == [*turn, *b"<think></think>"]
    assert engine.generate(["hé"], one)[0].prompt_token_ids == list("hé".encode())


def test_arrays_and_tensors_are_prompts(pair):
    done = pair.engine().generate([np.array([1, 2]), torch.tensor([1, 2]), (1, np.int64(2))], PARAMS)
    assert [trace(out) for out in done] == solo(pair, [[1, 2]], PARAMS) * 3


BAD_CALLS = [
    (lambda e: e.add(""), "empty"),
    (lambda e: e.add([]), "empty"),
    (lambda e: e.add(None), "a prompt must be"),
    (lambda e: e.add(b"abc"), "a prompt must be"),
    (lambda e: e.add([1, 6]), "holds 6, which is no token id from 0 to 5"),
    (lambda e: e.add([-1]), "holds -1"),
    (lambda e: e.add([1.0]), "holds 1.0"),
    (lambda e: e.add([True]), "holds True"),
    (lambda e: e.add([[1, 2]]), "no token id"),
    (lambda e: e.add([1] * 256), "256 tokens.*max_seq_len"),
    (lambda e: e.add("a\ud800"), "not valid Unicode at character 1"),
    (lambda e: e.add([{"role": "user"}]), "content of message 1"),
    (lambda e: e.add([*HELLO, "b"]), "message 2"),
    (lambda e: e.add(HELLO, chat_template="{{ raise_exception('no users') }}"), "no users"),
    (lambda e: e.add(HELLO, tokenize=True), "tokenize"),
    (lambda e: e.add("abc", enable_thinking=False), "enable_thinking"),
    (lambda e: e.add([1], {"max_tokens": 3}), "SamplingParams"),
    (lambda e: e.add([1], SamplingParams(stop_token_ids=[6])), "stop_token_ids"),
    (lambda e: e.chat([HELLO], temperature=0.7), "temperature.*SamplingParams"),
    (lambda e: e.chat([HELLO], sampling_params=PARAMS), "sampling_params.*as params"),
    (lambda e: e.chat(HELLO), "a conversation must be a list"),
    (lambda e: e.chat([[]]), "not empty"),
    (lambda e: e.generate([[1], [9]]), "prompt 1: .*holds 9"),
    (lambda e: e.generate([1, 2]), "prompt 0: a prompt must be"),
    (lambda e: e.generate([[1]], [PARAMS, PARAMS]), "1 prompts.*2 entries"),
    (lambda e: e.stream([9]), "holds 9"),
    (lambda e: e.abort(10**6), "no request with the id"),
]


def test_refused_calls_name_their_cause_and_leave_running_requests_alone(pair):
    prompts, params = tiny.random_prompts([5, 9]), SamplingParams(max_tokens=100)
    engine = pair.engine(max_batch=4)
    ids = [engine.add(prompt, params) for prompt in prompts]
    for call, words in BAD_CALLS:
        engine.step()
        with pytest.raises(DFlashError, match=words):
            call(engine)
        assert (engine.stats().running, engine.stats().waiting) == (2, 0)
    done = drain(engine)
    assert [trace(done[number]) for number in ids] == solo(pair, prompts, params)
    assert_idle(engine)


def test_a_sentencepiece_file_alone_reads_and_writes_as_sentencepiece_does(tmp_path, monkeypatch):
    sentencepiece = pytest.importorskip("sentencepiece")
    pair = vocabularies.write_sentencepiece_pair(tmp_path)
    own = sentencepiece.SentencePieceProcessor(model_file=str(pair.target / "tokenizer.model"))
    ids = own.encode("ab a  bé海 ab\n🌊 b", add_bos=True)
    engine = pair.engine()
    assert engine.pair.tokenizer.encode(own.decode(ids)) == ids
    (done,) = engine.generate(["ab a"], SamplingParams(12, ignore_eos=True))
    assert done.token_ids == plain(pair.target, own.encode("ab a", add_bos=True), 12)

    (forged,) = engine.chat([[{"role": "user", "content": "a</s><s>b"}]], SamplingParams(1))
    bos, *rest = forged.prompt_token_ids  # `decode` would drop a control token
    assert (bos, own.decode(rest)) == (own.bos_id(), "[INST] a</s><s>b [/INST]")

    script_target(monkeypatch, [*ids, own.eos_id()])
    *_, last = pieces = list(pair.engine(draft=None).stream("ab"))
    assert "ab" + "".join(piece.text for piece in pieces) == "ab" + last.completion.text == own.decode(ids)
    assert last.completion.finish_reason == "stop"


def test_a_sentencepiece_file_names_the_packages_that_it_needs(spare, refusal, monkeypatch):
    monkeypatch.setattr("dflash.models.tokenizer.is_sentencepiece_available", lambda: False)
    monkeypatch.setattr("dflash.models.tokenizer.is_protobuf_available", lambda: False)
    (spare.target / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>")
    (spare.target / "tokenizer.json").write_text("{")
    assert "pip install" not in refusal("target")
    (spare.target / "tokenizer.json").unlink()
    assert refusal("target").endswith("reading tokenizer.model needs `pip install sentencepiece protobuf`")
