"""Whole commands, with faults and signals. `finish` checks that no process or file is left."""

import json
import os
import re
import signal

import pytest

from tests.support.oracle import reference_tokens

full = pytest.mark.full
TORCHRUN = (
    *("-m", "torch.distributed.run", "--standalone"),
    *("--local-addr", "127.0.0.1", "--nproc-per-node", 2),
)


@pytest.fixture
def bench(python, tiny, tmp_path):
    """Four requests, of which two have ended when the fault strikes."""

    def start(rank, fault, *, ranks=2, deadline=2, backend="torch", launcher=(), **options):
        return python(
            *launcher,
            *("-m", "tests.engine.distributed.rigged", rank, fault, "bench", "-m", tiny("qwen3")),
            *("--device", "cpu", "--backend", backend, "-tp", ranks, "--step-timeout", deadline),
            *("--dataset", "random", "--input-len", 8, "--output-len", 3, "--num-prompts", 4),
            *("--max-concurrency", 1, "--save-detailed", "--result-filename", tmp_path / "saved"),
            **options,
        )

    return start


@pytest.fixture
def saved(tmp_path):
    def read():
        result = json.loads((tmp_path / "saved").read_text())
        return result["status"], result["completed"], result["output_lens"][:2]

    return read


@pytest.mark.parametrize(
    ("rank", "fault", "ranks", "collectives", "message"),
    [
        (1, "freeze", 2, "host", r"Rank 1 \(cpu\) stalled"),
        (1, "stick_in_mid_sum", 2, "kernel", r"Rank 1 \(cpu\) stalled"),
        (1, "die_in_mid_sum", 2, "kernel", "Rank 1 was lost"),
        pytest.param(2, "freeze_in_mid_sum", 3, "kernel", r"Rank 2 \(cpu\) stalled", marks=full),
        pytest.param(3, "die_in_mid_sum", 4, "kernel", "Rank 3 was lost", marks=full),
        pytest.param(1, "freeze", 2, "distributed", r"Rank 1 \(cpu\) stalled", marks=full),
        pytest.param(1, "stick", 2, "host", r"Rank 1 \(cpu\) stalled", marks=full),
        pytest.param(0, "stick", 2, "host", r"Rank 0 \(cpu\) stalled", marks=full),
        pytest.param(1, "die", 2, "host", "Rank 1 was lost", marks=full),
        pytest.param(2, "die", 3, "distributed", "Rank 2 was lost", marks=full),
        pytest.param(2, "fail", 3, "distributed", "Rank 2 failed", marks=full),
    ],
)
def test_a_fault_is_named_and_finished_results_are_kept(
    bench, saved, rank, fault, ranks, collectives, message
):
    deadline = 2 if "stalled" in message else 0
    environment = os.environ | {"XRUN_COLLECTIVES": collectives}
    backend = "sycl" if collectives == "kernel" else "torch"
    command = bench(rank, fault, ranks=ranks, deadline=deadline, backend=backend, env=environment)
    assert command.finish() == 4, command.err
    assert re.search(rf"error: {message} in step \d+ \(prefill\)", command.err), command.err
    assert len(command.descendants) >= ranks - 1
    assert saved() == ("failed", 2, [3, 3])


@pytest.mark.full
def test_a_stall_on_one_device_ends_the_run_though_its_thread_never_returns(bench, saved):
    command = bench(0, "stick", ranks=1, deadline=0.5, backend="sycl")
    assert command.finish() == 4, command.err
    assert re.search(r"Rank 0 \(cpu\) stalled in step \d+ .* 0.5 s", command.err)
    assert saved() == ("failed", 2, [3, 3])


@pytest.mark.parametrize("name", ["KILL", *(pytest.param(x, marks=full) for x in ("TERM", "HUP"))])
def test_even_a_frozen_rank_ends_with_its_parent(bench, saved, name):
    number = signal.Signals[f"SIG{name}"]
    command = bench(1, "freeze", deadline=0)
    command.wait_for(lambda: any(x.status() == "stopped" for x in command.process.children()))
    command.process.send_signal(number)
    assert command.finish() == -number, command.err
    assert command.descendants
    if name != "KILL":
        assert saved() == ("interrupted", 2, [3, 3])


@full
@pytest.mark.parametrize(("rank", "fault"), [(1, "interrupt_parent"), (0, "interrupt_a_stall")])
def test_ctrl_c_ends_every_rank(bench, saved, rank, fault):
    command = bench(rank, fault, deadline=0)
    assert command.finish() == 130, command.err
    assert command.descendants
    assert saved() == ("interrupted", 2, [3, 3])


@full
def test_a_suspended_parent_does_not_trip_the_deadline(bench, saved):
    command = bench(1, "suspend_parent", deadline=5)
    assert command.finish() == 0, command.err
    assert saved() == ("finished", 4, [3, 3])


@pytest.mark.full
def test_torchrun_prints_one_answer(python, tiny):
    from transformers import AutoTokenizer

    model = tiny("qwen3")
    command = python(
        *(*TORCHRUN, "-m", "xrun", "chat", "-m", model, "--device", "cpu", "--backend", "torch"),
        *("--raw", "--json", "--ignore-eos", "--max-tokens", 6, "--temperature", 0, "The sky"),
    )
    assert command.finish() == 0, command.err  # torchrun fails if any rank does.
    answer = json.loads(command.out)
    prompt = AutoTokenizer.from_pretrained(model).encode("The sky")
    assert answer["token_ids"] == reference_tokens(model, prompt, 6)
    assert answer["plan"]["tensor_parallel_size"] == 2


@full
def test_torchrun_runs_a_script(python, tiny, tmp_path):
    model, script = tiny("qwen3"), tmp_path / "script.py"
    script.write_text(
        "import sys, xrun\n"
        "llm = xrun.load(sys.argv[1], device='cpu', max_model_len=64)\n"
        "settings = dict(raw=True, temperature=0, max_tokens=6, ignore_eos=True)\n"
        "print([llm.encode('The sky', raw=True), llm.generate('The sky', **settings).token_ids])\n"
    )
    command = python(*TORCHRUN, script, model)
    assert command.finish() == 0, command.err
    prompt, tokens = json.loads(command.out)
    assert tokens == reference_tokens(model, prompt, 6)


@full
@pytest.mark.parametrize(
    ("words", "code", "text"),
    [
        (["plan", "--json"], 0, '"tensor_parallel_size": 2'),
        (["chat", "-h"], 0, "Usage: "),
        (["chat", "-tp", 4, "Hi"], 1, "torchrun started 2 ranks, and -tp is 4"),
    ],
)
def test_torchrun_ends_when_nothing_loads(python, tiny, words, code, text):
    command = python(*TORCHRUN, "-m", "xrun", *words, "-m", tiny("qwen3"), "--device", "cpu")
    assert command.finish() == code, command.err
    assert (command.out + command.err).count(text) == 1


@full
@pytest.mark.parametrize(
    ("fault", "deadline", "message"),
    [("freeze", 2, "Rank 1 (cpu) stalled in step"), ("fail", 0, "Rank 1 failed in step")],
)
def test_torchrun_lets_rank_0_report_a_fault(bench, saved, fault, deadline, message):
    command = bench(1, fault, deadline=deadline, launcher=TORCHRUN)
    assert command.finish() == 1
    assert message in command.err
    assert saved() == ("failed", 2, [3, 3])


@full
def test_results_are_kept_when_torchrun_loses_a_rank(bench, saved):
    command = bench(1, "die", deadline=0, launcher=TORCHRUN)
    assert command.finish() == 1
    assert saved() == ("interrupted", 2, [3, 3])
