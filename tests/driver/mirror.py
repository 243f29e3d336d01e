"""Queues on a stub card: one that only launches there, and one that the CPU device computes for."""

import pickle
import weakref
from dataclasses import dataclass, replace
from functools import cache

import torch

from xrun.kernels.layouts.mailbox import SharedMemory
from xrun.kernels.layouts.operand import round_up
from xrun.kernels.runtime.memory import CPU
from xrun.kernels.runtime.opening import open_queue
from xrun.kernels.runtime.queue import Queue
from xrun.kernels.runtime.sharing import CpuSharing, GpuSharing
from xrun.progress import silent

MIB = 1 << 20


class Block:
    """One allocation from the driver. It is freed with the last tensor that lies in it."""

    def __init__(self, card, size):
        self.address, self.size, self.used = card.allocate(size), size, 0
        if not self.address:
            raise torch.OutOfMemoryError(f"XPU out of memory. Tried to allocate {size:,} bytes.")
        weakref.finalize(self, card.free, self.address).atexit = False


class Allocator:
    """Gives a tensor of another device memory on the card, and rounds up as torch's does."""

    def __init__(self, card):
        self._card = card
        self._shared = {2 * MIB: [], 20 * MIB: []}  # the blocks that hold several tensors, by size
        self._places = weakref.WeakKeyDictionary()  # a block and an address, for each storage

    def pointer_to(self, tensor):
        storage = tensor.untyped_storage()
        if not storage.nbytes():
            return 0
        if storage not in self._places:
            self._places[storage] = self._place(round_up(storage.nbytes(), 512))
        return self._places[storage][1] + tensor.storage_offset() * tensor.itemsize

    def _place(self, size):
        if size >= 10 * MIB:
            block = Block(self._card, round_up(size, 2 * MIB))
        else:
            block_size = 2 * MIB if size <= MIB else 20 * MIB
            blocks = self._shared[block_size]
            if not any(each.used + size <= block_size for each in blocks):
                blocks.append(Block(self._card, block_size))
            # torch takes the smallest gap that fits.
            block = max((x for x in blocks if x.used + size <= block_size), key=lambda x: x.used)
        address = block.address + block.used
        block.used += size
        return block, address


class CardQueue(Queue):
    """Nothing is computed, so the tensors may be on the meta device, at a large model's sizes."""

    def __init__(self, runtime, launcher, card, tensors_on):
        super().__init__(runtime, launcher, tensors_on, lambda: card.queue_address)
        self.identity += ("stub",)  # A check that passes here must never count for a real card.
        self.checks_pointers = True
        self.card, self._allocator = card, Allocator(card)
        self.graphs = 0  # that have been built

    def pointer_to(self, tensor):
        return self._allocator.pointer_to(tensor)

    def build_graph(self, segment):
        super().build_graph(segment)
        self.graphs += 1


class MirroredQueue(CardQueue):
    """The card gets the real DPAS kernels, and the CPU device computes with their emulation."""

    def __init__(self, runtime, launcher, card):
        super().__init__(runtime, launcher, card, CPU)
        self._cpu = open_queue(CPU)
        self._on_cpu = {}  # the CPU's segment for each of the card's
        self.computes = True

    def load(self, kernels, progress=silent):
        kernels = list(kernels)
        super().load(kernels, progress)
        self._cpu.load(map(emulated, kernels), progress)

    def submit(self, launch, segment=None):
        super().submit(launch, segment)
        if self.computes:
            arguments = {name: getattr(x, "on_cpu", x) for name, x in launch.arguments.items()}
            on_cpu = launch._replace(kernel=emulated(launch.kernel), arguments=arguments)
            self._cpu.submit(on_cpu, self._on_cpu.get(segment))

    def new_segment(self):
        segment = super().new_segment()
        self._on_cpu[segment] = self._cpu.new_segment()
        return segment

    def replay(self, segment):
        super().replay(segment)
        self._cpu.replay(self._on_cpu[segment])

    def free_segment(self, segment):
        super().free_segment(segment)
        self._cpu.free_segment(self._on_cpu.pop(segment))

    def wait(self):
        self._cpu.wait()
        super().wait()


@dataclass(frozen=True)
class MirroredMemory(SharedMemory):
    on_card: SharedMemory
    on_cpu: SharedMemory


class MirroredSharing:
    """The cards exchange their handles through the real driver, and the CPU's copies theirs."""

    def __init__(self, queue):
        self._sides = GpuSharing(queue), CpuSharing()

    def create(self, nbytes):
        (on_card, on_cpu), handles = zip(
            *(side.create(nbytes) for side in self._sides), strict=True
        )
        return MirroredMemory(on_card.address, on_card, on_cpu), pickle.dumps(handles)

    def open(self, handle):
        on_card, on_cpu = (
            x.open(y) for x, y in zip(self._sides, pickle.loads(handle), strict=True)
        )
        return MirroredMemory(on_card.address, on_card, on_cpu)


@cache
def emulated(kernel):
    constants = tuple((name, name == "kEmulated" or value) for name, value in kernel.constants)
    return replace(kernel, constants=constants)
