"""Prompt plus answer is the whole text: streamed, whole, and as the tokenizer itself decodes it."""

import random
from itertools import accumulate

import pytest

from dflash import SamplingParams
from dflash.eval import evaluate
from dflash.prompts import PromptRecord
from dflash.train.answers import AnswerSettings, Job
from dflash.train.writer import _dialogue
from tests.support import vocabularies
from tests.support.scripted import ScriptedProposer, script_target

WORDS = " ", "  ", "a", " a", "ab", " ab", "é", " é", "海", "🌊", "\n", "\ufffd", "<think>", "<s>", "<|im_end|>"


@pytest.fixture(scope="module", params=vocabularies.KINDS, ids=lambda kind: kind.__name__)
def pair(request, tmp_path_factory):
    return vocabularies.write_pair(tmp_path_factory.mktemp("kind"), request.param)


def own_decoding(backend, ids, special=False):
    return backend.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)


def whole_characters(backend, ids):
    """For each number of tokens, the tokenizer's own text of the characters that are complete by then."""
    whole = own_decoding(backend, ids)
    texts = [own_decoding(backend, ids[:count]) for count in range(len(ids) + 1)]
    # A character that is cut is decoded as U+FFFD. With byte fallback, so are the bytes before it.
    return list(accumulate(texts, lambda last, text: text if whole.startswith(text) else last))


def answers(engine, prompt, params):
    pieces = list(engine.stream(prompt, params))
    (whole,) = engine.generate([prompt], params)
    assert "".join(piece.text for piece in pieces) == pieces[-1].completion.text == whole.text
    return whole


def test_any_split_cap_and_stop(pair, monkeypatch):
    choose, ids = random.Random(0), []
    script_target(monkeypatch, ids)
    backend = pair.engine(draft=None).pair.tokenizer.backend
    for _ in range(8):
        words = choose.choices([word for word in WORDS if word != "\ufffd"], k=14)
        ids[:] = backend.encode("".join(words))
        complete = whole_characters(backend, ids)
        proposer = ScriptedProposer(ids, [3, 0, 2, 1])
        engine = pair.engine(proposer, draft=None, max_seq_len=96)
        for split in (1, *choose.choices(range(1, len(ids) - 1), k=4)):
            cap = choose.randint(1, len(ids) - split)
            before, text = complete[split], complete[-1][len(complete[split]) :]
            starts = choose.choices(range(len(text)), k=choose.randint(0, 2)) if text else []
            stops = [text[start : start + choose.randint(1, 4)] + choose.choice(["", "", "z"]) for start in starts]
            done = answers(engine, ids[:split], SamplingParams(max_tokens=cap, stop=stops))

            said = [so_far[len(before) :] for so_far in complete[split : split + cap + 1]]
            count = next((n for n, so_far in enumerate(said) if any(stop in so_far for stop in stops)), cap)
            hits = [said[count].index(stop) for stop in stops if stop in said[count]]
            is_cut = not hits and own_decoding(backend, ids[: split + count]) != complete[split + count]
            assert done.text == said[count][: min(hits, default=None)] + ("\ufffd" if is_cut else "")
            assert (done.token_ids, done.finish_reason) == (ids[split : split + count], "stop" if hits else "length")


def test_decode_and_the_detokenizer_agree_with_the_tokenizer_on_many_texts(pair):
    choose, inputs = random.Random(1), pair.engine(draft=None).core.inputs
    backend = inputs.tokenizer.backend
    for _ in range(300):
        ids = backend.encode("".join(choose.choices(WORDS, k=choose.randint(1, 8))))
        ids.insert(choose.randint(1, len(ids)), vocabularies.SIZE - 1)  # a token of the target's padding
        whole, split = own_decoding(backend, ids), choose.randint(1, len(ids))
        detokenizer = inputs.request(ids[:split], None).detokenizer
        state, text = detokenizer.start, inputs.tokenizer.decode(ids[:split])
        if state.undecoded:
            text = text.removesuffix("\ufffd")
        for token in ids[split:]:
            state, new = detokenizer.push(state, [token])
            text += new
        assert text == inputs.tokenizer.decode(ids) == whole


@pytest.mark.parametrize(
    ("stop", "text"),
    [("<|im_end|>", " ab海"), ("海<|im_end|>", " ab"), ("<|im_start|>", " ab海b"), ("z", " ab海ba")],
)
def test_a_special_token_as_a_stop_string(pair, monkeypatch, stop, text):
    script_target(monkeypatch, ids := [])
    engine = pair.engine(draft=None)
    backend = engine.pair.tokenizer.backend
    ids += backend.encode("a ab海") + backend.convert_tokens_to_ids(["<|im_end|>", "b", "<|im_start|>", "a", "</s>"])
    done = answers(engine, "a", SamplingParams(stop=stop))
    assert (done.text, done.finish_reason) == (text, "stop")


def test_a_cut_character_ends_the_same_at_a_stop_token_and_at_its_spelling(pair, monkeypatch):
    script_target(monkeypatch, ids := [])
    engine = pair.engine(draft=None)
    backend = engine.pair.tokenizer.backend
    ids += backend.encode("a海🌊")[:-1] + backend.convert_tokens_to_ids(["<|im_end|>"])
    for params in (SamplingParams(stop="<|im_end|>"), SamplingParams(stop_token_ids=ids[-1:])):
        assert answers(engine, "a", params).text == "海\ufffd"


def test_a_raw_prompt_gets_one_bos(pair):
    engine = pair.engine(draft=None)
    backend = engine.pair.tokenizer.backend
    for text, leading in (("a", 1), ("<s>a", 1), ("<s><s>a", 2), ("<s>", 1), ("a<s>", 1)):
        (done,) = engine.generate([text], SamplingParams(max_tokens=1))
        assert done.prompt_token_ids[:leading] == [backend.bos_token_id] * leading
        assert done.prompt_token_ids.count(backend.bos_token_id) == text.removeprefix("<s>").count("<s>") + 1


def test_the_next_turn_holds_the_answer_as_the_target_wrote_it(pair, monkeypatch):
    script_target(monkeypatch, ids := [])
    engine = pair.engine(draft=None)
    tokenizer, backend = engine.pair.tokenizer, engine.pair.tokenizer.backend
    record = PromptRecord("1", ({"role": "user", "content": "a"},), follow_ups=("b",))
    first = tokenizer.encode_chat(record.messages)
    answer = backend.encode("b ab海", add_special_tokens=False)[len(backend.encode("b", add_special_tokens=False)) :]
    ids += [*first, *answer, backend.eos_token_id]
    prompts, add = [], engine.add
    monkeypatch.setattr(engine, "add", lambda prompt, params: prompts.append(prompt) or add(prompt, params))
    run = evaluate(engine, [record], SamplingParams(max_tokens=10))
    assert run.requests[0].text == " ab海"
    assert prompts[1][: len(first) + len(answer)] == first + answer

    dialogue = _dialogue(Job(record, 0, None), tokenizer, AnswerSettings(False, None, 10), 200)
    prompt, params = next(dialogue)
    assert dialogue.send(engine.generate([prompt], params)[0])[0] == prompts[1]
