"""Fits slots, context and pages into the memory that the weights leave."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from xrun.devices.device import GPU_RESERVE, Device, recognize
from xrun.errors import ModelError, TooLargeError, UsageError
from xrun.kernels.config import KernelConfig
from xrun.kernels.layouts.operand import divide_up
from xrun.kernels.op import Launch
from xrun.kernels.runtime.backend import trace
from xrun.kernels.runtime.graphs import graph_bytes
from xrun.kernels.runtime.group import Group
from xrun.kernels.runtime.memory import Workspace
from xrun.models.decoder import Decoder
from xrun.options import EngineOptions
from xrun.plan.models import Models
from xrun.plan.offloading import divide
from xrun.plan.paging import LARGEST_TENSOR, PageSizes, with_pages
from xrun.plan.placement import AMPLE_CONTEXT, HOST_GB_PER_S, with_expert_cache
from xrun.plan.plan import Plan
from xrun.sizes import format_size
from xrun.step.program import StepProgram
from xrun.step.shapes import StepShape

_MOST_SLOTS = 16
_MOST_ADVISED_RANKS = 8
_AMPLE_SNAPSHOTS = 16  # for two first turns, each with three side requests
_CPU_CHUNK, _GPU_CHUNK, _LARGEST_CHUNK = 256, 2048, 8192
_SHORTEST_CONTEXT = 512  # Less is no use, unless it was asked for.


def fit(
    plan: Plan, options: EngineOptions, models: Models, device: Device, can_offload: bool
) -> Plan:
    """The plan with its sizes and its memory. The models are on the meta device.

    `can_offload` says that weights can leave the card, so a short context is no answer.
    """
    model, unsized = models.target, plan
    plan = _with_context(plan, options, model, can_offload)
    plan = _with_slots(plan, options.max_num_seqs, options)
    allowed_context = plan.max_model_len
    spare = plan.memory.available - plan.memory.weights
    if spare <= 0 and not options.max_num_seqs:
        plan = _with_slots(plan, 1, options)
    needs, shortest = _Needs(plan, models), AMPLE_CONTEXT if can_offload else _SHORTEST_CONTEXT
    least = options.max_model_len or min(plan.max_model_len, shortest)
    # Slots that nobody asked for leave at least half of the room to the pages, and move no experts.
    share = min(spare // 2, spare - needs.page_sizes.least(plan, least) * can_offload)
    while not options.max_num_seqs and plan.max_num_seqs > 1 and not needs.within(share):
        plan = _with_slots(plan, plan.max_num_seqs // 2, options)
        needs = _Needs(plan, models)
    if not (options.max_model_len or can_offload):
        plan, needs = _with_context_that_fits(plan, needs, models)
    slots, per_slot = plan.max_num_seqs, plan.cache_config.pages_per_slot
    if needs.largest > LARGEST_TENSOR and not device.is_cpu:
        raise ModelError(
            f"{slots} slots need a buffer of {format_size(needs.largest)}, and Arc "
            "GPUs take no tensor of 4 GiB.\nLower --max-num-seqs."
        )
    sizes, state, workspace = needs.page_sizes, needs.state, needs.workspace
    page = sum(sizes.full) + sum(sizes.windowed)
    plan = divide(
        plan, options.kv_offloading_size, sum(sizes.full), sum(sizes.windowed), needs.snapshot
    )
    if plan.offloading:  # The pages of a copy, and one layer's share of them on its way there.
        workspace += plan.offloading.pages_a_copy * (page + max(sizes.full + sizes.windowed))
    besides = workspace + state + needs.graphs
    total = plan.memory.weights + besides + sizes.least(plan, least)
    room = spare - besides
    if plan.host_weights:  # Half is for the cache of experts.
        room = min(room, max(room // 2, sizes.least(plan, least)))
    plan = with_pages(plan, sizes, room, keeps_context=least == plan.max_model_len)
    if sizes.windowed and not plan.window:
        plan = divide(plan, options.kv_offloading_size, page, 0, needs.snapshot)
    pages, kv_cache = plan.num_pages, sizes.of(plan)
    context, notes = min(plan.max_model_len, pages * plan.block_size), list(plan.notes)
    if context < least:
        if options.max_model_len and not can_offload:  # A shorter context has smaller buffers too.
            with suppress(TooLargeError):
                unasked = replace(options, max_model_len=None, max_num_seqs=slots)
                context = fit(unsized, unasked, models, device, can_offload).max_model_len
        fixes = _smaller(plan, options, model, device, context, total)
        host = plan.host_weights
        moved = f", beside {format_size(host.bytes)} of experts on the host" if host else ""
        error = TooLargeError(
            f"{options.model} needs {format_size(total)} at a context of {least:,} "
            f"({format_size(plan.memory.weights)} of it weights{moved}), and {device.name} has "
            f"{format_size(plan.memory.available)} for it.{_why_less(device)}\n"
            f"Try {', '.join(fixes)}{' or ' * bool(fixes)}a smaller model."
        )
        error.excess = total - plan.memory.available
        raise error
    if context < allowed_context:
        notes.append(
            f"The context is {context:,} tokens, which is what fits. "
            f"The model allows {allowed_context:,}."
        )
    if slots > 1 and pages < 2 * per_slot:
        notes.append(
            f"The slots share a cache of {pages * plan.block_size:,} tokens. "
            "When it is full, the youngest request waits."
        )
    if plan.cached_prefixes and not needs.state:  # Only recurrent state limits the prefixes.
        plan = replace(plan, cached_prefixes=pages)
    elif plan.cached_prefixes:  # More snapshots may have half of what the pages cannot use.
        affordable = (spare - besides - kv_cache) // 2 // needs.snapshot
        more = max(min(_AMPLE_SNAPSHOTS - plan.cached_prefixes, affordable), 0)
        plan = replace(plan, cached_prefixes=plan.cached_prefixes + more)
        state += more * needs.snapshot
    plan = replace(
        plan,
        max_model_len=context,
        max_num_batched_tokens=min(plan.max_num_batched_tokens, context * slots),
        bytes_per_token=sum(launch.weight_bytes for launch in needs.decode),
        launches_per_step=len(needs.decode),
        memory=replace(
            plan.memory,
            kv_cache=kv_cache,
            state=state,
            workspace=workspace,
            graphs=needs.graphs,
            total=plan.memory.weights + kv_cache + state + workspace + needs.graphs,
        ),
        notes=tuple(notes),
    )
    if plan.host_weights:
        left = plan.memory.available - plan.memory.total
        plan = with_expert_cache(plan, model.host_experts, left, options.moe_cache_mib)
    elif options.moe_cache_mib:
        note = "--moe-cache-mib has no effect, since no experts are in host memory."
        plan = replace(plan, notes=(*plan.notes, note))
    if not (card := recognize(device.name)):
        return plan
    host_reads = plan.host_weights.bytes_per_token if plan.host_weights else 0
    nanoseconds = plan.bytes_per_token / card.gb_per_s
    nanoseconds += host_reads * plan.tensor_parallel_size / HOST_GB_PER_S
    return replace(plan, ceiling_steps_per_s=round(1e9 / nanoseconds, 1))


class _Needs:
    """Traces the real steps, so that the sums cannot drift from what the engine allocates."""

    def __init__(self, plan: Plan, models: Models) -> None:
        config, model = plan.kernel_config, models.target
        workspace = Workspace(torch.device("meta"), plan.rounds_activations, plan.dtype)
        program = StepProgram(plan, models, workspace, Group(0, plan.tensor_parallel_size))
        for shape in program.extremes():
            trace(partial(program, shape), config, workspace)
        pools = program.cache.pools(False), program.cache.pools(True)
        self.page_sizes = PageSizes(*([pool[0].nbytes for pool in each] for each in pools))
        self.state = sum(
            ring.places.nbytes + ring.saved.nbytes for ring in program.cache.recurrent_states
        )
        self.snapshot = sum(ring.saved[:1].nbytes for ring in program.cache.recurrent_states)
        tables = program.arena.nbytes - self.page_sizes.of(plan) - self.state
        scratch = (workspace, program.inputs, program.outputs, program.top, program.prompt_logprobs)
        self.workspace = tables + sum(each.nbytes for each in scratch)
        if model.tower:
            self.workspace += model.tower.scratch_bytes(
                plan.max_image_pixels, plan.max_model_len, plan.max_num_batched_tokens
            )
        self.largest = max(x.nbytes for x in (*program.arena.tensors, *workspace.buffers.values()))
        depth = 0 if plan.step_sizes.adaptive else plan.drafts  # the least that a step may have
        check = StepShape(1, 1 + depth)
        stages = [check, *program.stages(check, depth, narrow=True)]
        traces = {x: trace(partial(program, x), config, workspace) for x in set(stages)}
        self.decode = [item for x in stages for item in traces[x] if isinstance(item, Launch)]
        self.graphs = _graph_bytes(program, config) if plan.builds_graphs else 0

    @property
    def besides_pages(self) -> int:
        return self.workspace + self.state + self.graphs

    def within(self, room: int) -> bool:
        return self.besides_pages <= room and self.largest <= LARGEST_TENSOR


def _with_context_that_fits(plan: Plan, needs: _Needs, models: Models) -> tuple[Plan, _Needs]:
    """Attention's buffers grow with the context, so a shorter one also leaves more for pages."""

    def bytes_left(plan: Plan, needs: _Needs) -> int:
        pages = needs.page_sizes.least(plan, plan.max_model_len)
        return plan.memory.available - plan.memory.weights - needs.besides_pages - pages

    at_longest = bytes_left(plan, needs)
    if at_longest >= 0 or plan.max_model_len <= _SHORTEST_CONTEXT:
        return plan, needs
    shortest = replace(plan, max_model_len=_SHORTEST_CONTEXT)
    shortest_needs = _Needs(shortest, models)
    at_shortest = bytes_left(shortest, shortest_needs)
    if at_shortest <= 0:
        return shortest, shortest_needs
    # Both grow about linearly. If this is a little too long, the pages that fit shorten it.
    more = (plan.max_model_len - _SHORTEST_CONTEXT) * at_shortest // (at_shortest - at_longest)
    plan = replace(plan, max_model_len=_SHORTEST_CONTEXT + more - more % plan.block_size)
    return plan, _Needs(plan, models)


