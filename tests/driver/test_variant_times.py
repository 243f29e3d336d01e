"""The first load on a card times attention's variants, here by the stub's time for a launch."""

import json
import os
from dataclasses import replace

import pytest
import torch

from tests.driver import timed
from tests.driver.test_faults import fill
from xrun.cli.main import main
from xrun.kernels import ops
from xrun.kernels.config import XE
from xrun.kernels.runtime.memory import CPU, Workspace
from xrun.kernels.runtime.opening import open_queue
from xrun.kernels.runtime.sycl_backend import SyclBackend
from xrun.kernels.runtime.variants import rivals
from xrun.kernels.selfcheck import variant_times
from xrun.kernels.selfcheck.case_builder import PROMPT, CaseBuilder

pytestmark = [pytest.mark.driver, pytest.mark.filterwarnings("error::xrun.errors.XrunWarning")]
LAUNCH_US = 2000


@pytest.fixture
def chunk(machine, monkeypatch, tmp_path):
    machine.plug("a770")
    monkeypatch.setattr(variant_times, "cache_folder", lambda: tmp_path)
    return lambda: ops.PagedAttention.case(CaseBuilder(CPU), "bfloat16", 64, 1, PROMPT)


def open_backend():
    queue = open_queue(torch.device("xpu:0"))
    return SyclBackend(queue, replace(XE, as_graph=False), Workspace(CPU))


def slow_down(name):
    """Makes a variant repeat its last launch, which changes no result."""
    variants = ops.PagedAttention.variants

    def slower(variant):
        def lower(*arguments):
            *others, last = variant.lower(*arguments)
            return iter([*others, *[last] * 5])

        return variant._replace(lower=lower)

    ops.PagedAttention.variants = lambda op, config: (
        slower(x) if x.name == name else x for x in variants(op, config)
    )


@pytest.mark.parametrize("slow", [0, pytest.param(1, marks=pytest.mark.full)])
def test_the_variant_with_fewer_launches_wins_and_is_remembered(chunk, tmp_path, slow):
    os.environ["STUB_US"] = str(LAUNCH_US)
    backend, op = open_backend(), chunk()
    SyclBackend._seconds = timed.by_the_clock
    names = [variant.name for variant in op.variants(XE)]
    slow_down(names[slow])
    backend.prepare([lambda run: run(op)])
    assert backend.choose(op).variant.name == names[1 - slow]
    (path,) = tmp_path.glob("kernels/times-*")
    seconds = variant_times._read(path).seconds
    assert min(seconds[names[slow]]) >= 6 * LAUNCH_US / 1e6
    assert min(seconds[names[1 - slow]]) >= 2 * LAUNCH_US / 1e6

    warm, launches = open_backend(), backend.queue.card.launches()
    warm.prepare([lambda run: run(op)])
    assert warm.choose(op).variant.name == names[1 - slow]
    assert backend.queue.card.launches() == launches


def test_a_card_with_no_room_for_the_timed_inputs_still_loads(chunk, tmp_path):
    backend, op = open_backend(), chunk()
    card = backend.queue.card
    spared = card.allocate(12 << 20)
    for choice in rivals(op, backend.config):
        assert backend._fault(choice) is None
    fill(card)
    card.free(spared)
    backend.prepare([lambda run: run(op)])
    assert backend.choose(op).variant.name == next(op.variants(XE)).name
    assert not list(tmp_path.glob("kernels/times-*"))


def test_doctor_shows_what_a_load_timed(machine, capsys):
    machine.plug("a770")
    op = ops.PagedAttention.case(CaseBuilder(CPU), "bfloat16", 64, 1, PROMPT)
    backend = open_backend()
    backend.prepare([lambda run: run(op)])
    assert main(["doctor", "--json"]) == 0
    stored = json.loads(capsys.readouterr().out)["variant_times"]
    (times,) = (
        x for x in stored if x["layer"].startswith("attention, 2 heads of 64, 2 KV, float32")
    )
    assert (times["step"], times["chosen"]) == ("short chunk", backend.choose(op).variant.name)
