"""The rules of the estimate, against figures that are worked out by hand."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from benchmarks.xe import report
from benchmarks.xe.assembly import Listing
from benchmarks.xe.demands import of_launch
from benchmarks.xe.demands.collectives import send
from benchmarks.xe.demands.host import all_reduce, of_host_call, of_torch_call
from benchmarks.xe.estimate import Demand, NoRuleError, Pass
from benchmarks.xe.hardware import A770, B70, B580, CASES
from benchmarks.xe.lines import IDLE, lines_of, signature
from benchmarks.xe.loads import WORKS, Setup, Work, trace
from benchmarks.xe.models import MODELS
from benchmarks.xe.timeline import Task, idle_seconds
from xrun.kernels import ops
from xrun.kernels.config import XE
from xrun.kernels.op import HostCall, Launch
from xrun.kernels.runtime.kernel import Kernel

GOOD, POOR = CASES["good"], CASES["poor"]
LOAD = "load.ugm.d32x64t.a64 (1|M0) r4:4 [r3:1] {$5}\n"  # of 256 bytes
STORE = "store.ugm.d16u32.a64 (16|M0) [r3:2] r4:1 {$6}\n"  # of 32 bytes
MAD = "mad (16|M0) r22.0<1>:f r22.0<1;0>:f r20.0<1;0>:f r9.0<1>:f\n"


def loop(label, body):
    return f"{label}:\n{body}(W&f1.1) jmpi {label}\n"


COPYING = Listing(loop("_0", LOAD + STORE), "")


def attention_listing(sums_in_memory):
    """A loop over chunks holds one over keys and one over values, for six queries each."""
    hot = 2 * LOAD + 6 * 16 * MAD
    chunk = loop("_1", hot) + loop("_2", hot)
    text = loop("_0", chunk + STORE) if sums_in_memory else loop("_0", chunk) + STORE
    return Listing(text, "")


@pytest.fixture(scope="module")
def step_of(tmp_path_factory):
    """With four layers, of which one has attention in a hybrid."""
    folders = {}

    def traced(model, context, prompt_rows=0, matrix_units=True, **setup):
        """With no matrix units, a step has the plain kernels and torch's variants."""
        if (key := (model, matrix_units)) not in folders:
            folder = tmp_path_factory.mktemp("model")
            folders[key] = MODELS[model].write_with_mtp(folder, num_hidden_layers=4)
        work = Work(model, "", context, Setup(**setup), prompt_rows)
        with pytest.MonkeyPatch.context() as patch:
            if not matrix_units:
                patch.setattr("xrun.plan.planner.tuned_config", lambda *_: XE)
            return trace(folders[key], MODELS[model].quantization, work)

    return traced


def first(step, name):
    return next(traced for traced in step if traced.item.name == name)


def test_unpage_reads_and_writes_the_whole_cache(step_of):
    demand = of_launch(
        *first(step_of("27B", 32768, 2048, card=A770, matrix_units=False), "unpage"), COPYING, 34816
    )
    # 4 KV heads have a key and a value of 256 channels in 16 bits.
    assert demand.nbytes == 2 * 34816 * 4 * 2 * 256 * 2


def test_full_layers_are_not_taken_for_windowed_ones(step_of):
    step = step_of("gpt-oss-20b", 32768, 2048, card=A770, matrix_units=False)
    calls = [traced for traced in step if traced.item.name == "torch attention"]
    assert [op.window for op, _ in calls] == [128, None, 128, None]
    keys = [signature(traced) for traced in calls]
    assert keys[0] == keys[2] != keys[1] == keys[3]
    windowed, full = (of_host_call(*x, step)["torch attention"].flops for x in calls[:2])
    assert full >= 4 * 2048 * 32768 * 64 * 64
    assert 4 * 2048 * 128 * 64 * 64 <= windowed < full / 20


