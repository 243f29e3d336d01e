"""Checks the options that need no model, and spells each value in one way."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from xrun.devices.torchrun import torchrun_place
from xrun.errors import UsageError
from xrun.kernels.operand import BLOCK
from xrun.kernels.source import LANES
from xrun.options import DEFAULT_IMAGE_PIXELS, XDROPE_LAYOUTS, EngineOptions
from xrun.quant.formats.detect import METHODS
from xrun.quant.policy import AT_LOAD
from xrun.sampling import check_number

DTYPES = ("bfloat16", "float16", "float32")
# The kernels' name for each type of cache.
CACHE_KINDS = {"fp8_e4m3": "e4m3", "fp8_e5m2": "e5m2"} | {name: name for name in DTYPES}

_DTYPE_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "fp32": "float32",
    "float": "float32",
}
_QUANTIZATION_ALIASES = {
    "sym_int4": "int4",
    "sym_int8": "int8",
    "none": "auto",
    "autoround": "auto_round",
    "inc": "auto_round",
    "gptq_marlin": "gptq",
    "awq_marlin": "awq",
}
_LIMITS = {
    "tensor_parallel_size": 64,
    "max_model_len": 2**30,
    "max_num_seqs": 4096,
    "max_num_batched_tokens": 2**30,
    "max_image_pixels": 2**30,
}


def normalize(options: EngineOptions) -> EngineOptions:
    for name, limit in _LIMITS.items():
        if (value := getattr(options, name)) is not None:
            check_number(name, value, 1, limit, whole=True)
    check_number("gpu_memory_utilization", options.gpu_memory_utilization, 0, 1, above=True)
    check_number("step_timeout", options.step_timeout, 0, 10**7)
    _check_multiple("block_size", options.block_size, LANES, 4096)
    if options.group_size is not None:
        _check_multiple("group_size", options.group_size, BLOCK, 2**20)
    return replace(
        options,
        tensor_parallel_size=_ranks(options.tensor_parallel_size),
        device=options.device.lower(),
        backend=_choose("backend", options.backend, ("sycl", "torch"), {}),
        xdrope_layout=_choose("xdrope-layout", options.xdrope_layout, XDROPE_LAYOUTS, {}),
        max_image_pixels=options.max_image_pixels or DEFAULT_IMAGE_PIXELS,
        dtype=_choose("dtype", options.dtype, ("auto", *DTYPES), _DTYPE_ALIASES),
        quantization=_choose(
            "quantization",
            options.quantization,
            dict.fromkeys(("auto", *AT_LOAD, *METHODS)),
            _QUANTIZATION_ALIASES,
        ),
        kv_cache_dtype=_choose(
            "kv-cache-dtype",
            options.kv_cache_dtype,
            ("auto", "fp8", *CACHE_KINDS),
            _DTYPE_ALIASES | {"fp8": "fp8_e4m3"},
        ),
    )


def _ranks(requested: int | None) -> int | None:
    place = torchrun_place()
    if place and requested not in (None, place.size):
        raise UsageError(
            f"torchrun started {place.size} ranks, and -tp is {requested}. Leave -tp out."
        )
    return place.size if place else requested


def _choose(option: str, value: str, choices: Iterable[str], aliases: Mapping[str, str]) -> str:
    word = value.lower().removeprefix("torch.").replace("-", "_")
    word = aliases.get(word, word)
    if word not in choices:
        raise UsageError(f"--{option} cannot be {value!r}. Choose one of: {', '.join(choices)}.")
    return word


def _check_multiple(name: str, value: int, step: int, limit: int) -> None:
    check_number(name, value, step, limit, whole=True)
    if value % step:
        raise UsageError(f"--{name.replace('_', '-')} must be a multiple of {step}, not {value}.")
