"""A large model on a stub card: the real plan, memory, kernels and graphs, and no arithmetic."""

from functools import partial

import torch

from tests.driver.cards import all_cards
from tests.driver.mirror import CardQueue
from xrun.engine.executor import Executor
from xrun.kernels.op import HostCall, Launch
from xrun.kernels.runtime.backend import kernels_of, ops_of
from xrun.kernels.runtime.launcher import Launcher
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.runtime.sycl_backend import SyclBackend
from xrun.kernels.runtime.toolchain import find_runtime
from xrun.kernels.selfcheck.size_classes import grow
from xrun.models.families import open_model
from xrun.options import EngineOptions
from xrun.plan import make_plan
from xrun.plan.models import build_models, build_program

META = torch.device("meta")


def card_queue(tensors_on):
    runtime = find_runtime()
    return CardQueue(runtime, Launcher(runtime), all_cards()[0], tensors_on)


class WithoutHostCalls(SyclBackend):
    """They keep their places between the launches, and do nothing, since no tensor has values."""

    def trace(self, program):
        work = super().trace(program)
        return [HostCall(x.name, lambda: None) if isinstance(x, HostCall) else x for x in work]


class RealSize:
    """Rank 0, after the steps that a Runner takes at start-up, but for checks and weights."""

    def __init__(self, folder, **options):
        checkpoint = open_model(str(folder))
        self.plan = plan = make_plan(EngineOptions(**options), checkpoint)
        models = build_models(plan, checkpoint, None, META)
        workspace = Workspace(META, plan.rounds_activations, plan.dtype)
        self.program = build_program(plan, models, workspace)
        self.queue = card_queue(META)
        self.backend = WithoutHostCalls(self.queue, plan.kernel_config, workspace)
        extremes = [x for shape in self.program.extremes() for x in self.launches(shape)]
        self.queue.load(kernels_of(extremes))
        for shape in self.program.extremes():  # A load's timing may pick any variant.
            grow(workspace, ops_of([partial(self.program, shape)]), plan.kernel_config)
        weights = [tensor for loader in models.loaders for tensor in loader.arena.tensors]
        for tensor in (*weights, *self.program.arena.tensors, *workspace.buffers.values()):
            self.queue.pointer_to(tensor)
        self.executor = Executor(self.program, self.backend)
        free = self.queue.card.free_bytes()
        self.executor.record_usual()
        self.graph_bytes = free - self.queue.card.free_bytes()

    def launches(self, shape):
        work = self.backend.trace(partial(self.program, shape))
        return [item for item in work if isinstance(item, Launch)]

    def run(self, shape):
        self.executor.recorded(shape)()
        self.queue.wait()
