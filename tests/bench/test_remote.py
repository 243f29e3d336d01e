"""`xrun bench --base-url`, against xrun's own server and against mocks of the others."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from itertools import count

import pytest

from tests.bench.mock_server import MockServer, choice, like_vllm, usage
from tests.serve.served import PATIENCE_S, Served
from xrun.bench.dataset import BUILT_IN
from xrun.bench.workload import arrival_times
from xrun.cli.main import main

RANDOM = ("--dataset", "random", "--input-len", 12, "--output-len", 6, "--num-prompts", 4)
SAVED = ("--save-detailed", "--result-filename", "saved.json")


@pytest.fixture
def bench(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        code = main(["bench", "--json", *map(str, arguments)])
        out, err = capsys.readouterr()
        return code, out and json.loads(out), err

    return run


@pytest.fixture
def mock():
    with MockServer() as server:
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def served(tiny):
    yield (served := Served(tiny("llama"), server={"api_key": "sesame"}))
    served.close()


def measured(route):
    """The warm-up's requests are answered plainly."""
    return lambda body: route(body) if len(body["prompt"]) == 12 else like_vllm(body)


@pytest.mark.parametrize("load", ["sharegpt", "random"])
def test_a_server_gets_the_load_of_a_local_run(bench, served, tiny, monkeypatch, tmp_path, load):
    monkeypatch.setenv("XRUN_API_KEY", "sesame")
    sharegpt = ("--dataset-path", BUILT_IN, "--num-prompts", 3, "--output-len", 5, "--ignore-eos")
    options = (*(RANDOM if load == "random" else sharegpt), "--max-concurrency", 2, *SAVED)
    _, local, _ = bench(*options, "-m", tiny("llama"), "--backend", "torch")
    tokenizer = ("--tokenizer", tiny("llama")) if load == "random" else ()
    code, remote, err = bench(*options, *tokenizer, "--base-url", f"{served.url}/v1/")
    assert (code, "warning" in err) == (0, False)
    assert remote.keys() == local.keys() | {"base_url"}
    for key in ("model_id", "dataset", "input_lens", "output_lens", "generated_texts", "errors"):
        assert remote[key] == local[key]
    assert "sesame" not in (tmp_path / "saved.json").read_text() + err


def test_the_servers_prefix_cache_is_measured_only_on_request(bench, served):
    options = ("--dataset", "random", "--input-len", 200, "--output-len", 2, "--num-prompts", 1)
    options += ("--base-url", served.url, "--api-key", "sesame")
    runs = [bench(*options, *more)[1] for more in (["--enable-prefix-caching"], []) * 2]
    assert [each["total_cached_tokens"] for each in runs] == [0, 0, 199, 0]


def test_vllm_gets_a_new_salt_for_each_request_and_llama_cpp_its_own_names(bench, mock):
    mock.routes["/tokenize"] = lambda body: (200, {"tokens": list(body["content"].encode())})
    code, result, err = bench(*RANDOM, "--base-url", mock.url, "-q", "int4", "--api-key", "k")
    bodies = [body for path, _, body in mock.seen if path == "/v1/completions"]
    assert (code, result["model_id"], result["total_output_tokens"]) == (0, "mock", 4 * 6)
    assert len({body["cache_salt"] for body in bodies}) == len(bodies)
    assert all(body["cache_prompt"] is False and body["ignore_eos"] for body in bodies)
    assert {key for _, key, _ in mock.seen} == {"Bearer k"}
    assert "Ignoring --quantization: no effect with --base-url" in err


def test_only_text_is_an_emission_and_only_usage_counts_tokens(bench, mock):
    def chatty(body):
        yield b": keep-alive\r\n\r\nevent: ping\ndata:\n\n"
        yield {"choices": [{"delta": {"role": "assistant"}}]}
        yield from ({"choices": []}, choice(""), choice("one "))
        for byte in 'data:{"choices":[{"text":"é\u2028"}]}\r\n\r\n'.encode():
            yield bytes([byte])
        yield choice("", "length") | usage(body, 6)  # as llama.cpp once did, with no [DONE]

    mock.routes["/v1/completions"] = measured(chatty)
    code, result, _ = bench(*RANDOM, *SAVED, "--base-url", mock.url)
    assert (code, result["output_lens"]) == (0, [6] * 4)
    assert list(map(len, result["itls"])) == [1] * 4
    assert result["generated_texts"] == ["one é\u2028"] * 4


def test_requests_keep_their_arrival_times_and_fill_only_the_slots(bench, mock):
    pair, slots = threading.Barrier(2, timeout=PATIENCE_S), threading.BoundedSemaphore(2)

    def in_pairs(body):
        assert slots.acquire(blocking=False)
        pair.wait()
        slots.release()
        return like_vllm(body)

    mock.routes["/v1/completions"] = measured(in_pairs)
    code, result, _ = bench(
        *RANDOM, "--base-url", mock.url, "--max-concurrency", 2, "--request-rate", 20
    )
    assert (code, result["completed"]) == (0, 4)
    assert result["duration"] > arrival_times(4, 20, seed=0)[-1]


