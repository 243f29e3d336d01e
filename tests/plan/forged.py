"""Checkpoints that have only a config and a header, in each disk format, for tests to spoil."""

import copy
import json
import math
import re
import resource
import signal
from contextlib import contextmanager
from dataclasses import dataclass, field

import psutil
from safetensors import safe_open

from xrun.checkpoint import open_checkpoint
from xrun.options import EngineOptions
from xrun.plan import make_plan

BYTES = {"F64": 8, "I64": 8, "F32": 4, "I32": 4, "F16": 2, "I8": 1, "U8": 1, "F8_E4M3": 1}
PATIENCE_S = 30  # of CPU time, for what takes a tenth of a second
METADATA = {
    "gptq": {
        "quant_method": "auto-round",
        "packing_format": "auto_round:auto_gptq",
        "bits": 4,
        "group_size": 64,
        "desc_act": False,
        "extra_config": {"lm_head": {"group_size": 32}},
    },
    "awq": {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": 64},
    "compressed": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"weights": {"group_size": 64, "block_structure": None}}},
        "transform_config": {},
    },
    "fp8": {"quant_method": "fp8", "weight_block_size": [64, 64]},
}


@dataclass
class Forged:
    config: dict
    tensors: dict  # each name's dtype and shape
    entries: dict = field(default_factory=dict)  # laid over the header's own

    def plan(self, folder, **options):
        header, end = {}, 0
        for name, (dtype, shape) in self.tensors.items():
            start, end = end, end + BYTES[dtype] * math.prod(shape)
            entry = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
            header[name] = entry | self.entries.get(name, {})
        text = json.dumps(header).encode()
        with (folder / "model.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + end)
        (folder / "config.json").write_text(json.dumps(self.config))
        options = EngineOptions(max_num_seqs=1, backend="torch", **options)
        with _bounded():
            return make_plan(options, open_checkpoint(str(folder)), card="b70")


def forge(source, format=None):
    config = json.loads((source / "config.json").read_text())
    tensors = {}
    with safe_open(source / "model.safetensors", "pt") as file:
        for name in file.keys():  # noqa: SIM118
            shape = file.get_slice(name).get_shape()
            if format in METADATA and re.search(r"_proj\.weight", name):
                parts = _packed(format, *shape).items()
                tensors |= {name.removesuffix("weight") + end: info for end, info in parts}
            elif format == "fused" and (match := re.match(r"(.*experts)\.(\d+)\.(\w+)", name)):
                prefix, number, module = match.groups()
                fused, sides = (module, 1) if module == "down_proj" else ("gate_up_proj", 2)
                tensors[f"{prefix}.{fused}"] = "F32", [int(number) + 1, sides * shape[0], shape[1]]
            else:
                tensors[name] = "F32", shape
    if format in METADATA:
        config["quantization_config"] = copy.deepcopy(METADATA[format])
    return Forged(config, tensors)


def _packed(format, rows, columns):
    groups = columns // 64
    scales = {"scales": ("F16", [groups, rows]), "qzeros": ("I32", [groups, rows // 8])}
    return {
        "gptq": {"qweight": ("I32", [columns // 8, rows]), **scales},
        "awq": {"qweight": ("I32", [columns, rows // 8]), **scales},
        "compressed": {
            "weight_packed": ("I32", [rows, columns // 8]),
            "weight_scale": ("F16", [rows, groups]),
            "weight_zero_point": ("I8", [rows, groups]),
        },
        "fp8": {
            "weight": ("F8_E4M3", [rows, columns]),
            "weight_scale_inv": ("F32", [rows // 64, groups]),
        },
    }[format]


class Runaway(BaseException):
    """No handler of errors may turn it into a refusal."""


@contextmanager
def _bounded():
    """Ends a hang or a huge allocation, which would otherwise take the whole machine."""

    def give_up(*_):
        raise Runaway("It would not end.")

    limits, handler = resource.getrlimit(resource.RLIMIT_AS), signal.getsignal(signal.SIGPROF)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30, limits[1]))
    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, PATIENCE_S)
    try:
        yield
    except Exception as error:
        cause = error.__cause__
        if isinstance(cause, MemoryError) or "allocate memory" in str(cause):
            raise Runaway("It asked for a gigabyte.") from error
        raise
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)
