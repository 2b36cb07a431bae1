import pytest

from dflash import OptionError, PromptError
from dflash.prompts import load_prompts
from tests.support.prompts import texts


@pytest.mark.parametrize(
    ("encoding", "prompts"),
    [
        ("cp1250", ["Proč je moře slané?", "Kolik měsíců má rok?"]),
        ("cp1251", ["Почему небо синее?"]),
        ("cp1252", ["Is crème brûlée worth €3?"]),
        ("cp1252", ["A long line of plain words. " * 20] * 500 + ["Is crème brûlée worth it?"]),
        ("gbk", ["天空为什么是蓝色的"]),
    ],
    ids=["cp1250", "cp1251", "cp1252", "a late accent", "gbk"],
)
def test_a_code_page_is_detected_and_the_guess_is_shown(read, caplog, encoding, prompts):
    assert texts(read("a.csv", "\n".join(["prompt", *prompts]).encode(encoding))) == prompts
    assert "a.csv was read as" in caplog.text
    assert next(letter for letter in "".join(prompts) if not letter.isascii()) in caplog.text


@pytest.mark.parametrize(
    "prompt",
    [
        "BMI: what is it?",
        "ID3 tags in a café",
        "Decode x +AGEAYgBj- y",
        "Decode ~{<:Ky2;S{#,NpJ)l6HK!#~}",
        '<meta charset="cp037"> means what?',
        "\x1b[31mred\x1b[0m",
    ],
)
def test_valid_utf8_is_never_taken_for_anything_else(read, caplog, prompt):
    assert texts(read("a.txt", prompt)) == [prompt]
    assert not caplog.text


def test_one_stray_byte_does_not_garble_a_utf8_file(read):
    with pytest.raises(PromptError, match="line 2: this is not valid UTF-8"):
        read("a.txt", "crème brûlée\n".encode() + b"caf\xe9 noir\nand more\n")


def test_a_named_encoding_wins(read, caplog):
    assert texts(read("a.txt", "crème\rbrûlée".encode("mac_roman"), encoding="mac-roman")) == ["crème", "brûlée"]
    assert texts(read("a.txt", "é".encode(), encoding="cp1252")) == ["Ã©"]
    assert texts(read("a.txt", "é".encode("utf-8-sig"), encoding="utf-8")) == ["é"]
    assert not caplog.text
    with pytest.raises(PromptError, match="line 2: this is not valid ASCII"):
        read("a.txt", "a\né", encoding="ascii")


def test_an_encoding_that_cannot_apply_is_refused(read):
    for encoding in ("klingon", "base64", "", 5):
        with pytest.raises(OptionError, match="must name a text encoding"):
            read("a.txt", "a", encoding=encoding)
    for source in (None, "gsm8k"):
        with pytest.raises(OptionError, match="encoding is for a text file"):
            load_prompts(source, encoding="utf-8")


@pytest.mark.parametrize(
    "prompt", ["What is a piñata?", "¿Qué año es?", "Où est la crème?", "What is ½ + ¼?"], ids=ascii
)
def test_windows_1252_wins_a_tie(read, prompt):
    assert texts(read("a.txt", prompt.encode("cp1252"))) == [prompt]


@pytest.mark.parametrize(
    ("encoding", "prompt"),
    [
        ("cp1252", "Perché è così?"),
        ("cp1252", "La macchina non è in rete"),
        ("cp1252", "Mises à jour recommandées"),
        ("cp1252", "Explain µs and ±"),
        ("cp1252", "BMI für Männer?"),
        ("cp1252", "ID3 tags in a café"),
        ("cp1250", "Proč je moře slané?"),
        ("cp1251", "BMW дороже, чем Лада?"),
        ("cp1254", "Gökyüzü neden mavi? Işık dağılır"),
        ("cp949", "하늘은 왜 파란가요"),
        ("utf-16", "天空为什么"),
    ],
    ids=ascii,
)
def test_one_line_is_taken_for_no_other_script_and_for_no_image(read, encoding, prompt):
    assert texts(read("a.txt", prompt.encode(encoding))) == [prompt]


def test_a_nul_does_not_silently_make_a_file_utf16(read, caplog):
    with pytest.raises(PromptError, match="line 2: there is a NUL"):
        read("a.txt", "id,prompt\na,Où est la crème brûlée?\0\nb,Why is the café shut?\n")
    assert texts(read("a.txt", "Où est la crème?".encode("utf-16"))) == ["Où est la crème?"]
    assert not caplog.text
    assert texts(read("a.txt", "Où est la crème?".encode("utf-16-be"))) == ["Où est la crème?"]
    assert "a.txt was read as utf-16-be" in caplog.text