def _graph_bytes(program: StepProgram, config: KernelConfig) -> int:
    """Tracing every shape takes seconds, so each counts as the largest shape of its stage."""
    shapes, total = program.usual_shapes(), 0
    for stage in {shape.stage for shape in shapes}:
        alike = [shape for shape in shapes if shape.stage == stage]
        largest = max(alike, key=lambda shape: shape.rows)
        work = trace(partial(program, largest), config, program.workspace)
        total += len(alike) * graph_bytes(work)
    return total


def _with_context(plan: Plan, options: EngineOptions, model: Decoder, can_offload: bool) -> Plan:
    limit, notes = model.context, list(plan.notes)
    context = options.max_model_len or limit
    reason = ", the sliding window in its config" if limit == model.config.window else ""
    if context > limit:
        raise UsageError(
            f"--max-model-len is {context:,}, and {options.model} allows {limit:,}{reason}.\n"
            f"Use {limit:,} or less."
        )
    if reason and not options.max_model_len:
        notes.append(f"The context is {limit:,} tokens{reason}.")
    if (
        can_offload
        and plan.disk_embedding
        and not options.max_model_len
        and context > AMPLE_CONTEXT
    ):
        context = AMPLE_CONTEXT
        notes.append(
            f"The context is {context:,} tokens. A --max-model-len of up to {limit:,} moves more "
            "weights off the card."
        )
    usual = _CPU_CHUNK if plan.device == "cpu" else _GPU_CHUNK
    chunk = options.max_num_batched_tokens or usual
    if min(chunk, context * (options.max_num_seqs or _MOST_SLOTS)) > _LARGEST_CHUNK:
        chunk = _LARGEST_CHUNK
        notes.append(f"Prefill takes {chunk:,} tokens a step. More would only cost memory.")
    window = model.window if model.window < context else 0
    plan = replace(plan, max_model_len=context, window=window)
    return replace(plan, max_num_batched_tokens=chunk, notes=tuple(notes))


