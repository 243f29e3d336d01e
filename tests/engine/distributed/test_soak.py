import ctypes
import json

import pytest

from benchmarks import leaving, soak
from tests.bench.mock_server import MockServer
from tests.support import drive
from xrun.bench.dataset import BUILT_IN
from xrun.errors import RunError
from xrun.kernels.runtime.backend import trace


@pytest.mark.full
@pytest.mark.parametrize(("ranks", "prompts"), [(2, 12), (4, 48)])
def test_a_short_soak(python, tiny, tmp_path, ranks, prompts):
    """In a process of its own, so that no other test's memory counts."""
    command = python(
        *("-m", "benchmarks.soak", "--model", tiny("qwen3_moe"), "--device", "cpu"),
        *("--dataset-path", BUILT_IN, "--rounds", 3, "--ranks", ranks, "--num-prompts", prompts),
        *("--output-len", 4, "--output", tmp_path / "rounds", "--growth", 64),
    )
    assert command.finish() == 0, command.out + command.err
    rounds = list(map(json.loads, (tmp_path / "rounds").read_text().splitlines()))
    assert [each["output_lens"] for each in rounds] == [[4] * prompts] * 3
    assert len(command.out.splitlines()[-2].partition("by rank:")[2].split()) == ranks


@pytest.mark.full
def test_a_short_soak_over_http(python, tiny, tmp_path):
    command = python(
        *("-m", "benchmarks.soak", "--http", "--model", tiny("qwen3_moe"), "--device", "cpu"),
        *("--dataset-path", BUILT_IN, "--rounds", 3, "--num-prompts", 30, "--output-len", 8),
        *("--output", tmp_path / "rounds", "--growth", 64),
    )
    assert command.finish() == 0, command.out + command.err
    for result in map(json.loads, (tmp_path / "rounds").read_text().splitlines()):
        assert (result["completed"], result["total_output_tokens"]) == (27, 27 * 8)
    assert command.out.count("3 hung up") == 3
    assert len(command.out.splitlines()[-2].partition("by rank:")[2].split()) == 4


def test_a_page_that_stays_held_fails_the_soak(monkeypatch):
    monkeypatch.setattr(leaving, "IDLE_S", 0)
    values = {"num_requests_running": 0, "num_requests_waiting": 0, "kv_cache_usage_perc": 0.01}
    text = "".join(f'vllm:{name}{{model_name="m"}} {value}\n' for name, value in values.items())
    with MockServer() as server:
        server.routes["/metrics"] = lambda body: (200, text.encode())
        with pytest.raises(RunError, match=r"kv_cache_usage_perc is still 0\.01"):
            leaving.LeavingClient(server.url).require_idle()
        server.shutdown()


def test_growth_of_any_rank_fails_the_soak():
    history = [[100, 100], [200, 150], [190, 155], [201, 170]]
    assert soak.check_flat(history, allowed_mib=20) == 20
    with pytest.raises(RunError, match=r"Rank 1 grew by 20\.0 MiB"):
        soak.check_flat(history, allowed_mib=19)
    assert soak.check_flat([[100], [200], [170], [175]], allowed_mib=20) == 5


def test_idle_slots_add_no_work(tiny, monkeypatch):
    def launches(slots):
        engine = drive.start(tiny("qwen3_moe"), max_num_seqs=slots, max_model_len=64)
        backend, grids = engine.runner.backend, []

        def record(program, as_graph, right=backend.record):
            grids.extend(trace(program, backend.config, backend.workspace))
            return right(program, as_graph)

        monkeypatch.setattr(backend, "record", record)
        drive.answer(engine, drive.prompt(5), 3)
        return [(each.kernel.name, each.groups) for each in grids]

    assert launches(200) == launches(1) != []


class Heap(ctypes.Structure):
    """glibc's mallinfo2, which unlike the resident size shows a leak into freed memory."""

    _fields_ = (
        ("before", ctypes.c_size_t * 7),
        ("used", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def test_decode_steps_keep_no_memory(tiny):
    if not (heap := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        pytest.skip("This C library has no mallinfo2.")
    heap.restype = Heap
    engine = drive.start(tiny("qwen3"), device="cpu")
    drive.answer(engine, drive.prompt(5), 20)
    before = heap().used
    drive.answer(engine, drive.prompt(5), 400)
    assert heap().used - before < 4 << 20
