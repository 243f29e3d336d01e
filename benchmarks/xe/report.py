"""Each kernel of the large models in Xe assembly, and a step's time reckoned from it for a B70."""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.xe import gguf_types
from benchmarks.xe.assembly import BuildError, build_all, ocloc
from benchmarks.xe.demands import of_launch
from benchmarks.xe.demands.host import of_host_call
from benchmarks.xe.models import MODELS, write_dflash
from benchmarks.xe.reckoning import CASES, Demand, size_of
from xrun.checkpoint import open_checkpoint
from xrun.kernels import ops
from xrun.kernels.backend import kernels_of
from xrun.kernels.op import HostCall, Launch
from xrun.kernels.runtime.compiler import spirv_images
from xrun.kernels.runtime.toolchain import find_runtime
from xrun.options import EngineOptions
from xrun.plan import make_plan
from xrun.plan.dump import Sketch, Traced

PROMPT = 2048
_HEADS = ("launches", "groups", "rows", "per 64 B", "load B", "in flight", "unit", "bound")


class Work(NamedTuple):
    name: str
    sequences: int
    rows: int  # of each
    context: int
    drafter: str = "ngram"  # which costs the device nothing


WORKS = (
    Work("decode", 1, 1, PROMPT),
    Work("checking 4 rows", 1, 4, PROMPT),
    Work("checking 8 rows", 1, 8, PROMPT),
    Work("checking 16 rows", 1, 16, PROMPT),
    *(Work(f"MTP, {rows} row{'s' * (rows > 1)}", 1, rows, PROMPT, "mtp") for rows in (1, 4, 8, 16)),
    *(Work(f"DFlash2, {rows} rows", 1, rows, PROMPT, "dflash") for rows in (4, 8, 16)),
    Work("16 sequences", 16, 1, 512),
    Work("prefill", 1, PROMPT, 0),
)


class Line(NamedTuple):
    """The launches of a step that are alike."""

    name: str
    launches: int
    groups: int
    demand: Demand
    counts: bool = True  # in the step's time, which leaves sampling out

    def seconds(self, case: str) -> float:
        return self.launches * self.demand.seconds(CASES[case])


def trace(folder: Path, quantization: str, work: Work) -> list[Traced]:
    decoding = work.rows < PROMPT
    drafts = work.rows - 1 if decoding else 0
    config: dict[str, object] = {"method": work.drafter}
    if work.drafter == "ngram":
        config["num_speculative_tokens"] = drafts
    if work.drafter == "dflash":
        config["model"] = str(write_dflash(folder / "dflash"))
    options = EngineOptions(
        quantization=quantization,
        group_size=128,
        max_model_len=2 * PROMPT,
        max_num_seqs=work.sequences,
        max_num_batched_tokens=PROMPT,
        speculative_config=config,
    )
    checkpoint = open_checkpoint(str(folder))
    sketch = Sketch(make_plan(options, checkpoint, card="b70"), checkpoint)
    return sketch.decode(work.sequences, work.rows) if decoding else sketch.prefill(work.rows)


def lines_of(step: list[Traced], context: int, device: str) -> Iterator[Line]:
    kernels = kernels_of(item for _, item in step)
    listings = build_all(spirv_images(find_runtime(), kernels), device)
    alike = defaultdict(list)
    for op, item in step:
        alike[item.name, _sizes(item), getattr(item, "kernel", None)].append((op, item))
    for (name, *_), found in alike.items():
        op, item = found[0]
        if isinstance(item, Launch):
            demand = of_launch(op, item, listings[item.kernel], context)
            yield Line(name, len(found), item.groups, demand, not isinstance(op, ops.Sample))
        else:
            yield Line(name, len(found), 0, of_host_call(op, item, context))


def _sizes(item: Launch | HostCall) -> tuple[int, ...]:
    if isinstance(item, Launch):
        return item.groups, item.weight_bytes, *map(size_of, item.arguments.values())
    return tuple(map(size_of, getattr(item.call, "args", ())))


def table(lines: list[Line]) -> Iterator[str]:
    yield f"{'':<36}" + "".join(f"{x:>10}" for x in (*_HEADS, *(f"ms {x}" for x in CASES)))
    for line in sorted(lines, key=lambda line: -line.seconds("poor")):
        counts: tuple[object, ...] = ("",) * 5
        if passes := line.demand.passes:
            hot = max(passes, key=lambda each: each.total * each.per_64_bytes)
            per_64, in_flight = f"{hot.per_64_bytes:.1f}", f"{hot.in_flight:.0f}"
            counts = (hot.rows or "", per_64, hot.loop.load_width, in_flight, hot.loop.unit)
        limits = line.demand.limits(CASES["poor"])
        times = (f"{1e3 * line.seconds(case):.2f}" for case in CASES)
        cells = (line.launches, line.groups or "", *counts, max(limits, key=limits.get), *times)
        yield f"{line.name:<36}" + "".join(f"{cell:>10}" for cell in cells)


def summary(name: str, work: Work, lines: list[Line]) -> str:
    seconds = [sum(line.seconds(case) for line in lines if line.counts) for case in CASES]
    cells = [f"{1e3 * each:>10.1f}" for each in seconds]
    cells += [f"{work.sequences * work.rows / each:>14,.1f}" for each in seconds]
    return f"{f'{name}, {work.name}':<36}" + "".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=[*MODELS, "GGUF"], default=[*MODELS, "GGUF"])
    parser.add_argument("--works", nargs="+", choices=[work.name for work in WORKS])
    parser.add_argument("--device", default="bmg-g31", help="whose assembly is read")
    arguments, sums = parser.parse_args(), []
    print(f"Counts are read from ocloc {ocloc()[1]} for {arguments.device}. Times are reckoned.")
    for name in arguments.models:
        if name == "GGUF":
            print("", *gguf_types.table(arguments.device), sep="\n", flush=True)
            continue
        with tempfile.TemporaryDirectory() as scratch:
            folder = MODELS[name].write(Path(scratch))
            for work in (x for x in WORKS if x.name in (arguments.works or [x.name])):
                if work.drafter != "ngram" and name != "27B":  # The others are given no drafter.
                    continue
                step = trace(folder, MODELS[name].quantization, work)
                lines = list(lines_of(step, work.context, arguments.device))
                print(f"\n{name}, {work.name}, after {work.context:,} tokens; times are reckoned")
                print(*table(lines), sep="\n", flush=True)
                sums.append(summary(name, work, lines))
    if not sums:
        return
    print("\nReckoned for a B70, not measured. Sampling and the host's time are left out.")
    heads = [f"{f'ms {x}':>10}" for x in CASES] + [f"{f'rows/s {x}':>14}" for x in CASES]
    print(f"{'':<36}" + "".join(heads), *sums, sep="\n")


if __name__ == "__main__":
    try:
        main()
    except BuildError as error:
        raise SystemExit(error) from None
