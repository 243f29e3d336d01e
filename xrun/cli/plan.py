"""`xrun plan`: what a run would do and the memory it would take, with no weights read."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING, Annotated

from typer import Option

from xrun.cli.defaults import Origins
from xrun.cli.loading import report_adjustments
from xrun.cli.options import completions
from xrun.cli.terminal import Terminal
from xrun.fields import declared
from xrun.options import EngineOptions
from xrun.sizes import counted, format_size

if TYPE_CHECKING:
    from xrun.plan import Plan
    from xrun.plan.plan import FileType, HostWeights, Offloading

_LABEL_WIDTH = 22
_WIDENED = 1.1  # Below this, it is only scales that grow.


def plan(
    origins: Origins,
    options: EngineOptions,
    terminal: Terminal,
    card: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Plan for this card, on any machine: b70, b65, b60, b50, b580, b570 or a770.",
            **completions("b70 b65 b60 b50 b580 b570 a770"),
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the whole plan as JSON.")] = False,
    kernel_folder: Annotated[
        Path | None,
        Option(
            "--dump-kernels",
            metavar="DIR",
            help="Write the SPIR-V of a decode step and a prefill chunk, and kernels.json.",
        ),
    ] = None,
) -> None:
    """Show how a model would run, and whether it fits.

    xrun plan -q int4 --max-model-len 4K
    xrun plan -m HuggingFaceTB/SmolLM3-3B --card b580
    """
    from xrun.checkpoint import open_checkpoint
    from xrun.plan import make_plan
    from xrun.plan.dump import INDEX, dump_kernels
    from xrun.prompt.gguf_tokenizer import check_tokenizer

    checkpoint = open_checkpoint(options.model, options.revision, terminal.progress)
    resolved = make_plan(options, checkpoint, card)
    check_tokenizer(checkpoint)
    if kernel_folder is not None:
        dump_kernels(resolved, checkpoint, kernel_folder)
        terminal.note(f"The kernels are listed in {kernel_folder / INDEX}.")
    types, weights = _file_types(resolved.file_types), _weights(resolved.weight_formats)
    sections = filter(
        None, (_decisions(resolved), _options(options, origins), types, weights, _memory(resolved))
    )
    text = "\n\n".join("\n".join(lines) for lines in sections) + "\n"
    terminal.write_result(resolved.to_json() | {"origins": origins}, text, as_json)
    report_adjustments(resolved, terminal)


def _decisions(plan: "Plan") -> list[str]:
    rounding = "; integer matmuls round their input to 8 bits" if plan.rounds_activations else ""
    steps = "kernels launched one by one" if plan.enforce_eager else "decoding replayed as a graph"
    on_disk = plan.disk_table_bytes
    kernels = counted(plan.launches_per_step, "kernel")
    rows = {
        "Model": f"{plan.model} ({plan.model_type})",
        "Device": f"{plan.device} ({plan.device_name})",
        "Tensor parallel": _ranks(plan),
        "Backend": f"{plan.backend}, {steps}",
        "Type": f"{plan.dtype}{rounding}",
        "Quantization": plan.quantization + "; the output head becomes int8" * plan.int8_head,
        "Context": f"{plan.max_model_len:,} tokens",
        "Batch size": f"{plan.max_num_seqs}",
        "Prefill chunk": f"{plan.max_num_batched_tokens:,} tokens",
        "KV cache": f"{plan.kv_cache_dtype}, {plan.num_pages:,} pages of {plan.block_size} tokens",
        **({"Window layers": _window(plan)} if plan.window else {}),
        **({"Host experts": _host(plan.host_weights)} if plan.host_weights else {}),
        **({"On disk": f"{format_size(on_disk)} of tables, read by row"} if on_disk else {}),
        "Speculative decoding": _drafts(plan),
        "Prefix caching": _reuse(plan),
        **({"Host memory": _offloading(plan, plan.offloading)} if plan.offloading else {}),
        "Decode step": f"reads {format_size(plan.bytes_per_token)} of weights, in {kernels}",
    }
    if ceiling := plan.ceiling_steps_per_s:
        from xrun.plan.placement import HOST_GB_PER_S

        host = f" and {HOST_GB_PER_S} GB/s on the host" * bool(plan.host_weights)
        rows["Ceiling"] = (
            f"{ceiling:,} steps/s at the card's rated bandwidth{host}; not a measurement"
        )
    return [f"{label:<{_LABEL_WIDTH}}{value}" for label, value in rows.items()]


def _options(options: EngineOptions, origins: Origins) -> list[str]:
    """Where each value came from, if any came from beyond the command line."""
    if origins.keys() == origins.typed:
        return []
    given = {
        f"{setting.flag} {_as_typed(getattr(options, name))}": origins[name]
        for name, setting in declared(EngineOptions).items()
        if name in origins
    }
    width = max(map(len, given))
    return ["Options", *(f"  {text:<{width}}  from {origin}" for text, origin in given.items())]


def _as_typed(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _window(plan: "Plan") -> str:
    return f"see {plan.window:,} tokens, and have {counted(plan.window_pages, 'page')} of their own"


def _host(weights: "HostWeights") -> str:
    room = "" if weights.available is None else f" of {format_size(weights.available)}"
    return (
        f"{counted(weights.layers, 'layer')}, {format_size(weights.bytes)}{room}; the device "
        f"caches {counted(weights.cached_experts, 'expert')} a layer, and the CPU reads about "
        f"{format_size(weights.bytes_per_token)} a step"
    )


def _ranks(plan: "Plan") -> str:
    if plan.tensor_parallel_size == 1:
        return "1"
    experts = ", with whole experts" if plan.expert_parallel else ""
    return f"{plan.tensor_parallel_size}{experts}; the sizes below are those of the largest"


def _drafts(plan: "Plan") -> str:
    if (speculation := plan.speculation) is None:
        return "none"
    facts = [
        speculation.method,
        f"{'up to ' * speculation.adaptive}{counted(plan.drafts, 'draft token')} in each step",
    ]
    if speculation.model:
        weights = "" if speculation.quantization == "none" else f" in {speculation.quantization}"
        facts.append(f"from {speculation.model} ({format_size(plan.drafter_bytes)}{weights})")
    if plan.draft_head_copy:
        facts.append("reading a 4-bit copy of the output head")
    if speculation.draft_vocab_size:
        facts.append(f"among the first {speculation.draft_vocab_size:,} tokens")
    return ", ".join(facts)


def _reuse(plan: "Plan") -> str:
    if not plan.cached_prefixes:
        return "off"
    if not plan.memory.state:
        return "as many prefixes as the free pages hold"
    return f"up to {plan.cached_prefixes} prefixes, each with a snapshot of the recurrent state"


def _offloading(plan: "Plan", sizes: "Offloading") -> str:
    snapshots = f" and {counted(sizes.snapshots, 'snapshot')}" if plan.memory.state else ""
    return f"{format_size(sizes.bytes)} for {sizes.pages * plan.block_size:,} tokens{snapshots}"


def _file_types(types: Mapping[str, "FileType"]) -> list[str]:
    lines = [f"{'GGUF types':<{_LABEL_WIDTH}}{'tensors':>7}{'in the file':>13}{'in memory':>13}"]
    for name, each in types.items():
        line = f"  {name:<{_LABEL_WIDTH - 2}}{each.tensors:>7,}{format_size(each.file_bytes):>13}"
        if each.memory_bytes:
            growth = each.memory_bytes / each.file_bytes
            line += f"{format_size(each.memory_bytes):>13}"
            if growth > _WIDENED or not each.exact:
                line += f"  ×{growth:.2f}, {'widened' if each.exact else 'rounded to int8'}"
        lines.append(line)
    return lines if types else []


def _weights(formats: Mapping[str, str]) -> list[str]:
    """One entry for each format, with the modules of all layers counted together."""
    groups: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for module, weight_format in formats.items():
        groups[weight_format][module.removesuffix(".weight").rpartition(".")[2]] += 1
    lines = ["Weights"]
    for weight_format, counts in groups.items():
        names = (name if count == 1 else f"{name}×{count}" for name, count in counts.items())
        label = f"  {weight_format} ".ljust(_LABEL_WIDTH)
        lines.append(
            fill(", ".join(names), 80, initial_indent=label, subsequent_indent=" " * len(label))
        )
    return lines


def _memory(plan: "Plan") -> list[str]:
    memory = plan.memory
    rows = {
        "weights": memory.weights,
        "KV cache": memory.kv_cache,
        **({"recurrent state": memory.state} if memory.state else {}),
        "workspace": memory.workspace,
        **({"graphs": memory.graphs} if memory.graphs else {}),
        "total": memory.total,
        "available": memory.available,
    }
    width = _LABEL_WIDTH - 2
    return [
        "Memory",
        *(f"  {label:<{width}}{format_size(size):>10}" for label, size in rows.items()),
    ]
