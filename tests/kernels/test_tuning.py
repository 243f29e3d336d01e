import json
from dataclasses import asdict, replace
from functools import partial

import pytest
import torch

from xrun.io.cache import store
from xrun.kernels import ops
from xrun.kernels.config import EMULATED_XE2, XE, config_for
from xrun.kernels.op import HostCall
from xrun.kernels.runtime import sycl_backend
from xrun.kernels.runtime.launcher import LauncherError
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.runtime.opening import open_queue
from xrun.kernels.runtime.sycl_backend import SyclBackend
from xrun.kernels.selfcheck import tuning
from xrun.kernels.selfcheck.workloads import Workloads

CPU = torch.device("cpu")
SMALL = Workloads(CPU, width=128, layers=1)


@pytest.fixture
def tune(monkeypatch, tmp_path):
    """Tunes with the given clock and check, and keeps the result apart."""
    monkeypatch.setattr(tuning, "cache_folder", lambda: tmp_path)

    def run(seconds, fault=lambda choice: None, usual=None):
        monkeypatch.setattr(
            tuning, "_time", lambda backend, load: seconds(backend.choose(load.ops[0]))
        )
        if fault:
            monkeypatch.setattr(SyclBackend, "_check_graphs", lambda backend: None)
            monkeypatch.setattr(
                sycl_backend, "check", lambda case, backend, dtype: fault(backend._choice)
            )
        return tuning.tune(open_queue(CPU), usual or config_for(CPU), SMALL)

    return run


def crossing_at(dpas, torch):
    """A clock by which the matrix units win from `dpas` rows on, and torch from `torch`."""

    def seconds(choice):
        first, gain = {"dpas": (dpas, 2), "torch": (torch, 4)}.get(choice.variant.name, (0, 1))
        return 1 if not first else 1 / gain if choice.op.x.rows >= first else gain

    return seconds


def test_the_fastest_correct_config_is_kept(tune):
    best, trials = tune(
        lambda choice: abs(choice.config.rows - 5.9) + 100 / choice.config.groups,
        lambda choice: "wrong" if choice.config.groups == 64 else None,
    )
    assert best == replace(config_for(CPU), rows=6, groups=16) == tuning.tuned_config(CPU, "")
    assert [(x.setting, x.value) for x in trials if x.fault] == [("groups", 64)]
    assert len(trials) == 2 + 3 + 3 + 2 + (
        config_for(CPU).rows == 2
    )  # tiles, rows, groups, queries


def test_a_gain_within_the_noise_changes_nothing(tune):
    best, _ = tune(lambda choice: 1 if choice.config == config_for(CPU) else 0.99)
    assert best == config_for(CPU)


@pytest.mark.parametrize(("dpas", "found"), [(1, 1), (2, 2), (7, 5), (12, 9)])
def test_the_matrix_units_start_where_the_variants_cross(tune, dpas, found):
    best, trials = tune(crossing_at(dpas, 1), usual=EMULATED_XE2)
    assert best.dpas_rows == found
    assert not {"queries", "torch_rows"} & {trial.setting for trial in trials}


@pytest.mark.parametrize(("torch", "found"), [(40, 64), (100, 128), (700, 1024), (9999, 4096)])
def test_a_gpu_without_dpas_never_tries_it_and_tunes_torchs_rows(tune, torch, found):
    best, trials = tune(crossing_at(1, torch), usual=XE)
    assert best == replace(XE, torch_rows=found)
    assert "dpas_rows" not in {trial.setting for trial in trials}


@pytest.mark.parametrize("error", [partial(LauncherError, "load_spirv"), RuntimeError])
def test_what_cannot_be_built_is_reported_and_the_rest_is_tuned(tune, error):
    def fault(choice):
        if choice.variant.name == "dpas":
            raise error("no such instruction")

    best, trials = tune(lambda choice: 1 / choice.config.subgroups, fault, EMULATED_XE2)
    assert (best.dpas_rows, best.subgroups) == (0, 16)
    faults = {(x.setting, "no such instruction" in x.fault) for x in trials if x.fault}
    assert faults == {("dpas_rows", True)}


def test_wrong_graphs_are_turned_off(tune, monkeypatch):
    def seconds(choice):
        return 1 if choice.config.as_graph else 2

    monkeypatch.setattr(sycl_backend, "check", lambda case, backend, dtype: None)
    monkeypatch.setattr(SyclBackend, "_check_graphs", lambda backend: "a wrong replay")
    best, trials = tune(seconds, None, XE)
    assert best == replace(XE, as_graph=False)
    assert ["a wrong replay" in x.fault for x in trials if x.fault] == [True]


@pytest.fixture
def wrong_dpas(monkeypatch):
    def spoil(lower, op, config, workspace):
        yield from lower(op, config, workspace)
        yield HostCall("spoil", op.out.values.neg_)

    variants = ops.Matmul.variants
    monkeypatch.setattr(
        ops.Matmul,
        "variants",
        lambda op, config: (
            x._replace(lower=partial(spoil, x.lower)) if x.name == "dpas" else x
            for x in variants(op, config)
        ),
    )


def test_a_fast_variant_that_differs_from_its_reference_is_not_kept(tune, monkeypatch, wrong_dpas):
    monkeypatch.setattr(
        tuning, "_KNOBS", {"dpas_rows": tuning._KNOBS["dpas_rows"]._replace(on_gpu=(0,))}
    )
    best, (wrong, _) = tune(crossing_at(1, 1), None, EMULATED_XE2)
    assert (best.dpas_rows, "matmul (dpas, xe2-emulated) is wrong" in wrong.fault) == (0, True)


def test_bandwidth_is_that_of_the_variant_that_serves(monkeypatch):
    monkeypatch.setattr(tuning, "time_work", lambda *_, **__: 1e-6)
    backend = SyclBackend(open_queue(CPU), EMULATED_XE2, Workspace(CPU))
    one, four = (tuning.measure(backend, SMALL.main()["matmul int4", rows]) for rows in (1, 4))
    assert (one.variant, four.variant, four.seconds) == ("dp4a", "dpas", 1e-6)
    assert four.gb_per_s == pytest.approx(256 * (128 / 2 + 2) / 1e3)


def test_a_tuning_of_an_older_layout_is_ignored(tune):
    usual = config_for(CPU)
    stored = asdict(replace(usual, groups=3))
    store(tuning._path(usual, ""), json.dumps(stored).encode())
    assert tuning.tuned_config(CPU, "").groups == 3
    del stored["dpas_rows"]
    store(tuning._path(usual, ""), json.dumps(stored).encode())
    assert tuning.tuned_config(CPU, "") == usual


@pytest.mark.full
def test_real_timings(monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "cache_folder", lambda: tmp_path)
    queue = open_queue(CPU)
    best, trials = tuning.tune(queue, config_for(CPU), SMALL)
    backend = SyclBackend(queue, best, Workspace(CPU))
    speeds = [tuning.measure(backend, make) for make in SMALL.main().values()]
    assert all(each.fault is None and each.seconds > 0 for each in (*trials, *speeds))
