import json
from dataclasses import replace

import pytest

from xrun.cli.main import main
from xrun.doctor import kernels, trials
from xrun.kernels import ops
from xrun.kernels.runtime import tuning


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


def test_the_tuning_report_marks_what_it_kept(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(tuning, "_WIDTH", 64)
    monkeypatch.setattr(tuning, "_CONTEXT", 64)
    monkeypatch.setattr(tuning, "check", lambda case, backend: None)
    monkeypatch.setattr(tuning, "time_work", lambda backend, *_, **__: 1 / backend.config.groups)
    assert main(["doctor", "--tune"]) == 0
    assert "groups 64 15.625 ms kept" in " ".join(capsys.readouterr().out.split())
