import pytest
from hypothesis import given
from hypothesis import strategies as st

from xrun.errors import UsageError
from xrun.io.text import InputOptions, decode_stream, decode_text, decode_utf8

TEXT = "“Café” costs 5 €\nand more\n"
CODE_PAGES = {
    "cp1252": TEXT,
    "cp1250": "Zażółć gęślą jaźń",
    "cp1251": "Посылка пришла",
    "cp932": "荷物が届きました。表",
    "iso2022_jp": "荷物が届きました",
    "utf-16-be": "Grüße 🙂",
}


def cut(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


@pytest.mark.parametrize("named", ["utf-8", "cp1251", None])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_decides(encoding, named):
    data = ("\ufeff" + TEXT.replace("\n", "\r\n")).encode(encoding)
    assert decode_text(data, "It", named) == TEXT


@pytest.mark.parametrize("text", ["¯\\_(ツ)_/¯", "Ã©", "<meta charset=cp1252> café"])
def test_utf_8_is_never_taken_for_anything_else(text):
    assert decode_text(text.encode(), "It") == decode_utf8(text.encode(), "It") == text


@pytest.mark.full
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
def test_any_utf_8_comes_back(text):
    test_utf_8_is_never_taken_for_anything_else(text)


@pytest.mark.parametrize(("encoding", "text"), CODE_PAGES.items())
def test_a_named_encoding_is_read_in_any_chunks(encoding, text):
    for size in (1, 3, 1000):
        assert "".join(decode_stream(cut(text.encode(encoding), size), "It", encoding)) == text


def test_utf_16_with_no_mark_is_little_endian():
    assert decode_text(TEXT.encode("utf-16-le"), "It", "UTF16") == TEXT


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("size", [1, 2, 1000])
def test_a_stray_byte_is_refused_with_its_line_after_the_text_before_it(end, size):
    good, found = f"Chloé and Zoë{end}{end}你好{end}caf", []
    with pytest.raises(UsageError, match=r"(?s)line 4 has the byte 0xE9.*--encoding.*CSV UTF-8"):
        found.extend(decode_stream(cut(good.encode() + b"\xe9 au lait\n\xff", size), "It"))
    assert "".join(found) == good


@pytest.mark.parametrize(
    ("data", "encoding", "words"),
    [
        ("a\né".encode()[:-1], "utf-8", "UTF-8: line 2 has the byte 0xC3"),
        (b"a\n\xed\xa0\x80", "utf-8", "UTF-8: line 2 has the byte 0xED"),
        (b"a\n\n\x81", "cp1252", "CP1252: line 3 has the byte 0x81"),
        ("上\nb".encode("utf-16")[:-1], "utf-8", "UTF-16-LE: line 2"),
    ],
)
def test_damaged_text_is_refused(data, encoding, words):
    with pytest.raises(UsageError, match=words):
        decode_text(data, "It", encoding)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-32"])
def test_utf_8_alone_heeds_no_other_mark_and_offers_no_option(encoding):
    assert decode_utf8(TEXT.encode("utf-8-sig"), "It") == TEXT
    with pytest.raises(UsageError, match="not valid UTF-8: line 1") as caught:
        decode_utf8(TEXT.encode(encoding), "It")
    assert "--encoding" not in str(caught.value)


@pytest.mark.parametrize("data", [b"some text\0more text", "text é".encode("utf-16-le")])
def test_binary_data_is_refused(data):
    with pytest.raises(UsageError, match="The file holds binary"):
        decode_text(data, "The file")


@pytest.mark.parametrize("name", ["auto", "", "base64", "rot13", "idna", "undefined", "a\0"])
def test_only_a_text_encoding_can_be_named(name):
    with pytest.raises(UsageError, match="is not a text encoding"):
        InputOptions(encoding=name)
