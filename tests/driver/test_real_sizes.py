"""The large models' steps are built, recorded and replayed by the real driver."""

import os
from functools import partial

import pytest
import torch

from benchmarks.xe.models import MODELS
from tests.checkpoint.gguf.writer import write_gguf
from tests.driver.log import StubLog
from tests.driver.machine import STUB_CARDS
from tests.driver.real_size import RealSize
from xrun.devices import device
from xrun.errors import ModelError
from xrun.kernels.op import HostCall

pytestmark = pytest.mark.driver
WITH_THE_FIRST_GRAPH = 8 << 20  # bytes that the driver takes once, from the memory reserve
V1 = {"SYCL_UR_USE_LEVEL_ZERO_V2": "0"}


@pytest.fixture(scope="session")
def load(tmp_path_factory):
    usual = {x: MODELS[x].write(tmp_path_factory.mktemp(x)) for x in ("27B", "35B-A3B")}

    def load(name, **options):
        folder = usual.get(name) or MODELS[name].write(tmp_path_factory.mktemp(name))
        return RealSize(folder, quantization=MODELS[name].quantization, **options)

    return load


def assert_steps_arrive_in_order(model, shapes):
    log, code_addresses = StubLog(), {}
    for shape in shapes:
        expected = model.launches(shape)
        for _ in range(2):
            model.run(shape)
            arrived = log.launches()
            sizes = [(launch.groups, launch.kernel.group_size) for launch in expected]
            assert [(each.groups, each.group_size) for each in arrived] == sizes
            for launch, each in zip(expected, arrived, strict=True):
                known = code_addresses.setdefault(launch.kernel, each.code_address)
                assert each.code_address == known, f"Another kernel ran for {launch.name}."
    assert len(set(code_addresses.values())) == len(code_addresses) > 8


def assert_the_steps_are_ours(model, shapes):
    """No step calls the host, or writes an expanded weight."""
    work = [x for shape in shapes for x in model.backend.trace(partial(model.program, shape))]
    assert {item.name for item in work if isinstance(item, HostCall)} == set()
    files = {launch.kernel.file for launch in work}
    assert "gemm" in files
    assert "dequantize" not in files


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("name", "card", "variables"),
    [
        ("27B", "b70", {}),
        ("35B-A3B", "b60", V1),
        ("gpt-oss-20b", "a770", {}),
        ("Gemma-4-26B", "b60", {}),
        slow("27B", "b70", V1),
        slow("Coder", "b60", {}),
        slow("gpt-oss-20b", "b50", {}),
        slow("Qwen4-35B-A3B", "b70", {}),
    ],
)
def test_each_launch_arrives_in_order(machine, load, name, card, variables):
    machine.plug(card)
    os.environ.update(variables)
    model = load(name, max_num_seqs=2, max_model_len=8192)
    usual = model.program.usual_shapes()
    assert model.queue.graphs == len(usual)
    planned = model.plan.memory.graphs
    assert 0.5 * planned < model.graph_bytes <= planned + WITH_THE_FIRST_GRAPH
    free = model.queue.card.free_bytes()
    turns, extremes = model.program.short_turns(), model.program.extremes()
    assert_steps_arrive_in_order(model, [*usual[:5], usual[-1], *turns[::5], *extremes])
    assert model.queue.graphs == len(usual)
    assert free - model.queue.card.free_bytes() < 32 << 20
    if not name.startswith("Qwen4"):  # It reads its n-gram table on the host.
        assert_the_steps_are_ours(model, [*usual, *turns, *extremes])


def test_a_q4_k_m_file_is_replayed(machine, tiny, tmp_path):
    machine.plug("b580")
    source = tiny("llama", hidden_size=768, intermediate_size=512)
    path = write_gguf(source, tmp_path / "tiny-Q4_K_M.gguf", ("Q4_K", "Q6_K"))
    model = RealSize(path, max_num_seqs=2, max_model_len=512)
    shapes = [*model.program.usual_shapes(), *model.program.extremes()]
    assert_steps_arrive_in_order(model, shapes)
    launches = (launch for shape in shapes for launch in model.launches(shape))
    gemms = (dict(x.kernel.constants) for x in launches if x.kernel.file == "gemm")
    assert {each["Weight"] for each in gemms} >= {"int4", "int6"}
    assert_the_steps_are_ours(model, shapes)


@pytest.mark.parametrize("ranks", [2, 4])
def test_on_several_cards_a_drafted_step_is_one_graph_a_stage(machine, load, ranks):
    for _ in range(ranks):
        machine.plug("b60")
    model = load("27B", tensor_parallel_size=ranks, max_num_seqs=1, mtp=2)
    usual = model.program.usual_shapes()
    assert {shape.stage for shape in usual} == {"target", "first draft", "next draft"}
    assert model.queue.graphs == len(usual)
    assert_steps_arrive_in_order(model, usual)
    assert_the_steps_are_ours(model, [*usual, *model.program.extremes()])


def run_the_largest_load(machine, load):
    """A desktop holds a fifth of the card, and the plan fills the rest."""
    machine.plug("b70", taken_mib=STUB_CARDS["b70"].mebibytes // 5)
    model = load("27B", max_model_len=32768, max_num_seqs=4)
    assert model.plan.memory.available - model.plan.memory.total < 256 << 20
    for shape in (*model.program.usual_shapes(), *model.program.extremes()):
        model.run(shape)
    return model


def test_beside_a_desktop_the_largest_load_finishes(machine, load):
    model = run_the_largest_load(machine, load)
    assert model.queue.card.free_bytes() > 256 << 20


def test_without_the_reserve_that_load_fails(machine, load, monkeypatch):
    monkeypatch.setattr(device, "GPU_RESERVE", 0)
    with pytest.raises((ModelError, torch.OutOfMemoryError), match=r"(?i)out of memory"):
        run_the_largest_load(machine, load)