def _with_slots(plan: Plan, slots: int | None, options: EngineOptions) -> Plan:
    slots = slots or _MOST_SLOTS
    # A conversation needs two prefixes, and a shared system message one.
    prefixes = 0 if options.enable_prefix_caching is False else min(slots, _MOST_SLOTS) + 3
    chunk = min(plan.max_num_batched_tokens, plan.max_model_len * slots)
    return replace(plan, max_num_seqs=slots, cached_prefixes=prefixes, max_num_batched_tokens=chunk)


def _why_less(device: Device) -> str:
    if not device.is_crowded:
        return ""
    return (
        f" Only {format_size(device.free)} of its {format_size(device.total)} is free, and "
        f"{format_size(GPU_RESERVE)} of that is a reserve."
    )


def _smaller(
    plan: Plan, options: EngineOptions, model: Decoder, device: Device, fitting: int, total: int
) -> list[str]:
    """What may help a model that needs `total` bytes, and has room for a context of `fitting`."""
    budget, ranks = plan.memory.available, plan.tensor_parallel_size
    weights_fit = plan.memory.weights < budget
    quantizable = plan.quantizes_at_load or plan.quantization == "none"
    enough_ranks = max(divide_up(total * ranks, budget or 1), ranks + 1)
    helps = {
        "closing other programs on the GPU": device.is_crowded,
        f"--max-model-len {fitting}": fitting > 0,
        "--quantization int4": quantizable and plan.quantization != "int4",
        "--kv-cache-dtype fp8": weights_fit and not plan.kv_cache_dtype.startswith("fp8"),
        "a higher --n-cpu-moe": options.n_cpu_moe is not None
        and len(model.experts) > options.n_cpu_moe,
        "--mtp 0": weights_fit and model.mtp,
        "no --draft": plan.drafter_bytes,
        "a lower --max-image-pixels": weights_fit and model.tower,
        "fewer --max-num-seqs": weights_fit and (options.max_num_seqs or 1) > 1,
        f"-tp {enough_ranks}": not device.is_cpu and enough_ranks <= _MOST_ADVISED_RANKS,
        "a lower --kv-offloading-size": budget < device.budget(options.gpu_memory_utilization),
        "a higher --gpu-memory-utilization": total <= device.usable,
    }
    return [fix for fix, applies in helps.items() if applies]