def test_torchs_attention_is_charged_for_idle_queries_and_cores():
    queries, keys = (torch.empty(1, *x, 256, device="meta") for x in ((24, 160), (4, 1000)))

    def attend():
        for _ in range(2):
            F.scaled_dot_product_attention(queries * 2, keys, keys, enable_gqa=True)

    demands = of_torch_call(HostCall("own", attend), B70)
    # 24 heads × 3 tiles of 64 queries are 72 work-groups, which take three turns on 32 cores.
    flops = 2 * 96 * 64 * 1000 * 256 * 4
    assert demands["own"].seconds(POOR) == pytest.approx(flops / 50e12 + 2 * 4e-6)
    assert demands["own"].seconds(GOOD) == pytest.approx(flops / 90e12 + 2 * 2e-6)
    assert demands["own: copies"] == Demand(2 * 2 * 24 * 160 * 256 * 4, launches=2)


def test_torchs_matmul_has_the_cases_rate(step_of):
    step = step_of("27B", 0, 2048, matrix_units=False)
    op, call = first(step, "torch matmul")
    (demand,) = of_host_call(op, call, step).values()
    inputs, outputs = call.call.args[1].shape
    assert demand.nbytes == 2 * (2048 * inputs + inputs * outputs + 2048 * outputs)
    assert demand.limits(GOOD)["matrix"] == pytest.approx(2 * 2048 * inputs * outputs / 140e12)


def test_our_attention_is_capped(step_of):
    op, launch = first(step_of("27B", 32768, card=A770, matrix_units=False), "attention")
    demand = of_launch(op, launch, attention_listing(False), 32768)
    flops = 4 * 32768 * 24 * 256
    assert [demand.limits(x)["matrix"] for x in (GOOD, POOR)] == pytest.approx([flops / 90e12] * 2)


def test_sums_in_global_memory_count_for_each_chunk(step_of):
    op, launch = first(step_of("27B", 32768, card=A770, matrix_units=False), "attention")
    held, stored = (of_launch(op, launch, attention_listing(x), 32768) for x in (False, True))
    cache, sums = 32768 * 4 * 2 * 256 * 2, 24 * 258 * 4
    # 64 splits have four chunks of 128 tokens each. The first only writes.
    assert held.nbytes == cache + 64 * sums
    assert stored.nbytes == cache + 64 * 7 * sums


def test_narrow_stores_of_dequantize_cost_whole_lines(step_of):
    op, launch = first(step_of("27B", 0, 2048, matrix_units=False), "dequantize")
    weights = launch.arguments["out"].numel()
    # Each has 4 bits and a 128th of a scale. Its 16 bits go out in half a line.
    assert of_launch(op, launch, COPYING, 0).nbytes == weights * (0.5 + 2 / 128 + 2 * 2)


def test_a_new_kernel_of_a_heavy_op_needs_a_rule(step_of):
    op, launch = first(step_of("27B", 32768, card=A770, matrix_units=False), "attention")
    unknown = Launch(Kernel("gather", "subgroup", 8, ()), 1, launch.arguments)
    with pytest.raises(NoRuleError, match="the kernel gather"):
        of_launch(op, unknown, COPYING, 0)


@pytest.mark.parametrize(
    ("local_bytes", "on_a_core"), [(0, 8), (16384, 8), (24576, 5), (25152, 4), (33000, 2)]
)
def test_local_memory_comes_in_steps(local_bytes, on_a_core):
    assert Demand(0, parts=8, local_bytes=local_bytes).resident_groups(B70) == 32 * on_a_core


def test_large_register_files_halve_the_threads():
    assert Demand(0, parts=8, registers=256).resident_groups(B70) == 128


def test_the_caches_limit_a_core():
    (loads,) = Listing(loop("_0", LOAD + "load.slm.d32 (16|M0) r4:1 [r3:1] {$7}\n"), "").loops
    demand = Demand(0, [Pass(loads, 256, 256_000)], groups=10, l2_bytes=64_000)
    # An instruction takes 0.6 ns. A turn makes three accesses: 128, 128 and 64 bytes.
    assert demand.limits(POOR)["L1"] == pytest.approx(1000 * 3 * 0.6e-9 / 10)
    assert demand.limits(POOR)["L2"] == pytest.approx(2000 * 0.6e-9 / 10)


def test_an_all_reduce_pays_for_each_message_and_for_the_ring():
    nbytes = 2048 * 5120 * 4  # 40 MiB
    expected = 40 * 120e-6 + 1.5 * nbytes / 20e9 + 4 * nbytes / 560e9
    assert all_reduce(nbytes, 4).seconds(POOR) == pytest.approx(expected)


