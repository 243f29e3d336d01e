"""A GPU's first load times rival variants. Here the clock and the checks' verdicts are scripted."""

import json
import threading
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest

from xrun.cli.main import main
from xrun.doctor import kernels, trials
from xrun.errors import ResetError, XrunWarning
from xrun.io import cache
from xrun.kernels import ops
from xrun.kernels.config import XE, XE2
from xrun.kernels.layouts.packed import Format
from xrun.kernels.op import Variant
from xrun.kernels.runtime import queue, sycl_backend
from xrun.kernels.runtime.memory import CPU, Workspace
from xrun.kernels.runtime.opening import open_queue
from xrun.kernels.runtime.sycl_backend import SyclBackend
from xrun.kernels.selfcheck import size_classes, variant_times
from xrun.kernels.selfcheck.case_builder import CaseBuilder

pytestmark = pytest.mark.filterwarnings("error::xrun.errors.XrunWarning")
NAMES = ("first", "torch", "last")
SHORT, LONG = 32, 64


def attention(rows=1, size=32, **fields):
    return ops.PagedAttention.case(CaseBuilder(CPU), "bfloat16", size, 2, [(5, rows)], **fields)


class Card:
    """Loads on the CPU device as if it were a GPU whose attention has three variants."""

    def __init__(self):
        self.costs = {"first": 1.0, "torch": 2.0, "last": 3.0}
        self.wrong, self.checked, self.timed = set(), Counter(), []

    def cost(self, name, rows, context):
        return self.costs[name]

    def seconds(self, choice, timed):
        _, context, rows, _ = timed[0].table[0].tolist()
        self.timed.append((choice.variant.name, context))
        return self.cost(choice.variant.name, rows, context) * len(timed)

    def check(self, case, backend, dtype):
        name = backend._choice.variant.name
        self.checked[name] += 1
        return "a planted fault" if name in self.wrong else None

    def load(self, *planned, config=XE, driver="1"):
        """A backend as a new process would prepare it."""
        self.checked.clear()
        self.timed.clear()
        shared = open_queue(CPU)
        own = queue.Queue(shared.runtime, shared.launcher, CPU, shared.address)
        own.identity += (driver,)
        backend = SyclBackend(own, replace(config, as_graph=False), Workspace(CPU))
        backend.prepare([lambda run: list(map(run, planned or [attention()]))])
        return backend

    def chosen(self, **options):
        return self.load(**options).choose(attention()).variant.name


