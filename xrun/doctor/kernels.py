"""Checks and tunes the kernels on the user's own device."""

from dataclasses import asdict
from typing import Any

import torch

from xrun.errors import XrunError, first_line
from xrun.kernels.backend import kernels_of
from xrun.kernels.builder import CaseBuilder
from xrun.kernels.checking import all_cases, check
from xrun.kernels.config import config_for
from xrun.kernels.memory import Workspace
from xrun.kernels.runtime.queue import open_queue
from xrun.kernels.runtime.sycl_backend import SyclBackend
from xrun.kernels.runtime.tuning import Trial, candidate_count, tune, tuned_config
from xrun.progress import Progress


def check_kernels(device: torch.device, progress: Progress) -> dict[str, Any]:
    """Every case of the table against its twin. `failures` says what is wrong with each."""
    queue, table = open_queue(device), all_cases()
    backend = SyclBackend(
        queue, tuned_config(device, queue.name), Workspace(device, dtype="bfloat16")
    )
    ops = (case(CaseBuilder(torch.device("cpu"))) for case in table.values())
    paper = Workspace(torch.device("cpu"), dtype="bfloat16")
    kernels = kernels_of(item for op in ops for item in backend.choose(op).lower(paper))
    failures = {}
    try:
        queue.load(kernels, progress)
    except XrunError as error:  # The cases below will tell which kernel it was.
        failures["loading"] = first_line(error)
    with progress("Checking kernels", len(table), "case") as advance:
        for name, case in table.items():
            try:
                difference = check(case, backend)
            except (XrunError, RuntimeError) as error:
                difference = first_line(error)
            if difference:
                failures[name] = difference
            advance(1)
    return {"shape": asdict(backend.config), "cases": len(table), "failures": failures}


def tune_kernels(device: torch.device, progress: Progress) -> dict[str, Any]:
    queue, usual, trials = open_queue(device), config_for(device), list[Trial]()
    with progress("Timing shapes", candidate_count(usual), "shape") as advance:

        def note(trial: Trial) -> None:
            trials.append(trial)
            advance(1)

        best = tune(queue, usual, note)
    return {"usual": asdict(usual), "chosen": asdict(best), "trials": list(map(asdict, trials))}