def test_every_sum_through_xccl_is_counted(step_of):
    step = step_of("27B", 2048, ranks=2, through_xccl=True)
    calls = [of_host_call(*x, step) for x in step if isinstance(x.item, HostCall)]
    # One follows the embedding, two each layer, and one gathers the logits.
    assert [call["all-reduce"].messages for call in calls] == [1] * (1 + 2 * 4 + 1)
    assert calls[0]["all-reduce"].peer_bytes == 5120 * 4


@pytest.mark.parametrize(("ranks", "rows", "copies"), [(2, 0, 1), (4, 0, 3), (4, 2048, 1.5)])
def test_a_kernels_sum_pays_for_its_bytes_and_at_least_8_microseconds(step_of, ranks, rows, copies):
    step = step_of("27B", 2048, rows, ranks=ranks)
    listing = SimpleNamespace(loops=[SimpleNamespace(loaded=128)])
    sends = [x for x in step if x.item.name == "send" and isinstance(x.op, ops.Norm)]
    sent = sum(send(*each, listing, 2048).peer_bytes for each in sends)
    assert sent == 2 * 4 * copies * max(rows, 1) * 5120 * 2
    assert Demand(0, peer_bytes=10).seconds(POOR) == 8e-6
    assert Demand(0, peer_bytes=20e6).seconds(POOR) == pytest.approx(1e-3 + 4e-6)


def test_the_host_reads_the_experts_that_are_not_cached(step_of):
    step = step_of("35B-A3B", 2048, card=B580, host_layers=4)
    host = step.plan.host_weights
    stall = of_host_call(*first(step, "take back"), step)["take back"]
    assert stall.host_bytes == pytest.approx(host.bytes_per_token / 4, abs=1)
    assert stall.bus_bytes == 2048 * 4
    prompt = step_of("35B-A3B", 0, 2048, card=B580, host_layers=4)
    (staging,) = of_host_call(*first(prompt, "stage experts"), prompt).values()
    assert staging.seconds(POOR, B580) == pytest.approx(host.bytes / 4 / 13e9 + 2 * 30e-6)


BETWEEN_STEPS = 0.26e-3 + 3 * 30e-6  # the loop, a copy each way, and the last wait


@pytest.mark.parametrize(
    ("tasks", "prompt_rows", "idle"),
    [
        # The card starts once the host has handed it the whole graph.
        ([Task(1e-5, "graph")] * 100, 0, 100 * 0.33e-6),
        # The host keeps ahead of long launches, and falls behind short ones.
        ([Task(1e-3, "eager", op) for op in range(10)], 16, 60e-6),
        ([Task(1e-5, "eager", op) for op in range(10)], 16, 60e-6 + 9 * 50e-6),
        # The ops of one call to torch overlap in the same way.
        ([Task(1e-2, "eager", launches=100)], 16, 60e-6),
        ([Task(1e-3, "eager", launches=100)], 16, 5e-3),
        # A long prompt waits after 32 and 64 ops, and the host loses its lead each time.
        ([Task(1e-3, "loop", op) for op in range(70)], 2048, 3 * 10e-6 + 2 * 30e-6),
        ([Task(1e-3, "loop", op) for op in range(70)], 200, 10e-6),
        # So it does at each all-reduce.
        ([Task(1e-3, "loop"), Task(1e-4, "eager", launches=0, stalls=True)] * 5, 0, 5 * 10e-6),
    ],
)
def test_the_card_waits_for_the_host(tasks, prompt_rows, idle):
    assert idle_seconds([tasks], POOR, 1, prompt_rows) == pytest.approx(idle + BETWEEN_STEPS)


def test_drafting_is_queued_while_the_target_runs():
    target, draft = [Task(1e-4, "graph")] * 100, [Task(1e-5, "graph")] * 20
    idle = idle_seconds([target, draft, draft], POOR, 1, 0)
    assert idle == pytest.approx(100 * 0.33e-6 + BETWEEN_STEPS)


