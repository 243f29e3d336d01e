"""Fits slots, context and pages into the memory that the weights leave."""

from dataclasses import dataclass, replace
from functools import partial

import torch

from xrun.devices.device import Device
from xrun.errors import ModelError, UsageError
from xrun.kernels.backend import trace
from xrun.kernels.config import KernelConfig
from xrun.kernels.group import Group
from xrun.kernels.memory import Workspace
from xrun.kernels.op import HostCall, Launch
from xrun.kernels.operand import divide_up
from xrun.models.cache import CacheConfig
from xrun.models.decoder import Decoder
from xrun.options import EngineOptions
from xrun.plan.plan import CACHE_KINDS, Memory
from xrun.plan.program import StepProgram, StepShape
from xrun.sizes import format_size

LARGEST_TENSOR = 2**32 - 1  # An A770 fails beyond it, or is silently wrong.
_MOST_SLOTS = 16
_CPU_CHUNK, _GPU_CHUNK, _LARGEST_CHUNK = 256, 2048, 8192
_SHORTEST_CONTEXT = 512  # Less is no use, unless it was asked for.


@dataclass(frozen=True, kw_only=True)
class Fit:
    geometry: CacheConfig
    memory: Memory
    decode_work: list[Launch | HostCall]  # a step of one sequence
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class Needs:
    workspace: int
    state: int
    page_sizes: list[int]  # in each layer
    largest: int
    decode_work: list[Launch | HostCall]

    def within(self, room: int) -> bool:
        return self.workspace + self.state <= room // 2 and self.largest <= LARGEST_TENSOR


