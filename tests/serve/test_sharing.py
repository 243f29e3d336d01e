"""Clients that leave, wait or hold others up."""

import threading

import pytest

from tests.serve.served import data_lines, user, wait_for
from tests.support.pictures import data_url, image_part, noise
from xrun.serve import limits, request_stream

CHAT = "/v1/chat/completions"
ENDLESS = {"messages": user("Hi"), "ignore_eos": True}


def is_idle(served):
    scheduler = served.scheduler
    return not scheduler.running and scheduler.allocator.available == scheduler.limits.pages


def read_until(connection, end):
    text = b""
    while end not in text:
        text += (more := connection.recv(4096))
        assert more, text
    return text.decode()


@pytest.mark.parametrize("stream", [pytest.param(False, marks=pytest.mark.full), True])
@pytest.mark.parametrize(
    ("prompt", "steps"), [("xq " * 200, 1), ("Hi", 4)], ids=["prefill", "decode"]
)
def test_a_client_that_leaves_frees_its_slot_within_a_step(serve, tiny, stream, prompt, steps):
    served = serve(tiny("llama"), max_num_seqs=1, max_num_batched_tokens=32)
    body = ENDLESS | {"messages": user(prompt), "stream": stream}
    with served.stepping() as gate:
        running = served.connect(CHAT, body)
        gate.release(steps)
        wait_for(lambda: len(gate.batches) == steps + 1)
        with running, served.connect(CHAT, body):
            wait_for(lambda: sum(len(x.prompt_tokens) for x in list(served.service.streams)) == 2)
        wait_for(lambda: len(served.log) == 2)
        gate.release(1000)
        wait_for(lambda: is_idle(served) and not served.llm.is_busy)
        # The step that was running, and one that may have been launched as it ended.
        assert len(gate.batches) <= steps + 2
        assert len({x.request_id for b in gate.batches for x in (*b.chunks, *b.decoding)}) == 1
    assert all(line.endswith("cancelled") for line in served.log)


@pytest.mark.parametrize("with_usage", [False, True])
def test_a_long_prompt_has_headers_at_once_and_then_signs_of_life(llama, monkeypatch, with_usage):
    monkeypatch.setattr(request_stream, "KEEP_ALIVE_S", 0.02)
    body = ENDLESS | {"stream": True, "stream_options": {"include_usage": with_usage}}
    with llama.stepping(), llama.connect(CHAT, body) as connection:
        text = read_until(connection, b": keep-alive\n\n")
    assert text.startswith("HTTP/1.1 200")
    assert {len(each["choices"]) for each in data_lines(text)} == ({0} if with_usage else set())


def test_a_running_answer_advances_beside_a_long_prompt(serve, tiny):
    served = serve(tiny("llama"), max_num_batched_tokens=32)
    with served.stepping() as gate, served.connect(CHAT, ENDLESS):
        wait_for(lambda: gate.batches)
        with served.connect(CHAT, {"prompt": "xq " * 300, "max_tokens": 1}) as long:
            wait_for(lambda: sum(len(x.prompt_tokens) for x in list(served.service.streams)) == 2)
            gate.release(1000)
            read_until(long, b"finish_reason")
    reading = [batch for batch in gate.batches[1:] if batch.chunks]
    assert len(reading) > 10
    assert all(batch.decoding for batch in reading)


def test_a_short_request_does_not_wait_for_a_long_prompt(serve, tiny):
    served = serve(tiny("llama"), max_num_batched_tokens=32)
    with served.stepping() as gate, served.connect(CHAT, {"prompt": "xq " * 300}):
        wait_for(lambda: gate.batches)
        with served.connect(CHAT, {"prompt": "Hi", "max_tokens": 2}) as short:
            wait_for(lambda: sum(len(x.prompt_tokens) for x in list(served.service.streams)) == 2)
            gate.release(8)  # of the 30 that the long prompt takes
            assert "200 OK" in read_until(short, b"finish_reason")


def test_health_answers_while_a_prompt_is_tokenized(llama, monkeypatch):
    began, may_end, prepare = threading.Event(), threading.Event(), llama.llm.prepare

    def slow(*arguments):
        began.set()
        may_end.wait()
        return prepare(*arguments)

    monkeypatch.setattr(llama.llm, "prepare", slow, raising=False)
    with llama.connect(CHAT, ENDLESS):
        began.wait()
        assert llama.http.get("/health").status_code == 200
    # Its client has left, so what was prepared never runs.
    wait_for(lambda: not llama.service.open_answers)
    with llama.stepping() as gate:
        may_end.set()
        gate.release(1000)
        assert llama.chat(max_tokens=1).status_code == 200
        assert len(gate.batches) == 1


def test_health_answers_while_an_image_is_read(agent, monkeypatch):
    began, may_end, read = threading.Event(), threading.Event(), limits.read_image

    def slow(source, **options):
        began.set()
        may_end.wait()
        return read(source, **options)

    monkeypatch.setattr(limits, "read_image", slow)
    with agent.connect(CHAT, {"messages": user([image_part(data_url(noise(32, 32)))])}) as asking:
        try:
            wait_for(began.is_set)
            assert agent.http.get("/health").status_code == 200
        finally:
            may_end.set()
        assert "200 OK" in read_until(asking, b"finish_reason")


def test_a_large_limit_reserves_no_pages(serve, tiny):
    served = serve(tiny("llama"), block_size=64)
    with served.stepping() as gate, served.connect(CHAT, {"prompt": "Hi", "max_tokens": 32000}):
        wait_for(lambda: gate.batches)
        assert served.scheduler.limits.pages - served.scheduler.allocator.available == 1


def test_a_stall_fails_open_requests_and_turns_health_red(serve, tiny):
    served = serve(tiny("llama"), step_timeout=1)
    with served.stepping(), served.connect(CHAT, ENDLESS) as whole:
        (last,) = data_lines(served.chat(stream=True).text)
        assert "stalled" in last["error"]["message"]
        assert read_until(whole, b"stalled").startswith("HTTP/1.1 503")
        wait_for(lambda: served.service.fault)
        assert served.http.get("/health").status_code == served.chat().status_code == 503
    wait_for(lambda: served.fault)
    assert served.fault.exit_code == 4


def test_stopping_lets_open_answers_end_and_refuses_new_ones(serve, tiny):
    served = serve(tiny("llama"))
    with served.stepping() as gate, served.connect(CHAT, ENDLESS | {"max_tokens": 5}) as connection:
        wait_for(lambda: gate.batches)
        served.server.stop()
        wait_for(lambda: served.http.get("/health").status_code == 503)
        assert served.chat().status_code == 503
        gate.release(1000)
        assert '"completion_tokens":5' in read_until(connection, b"cached_tokens")
    wait_for(lambda: not served.thread.is_alive())
    assert served.fault is None


def test_an_answer_that_outlasts_the_deadline_is_told(serve, tiny):
    served = serve(tiny("llama"), server={"shutdown_timeout": 0.1})
    with served.stepping() as gate, served.connect(CHAT, ENDLESS | {"stream": True}) as connection:
        wait_for(lambda: gate.batches)
        served.server.stop()
        (last,) = data_lines(read_until(connection, b"[DONE]"))
    assert last["error"]["code"] == "shutting_down"