def test_a_turn_is_padded_but_torchs_attention_takes_only_its_tokens(step_of):
    op, call = first(
        step := step_of("27B", 1000, 130, card=A770, matrix_units=False), "torch attention"
    )
    assert len(op.queries) == 144
    # 24 heads × 3 tiles of 64 queries take three turns on 32 cores.
    assert of_host_call(op, call, step)["torch attention"].flops == 96 * 64 * 1130 * 256 * 4


def test_a_mixture_is_traced_in_the_default_mix_with_its_drafter(step_of):
    step = step_of("35B-A3B", 2048, drafts=3, drafter="mtp")
    assert step.plan.mixed_bits
    assert len(step.stages) == 4  # the target's, and one for each draft


def test_a_load_that_does_not_fit_is_marked_and_traced_whole(step_of):
    step = step_of("27B", 2**20, 4096, card=A770, matrix_units=False)
    assert not step.fits
    assert len(first(step, "torch attention").op.queries) == 4096
    assert first(step, "unpage").item.arguments["capacity"] == 2**20 + 4096


def test_each_load_has_its_own_name():
    assert len({(work.model, work.name) for work in WORKS}) == len(WORKS)


def test_an_unknown_load_is_refused(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["report", "--models", "Coder", "--loads", "dflash*"])
    with pytest.raises(SystemExit):
        report.main()
    assert "no load named dflash*" in capsys.readouterr().err


@pytest.mark.gpu_build
def test_a_matmul_is_capped_and_pays_for_its_ends(step_of):
    lines = lines_of(step_of("27B", 512, sequences=16), 512, "bmg-g31")
    (line,) = (line for line in lines if line.name == "matmul int4 34816×5120")
    demand, weights = line.demand, 34816 * 5120
    assert demand.limits(GOOD)["matrix"] == pytest.approx(2 * 16 * weights / 250e12)
    # One work-group fetches each weight. Each of 1,088 panels fetches all rows, with their scales.
    assert demand.l2_bytes == pytest.approx(weights * (0.5 + 2 / 128) + 1088 * 16 * 5120 * 1.25)
    longest = max(demand.limits(POOR).values())
    assert line.seconds("poor") == pytest.approx(4 * (longest + 4 * 0.45e-6 + 4e-6))


@pytest.mark.gpu_build
def test_the_gemm_pays_for_whole_runs_of_rows(step_of):
    lines = lines_of(step_of("27B", 0, 200), 0, "bmg-g31")
    (line,) = (line for line in lines if line.name == "gemm int4 34816×5120")
    # 200 rows take seven runs of 32.
    assert line.demand.limits(GOOD)["matrix"] == pytest.approx(2 * 224 * 34816 * 5120 / 250e12)
    (loop,) = line.demand.passes
    # A turn of the loop multiplies 32 rows by 32 outputs, over 128 columns.
    assert loop.turns == pytest.approx(7 * 34816 / 32 * 5120 / 128)


@pytest.mark.gpu_build
def test_the_lines_hold_sampling_and_the_host(step_of):
    lines = lines_of(step_of("27B", 2048), 2048, "bmg-g31")
    assert 50e-6 < sum(x.seconds("poor") for x in lines if isinstance(x.op, ops.Sample)) < 150e-6
    (idle,) = (line for line in lines if line.name == IDLE)
    launches = sum(line.launches for line in lines)
    assert idle.seconds("poor") == pytest.approx(BETWEEN_STEPS + launches * 0.33e-6)


@pytest.mark.gpu_build
def test_flash_attention_pays_for_every_score_up_to_the_diagonal(step_of):
    lines = lines_of(step_of("27B", 32768, 2048), 32768, "bmg-g31")
    (line,) = (line for line in lines if line.name == "flash_attention")
    # A row sees 32,768 + 1,024 tokens on average. Whole chunks of tokens add under 1%.
    flops = 4 * 2048 * (32768 + 1024) * 24 * 256
    assert flops <= line.demand.flops < 1.01 * flops
    assert line.demand.limits(POOR)["matrix"] == pytest.approx(line.demand.flops / 90e12)
    # Each block of 64 queries fetches its tokens' keys and values, in 16 bits.
    fetched = 2048 * 24 / 64 * (32768 + 1024) * 2 * 256 * 2
    assert fetched <= line.demand.l2_bytes < 1.02 * fetched
