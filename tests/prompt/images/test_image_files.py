import os
from urllib.parse import quote

import pytest

from tests.support.pictures import data_url, encoded, noise
from xrun.errors import UsageError
from xrun.io import image_files as source
from xrun.io.image_files import read_image
from xrun.prompt.images.parts import load_image

PNG = encoded(noise(8, 8))


def test_every_way_to_name_an_image(tmp_path):
    path = tmp_path / "page #1"
    path.write_bytes(PNG)
    url = data_url(noise(8, 8))
    wrapped = f"{url[:60]}\r\n{url[60:].rstrip('=')}"
    for given in (path, str(path), path.as_uri(), PNG, url, wrapped, f"data:,{quote(PNG)}"):
        file = read_image(given)
        assert (file.data, file.page, file.data_url) == (PNG, None, url)
    chosen = read_image(f"{path}#2")
    assert (chosen.page, read_image(chosen.data_url)) == (2, chosen)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("missing.png", "missing.png cannot be read: No such file"),
        ("", "not a regular file"),
        ("a\0b", "not a valid path"),
        ("iVBOR" * 999, "File name too long.\nGive a path, or a data: URL"),
        ("data:image/png;base64,@@@@", "not valid base64"),
        ("data:image/png;base64,\ud800", "not valid base64"),
        (7, "not int"),
    ],
    ids=range(7),
)
def test_a_bad_source(given, message):
    with pytest.raises(UsageError, match=message) as caught:
        load_image(given, False)
    assert len(str(caught.value)) < 200


def test_a_pipe_is_read_only_when_allowed():
    out, into = os.pipe()
    os.write(into, PNG)
    os.close(into)
    with pytest.raises(UsageError, match="not a regular file"):
        read_image(f"/dev/fd/{out}")
    assert read_image(f"/dev/fd/{out}", pipes=True).data == PNG
    os.close(out)


def test_nothing_is_fetched_unasked(server):
    with pytest.raises(UsageError, match="fetch_images"):
        read_image(f"{server.url}/page.png")
    with pytest.raises(UsageError, match=r"data: or http\(s\)"):
        read_image(server.url.replace("http", "ftp"), fetch=True)
    assert not server.asked
    assert read_image(f"{server.url}/moved", fetch=True).data == PNG


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/gone?token=secret", "status 404"),
        ("/loop", "redirects more than 5 times"),
        ("/endless", "limit of 1 MiB"),
        ("/slow", "more than 0.2 s"),
    ],
)
def test_a_fetch_that_fails(server, monkeypatch, path, message):
    monkeypatch.setattr(source, "MAX_IMAGE_BYTES", 2**20)
    if path == "/slow":
        monkeypatch.setattr(source, "FETCH_SECONDS", 0.2)
    with pytest.raises(UsageError, match=message) as caught:
        read_image(server.url + path, fetch=True)
    assert "secret" not in str(caught.value)
