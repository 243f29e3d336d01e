"""Who may ask, and for how much."""

import base64
import json
import re
import struct
import zlib

import pytest

from tests.prompt.images.conftest import server  # noqa: F401
from tests.serve.served import user, wait_for
from tests.support.pictures import encoded, noise
from xrun.io.image_files import read_image
from xrun.io.json_input import MAX_JSON_BYTES
from xrun.serve.app import ROUTES

CHAT = "/v1/chat/completions"


def picture(url, count=1):
    return [{"type": "image_url", "image_url": {"url": url}}] * count


def test_the_key_guards_every_route_but_health(serve, tiny):
    served = serve(tiny("llama"), server={"api_key": "sesame"})

    def statuses(headers):
        routes = [*ROUTES, ("GET", "/nothing"), ("GET", "/health/../metrics")]
        return {
            path: served.http.request(
                method, re.sub("{.*}", "x", path), headers=headers
            ).status_code
            for method, path in routes
        }

    for wrong in ({}, {"Authorization": "Bearer sesam"}, {"x-api-key": "é".encode()}):
        found = statuses(wrong)
        assert (found.pop("/health"), set(found.values())) == (200, {401})
    for right in ({"Authorization": "bearer sesame"}, {"x-api-key": "sesame"}):
        assert set(statuses(right).values()) == {200, 400, 404}
    assert "sesam" not in "".join(served.log)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "rebound.example:8000"}, 403),
        ({"Host": "localhost.rebound.example"}, 403),
        ({"Host": "127.0.0.1.rebound.example"}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_web_pages_are_kept_out(llama, headers, status):
    found = llama.http.post(CHAT, json={"prompt": "Hi", "max_tokens": 1}, headers=headers)
    assert found.status_code == status
    assert "access-control-allow-origin" not in found.headers


def test_an_allowed_page_and_proxy_get_in(serve, tiny):
    options = {"allowed_origins": ['["https://page.example"]'], "allowed_hosts": ["Proxy.example"]}
    served = serve(tiny("llama"), server=options | {"api_key": "k"})
    page = {"Origin": "https://page.example", "Host": "proxy.example"}
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "x-api-key",
    }
    assert served.http.options(CHAT, headers=page | asking).status_code == 200
    found = served.http.get("/v1/models", headers=page | {"x-api-key": "k"})
    assert (found.status_code, found.headers["access-control-allow-origin"]) == (
        200,
        page["Origin"],
    )
    assert (
        served.http.get("/health", headers={"Origin": "https://other.example"}).status_code == 403
    )


def test_images_are_data_urls_unless_more_is_allowed(agent, serve, scripted, server, tmp_path):  # noqa: F811
    (folder := tmp_path / "allowed").mkdir()
    for path in (inside := folder / "a b.png", outside := tmp_path / "b.png"):
        path.write_bytes(encoded(noise(8, 8)))
    (link := folder / "link.png").symlink_to(outside)
    never = [str(inside), outside.as_uri(), link.as_uri(), f"{folder.as_uri()}/../b.png", "data"]
    allowed = [inside.as_uri(), f"{server.url}/page.png"]
    for url in (*never, *allowed):
        assert (
            agent.chat(picture(url), fetch_images=True).json()["error"]["code"]
            == "image_not_allowed"
        )
    assert agent.chat([{"type": "image", "path": str(inside)}]).status_code == 400
    assert server.asked == []
    assert agent.chat(picture(read_image(inside).data_url)).status_code == 200
    open_one = serve(
        scripted, {"fetch_images": True}, {"allowed_local_media_path": folder}, vision=True
    )
    assert [open_one.chat(picture(url)).status_code for url in never] == [400] * len(never)
    assert [open_one.chat(picture(url)).status_code for url in allowed] == [200, 200]


def wide(count):
    return {"type": "object", "properties": {f"p{n}": {"type": "integer"} for n in range(count)}}


def tool(name, parameters):
    return {
        "type": "function",
        "function": {"name": name, "parameters": parameters, "strict": True},
    }


def claiming(side):
    """A small PNG whose header gives it this many pixels a side."""
    data = encoded(noise(8, 8))
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    data = data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


PIXEL = read_image(encoded(noise(8, 8))).data_url
BAD = [
    ({"n": 10**9}, "n must"),
    ({"stop": ["a"] * 65}, "64 strings"),
    ({"stop": "a" * 257}, "256 characters"),
    ({"tools": [tool("a", wide(1001))]}, "1,000 properties"),
    ({"tools": [tool(f"t{n}", {}) for n in range(513)]}, "512 tools"),
    (
        {"tools": [tool("a", {"$ref": "#/nowhere"})], "tool_choice": "required"},
        "cannot be enforced",
    ),
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": wide(1001)}}}, "1,000"),
    ({"chat_template_kwargs": {"a": "a" * 2**20}}, "1 MiB"),
    ({"chat_template_kwargs": {"chat_template": "{{ 10**10**10 }}"}}, "cannot set"),
    ({"messages": user(picture(PIXEL, 65))}, "64 images"),
    ({"messages": user(picture("data:image/png;base64,AAAA"))}, "not a PNG"),
    ({"messages": user(picture(claiming(11_000)))}, "120,000,000 pixels"),
    ({"messages": user("\ud83d")}, "surrogate"),
    ({"messages": {}}, "messages must"),
    ({"messages": [5]}, "no role"),
    ({"stream": "yes"}, "stream must"),
    ({"max_tokens": -5}, "max_tokens must"),
    ({"top_p": 7}, "top_p must"),
    ('{"messages": ', "not valid JSON"),
    ("[" * 100_000, "nests"),
    ("[]", "JSON object"),
    ("", "empty"),
]


@pytest.mark.parametrize("stream", [pytest.param(False, marks=pytest.mark.full), True])
def test_a_bad_request_is_a_400_and_harms_only_itself(agent, stream):
    for body, words in BAD:
        if isinstance(body, dict):
            body = json.dumps({"messages": user("Hi"), "stream": stream} | body)
        found = agent.http.post(CHAT, content=body)
        assert (found.status_code, words) == (400, words)
        assert words in found.json()["error"]["message"]
    assert agent.chat().status_code == 200
    wait_for(lambda: agent.service.open_answers == 0)


def test_a_large_body_is_refused_before_it_is_sent(llama):
    with llama.connect("/health", {}) as connection:
        assert b" 405 " in connection.recv(4096)
    with llama.connect(CHAT, {}, length=MAX_JSON_BYTES + 1) as connection:
        assert b" 413 " in connection.recv(4096)
    chunks = (bytes(2**20) for _ in range(MAX_JSON_BYTES // 2**20 + 1))
    assert llama.http.post(CHAT, content=chunks).status_code == 413


def test_a_full_queue_is_a_429_until_a_client_leaves(serve, tiny):
    served = serve(tiny("llama"), server={"max_open_requests": 3})
    with served.stepping(), served.connect(CHAT, {"prompt": "Hi", "n": 2}):
        wait_for(lambda: served.service.open_answers == 2)
        refused = served.chat(n=2)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert served.chat(n=4).status_code == 400
    wait_for(lambda: served.service.open_answers == 0)
    assert served.chat(n=3, max_tokens=1).status_code == 200
