from dataclasses import replace

import pytest
import torch

from xrun.kernels.config import config_for
from xrun.kernels.runtime import tuning
from xrun.kernels.runtime.queue import open_queue

CPU = torch.device("cpu")


@pytest.fixture
def tune(monkeypatch, tmp_path):
    """Tunes with the given clock and check, and keeps the result apart."""
    monkeypatch.setattr(tuning, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(tuning, "_WIDTH", 64)

    def run(seconds, fault=lambda config: None):
        monkeypatch.setattr(tuning, "time_work", lambda backend, *_, **__: seconds(backend.config))
        monkeypatch.setattr(tuning, "check", lambda case, backend: fault(backend.config))
        trials = []
        return tuning.tune(open_queue(CPU), config_for(CPU), trials.append, layers=1), trials

    return run


def test_the_fastest_correct_shape_is_kept(tune):
    best, trials = tune(
        lambda config: abs(config.rows - 5.9) + 100 / config.groups,
        lambda config: "wrong" if config.groups == 64 else None,
    )
    assert best == replace(config_for(CPU), rows=6, groups=16) == tuning.tuned_config(CPU, "")
    assert [(x.setting, x.value) for x in trials if x.fault] == [("groups", 64)]
    assert len(trials) == tuning.candidate_count(config_for(CPU))


def test_a_gain_within_the_noise_changes_nothing(tune):
    best, _ = tune(lambda config: 1 if config == config_for(CPU) else 0.99)
    assert best == config_for(CPU)


@pytest.mark.full
def test_real_timings(monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "cache_folder", lambda: tmp_path)
    trials = []
    tuning.tune(open_queue(CPU), config_for(CPU), trials.append, layers=1)
    assert all(trial.fault is None and trial.seconds > 0 for trial in trials)