@dataclass(frozen=True, kw_only=True)
class Fitter:
    options: EngineOptions  # with no dtype left at auto
    model: Decoder  # on the meta device
    weights: int
    device: Device
    config: KernelConfig
    ranks: int
    rounds: bool
    drafts: int
    can_shrink: bool  # whether --quantization int4 would help

    def fit(self) -> Fit:
        options, notes = self.options, list[str]()
        budget = self.device.budget(options.gpu_memory_utilization)
        requested = self._requested(notes)
        needs = self._measure(requested)
        # Slots that nobody asked for leave at least half of the room to the pages.
        while (
            not options.max_num_seqs
            and requested.slots > 1
            and not needs.within(budget - self.weights)
        ):
            requested = replace(
                requested,
                slots=requested.slots // 2,
                snapshots=self._prefixes(requested.slots // 2),
            )
            needs = self._measure(requested)
        if needs.largest > LARGEST_TENSOR and not self.device.is_cpu:
            raise ModelError(
                f"{requested.slots} slots need a buffer of {format_size(needs.largest)}, and Arc "
                "GPUs take no tensor of 4 GiB.\nLower --max-num-seqs."
            )
        page, besides = sum(needs.page_sizes), needs.workspace + needs.state
        room = (budget - self.weights - besides) // max(page, 1)
        pages = min(
            room,
            requested.slots * requested.pages_per_slot,
            LARGEST_TENSOR // max([1, *needs.page_sizes]),
        )
        context = min(requested.context, pages * requested.page_size)
        least = options.max_model_len or min(requested.context, _SHORTEST_CONTEXT)
        if context < least:
            cache = replace(requested, context=least).pages_per_slot * page
            raise self._too_large(least, context, besides + cache, budget)
        if context < requested.context:
            notes.append(
                f"The context is {context:,} tokens, which is what fits. "
                f"The model allows {requested.context:,}."
            )
        if requested.slots > 1 and pages < 2 * requested.pages_per_slot:
            notes.append(
                f"The slots share a cache of {pages * requested.page_size:,} tokens. "
                "When it is full, the youngest request waits."
            )
        memory = Memory(
            weights=self.weights,
            kv_cache=pages * page,
            state=needs.state,
            workspace=needs.workspace,
            total=self.weights + pages * page + besides,
            available=budget,
        )
        geometry = replace(
            requested, context=context, chunk=min(requested.chunk, context), pages=pages
        )
        if geometry.snapshots and not needs.state:  # Only recurrent state limits the prefixes.
            geometry = replace(geometry, snapshots=pages)
        return Fit(geometry=geometry, memory=memory, decode_work=needs.decode_work, notes=notes)

    def _prefixes(self, slots: int) -> int:
        """A conversation needs two, and a shared system message one."""
        return 0 if self.options.enable_prefix_caching is False else min(slots, _MOST_SLOTS) + 3

    def _requested(self, notes: list[str]) -> CacheConfig:
        options, limit = self.options, self.model.context
        context = options.max_model_len or limit
        reason = ", as xrun has no sliding window" if limit == self.model.config.window else ""
        if context > limit:
            raise UsageError(
                f"--max-model-len is {context:,}, and {options.model} allows {limit:,}{reason}.\n"
                f"Use {limit:,} or less."
            )
        if reason and not options.max_model_len:
            notes.append(f"The context is {limit:,} tokens{reason}.")
        usual = _CPU_CHUNK if self.device.is_cpu else _GPU_CHUNK
        chunk = min(options.max_num_batched_tokens or usual, context)
        if chunk > _LARGEST_CHUNK:
            chunk = _LARGEST_CHUNK
            notes.append(f"Prefill takes {chunk:,} tokens a step. More would only cost memory.")
        slots = options.max_num_seqs or _MOST_SLOTS
        return CacheConfig(
            slots=slots,
            drafts=self.drafts,
            snapshots=self._prefixes(slots),
            context=context,
            chunk=chunk,
            page_size=options.block_size,
            pages=1,
            cache_kind=CACHE_KINDS[options.kv_cache_dtype],
        )

    def _measure(self, geometry: CacheConfig) -> Needs:
        """Trace the real steps, so that the sums cannot drift from what the engine allocates."""
        workspace = Workspace(torch.device("meta"), self.rounds, self.options.dtype)
        program = StepProgram(self.model, geometry, workspace, Group(0, self.ranks))
        for shape in program.extremes():
            trace(partial(program, shape), self.config, workspace)
        page_sizes = program.cache.page_bytes
        state = sum(ring.places.nbytes + ring.saved.nbytes for ring in program.cache.all_rings)
        tables = program.arena.nbytes - sum(page_sizes) * geometry.pages - state
        scratch = (
            workspace.nbytes + program.inputs.nbytes + program.outputs.nbytes + program.top.nbytes
        )
        if self.model.tower and (pixels := self.options.max_image_pixels):
            scratch += self.model.tower.scratch_bytes(pixels, geometry.context, geometry.chunk)
        return Needs(
            workspace=scratch + tables,
            state=state,
            page_sizes=page_sizes,
            largest=max(
                each.nbytes for each in (*program.arena.tensors, *workspace.buffers.values())
            ),
            decode_work=trace(
                partial(program, StepShape(1, program.widest)), self.config, workspace
            ),
        )

    def _too_large(self, least: int, fitting: int, besides: int, budget: int) -> ModelError:
        options = self.options
        fixes = []
        if fitting > 0:
            fixes.append(f"--max-model-len {fitting}")
        if self.can_shrink:
            fixes.append("--quantization int4")
        if self.weights < budget and not options.kv_cache_dtype.startswith("fp8"):
            fixes.append("--kv-cache-dtype fp8")
        if self.weights < budget and self.model.mtp:
            fixes.append("--mtp 0")
        if self.weights < budget and self.model.tower:
            fixes.append("a lower --max-image-pixels")
        if (options.max_num_seqs or 1) > 1 and self.weights < budget:
            fixes.append("fewer --max-num-seqs")
        if not self.device.is_cpu:
            cards = max(divide_up((self.weights + besides) * self.ranks, budget), self.ranks + 1)
            fixes.append(f"-tp {cards}")
        if self.weights + besides <= self.device.free:
            fixes.append("a higher --gpu-memory-utilization")
        return ModelError(
            f"{options.model} needs {format_size(self.weights + besides)} at a context of "
            f"{least:,} ({format_size(self.weights)} of it weights), and {self.device.name} has "
            f"{format_size(budget)} for it.\nTry {', '.join(fixes)}{' or ' * bool(fixes)}"
            "a smaller model."
        )
