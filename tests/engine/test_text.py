from hypothesis import given
from hypothesis import strategies as st

from dflash.engine.text import TextStream

texts = st.text("ab é海🌊", max_size=20)


def decode(ids):
    return bytes(ids).decode(errors="replace")


@given(texts, st.lists(texts.map(lambda text: text[:3]).filter(bool), max_size=3))
def test_the_pieces_are_the_text_up_to_the_first_stop_that_is_complete(text, stops):
    stream, pieces = TextStream(decode, stops), []
    for byte in text.encode():
        stream.push([byte])
        if stream.stopped:
            break
        pieces.append(stream.take(final=False))
    found = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    assert "".join(pieces) + stream.take(final=True) == stream.text == (text[: min(found)[1]] if found else text)


@given(st.lists(st.binary(min_size=1, max_size=3), max_size=12))
def test_bytes_that_are_no_text_come_out_as_one_decoding_gives_them(chunks):
    stream, pieces = TextStream(decode, []), []
    for chunk in chunks:
        stream.push(list(chunk))
        pieces.append(stream.take(final=False))
    assert "".join(pieces) + stream.take(final=True) == decode(b"".join(chunks))


def test_a_decoder_that_drops_a_leading_space_loses_none_inside_the_text():
    stream = TextStream(lambda ids: decode(ids).removeprefix(" "), [])
    for byte in b" a  b c":
        stream.push([byte])
    assert stream.text == "a  b c"
