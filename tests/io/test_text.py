import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from xrun.errors import UsageError
from xrun.io.text import decode_text

TEXT = "“Café” costs 5 €\nand more\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_text_is_read_as_people_save_it(encoding, newline):
    assert decode_text(TEXT.replace("\n", newline).encode(encoding), "It") == TEXT


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
@example("¯\\_(ツ)_/¯")
@example("Ã©")
@example("\x1b[31mred\x1b[0m ok\n")
@example("<meta charset=cp1252> café")
def test_utf_8_is_never_taken_for_anything_else(text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert decode_text(text.encode(encoding), "It") == text


@pytest.mark.parametrize("text", ["café", "It’s", "£5 ±3° ½ ×"])
def test_short_windows_1252(text):
    assert decode_text(text.encode("cp1252"), "It") == text


@pytest.mark.parametrize(
    "data", [b"some text\0more text", bytes(range(1, 256)), TEXT.encode("utf-16-le")]
)
def test_binary_data_is_refused(data):
    with pytest.raises(UsageError, match="The file holds binary"):
        decode_text(data, "The file")
