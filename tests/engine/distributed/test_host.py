"""xrun lives in another's process. That is a new one here, as the runtime loads only once."""

import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from xrun.host import keeping_signal_handlers


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.full
def test_handlers_stay_and_forks_are_refused_without_harm(tiny, ranks):
    result = subprocess.run(
        [sys.executable, "-P", Path(__file__).with_name("host.py"), tiny("llama"), str(ranks)],
        env=os.environ | {"XRUN_COLLECTIVES": "distributed"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CORE, (0, 0)),
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert (result.returncode, result.stderr) == (-signal.SIGQUIT, "")
    facts, (before, after) = map(json.loads, result.stdout.splitlines())
    assert (facts["changed"], facts["fired"]) == ([], [True])
    outcomes = {name: (status, "spawn" in said) for name, (status, said) in facts["forks"].items()}
    refused, left = (0, True), (0, False)
    assert outcomes == {"load": refused, "generate": refused, "unload": left, "exit": left}
    assert before == after


def test_a_handler_that_the_program_sets_meanwhile_stays():
    fired, usual = [], signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    with keeping_signal_handlers():
        signal.signal(signal.SIGUSR1, lambda *_: fired.append(True))
    signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, usual)
    assert fired
