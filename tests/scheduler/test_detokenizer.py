import pytest
from hypothesis import given
from hypothesis import strategies as st

from dflash.models.loading.source import Source
from dflash.models.tokenizer import Tokenizer
from dflash.scheduler.detokenizer import Detokenizer
from tests.support.tiny import END_OF_TURN

texts = st.text("ab é海🌊", max_size=20)


@pytest.fixture(scope="module")
def spelling(byte_pair):
    return Tokenizer.load(Source(str(byte_pair.target), "target")).token_bytes


def pieces_of(spelling, chunks, stops=(), prompt=b"x"):
    detokenizer = Detokenizer(spelling, list(prompt), stops)
    state, pieces = detokenizer.start, []
    for chunk in chunks:
        state, text = detokenizer.push(state, list(chunk))
        pieces.append(text)
    return [*pieces, detokenizer.push(state, [], final=True)[1]]


@given(texts, st.lists(texts.map(lambda text: text[:3]).filter(bool), max_size=3))
def test_the_pieces_are_the_text_up_to_the_first_stop_that_is_complete(spelling, text, stops):
    found = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    pieces = pieces_of(spelling, [[byte] for byte in text.encode()], stops)
    assert "".join(pieces) == (text[: min(found)[1]] if found else text)


@given(st.lists(st.binary(min_size=1, max_size=3), max_size=12))
def test_bytes_that_are_no_text_come_out_as_one_decoding_gives_them(spelling, chunks):
    assert "".join(pieces_of(spelling, chunks)) == b"".join(chunks).decode(errors="replace")


def test_a_character_that_the_prompt_began_is_completed(spelling):
    data = "a海b".encode()
    assert pieces_of(spelling, [data[2:]], prompt=data[:2]) == ["海b", ""]


@pytest.mark.parametrize(
    ("stop", "text"), [("<|im_end|>", "a"), ("a<|im_end|>b", ""), ("<|im_end|>c", "abc"), ("c", "ab")]
)
def test_a_stop_string_may_name_a_special_token(spelling, stop, text):
    assert "".join(pieces_of(spelling, [b"a", [END_OF_TURN], b"bc"], [stop])) == text
