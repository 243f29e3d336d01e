"""Makes the plan, by building the real model on the meta device."""

import warnings
from contextlib import suppress
from dataclasses import replace

import torch

from xrun.checkpoint import Checkpoint, open_checkpoint
from xrun.devices.device import Device, choose_devices, imagine_devices, mirror_warnings
from xrun.devices.torchrun import torchrun_place
from xrun.errors import ModelError, TooLargeError, UsageError, XrunWarning
from xrun.io.cache import weights_limit
from xrun.kernels.layouts.packed import FLOAT_NAMES
from xrun.kernels.runtime.toolchain import find_runtime
from xrun.kernels.selfcheck.tuning import tuned_config
from xrun.models.decoder import Decoder
from xrun.models.families import build_drafter, build_model
from xrun.options import DEFAULT_IMAGE_PIXELS, EngineOptions
from xrun.plan.checks import check_quantization, check_ranks, check_vision, stored_method
from xrun.plan.drafter import with_draft_vocabulary, with_drafter
from xrun.plan.file_types import file_types
from xrun.plan.fitting import fit
from xrun.plan.models import Models
from xrun.plan.offloading import device_budget
from xrun.plan.paging import LARGEST_TENSOR
from xrun.plan.placement import moved_further, with_host_weights
from xrun.plan.plan import Memory, Plan
from xrun.plan.speculation import Speculation, requested_speculation, settled_speculation
from xrun.quant.formats.stored import FLOAT_DTYPES
from xrun.quant.loader import Loader
from xrun.quant.policy import AT_LOAD, DEFAULT_GROUP, MIX, Policy
from xrun.quant.shard import Shard
from xrun.sizes import format_size

_META = torch.device("meta")


