"""A traced step as the lines of a report: launches that are alike, and their time."""

from collections.abc import Hashable, Iterator
from dataclasses import fields, is_dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import NamedTuple

from torch import Tensor

from benchmarks.xe.assembly import build_all
from benchmarks.xe.demands import of_launch
from benchmarks.xe.demands.host import of_host_call
from benchmarks.xe.estimate import Demand, Stall
from benchmarks.xe.hardware import CASES, Card
from benchmarks.xe.loads import Step
from benchmarks.xe.timeline import Submission, Task, idle_seconds
from xrun.kernels import ops
from xrun.kernels.layouts.packed import PANEL
from xrun.kernels.op import HostCall, Launch, Op
from xrun.kernels.runtime.backend import kernels_of
from xrun.kernels.runtime.compiler import spirv_images
from xrun.kernels.runtime.graphs import LaunchRun, split_at_host_calls
from xrun.kernels.runtime.toolchain import find_runtime
from xrun.plan.dump import Traced

IDLE = "idle, waiting for the host"


class Line(NamedTuple):
    name: str
    times: dict[str, float]  # seconds of all the line's launches, for each of CASES
    launches: int = 0
    groups: int = 0
    op: Op | None = None
    demand: Demand | Stall | None = None  # the demand of one launch

    def seconds(self, case: str) -> float:
        return self.times[case]


def lines_of(step: Step, context: int, device: str) -> list[Line]:
    """Lines that add up to the step's time, when each sequence has `context` cached tokens."""
    work, length = step.work, context + step.work.rows
    listings = build_all(spirv_images(find_runtime(), kernels_of(x for _, x in step)), device)
    known: dict[Hashable, list[Line]] = {}
    own: dict[int, list[Line]] = {}  # by the identity of a launch or a host call
    for op, item in step:
        if (key := signature([op, item])) not in known:
            if isinstance(item, Launch):
                demands = {item.name: of_launch(op, item, listings[item.kernel], length)}
            else:
                demands = of_host_call(op, item, step)
            known[key] = [_line(*each, op, item, work.setup.card) for each in demands.items()]
        own[id(item)] = known[key]
    lines: list[Line] = []
    for _, item in step:
        for line in own[id(item)]:
            _add(lines, line)
    idle = {}
    for name, case in CASES.items():
        # A pass with a prefill chunk is recorded as a list of launches, and any other as graphs.
        stages = [
            list(_tasks(stage, own, name, as_graphs=index > 0 or not work.prompt_rows))
            for index, stage in enumerate(step.stages)
        ]
        idle[name] = idle_seconds(stages, case, work.setup.sequences, work.prompt_rows)
    return [*lines, Line(IDLE, idle)]


def _line(name: str, demand: Demand | Stall, op: Op, item: Launch | HostCall, card: Card) -> Line:
    return Line(
        _named(name, op),
        {key: demand.seconds(case, card) for key, case in CASES.items()},
        demand.launches if isinstance(demand, Demand) else 1,
        item.groups if isinstance(item, Launch) else 0,
        op,
        demand,
    )


def _tasks(
    stage: list[Traced], own: dict[int, list[Line]], case: str, as_graphs: bool
) -> Iterator[Task]:
    submissions: dict[int, Submission] = {}
    for part in split_at_host_calls(item for _, item in stage):
        if isinstance(part, LaunchRun):
            submission = "graph" if as_graphs and part.is_worth_a_graph else "loop"
            submissions |= dict.fromkeys(map(id, part.launches), submission)
    for op, item in stage:
        lines = own[id(item)]
        yield Task(
            seconds=sum(line.seconds(case) for line in lines),
            submission=submissions.get(id(item), "eager"),
            op=id(op),
            launches=sum(line.launches for line in lines if isinstance(line.demand, Demand)),
            stalls=any(isinstance(line.demand, Stall) for line in lines),
            name=item.name,
        )


def _named(name: str, op: Op) -> str:
    """Add to a name what sets this op apart from others of that name: a shape or a window."""
    if isinstance(op, ops.Matmul) and "×" not in name:
        return f"{name} {op.weight.panels * PANEL}×{op.weight.width}"
    if isinstance(op, ops.PagedAttention) and op.window:
        return f"{name}, windowed"
    return name


def _add(lines: list[Line], new: Line) -> None:
    """Merge `new` into a line with the same name and demand, or else append it."""
    for index, old in enumerate(lines):
        if (old.name, old.groups, old.demand) == (new.name, new.groups, new.demand):
            times = {case: old.times[case] + new.times[case] for case in CASES}
            lines[index] = old._replace(times=times, launches=old.launches + new.launches)
            return
    lines.append(new)


def signature(value: object) -> Hashable:
    """A key for a value that ignores its tensors' contents. Equal work is estimated once.

    The key covers every field of an op, so that a window or a sink can never be overlooked.
    """
    match value:
        case None | bool() | int() | float() | str() | range():
            return value
        case Tensor():
            return value.shape, value.dtype
        case tuple() | list():
            return tuple(map(signature, value))
        case dict():
            return signature(list(value.items()))
        case partial():
            return signature([value.func, value.args, value.keywords])
        case MethodType():
            return value.__name__, signature(value.__self__)
        case FunctionType():  # What a host call's closure holds follows from its op.
            return value.__code__
    if is_dataclass(value):
        return type(value), signature([getattr(value, each.name) for each in fields(value)])
    # A tensor's built-in method is a new object at each use.
    owner = getattr(value, "__self__", None)
    return (value.__name__, signature(owner)) if isinstance(owner, Tensor) else id(value)
