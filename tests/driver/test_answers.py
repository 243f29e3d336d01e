"""Whole runs: the driver gets every build, launch and replay, and the CPU device computes."""

import os
import re
import subprocess
import sys
from itertools import pairwise

import pytest

from tests.driver.log import StubLog
from tests.support.drive import answer, answer_all, request, start
from tests.support.oracle import reference_tokens

pytestmark = [pytest.mark.driver, pytest.mark.filterwarnings("error::xrun.errors.XrunWarning")]
# The CPU device takes minutes to compile emulated DPAS, so tests that need none use an A770.
EXACT = {"dtype": "float32", "max_num_seqs": 2}


@pytest.fixture(scope="session")
def expected(trained):
    """The model knows its passage so well that rounding changes no token."""
    return reference_tokens(trained.folder, trained.passage[:100], 16)


def test_a_hybrid_with_drafts_gives_transformers_tokens(machine, trained, expected):
    machine.plug("b70")
    engine = start(trained.folder, mtp=4, dtype="bfloat16", quantization="int8", max_num_seqs=2)
    queue, log = engine.runner.backend.queue, StubLog()
    assert (engine.plan.device, engine.runner.backend.refused) == ("xpu:0", set())
    planned = engine.plan.memory.graphs // (4 << 20)
    assert queue.graphs - 1 == planned > 0  # The start-up check of graphs builds one of its own.
    graphs = queue.graphs
    log.launches()

    prompt = trained.passage[:100]
    assert answer(engine, prompt, 16) == expected
    assert answer_all(engine, [request(prompt, 16, logprobs=2)] * 2) == [expected] * 2
    assert queue.graphs == graphs, "A graph was built after start-up."
    assert len(log.launches()) > 500
    constants = [dict(kernel.constants) for kernel in queue._loaded]
    assert {x["kEmulated"] for x in constants if "kEmulated" in x} == {False}


def test_no_graph_is_replayed_twice_in_a_row(machine, trained, expected, monkeypatch):
    """The host would wait for the first replay to end, and the card then for the host."""
    machine.plug("a770")
    engine, replays = start(trained.folder, mtp=5, **EXACT), []
    launcher = engine.runner.backend.queue.launcher
    call = launcher.call

    def noting(name, *arguments):
        if name == "replay":
            replays.append(arguments)
        call(name, *arguments)

    monkeypatch.setattr(launcher, "call", noting)
    assert answer(engine, trained.passage[:100], 16) == expected
    assert len(replays) >= 12
    assert all(first != second for first, second in pairwise(replays))


@pytest.mark.parametrize("isolate", [pytest.param("0", marks=pytest.mark.full), "1"])
def test_two_ranks_launch_the_same_steps_each_on_its_card(machine, trained, expected, isolate):
    buses = [machine.plug("a770"), machine.plug("a770")]
    os.environ["XRUN_ISOLATE_CARDS"] = isolate
    os.environ["XRUN_COLLECTIVES"] = "kernel"  # Its timing means nothing on a stub.
    engine = start(trained.folder, tensor_parallel_size=2, mtp=0, **EXACT)
    mailboxes = engine.runner.program.group.mailboxes
    assert len({memory.on_card.address for memory in mailboxes.memory}) == 2
    log = StubLog()
    log.launches()
    assert answer(engine, trained.passage[:100], 16) == expected
    engine.record_steps()  # Rank 1 has ended the last step once it takes the next.
    arrived = log.launches()
    counts = [sum(each.bus == bus for each in arrived) for bus in buses]
    assert counts[1] > 0.9 * counts[0] > 500
    engine.close()


def test_the_command_ends_with_the_card_and_its_launches(machine, trained):
    options = ["-m", str(trained.folder), "--dtype", "float32", "--mtp", "0", "--max-tokens", "4"]
    command = [sys.executable, "-m", "tests.driver.run", "--cards", "a770"]
    command += ["chat", "--no-stdin", *options, "Hello"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "xpu:0 (sycl)" in result.stderr
    count = re.search(r"A770 Graphics: ([\d,]+) launches", result.stderr.splitlines()[-1])[1]
    assert int(count.replace(",", "")) == len(StubLog().launches()) > 100
