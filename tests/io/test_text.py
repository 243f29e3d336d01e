import pytest

from xrun.errors import UsageError
from xrun.io.text import decode_text

TEXT = "“Café” costs 5 €\nand more\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_text_is_read_as_people_save_it(encoding, newline):
    assert decode_text(TEXT.replace("\n", newline).encode(encoding), "It") == TEXT


def test_one_stray_byte_leaves_the_rest_as_utf_8():
    assert decode_text("你好 ".encode() + b"caf\xe9", "It") == "你好 café"


@pytest.mark.parametrize("data", [b"some text\0more text", bytes(range(1, 256)), b"\xff\xfea"])
def test_binary_data_is_refused(data):
    with pytest.raises(UsageError, match="The file holds binary"):
        decode_text(data, "The file")
