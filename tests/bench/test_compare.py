"""The comparison with llama.cpp and OpenVINO. Tests that need either are skipped without it."""

import json
from contextlib import nullcontext
from importlib.util import find_spec
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from benchmarks import chart, compare, comparison
from benchmarks.compare import choose_rows, main
from benchmarks.perplexity import WINDOW, cut_windows, perplexity
from benchmarks.results import Result, Side, results_table
from benchmarks.rows import ROWS, SMALL_MODEL
from benchmarks.worker import Worker
from xrun.errors import RunError, UsageError
from xrun.models.families import open_model


def test_perplexity_equals_torchs_cross_entropy():
    table = 5 * np.random.default_rng(0).standard_normal((50, 50), dtype=np.float32)
    windows = cut_windows(np.random.default_rng(1).integers(50, size=1100).tolist(), 2)
    ids = torch.tensor(windows)
    loss = torch.nn.functional.cross_entropy(
        torch.from_numpy(table)[ids[:, :-1].flatten()], ids[:, 1:].flatten()
    )
    assert perplexity(table.__getitem__, windows) == pytest.approx(loss.exp().item(), rel=1e-5)
    with pytest.raises(UsageError, match="fewer --windows"):
        cut_windows(range(WINDOW), 2)


def test_the_ratio_is_against_the_setting_with_the_best_median():
    xrun = Side("", 10**9, {"default": [48.0, 1.0, 50.0]}, [6.0] * 3)
    rates = {"lucky": [99.0, 20.0, 20.0], "steady": [32.0, 31.0, 33.0]}
    result = Result(ROWS["batch"], {"xrun": xrun, "llama_cpp": Side("", 10**9, rates, [6.0] * 3)})
    saved = result.to_json()
    assert saved["ratio"] == 48 / 32
    assert saved["xrun"]["bandwidth_share"] == 48 / 16 / 6
    assert saved["llama_cpp"]["best_setting"] == "steady"
    assert saved["openvino"] is saved["openvino_ratio"] is None
    assert "| 1.50× (0.03–1.52) |" in results_table([result])


@pytest.fixture
def measure(monkeypatch, tmp_path):
    """Measures a row on stand-in engines, while the machine gains 1 GB/s at each reading or turn.
    Each engine reads its 1 GB of weights at a fixed share of the bandwidth of the moment."""
    shares = {"X": 0.8, "L": 0.4, "O": 0.5, "B": 0.2}  # xrun, llama.cpp, OpenVINO, baseline
    events = []

    def bandwidth(event):
        events.append(event)
        return 10.0 + len(events)

    def worker(target, *arguments, checkout=None):
        name = "B" if checkout else target.split(":")[1][0]

        def call(method, *arguments):
            if method == "turn":
                return {"only": shares[name] * bandwidth(name)}
            return 10**9 if method == "bytes_per_step" else target

        return nullcontext(SimpleNamespace(call=call))

    monkeypatch.setattr(comparison, "Worker", worker)
    monkeypatch.setattr(comparison, "SETTLE_S", 0)
    monkeypatch.setattr(comparison, "products_per_token", lambda model: 2 * 10**9)
    limits = SimpleNamespace(read_gb_per_s=lambda: bandwidth("."), g_products_per_s=lambda _: 80)

    def measure(name, **options):
        events.clear()
        run = comparison.Comparison(
            repeats=3, threads=1, cache=tmp_path, limits=limits, windows={}, **options
        )
        run.prepare([ROWS[name]])
        return run.measure(ROWS[name]), "".join(events)

    return measure


def test_each_engine_leads_a_turn_and_drift_leaves_its_share_alone(measure):
    result, events = measure("int4-g32")
    assert events == "XLO.X.L.O.L.O.X.O.X.L."  # the warm-up, then turns between readings
    saved = result.to_json()
    assert saved["xrun"]["turn_bandwidth_shares"] == pytest.approx([0.8] * 3)
    assert saved["llama_cpp"]["turn_bandwidth_shares"] == pytest.approx([0.4] * 3)
    expected = [1.6 * 15 / 19, 1.6 * 25 / 23, 1.6 * 29 / 27]
    assert saved["openvino_turn_ratios"] == pytest.approx(expected)