def make_plan(options: EngineOptions, checkpoint: Checkpoint, card: str | None = None) -> Plan:
    """With `card`, the plan is for that card and not for this machine."""
    options, notes = _settle(options, checkpoint), list[str]()
    ranks = options.tensor_parallel_size
    if card and options.device != "auto":
        raise UsageError("--card takes the place of --device. Leave that out, and count with -tp.")
    weights_limit()  # A bad limit is refused now, and not after the weights are quantized.
    devices = imagine_devices(card, ranks) if card else choose_devices(options.device, ranks)
    # A card that is only imagined has another host.
    here = replace(options, kv_offloading_size=None) if card else options
    budget = min(device_budget(here, each, len(devices)) for each in devices)
    if options.backend == "sycl" and not card:
        find_runtime()  # It refuses one that is absent or too old.
    speculation = settled_speculation(requested := requested_speculation(options), notes)
    policy = Policy(
        dtype=options.dtype,
        group_size=options.group_size or DEFAULT_GROUP,
        mtp=speculation is not None and speculation.method == "mtp",
        expert_parallel=options.enable_expert_parallel,
        vision=bool(options.vision),
        tower_dtype=_tower_dtype(options, devices[0]),
        xdrope_layout=options.xdrope_layout if options.vision else Policy.xdrope_layout,
    )
    model, loader = _sketch(checkpoint, policy, 1)
    check_vision(options, model, checkpoint, notes)
    check_ranks(loader, len(devices))
    if policy.expert_parallel and not any("*" in name for name in loader.formats):
        notes.append("--enable-expert-parallel has no effect on a model without experts.")
        policy = replace(policy, expert_parallel=False)
    check_quantization(options.quantization, loader)
    method = stored_method(loader)
    if options.quantization in AT_LOAD and not method:
        policy = replace(policy, at_load=options.quantization)
        if policy.at_load == "int4" and not options.group_size:
            policy = replace(policy, mixed=True, group_size=MIX[4].subgroup)
    elif options.group_size:
        notes.append("--group-size has an effect only on weights that are quantized at load.")
    if options.head_dtype == "int8":
        if (head := model.lm_head.matrices[0].weight.format).group:
            notes.append(f"--head-dtype has no effect: the output head is stored as {head}.")
        else:
            policy = replace(policy, int8_head=not policy.at_load)
    if policy.mtp and model.mtp is None:
        if options.mtp or options.draft or options.speculative_config is not None:
            raise ModelError(
                f"{checkpoint.name} has no MTP head.\n"
                "Leave the option out, or draft from the text with --draft ngram."
            )
        speculation = None
    drafter, ranks = None, len(devices)
    if speculation and speculation.model is not None:
        drafter = open_checkpoint(speculation.model, speculation.revision)
        speculation = with_drafter(speculation, requested, drafter, (model, loader), ranks)
    if speculation:
        speculation = with_draft_vocabulary(
            speculation, requested, model.vocabulary, options.dtype, ranks
        )

    if options.n_cpu_moe and not model.experts:
        notes.append("--n-cpu-moe has no effect on a model without experts.")
    host_layers = min(options.n_cpu_moe or 0, len(model.experts))
    policy = replace(policy, host_layers=host_layers, disk_embedding=host_layers > 0)
    # A CPU or an integrated GPU has only the host's memory.
    is_discrete = not (devices[0].is_cpu or devices[0].is_integrated)
    may_move = bool(model.experts) and options.n_cpu_moe is None and is_discrete

    def plan_with(policy: Policy, can_offload: bool) -> Plan:
        known = policy == loader.policy and ranks == 1
        target, its_loader = (model, loader) if known else _sketch(checkpoint, policy, ranks)
        models = Models(target, None, [its_loader])
        if speculation and drafter:
            own = Loader(drafter, speculation.policy(options.dtype), _META, Shard(0, ranks))
            models = Models(target, build_drafter(own), [its_loader, own])
        try:
            return _plan(
                options, devices, budget, speculation, models, notes, not card, can_offload
            )
        except TooLargeError as error:
            if not (
                can_offload and (further := moved_further(policy, target.experts, error.excess))
            ):
                raise
        return plan_with(further, can_offload)

    def best_plan(policy: Policy) -> Plan:
        try:
            return plan_with(policy, may_move)
        except ModelError:
            if may_move:
                with suppress(ModelError):  # A short context may fit with nothing moved.
                    return plan_with(policy, can_offload=False)
            raise

    # float32 is for exact results, and those include the drafts.
    if speculation and speculation.method in ("mtp", "dflash") and options.dtype != "float32":
        with suppress(ModelError):
            return best_plan(replace(policy, draft_copy=True))
        notes.append("Drafts read the whole output head, since a 4-bit copy does not fit.")
    try:
        return best_plan(policy)
    except ModelError:  # No plan carries these now, and they may be why the model is too large.
        for warning in devices[0].warnings:
            warnings.warn(warning, XrunWarning, stacklevel=1)
        raise


def _sketch(checkpoint: Checkpoint, policy: Policy, ranks: int) -> tuple[Decoder, Loader]:
    """Rank 0's part, which is the largest."""
    loader = Loader(checkpoint, policy, _META, Shard(0, ranks))
    return build_model(loader), loader


