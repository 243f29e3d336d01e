import ctypes
import json

import pytest

from benchmarks import soak
from tests import drive
from xrun.bench.source import BUILT_IN
from xrun.errors import RunError
from xrun.kernels.backend import trace


@pytest.mark.parametrize(
    ("ranks", "prompts"), [(2, 12), pytest.param(4, 48, marks=pytest.mark.full)]
)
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


def test_growth_of_any_rank_fails_the_soak():
    history = [[100, 100], [200, 150], [190, 155], [201, 170]]
    assert soak.check_flat(history, allowed_mib=20) == 20
    with pytest.raises(RunError, match=r"Rank 1 grew by 20\.0 MiB"):
        soak.check_flat(history, allowed_mib=19)


def test_idle_slots_add_no_work(tiny, monkeypatch):
    def launches(slots):
        engine = drive.start(tiny("qwen3_moe"), max_num_seqs=slots, max_model_len=64)
        backend, grids = engine.runner.backend, []

        def record(program, right=backend.record):
            grids.extend(trace(program, backend.config, backend.workspace))
            return right(program)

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
