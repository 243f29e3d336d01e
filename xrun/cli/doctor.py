"""`xrun doctor`: check the machine, the kernels and the collectives."""

from collections.abc import Mapping
from dataclasses import asdict
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from xrun.cli.terminal import Terminal
from xrun.errors import ModelError, UsageError, first_line
from xrun.options import EngineOptions
from xrun.sizes import format_size

if TYPE_CHECKING:
    from xrun.doctor.machine import Report

_SETTINGS = {
    "as_graph": "Steps replayed as SYCL graphs",
    "dpas_rows": "Rows from which matmuls use the matrix units (XMX, DPAS); 0 is never",
    "parts": "Split-K: sub-groups in a work-group",
    "tiles": "Register tile: runs of 16 outputs",
    "rows": "Register tile: rows",
    "groups": "Work-groups that attention splits the KV cache over",
    "queries": "Queries that attention holds in registers",
    "torch_rows": "Prefill rows from which torch (oneDNN) multiplies",
}


def doctor(
    options: Annotated[EngineOptions, "device", "backend", "tensor_parallel_size"],
    terminal: Terminal,
    kernels: Annotated[
        bool, Option("--kernels", help="Check every kernel against plain torch.")
    ] = False,
    tune: Annotated[
        bool, Option("--tune", help="Autotune the kernels, and measure their bandwidth.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Check this machine, and name each fix.

    xrun doctor
    xrun doctor -tp 2 --kernels
    """
    if options.backend == "torch" and (kernels or tune):
        raise UsageError("--kernels and --tune are for the SYCL kernels. Leave out --backend.")
    try:
        import torch  # noqa: F401
    except (ImportError, OSError) as error:
        raise ModelError(
            f"torch cannot be imported: {first_line(error)}\n"
            "Use a shell without oneAPI's setvars.sh, or reinstall torch."
        ) from error

    from xrun.devices.isolation import torch_device
    from xrun.doctor.kernels import check_kernels, tune_kernels
    from xrun.doctor.machine import examine

    report, extras = examine(options.device, options.backend, options.tensor_parallel_size), {}
    if tune and report.backend:
        extras["tuning"] = tune_kernels(torch_device(report.chosen[0]), terminal.progress)
    if kernels and report.backend:
        extras["kernels"] = check_kernels(torch_device(report.chosen[0]), terminal.progress)
        if extras["kernels"]["failures"]:
            message = "Some kernels are wrong here.\nUpdate the driver, or report this output."
            report.add(message, stops=True)
    lines = [f"{label:<14}{value}" for label, value in _facts(report)]
    lines += _tuning_lines(extras["tuning"]) if "tuning" in extras else []
    lines += _bandwidth_lines(extras["tuning"]) if "tuning" in extras else []
    lines += _kernel_lines(extras["kernels"]) if "kernels" in extras else []
    text = "\n".join([*lines, *_problem_lines(report)]) + "\n"
    terminal.write_result({"ok": report.ok, **asdict(report), **extras}, text, as_json)
    if not report.ok:
        raise ModelError("xrun cannot run here as asked. The report names each error's fix.")


def _facts(report: "Report") -> list[tuple[str, str]]:
    machine = report.machine
    rows = [
        ("xrun", f"{machine['xrun']}, on Python {machine['python']} and {machine['system']}"),
        ("torch", f"{machine['torch']}, {machine['torch_build']} build"),
        ("SYCL runtime", machine["sycl_runtime"] or "none"),
        ("Compiler", machine["compiler"] or "none"),
        *([("IPEX", machine["ipex"])] if machine["ipex"] else []),
        ("Cache", f"{machine['cache']}"),
        *(("Intel GPU", line) for line in list(map(_gpu, report.gpus)) or ["none"]),
    ]
    for device in report.devices:
        memory = f"{format_size(device['free'])} free of {format_size(device['total'])}"
        chosen = " (chosen)" * (device["id"] in report.chosen)
        rows.append(("Device", f"{device['id']}{chosen}: {device['name']}, {memory}"))
    if backend := report.backend:
        detail = f", driver {backend['driver']}" if "driver" in backend else ""
        if backend.get("fused_ops"):
            detail += f", with IPEX's {' and '.join(backend['fused_ops'])}"
        rows.append(("Backend", f"{backend['name']}{detail}: test computations are right"))
    if sums := report.collectives:
        speed = f"sums are right, and 8 KB takes {sums['all_reduce_8kb_ms']} ms"
        rows.append(("Collectives", f"{sums['ranks']} ranks through {sums['path']}: {speed}"))
    return rows


def _gpu(gpu: Mapping[str, Any]) -> str:
    access = f"{gpu['node']} {'opens' if gpu['accessible'] else 'is forbidden'}"
    return (
        f"{'integrated' if gpu['integrated'] else 'card'} {gpu['pci_id']} at {gpu['address']}, "
        f"kernel driver {gpu['kernel_driver'] or 'none'}, "
        f"{access if gpu['node'] else 'not in /dev/dri'}"
    )


def _problem_lines(report: "Report") -> list[str]:
    lines = []
    for problem in report.problems:
        lines += ["", f"{problem['severity']}: {problem['cause']}", f"  {problem['fix']}"]
    return lines or ["", "No problems found."]


def _tuning_lines(tuning: Mapping[str, Any]) -> list[str]:
    lines = ["", "Autotuning, one setting at a time:"]
    for setting, trials in groupby(tuning["trials"], itemgetter("setting")):
        lines.append(f"  {_SETTINGS[setting]}")
        for trial in trials:
            kept = "  kept" * (tuning["chosen"][setting] == trial["value"])
            result = trial["fault"] or f"{1e3 * trial['seconds']:9.3f} ms{kept}"
            lines.append(f"    {setting:<10}{trial['value']!s:>6}  {result}")
    return lines


def _bandwidth_lines(tuning: Mapping[str, Any]) -> list[str]:
    rated = tuning["rated_gb_per_s"]
    against = f"and its share of the card's rated {rated} GB/s" if rated else "with no known rating"
    header = f"  {'Kernel':<14}{'Rows':>4}  {'Variant':<18}{'Time, us':>10}{'GB/s':>8}"
    lines = ["", f"Measured memory bandwidth, {against}:", header + "  Share" * bool(rated)]
    for row in tuning["bandwidth"]:
        result = row["fault"] or (
            f"{row['variant']:<18}{1e6 * row['seconds']:10.1f}{row['gb_per_s']:8.1f}"
            + (f"{row['share']:7.0%}" if rated else "")
        )
        lines.append(f"  {row['kernel']:<14}{row['rows']:>4}  {result}")
    return lines


def _kernel_lines(result: Mapping[str, Any]) -> list[str]:
    shape = ", ".join(f"{key}={value}" for key, value in result["shape"].items())
    summary = (
        f"{len(result['failures'])} of {result['cases']} kernel cases differ from their references."
    )
    failures = (f"  {case}: {fault}" for case, fault in result["failures"].items())
    return ["", f"Shape: {shape}", f"Variants: {', '.join(result['variants'])}", summary, *failures]