@pytest.fixture
def card(monkeypatch, tmp_path):
    card = Card()

    def lower(name, op, config, workspace):
        workspace.take(name, 1)
        *_, merge = op.lower(config, workspace)
        yield merge._replace(kernel=config.kernel("merge", kHead=NAMES.index(name)), detail=name)

    def variants(op, config):
        return (Variant(name, partial(lower, name), op.cases) for name in NAMES)

    open_queue(CPU)
    for module in (cache, queue, variant_times):
        monkeypatch.setattr(module, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(ops.PagedAttention, "variants", variants)
    monkeypatch.setattr(queue.Queue, "load", lambda *_: None)
    monkeypatch.setattr(sycl_backend, "check", card.check)
    monkeypatch.setattr(SyclBackend, "_seconds", lambda _, *given: card.seconds(*given))
    monkeypatch.setattr(variant_times, "is_timed", lambda queue: True)
    monkeypatch.setattr(size_classes, "_CONTEXTS", (SHORT, LONG))
    return card


@pytest.mark.parametrize(
    ("costs", "winner"),
    [
        ((1, 2, 3), "first"),
        ((1, 0.95, 0.93), "first"),
        ((1, 0.8, 0.9), "torch"),
        ((3, 2, 1), "last"),
    ],
)
def test_the_first_variant_yields_only_to_a_clearly_faster_one(card, costs, winner):
    card.costs = dict(zip(NAMES, costs, strict=True))
    backend, op = card.load(), attention()
    assert backend.choose(op).variant.name == winner
    assert [item.detail for item in backend.trace(lambda run: run(op))] == [winner]


def test_each_size_class_has_its_own_winner(card):
    """The largest steps hold no chunk of 200 rows, and its winner's buffers exist all the same."""
    card.cost = lambda name, rows, _: 1 if name == ("torch" if 64 <= rows < 512 else "last") else 2
    backend = card.load(attention(1), attention(600))
    others = [attention(1), attention(200), attention(2000), attention(9), attention(1, size=64)]
    winners = [backend.choose(op).variant.name for op in others]
    assert winners == ["last", "torch", "last", "first", "first"]
    assert set(NAMES) & set(backend.workspace.buffers) == set(NAMES)


def test_the_card_picks_a_matmul_by_its_rows(card, monkeypatch):
    def matmul(rows, gated=False):
        format = Format("int4", 128, "float16")
        return ops.Matmul.case(CaseBuilder(CPU), format, rows < 256, gated, rows, dtype="float16")

    def seconds(choice, timed):
        """The GEMM loses with the fewest rows, and with the most."""
        wins = 64 <= timed[0].x.rows < 1024
        return 1 if wins == (choice.variant.name == "gemm") else 2

    monkeypatch.setattr(size_classes, "_MATMUL_OUTPUTS", 64)
    card.seconds = seconds
    loaded = set()
    monkeypatch.setattr(queue.Queue, "load", lambda _, kernels, *rest: loaded.update(kernels))
    backend = card.load(matmul(20), matmul(2048), matmul(2048, gated=True), config=XE2)
    winners = [backend.choose(matmul(rows)).variant.name for rows in (20, 100, 300, 2048)]
    assert winners == ["dpas", "gemm", "gemm", "torch"]

    # A size that no traced step had needs no new kernel and no new memory.
    nbytes, between = backend.workspace.nbytes, matmul(1000, gated=True)
    assert {launch.kernel for launch in backend.trace(lambda run: run(between))} <= loaded
    assert backend.workspace.nbytes == nbytes


def test_the_long_context_counts_and_a_hopeless_variant_skips_it(card):
    times = {"first": (1, 10), "torch": (2, 4), "last": (5, 0)}
    card.cost = lambda name, _, context: times[name][context == LONG]
    assert card.chosen() == "torch"
    assert {name for name, context in card.timed if context == LONG} == {"first", "torch"}


def test_a_warm_load_times_nothing_and_leaves_the_losers_alone(card):
    card.costs["last"] = 0.5
    assert (card.chosen(), set(card.checked)) == ("last", set(NAMES))
    card.costs["last"] = 9
    assert (card.chosen(), card.timed, card.checked) == ("last", [], {})


@pytest.mark.parametrize("change", ["driver", "config", "kernel", "damage", "other keys"])
def test_a_stale_or_damaged_result_is_timed_again(card, monkeypatch, tmp_path, change):
    assert card.chosen() == "first"
    card.costs["last"] = 0.5
    (path,) = tmp_path.glob("kernels/times-*[0-9a-f]")
    if change == "damage":
        path.write_bytes(path.read_bytes().replace(b"2.0", b"0.1"))
    elif change == "other keys":
        cache.store(path, b'{"winner": "torch"}')
    elif change == "kernel":
        kernel = type(XE).kernel
        monkeypatch.setattr(type(XE), "kernel", lambda *x, **named: kernel(*x, **named, kNew=1))
    options = {"driver": {"driver": "2"}, "config": {"config": replace(XE, groups=64)}}
    assert card.chosen(**options.get(change, {})) == "last"


def test_a_wrong_rival_drops_out_in_silence_until_it_is_mended(card):
    card.costs["torch"], card.wrong = 0.1, {"torch"}
    backend = card.load()
    assert backend.choose(attention()).variant.name == "first"
    assert backend.workspace.torch_rows == XE.torch_rows
    assert {name for name, _ in card.timed} == {"first", "last"}
    assert (card.chosen(), card.timed) == ("first", [])
    card.wrong = set()
    assert card.chosen() == "torch"


def test_a_winner_that_fails_later_gives_its_place_back_in_silence(card):
    card.costs["torch"] = 0.1
    assert card.chosen() == "torch"
    card.wrong = {"torch"}
    backend = card.load()
    assert backend.choose(attention()).variant.name == "first"
    assert backend.workspace.torch_rows == XE.torch_rows


def test_a_wrong_first_variant_warns_and_the_faster_rival_serves(card):
    card.costs["last"], card.wrong = 0.5, {"first"}
    for _ in range(2):
        with pytest.warns(XrunWarning, match=r"(?s)\(first, xe\) is wrong.*Using \w+ \(last, xe\)"):
            assert card.chosen() == "last"


def failing(card, message):
    def cost(name, rows, context):
        if (name, context) == ("first", LONG):
            raise RuntimeError(message)
        return card.costs[name]

    return cost


def test_a_variant_that_fails_at_a_real_size_loses(card):
    card.cost = failing(card, "could not create a primitive")
    assert card.chosen() == "torch"


def test_lack_of_memory_keeps_the_listed_order_for_that_load(card):
    card.costs["last"], card.cost = 0.5, failing(card, "XPU out of memory")
    assert card.chosen() == "first"
    del card.cost
    assert card.chosen() == "last"


def test_a_reset_ends_the_load(card):
    def cost(*_):
        raise ResetError("The GPU was reset.")

    card.cost = cost
    with pytest.raises(ResetError):
        card.load()


def test_ranks_that_load_at_once_time_once(card):
    card.costs["last"], chosen, timers = 0.5, [], set()
    together = threading.Barrier(2)

    def cost(name, *_):
        timers.add(threading.get_ident())
        threading.Event().wait(0.01)
        return card.costs[name]

    def rank():
        together.wait()
        chosen.append(card.chosen())

    card.cost = cost
    ranks = [threading.Thread(target=rank) for _ in range(2)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join()
    assert (chosen, len(timers)) == (["last", "last"], 1)


def test_the_cpu_device_is_not_timed():
    assert not variant_times.is_timed(open_queue(CPU))


@pytest.mark.parametrize(
    "fields",
    [
        {"rows": 1, "sparse": True},
        {"rows": 70, "sparse": True},
        {"rows": 5, "drafted": True, "causal": False, "dtype": "bfloat16"},
        {"rows": 9, "window": 40},
        {"rows": 70, "sinks": True, "size": 72},
        {"rows": 600, "kv_heads": 1},
    ],
)
def test_the_timed_ops_belong_to_their_class_and_are_finite(fields):
    size = size_classes.size_class(attention(**fields))
    timed = size.ops(CPU, SHORT)
    assert set(map(size_classes.size_class, timed)) == {size}
    assert len({op.pages.pool.data_ptr() for op in timed}) == len(timed)
    timed[-1].reference()
    assert timed[-1].out.values.isfinite().all()
    assert timed[-1].out.values.std() > 0.1


def test_doctor_shows_the_times_and_tuning_renews_them(card, monkeypatch, capsys):
    def doctor(*words):
        assert main(["doctor", *words]) == 0
        return " ".join(capsys.readouterr().out.split())

    monkeypatch.setattr(trials, "ask", lambda module, asked, deadline_s: [trials._try(asked[0])])
    monkeypatch.setattr(trials, "check", lambda *_: None)
    monkeypatch.setattr(open_queue(CPU), "identity", (*open_queue(CPU).identity, "1"))
    assert "Variants" not in doctor()
    card.costs, card.wrong = {"first": 0.002, "torch": 0, "last": 0.001}, {"torch"}
    card.load()
    card.load(attention(size=64), driver="another")
    report = doctor()
    assert report.count("Variants of attention, 4 heads of") == 1
    assert "decode first 2.000 ms at 32, 2.000 ms at 64 decode torch is wrong" in report
    assert "decode last chosen 1.000 ms at 32, 1.000 ms at 64" in report

    card.costs["first"] = 0.001
    monkeypatch.setattr(kernels, "tune_kernels", lambda *_: {})
    monkeypatch.setattr(kernels, "usual_ops", lambda device: [attention(3, drafted=True)])
    monkeypatch.setattr("xrun.cli.doctor._trials", lambda *_: "")
    monkeypatch.setattr("xrun.cli.doctor._bandwidth", lambda *_: "")
    (times,) = json.loads(doctor("--tune", "--json"))["variant_times"]
    assert (times["step"], times["chosen"], list(times["faults"])) == (
        "verify 3",
        "first",
        ["torch"],
    )
    assert times["seconds"] == {
        "first": [pytest.approx(0.001)] * 2,
        "last": times["seconds"]["first"],
    }