def test_prefill_is_a_share_of_the_arithmetics_peak(measure):
    result, _ = measure("prefill", llama_cpp=False)
    assert result.sides["xrun"].rates == pytest.approx([10.4, 12.0, 13.6])
    assert "| 30% (26%–34%) |" in results_table([result])  # of 40 tokens a second


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_the_products_of_a_token_are_the_weights_that_it_meets(tiny, family):
    checkpoint = open_model(str(tiny(family)))
    share = checkpoint.config.get("num_experts_per_tok", 0) / checkpoint.config.get(
        "num_local_experts", 1
    )
    matrices = (checkpoint.read(x) for x in checkpoint.tensors if "_proj" in x or "_linear" in x)
    expected = sum(x.numel() * (share if x.ndim == 3 else 1) for x in matrices if x.ndim > 1)
    assert comparison.products_per_token(str(tiny(family))) == expected


def test_a_baseline_can_take_the_place_of_llama_cpp(measure, tmp_path):
    result, events = measure("int8", llama_cpp=False, baseline=tmp_path)
    saved = result.to_json()
    assert events == "XB.X.B.B.X.X.B."
    assert saved["baseline_turn_ratios"] == pytest.approx([4 * 14 / 16, 4 * 20 / 18, 4 * 22 / 24])
    assert saved["llama_cpp"] is saved["ratio"] is None
    assert "Ratio to baseline" in results_table([result])


def test_a_worker_imports_the_checkout_that_it_is_given(tmp_path):
    (tmp_path / "xrun").mkdir()
    (tmp_path / "xrun/__init__.py").write_text("def Origin(): return ['the other checkout']")
    (tmp_path / "xrun/errors.py").write_text("RunError = XrunError = RuntimeError")
    with Worker("xrun:Origin", checkout=tmp_path) as worker:
        assert worker.call("pop") == "the other checkout"


def test_openvino_shows_in_the_table_and_the_chart_only_for_its_rows(measure):
    results = [measure(name)[0] for name in ("int8", "prefill-g32")]
    heads, _, *lines = (line.split("|") for line in results_table(results).splitlines())
    cells = [dict(zip(heads, line, strict=True))[" Ratio to OpenVINO (range) "] for line in lines]
    assert [cell.strip() for cell in cells] == ["", "1.74× (1.26–1.74)"]

    rows = [result.to_json() for result in results]
    del rows[0]["openvino_ratio"]  # as in an older file
    svg = ElementTree.fromstring(chart.draw({"rows": rows, "threads": 2, "processor": "A & B"}))
    bars = [text.split()[1] for text in svg.itertext() if "×" in text]
    assert bars == ["llama.cpp", "llama.cpp", "OpenVINO"]
    assert set(chart.LABELS) == set(ROWS)


@pytest.mark.parametrize(
    ("arguments", "missing"),
    [
        ("--rows prefill-g32", "openvino-genai"),
        ("--rows prefill-g32 --no-openvino", "llama_cpp"),
        ("--rows int8", "llama_cpp"),
    ],
)
def test_openvino_is_asked_for_only_where_it_runs(arguments, missing, monkeypatch, capsys):
    monkeypatch.setattr(compare, "find_spec", lambda name: None)
    assert main(arguments.split()) == UsageError.exit_code
    assert f"{missing} is not installed. `make bench` installs it" in capsys.readouterr().err


def test_rows_are_chosen_by_name():
    rows = choose_rows(["INT8,small", "int8"], "other")
    assert [(row.name, row.model) for row in rows] == [("int8", "other"), ("small", SMALL_MODEL)]
    with pytest.raises(UsageError, match="int4-g32"):
        choose_rows(["int5"], "other")


