import json
from dataclasses import replace
from functools import partial

import pytest
import torch

from xrun.cli.main import main
from xrun.doctor import kernels, trials
from xrun.kernels import ops
from xrun.kernels.config import EMULATED_XE2
from xrun.kernels.runtime.opening import open_queue
from xrun.kernels.runtime.sycl_backend import OneVariant, SyclBackend
from xrun.kernels.selfcheck import tuning
from xrun.kernels.selfcheck.case_builder import FORMATS
from xrun.kernels.selfcheck.workloads import Workloads


@pytest.fixture(autouse=True)
def short_table(monkeypatch):
    monkeypatch.setattr(
        kernels, "all_cases", lambda: {"norm": ops.Norm.case, "angles": ops.Angles.case}
    )
    monkeypatch.setattr(trials, "ask", lambda module, asked, deadline_s: [trials._try(asked[0])])


def test_kernels_that_are_right(capsys):
    assert main(["doctor", "--kernels"]) == 0
    assert "0 of 2 kernel cases differ" in capsys.readouterr().out


def test_a_wrong_kernel_is_named(capsys, monkeypatch):
    lower = ops.Angles.lower
    monkeypatch.setattr(ops.Angles, "lower", lambda op, *rest: lower(replace(op, gain=1), *rest))
    assert main(["doctor", "--kernels", "--json"]) == 3
    assert list(json.loads(capsys.readouterr().out)["kernels"]["failures"]) == ["angles"]


@pytest.mark.full
def test_dpas_is_checked_with_its_fallbacks_though_tuning_turned_it_off(capsys, monkeypatch):
    case = partial(ops.Matmul.case, format=FORMATS[3], rounded=True, gated=False, rows=67)
    monkeypatch.setattr(kernels, "all_cases", lambda: {"matmul": case})
    monkeypatch.setattr(kernels, "config_for", lambda *_: EMULATED_XE2)
    monkeypatch.setattr(kernels, "tuned_config", lambda *_: replace(EMULATED_XE2, dpas_rows=0))
    variants = ops.Matmul.variants

    def without_dp4a(op, config):
        found = variants(op, config)
        return [x._replace(lower=lambda *_: ()) if x.name == "dp4a" else x for x in found]

    monkeypatch.setattr(ops.Matmul, "variants", without_dp4a)
    assert main(["doctor", "--kernels", "--json"]) == 3
    result = json.loads(capsys.readouterr().out)["kernels"]
    assert result["variants"] == ["dp4a", "dpas", "plain", "torch"]
    assert list(result["failures"]) == ["matmul fallback=dp4a"]


@pytest.fixture
def tune(capsys, monkeypatch, tmp_path):
    """With a clock that favours many work-groups, and kernels that are never run."""
    monkeypatch.setattr(tuning, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(kernels, "Workloads", partial(Workloads, width=128, layers=1))
    monkeypatch.setattr(OneVariant, "first_difference", lambda backend: None)
    monkeypatch.setattr(SyclBackend, "prepare", lambda *_: None)

    def seconds(backend, work, repeats):
        if any("sample" in item.name for item in work):
            raise RuntimeError("out of memory")
        return 64e-6 / backend.config.groups

    def run(*words):
        assert main(["doctor", "--tune", *words]) == 0
        return " ".join(capsys.readouterr().out.split())

    monkeypatch.setattr(tuning, "time_work", seconds)
    return run


def test_the_tuning_report_marks_what_it_kept(tune):
    report = tune()
    assert "groups 64 0.001 ms kept" in report
    assert "matmul bf16 16 plain 1.0 65.5 experts" in report  # 256 × 128 × 2 bytes
    assert "sampling 1 out of memory" in report


def test_a_known_card_is_held_against_its_rating(tune, monkeypatch):
    monkeypatch.setattr(kernels, "config_for", lambda *_: EMULATED_XE2)
    monkeypatch.setattr(tuning, "_KNOBS", {x: tuning._KNOBS[x] for x in ("subgroups", "groups")})
    monkeypatch.setattr(
        open_queue(torch.device("cpu")), "name", "Intel(R) Arc(TM) Pro B70 Graphics"
    )
    assert "matmul bf16 16 dpas 0.1 1048.6 172%" in tune()
    result = json.loads(tune("--json"))["tuning"]
    assert (result["rated_gb_per_s"], result["chosen"]["groups"]) == (608, 1024)
    assert (result["usual"]["dialect"], result["usual"]["parts"]) == ("subgroup", 8)
    assert {trial["setting"] for trial in result["trials"]} == {"parts", "groups"}
    rows = {(row["kernel"], row["rows"]): row for row in result["bandwidth"]}
    cache = 256 * 4 * 128 * 2 * 2  # tokens, heads, channels, keys and values, bytes
    assert rows["attention", 4]["share"] == pytest.approx(cache / 62.5 / 608)
