"""A card that runs out of memory, and one that is reset, under both of Level Zero's adapters."""

import os
import re
from contextlib import suppress

import httpx2
import pytest
import torch

from tests.driver.real_size import card_queue
from tests.engine.distributed.conftest import Command
from xrun.cli.main import main
from xrun.devices.device import choose_devices
from xrun.errors import ModelError, ResetError
from xrun.io.cache import KERNELS, cache_folder, entries
from xrun.kernels import ops
from xrun.kernels.config import XE2
from xrun.kernels.runtime.memory import CPU, Workspace
from xrun.kernels.runtime.opening import open_queue
from xrun.kernels.runtime.sycl_backend import SyclBackend
from xrun.kernels.selfcheck.case_builder import CaseBuilder

pytestmark = pytest.mark.driver
REPLAYS_A_GRAPH = 2000


@pytest.fixture(params=["v2", "v1"])
def adapter(request, monkeypatch):
    monkeypatch.setenv("SYCL_UR_USE_LEVEL_ZERO_V2", str(int(request.param == "v2")))


def norm_on_a_card():
    backend, op = SyclBackend(card_queue(CPU), XE2, Workspace(CPU)), ops.Norm.case(CaseBuilder(CPU))
    backend.run(op)
    backend.wait()
    return backend, lambda run: run(op)


def fill(card):
    """Gives what it took."""
    taken = []
    for size in (1 << 30, 1 << 25, 1 << 21, 1 << 16):
        while address := card.allocate(size):
            taken.append(address)
    return taken


def test_a_full_card_fails_a_recording_and_no_replay(machine, adapter):
    machine.plug("b580")
    backend, program = norm_on_a_card()
    card, replay = backend.queue.card, backend.record(program)
    replay()  # The v1 adapter makes a queue for its first graph.
    backend.wait()
    fill(card)
    with pytest.raises(ModelError, match="Out of memory"):
        backend.record(program)
    before = card.launches()
    replay()
    backend.record(program, as_graph=False)()
    backend.wait()
    assert card.launches() == before + 2


def test_a_graph_that_cannot_be_rebuilt_fails_until_there_is_room(machine, adapter):
    machine.plug("b580")
    backend, program = norm_on_a_card()
    card, replay = backend.queue.card, backend.record(program)
    for _ in range(REPLAYS_A_GRAPH):
        replay()
    backend.wait()
    taken, before = fill(card), card.launches()
    for _ in range(2):
        with pytest.raises(ModelError, match="Out of memory"):
            replay()
    card.free(taken[0])
    replay()
    backend.wait()
    assert card.launches() == before + 1


def test_after_a_reset_each_call_names_it(machine, adapter):
    machine.plug()
    backend, program = norm_on_a_card()
    replay = backend.record(program)
    backend.check_for_reset()
    machine.reset()
    with pytest.raises(ResetError):
        replay(), backend.wait()
    for call in (backend.check_for_reset, lambda: open_queue(torch.device("xpu:0"))):
        with pytest.raises(ResetError, match="The GPU was reset"):
            call()
    with suppress(ResetError):
        replay()  # The v2 adapter's own error is that memory has run out.
    backend.wait()  # The v1 adapter would never return.


def words_for(trained):
    return ["-m", trained.folder, "--dtype", "float32", "--mtp", 0]


def assert_ends_with_the_reset(command):
    assert command.finish() == 4
    assert "The GPU was reset" in command.err
    assert not re.search("memory|stalled|Traceback", command.err), command.err


def test_a_reset_in_mid_answer_ends_chat_with_4(machine, adapter, trained, tmp_path):
    machine.plug("a770")
    words = [*words_for(trained), "--no-stdin", "--ignore-eos", "Hello"]
    command = Command(tmp_path, ["-m", "xrun", "chat", *words])
    command.wait_for(lambda: len(command.out) > 20)
    machine.reset()
    assert_ends_with_the_reset(command)


def test_a_reset_in_mid_answer_ends_the_server_with_4(machine, trained, tmp_path):
    machine.plug("a770")
    words = [*words_for(trained), "--max-num-seqs", 2, "--language-model-only", "--port", 0]
    command = Command(tmp_path, ["-m", "xrun", "serve", *words])
    command.wait_for(lambda: "Serving" in command.err)
    url = re.search(r"http://127\.0\.0\.1:\d+", command.err)[0]
    http = httpx2.Client(base_url=url, trust_env=False, timeout=300)
    body = {"prompt": "Hello", "stream": True, "ignore_eos": True, "max_tokens": 4000}
    with http.stream("POST", "/v1/completions", json=body) as response:
        events = filter(None, response.iter_lines())
        assert '"text"' in next(events)
        machine.reset()
        assert "The GPU was reset" in "".join(events)
    assert_ends_with_the_reset(command)


def test_the_drivers_machine_code_is_kept_in_xruns_cache(machine, tmp_path):
    machine.plug()
    launcher = [x.path for x in entries(KERNELS) if re.match("launcher|norm.*spirv", x.path.name)]
    os.environ["XRUN_CACHE"] = str(tmp_path / "cache")
    (cache_folder() / KERNELS).mkdir(parents=True)
    for path in launcher:  # They would take seconds to make again.
        (cache_folder() / KERNELS / path.name).write_bytes(path.read_bytes())
    choose_devices("auto", None)
    norm_on_a_card()
    assert list(cache_folder().rglob("*.l0_cache"))
    assert main(["cache", "clear", "kernels"]) == 0
    assert not list(cache_folder().rglob("*.l0_cache"))