@pytest.mark.parametrize(
    ("route", "tokens", "warning"),
    [
        (lambda body: [choice("", "stop") | usage(body, 1)], 1, "ignores ignore_eos"),
        (lambda body: [choice("a"), choice("b", "length")], 2, "reports no usage"),
        (lambda body: [choice("a", "length") | usage(body, 6, cached=5)], 6, "took 20 input"),
    ],
)
def test_a_quirk_that_changes_the_figures_is_warned_of(bench, mock, route, tokens, warning):
    mock.routes["/v1/completions"] = route
    code, result, err = bench(*RANDOM, "--base-url", mock.url)
    assert (code, result["total_output_tokens"], warning in err) == (0, 4 * tokens, True)


def test_a_server_that_takes_only_text_and_cannot_tokenize(bench, mock, tiny):
    refusal = 400, {"error": "cannot unmarshal array"}
    mock.routes = {
        "/v1/completions": lambda x: like_vllm(x) if type(x["prompt"]) is str else refusal
    }
    options = (*RANDOM, "--base-url", mock.url, "--model", "named")
    code, _, err = bench(*options)
    assert (code, "Give --tokenizer" in err) == (2, True)
    code, result, err = bench(*options, "--tokenizer", tiny("llama"))
    assert (code, result["model_id"], "go as text" in err) == (0, "named", True)


def test_failed_requests_are_counted_with_their_causes(bench, mock, tmp_path):
    faults = iter(
        [
            (429, {"error": {"message": "Too many for sesame"}}),
            [choice("a"), {"error": {"message": "It broke"}}],
            [choice("a")],
        ]
    )
    mock.routes["/v1/completions"] = measured(lambda body: next(faults, None) or like_vllm(body))
    options = ("--base-url", mock.url, "--max-concurrency", 1, "--api-key", "sesame")
    code, result, err = bench(*RANDOM, *SAVED, *options)
    assert (code, result["failed"], result["total_output_tokens"]) == (5, 3, 6)
    for cause, error in zip(
        ("429: Too", "It broke", "ended before"), result["errors"], strict=False
    ):
        assert cause in error
    assert "3 of 4 requests failed" in err
    assert "sesame" not in (tmp_path / "saved.json").read_text() + err


def test_ctrl_c_keeps_what_has_finished(bench, mock, tmp_path):
    numbers, over = count(1), threading.Event()

    def interrupt_the_third(body):
        if next(numbers) == 3:
            os.kill(os.getpid(), signal.SIGINT)
            over.wait(PATIENCE_S)
        return like_vllm(body)

    mock.routes["/v1/completions"] = measured(interrupt_the_third)
    code, result, _ = bench(*RANDOM, *SAVED, "--base-url", mock.url, "--max-concurrency", 1)
    over.set()
    assert (code, result["status"], result["output_lens"]) == (130, "interrupted", [6, 6, 0, 0])
    assert json.loads((tmp_path / "saved.json").read_text()) == result


@pytest.mark.parametrize(
    ("path", "reply", "exit_code", "message"),
    [
        ("/v1/models", (401, {"error": "Unauthorized"}), 2, "give --api-key"),
        ("/tokenize", (401, {"error": "Unauthorized"}), 2, "give --api-key"),
        ("/v1/models", (200, b"<html>Hello</html>"), 2, "no OpenAI-style server"),
        ("/v1/models", (404, b""), 2, "no OpenAI-style server"),
        ("/v1/models", (200, {"data": [7]}), 2, "no OpenAI-style server"),
        ("/v1/models", (503, {"error": {"message": "Loading model"}}), 4, "503: Loading model"),
        ("/v1/models", (200, {"data": [{"id": "a", "max_model_len": 17}]}), 2, "needs 18 tokens"),
        ("/v1/completions", (404, b"<html>"), 4, "completions answered 404: Not Found"),
        ("/v1/completions", (200, choice("whole", "stop")), 4, "no stream"),
    ],
)
def test_a_server_that_cannot_be_measured(bench, mock, path, reply, exit_code, message):
    mock.routes[path] = lambda body: reply
    code, result, err = bench(*RANDOM, "--base-url", mock.url)
    assert (code, result, message in err) == (exit_code, "", True), err


def test_a_server_that_is_down(bench):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        code, _, err = bench("--base-url", f"127.0.0.1:{unheard.getsockname()[1]}")
    assert (code, "Connection refused" in err) == (4, True)


@pytest.mark.parametrize(
    "words",
    [
        "--base-url=",
        "--base-url ftp://HOST",
        "--base-url http://me:sesame@HOST",
        "--base-url http://HOST/v1?key=sesame",
        "--base-url http://HOSTx",
        "--base-url HOST --api-key sesame…",
        "--base-url HOST --profile",
    ],
)
def test_bad_options_are_refused_before_any_request(bench, mock, words):
    code, _, err = bench(*words.replace("HOST", mock.url.removeprefix("http://")).split())
    assert (code, mock.seen, "sesame" in err) == (2, [], False)


def test_the_client_does_without_torch(mock):
    program = (
        "import sys; from xrun.cli.main import main\n"
        "assert not main(sys.argv[1:]) and 'torch' not in sys.modules"
    )
    words = map(str, ("bench", *RANDOM, "--base-url", mock.url))
    done = subprocess.run([sys.executable, "-c", program, *words], capture_output=True, check=True)
    assert mock.url.encode() in done.stdout