def test_a_worker_keeps_its_state_and_reports_its_own_death():
    with Worker("collections:deque", [1]) as worker:
        worker.call("append", 2)
        assert list(worker.call("copy")) == [1, 2]
    with pytest.raises(RunError, match="status 3"), Worker("os:_exit", 3):
        pass


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_llama_cpp_computes_the_same_model_only_with_the_permutation(
    tiny, tmp_path, monkeypatch, family
):
    pytest.importorskip("llama_cpp")
    from benchmarks import gguf_files

    model = str(tiny(family))
    files = gguf_files.GgufFiles(model, tmp_path / "right")
    files.verify()
    sizes = [files.path(kind).stat().st_size for kind in ("Q4_0", "Q8_0", "F16")]
    assert sizes == sorted(set(sizes))

    monkeypatch.setattr(gguf_files, "interleave_rotary_pairs", lambda tensor, head_dim: tensor)
    with pytest.raises(RunError, match="differ from transformers"):
        gguf_files.GgufFiles(model, tmp_path / "wrong").verify()


def test_a_step_of_llama_cpp_counts_only_the_experts_that_it_chooses(tiny, tmp_path):
    pytest.importorskip("llama_cpp")
    from benchmarks.gguf_files import GgufFiles
    from benchmarks.llama_runner import LlamaRunner

    path = GgufFiles(str(tiny("granitemoe")), tmp_path).path("F16")
    halves = 515 * 256 + 2 * (2 * 256 * 256 + 2 * 128 * 256 + 2 * 3 * 128 * 256)
    norms_and_routers = 5 * 256 + 2 * 6 * 256
    runner = LlamaRunner(ROWS["moe-prefill-int8"], 1, 1, path)
    assert runner.bytes_per_step() == 2 * halves + 4 * norms_and_routers


@pytest.mark.parametrize("flash", [True, False])
def test_saved_and_rewound_contexts_continue_as_a_fresh_one(tiny, tmp_path, flash):
    pytest.importorskip("llama_cpp")
    from benchmarks.gguf_files import GgufFiles
    from benchmarks.llama_context import LlamaContext, LlamaModel

    model = LlamaModel(GgufFiles(str(tiny("llama")), tmp_path).path("F16"))
    prompt = list(range(10, 50))
    for _ in ("writes the file", "reads it"):
        context = LlamaContext(model, length=64, sequences=3, threads=1, flash=flash)
        expected = [context.prefill([*prompt, token]) for token in (3, 4, 5)]
        context.fill(prompt, tmp_path / "prompt.kv")
        assert context.step([3, 4, 5]) == expected
        context.rewind(len(prompt))
        assert context.step([5, 4, 3]) == expected[::-1]


@pytest.mark.full
@pytest.mark.skipif(not find_spec("openvino_genai"), reason="needs openvino-genai")
def test_openvino_continues_a_prompt_as_transformers_does(tiny, tmp_path, monkeypatch):
    pytest.importorskip("llama_cpp")
    monkeypatch.setenv("CI", "true")  # so that what the import sets is undone
    from transformers import AutoModelForCausalLM

    from benchmarks.gguf_files import write_f16
    from benchmarks.openvino_runner import OpenVinoRunner

    path = tmp_path / "F16.gguf"
    write_f16(open_model(str(tiny("llama"))), path)
    prompt = list(range(10, 50))
    runner = OpenVinoRunner(ROWS["int4-g32"], 1, 1, path)
    (answer,) = runner.generate("INT8 activations, 16-bit KV", prompt, 8).tokens
    reference = AutoModelForCausalLM.from_pretrained(tiny("llama"), dtype=torch.float32)
    logits = reference(torch.tensor([prompt + answer[:-1]])).logits[0]
    assert answer == logits[-8:].argmax(-1).tolist()


@pytest.mark.full
def test_both_engines_give_one_perplexity_for_unquantized_weights(tiny, tmp_path):
    pytest.importorskip("llama_cpp")
    text, output = tmp_path / "text", tmp_path / "result.json"
    text.write_text(" ".join(map(str, range(400))))
    arguments = ["--rows", "16-bit", "batch", "--repeats", 2, "--model", tiny("llama")]
    arguments += ["--text", text, "--windows", 1, "--cache", tmp_path, "--output", output]
    assert main(list(map(str, arguments))) == 0
    single, batch = json.loads(output.read_text())["rows"]
    expected = single["llama_cpp"]["perplexity"]
    assert single["xrun"]["perplexity"] == pytest.approx(expected, rel=0.02)
    assert [len(rates) for rates in batch["llama_cpp"]["turns"].values()] == [2, 2]
