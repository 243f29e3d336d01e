"""`xrun doctor`: check and tune the kernels on this machine's device."""

from collections.abc import Mapping
from typing import Annotated, Any

from typer import Option

from xrun.cli.options import with_terminal
from xrun.cli.terminal import Terminal
from xrun.errors import ModelError


@with_terminal
def doctor(
    terminal: Terminal,
    device: Annotated[str, Option(help="auto, cpu, xpu or xpu:N.")] = "auto",
    kernels: Annotated[
        bool, Option("--kernels", help="Check every kernel case against its twin.")
    ] = False,
    tune: Annotated[
        bool, Option("--tune", help="Time the kernels' shapes, and keep the fastest correct ones.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Check the device and its kernels."""
    import torch

    import xrun
    from xrun.doctor.kernels import check_kernels, tune_kernels
    from xrun.kernels.queue import open_queue
    from xrun.plan.device import choose_devices

    chosen = torch.device(choose_devices(device.lower(), None)[0].id)
    runtime, name, driver = open_queue(chosen).identity
    facts = {"xrun": xrun.__version__, "torch": torch.__version__, "SYCL runtime": runtime}
    report: dict[str, Any] = {"machine": facts | {"device": f"{chosen} ({name})", "driver": driver}}
    if tune:
        report["tuning"] = tune_kernels(chosen, terminal.progress)
    if kernels:
        report["kernels"] = check_kernels(chosen, terminal.progress)
    if as_json:
        terminal.write_json(report)
    else:
        lines = [f"{key:<14}{value}" for key, value in report["machine"].items()]
        lines += _tuning_lines(report["tuning"]) if tune else []
        lines += _kernel_lines(report["kernels"]) if kernels else []
        terminal.write("\n".join(lines) + "\n")
    if kernels and report["kernels"]["failures"]:
        raise ModelError("Some kernels are wrong here.\nUpdate the driver, or report this output.")


def _tuning_lines(tuning: Mapping[str, Any]) -> list[str]:
    lines = ["", "Each setting in turn, on the work that it governs:"]
    for trial in tuning["trials"]:
        kept = "  kept" * (tuning["chosen"][trial["setting"]] == trial["value"])
        result = trial["fault"] or f"{1e3 * trial['seconds']:9.3f} ms{kept}"
        lines.append(f"  {trial['setting']:<10}{trial['value']!s:>6}  {result}")
    return lines


def _kernel_lines(result: Mapping[str, Any]) -> list[str]:
    shape = ", ".join(f"{key}={value}" for key, value in result["shape"].items())
    summary = (
        f"{len(result['failures'])} of {result['cases']} kernel cases differ from their twins."
    )
    return ["", f"Shape: {shape}", summary, *(f"  {x}: {y}" for x, y in result["failures"].items())]