def _plan(
    options: EngineOptions,
    devices: list[Device],
    budget: int,
    speculation: Speculation | None,
    models: Models,
    notes: list[str],
    here: bool,
    can_offload: bool,
) -> Plan:
    model, loader = models.target, models.loaders[0]
    checkpoint, policy, method = loader.tensors.checkpoint, loader.policy, stored_method(loader)
    device = min(devices, key=lambda each: each.budget(options.gpu_memory_utilization))
    ids = tuple(each.id for each in devices)
    largest = max(tensor.nbytes for each in models.loaders for tensor in each.arena.tensors)
    if largest > LARGEST_TENSOR and not device.is_cpu:
        raise ModelError(
            f"{checkpoint.name} has a weight of {format_size(largest)}, and Arc GPUs take no "
            "tensor of 4 GiB.\nUse --dtype bfloat16 or --quantization int8."
        )
    formats = [format for each in models.loaders for format in each.formats.values()]
    rounds = options.dtype != "float32" and any(format.is_integer for format in formats)
    weights = [each.arena.nbytes for each in models.loaders]
    plan = Plan(
        model=checkpoint.name,
        model_type=checkpoint.config["model_type"],
        device="cpu" if device.is_cpu else "xpu:" + ",".join(ids).replace("xpu:", ""),
        devices=ids,
        device_name=device.name,
        backend=options.backend,
        kernel_config=tuned_config(torch.device(device.id), device.name, device.has_dpas),
        enforce_eager=options.enforce_eager or options.backend == "torch",
        dtype=options.dtype,
        kv_cache_dtype=options.kv_cache_dtype,
        quantization=policy.at_load or method or "none",
        quantizes_at_load=policy.at_load is not None,
        group_size=policy.group_size,
        mixed_bits=policy.mixed,
        int8_head=policy.int8_head,
        rounds_activations=rounds,
        speculation=speculation,
        drafter_bytes=sum(weights[1:]),
        draft_head_copy=model.draft_lm_head is not model.lm_head,
        tensor_parallel_size=len(devices),
        expert_parallel=policy.expert_parallel,
        step_timeout=float(options.step_timeout),
        takes_images=model.images is not None,
        vision=policy.vision,
        image_layout=model.images,
        max_image_pixels=options.max_image_pixels or DEFAULT_IMAGE_PIXELS,
        tower_dtype=policy.tower_dtype,
        xdrope_layout=policy.xdrope_layout,
        vocab_size=model.vocabulary,
        block_size=options.block_size,
        memory=Memory(weights=sum(weights), available=budget),
        disk_embedding=policy.disk_embedding,
        disk_table_bytes=sum(table.nbytes for each in models.loaders for table in each.tables),
        weight_formats={name: str(format) for name, format in loader.formats.items()},
        file_types=file_types(loader),
        notes=tuple(notes),
        warnings=device.warnings,
    )
    plan = with_host_weights(plan, model.host_experts, options, here)
    plan = fit(plan, options, models, device, can_offload)
    return replace(plan, warnings=(*plan.warnings, *mirror_warnings(devices, plan.memory.total)))


def _settle(options: EngineOptions, checkpoint: Checkpoint) -> EngineOptions:
    ranks = options.tensor_parallel_size
    if (place := torchrun_place()) and ranks not in (None, place.size):
        raise UsageError(f"torchrun started {place.size} ranks, and -tp is {ranks}. Leave -tp out.")
    dtype = _stored_dtype(checkpoint) if options.dtype == "auto" else options.dtype
    if dtype == "float16" and str(checkpoint.config.get("model_type")).startswith("gemma"):
        if options.dtype == "float16":
            raise UsageError(
                f"The activations of {checkpoint.name} can overflow float16.\nUse --dtype bfloat16."
            )
        dtype = "bfloat16"
    return replace(
        options,
        tensor_parallel_size=place.size if place else ranks,
        dtype=dtype,
        kv_cache_dtype=dtype if options.kv_cache_dtype == "auto" else options.kv_cache_dtype,
    )


def _stored_dtype(checkpoint: Checkpoint) -> str:
    """That of the largest float tensor, since the config's word for it is often stale."""
    if any(info.blocks for info in checkpoint.stored.values()):
        return "bfloat16"  # GGUF has its norms in float32, whatever the model was trained in.
    floats = (info for info in checkpoint.tensors.values() if info.dtype in FLOAT_DTYPES)
    largest = max(floats, key=lambda info: info.nbytes // info.dtype.itemsize, default=None)
    return FLOAT_NAMES.get(largest.dtype, "float32") if largest else "float32"


def _tower_dtype(options: EngineOptions, device: Device) -> str:
    """On a CPU without instructions for a 16-bit type, widening it is many times faster."""
    native = options.dtype == "bfloat16" and torch.cpu._is_avx512_bf16_supported()
    return options.dtype if options.vision and (native or not device.is_cpu) else "float32"
