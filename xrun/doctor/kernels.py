"""Checks, tunes and measures the kernels on the user's own device."""

from dataclasses import asdict, replace
from typing import Any

import torch

from xrun.devices.device import recognize
from xrun.devices.xpu_query import has_dpas
from xrun.errors import XrunError, first_line
from xrun.kernels.config import MANY_ROWS, config_for
from xrun.kernels.runtime.backend import kernels_of
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.runtime.opening import open_queue
from xrun.kernels.runtime.sycl_backend import OneVariant, SyclBackend
from xrun.kernels.runtime.variants import choices
from xrun.kernels.selfcheck.case_builder import CaseBuilder
from xrun.kernels.selfcheck.comparison import all_cases, check
from xrun.kernels.selfcheck.tuning import Trial, candidate_count, measure, tune, tuned_config
from xrun.kernels.selfcheck.workloads import Workloads
from xrun.progress import Progress


def check_kernels(device: torch.device, progress: Progress) -> dict[str, Any]:
    """Compare every case with its reference, in each variant that could serve it. `failures`
    says what is wrong with each."""
    queue, dpas, cpu = open_queue(device), has_dpas(str(device)), torch.device("cpu")
    usual, tuned = config_for(device, dpas), tuned_config(device, queue.name, dpas)
    table, failures = {}, {}
    # The cases must reach every variant, wherever the thresholds were tuned to.
    config = replace(tuned, dpas_rows=usual.dpas_rows, torch_rows=min(usual.torch_rows, MANY_ROWS))
    for name, case in all_cases().items():
        for choice in choices(case(CaseBuilder(cpu)), config):
            if choice.config == config:
                label = f"{name} fallback={choice.variant.name}" if name in table else name
                table[label] = case, choice
    paper, workspace = Workspace(cpu, dtype="bfloat16"), Workspace(queue.device, dtype="bfloat16")
    try:
        queue.load(kernels_of(x for _, each in table.values() for x in each.lower(paper)), progress)
    except XrunError as error:  # The cases below will tell which kernel it was.
        failures["loading"] = first_line(error)
    with progress("Checking kernels", len(table), "case") as advance:
        for name, (case, choice) in table.items():
            try:
                difference = check(case, OneVariant(queue, choice, workspace))
            except (XrunError, RuntimeError) as error:
                difference = first_line(error)
            if difference:
                failures[name] = f"{choice.variant.name} variant: {difference}"
            advance(1)
    variants = sorted({choice.variant.name for _, choice in table.values()})
    return {"shape": asdict(tuned), "cases": len(table), "variants": variants, "failures": failures}


def tune_kernels(device: torch.device, progress: Progress) -> dict[str, Any]:
    queue, trials = open_queue(device), list[Trial]()
    usual = config_for(device, has_dpas(str(device)))
    workloads = Workloads(queue.device)
    with progress("Tuning kernels", candidate_count(usual), "candidate") as advance:

        def note(trial: Trial) -> None:
            trials.append(trial)
            advance(1)

        best = tune(queue, usual, workloads, note)
    rated = card.gb_per_s if (card := recognize(queue.name)) else None
    backend = SyclBackend(queue, best, Workspace(queue.device))
    table, speeds = workloads.main(), []
    with progress("Measuring bandwidth", len(table), "kernel") as advance:
        for (kernel, rows), make in table.items():
            speed = measure(backend, make)
            share = speed.gb_per_s / rated if rated and speed.gb_per_s else None
            speeds.append({"kernel": kernel, "rows": rows, **asdict(speed), "share": share})
            advance(1)
    return {
        "usual": asdict(usual),
        "chosen": asdict(best),
        "trials": list(map(asdict, trials)),
        "rated_gb_per_s": rated,
        "bandwidth": speeds,
    }
