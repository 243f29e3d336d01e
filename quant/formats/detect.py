"""Detects each module's format on disk from its tensors."""

import torch

from xrun.kernels.layouts.packed import FLOAT_NAMES
from xrun.quant.formats.compressed import open_compressed
from xrun.quant.formats.config import QuantConfig
from xrun.quant.formats.floats import FP8_DTYPES, open_fp8, open_mxfp4, open_nvfp4
from xrun.quant.formats.ggml import open_ggml
from xrun.quant.formats.gptq_awq import open_awq, open_gptq
from xrun.quant.formats.stored import FLOAT_DTYPES, Stored, Tensors

METHODS = ("auto_round", "gptq", "awq", "compressed_tensors", "fp8", "mxfp4", "nvfp4")
WEIGHT_SUFFIXES = ("weight", "qweight", "weight_packed", "weight_blocks")
# xrun scales activations and the KV cache dynamically, so it ignores their stored scales.
UNUSED_SCALES = r".*\.(?:(?:input|output|q|k|v|kv|prob)_(?:scale|zero_point)|input_scale_ub)"
UNUSED_SCALES += r"|.*\.input_global_scale"

# Supported quant_method values that are not choices of --quantization.
_ALSO_READ = ("", "fbgemm_fp8", "modelopt")
_PLAIN_DTYPES = (*FLOAT_DTYPES, torch.int64, torch.bool)  # Buffers may be int64 or bool.


def refuse_other_methods(tensors: Tensors, settings: QuantConfig) -> None:
    """Refuse formats whose tensors look like a supported one's, and would load as nonsense."""
    if any(name.endswith(".biases") for name in tensors.checkpoint.tensors):
        raise tensors.unsupported("MLX")
    if settings.table("transform_config") or settings.table("rotation_config"):
        raise tensors.unsupported("rotated")
    # A merged or dequantized model often keeps its old quantization_config, which is then ignored.
    # BitNet is the exception: it stores floats and rounds them at run time.
    is_plain = all(info.dtype in _PLAIN_DTYPES for info in tensors.infos.values())
    if is_plain and settings.method != "bitnet":
        return
    words = (settings.word(key) for key in ("data_type", "quant_algo", "format", "packing_format"))
    described = " ".join(words).replace("_", "")
    for name in ("MXFP4", "MXFP8", "GGUF", "Marlin", "BitBLAS"):
        if name.lower() in described:
            raise tensors.unsupported(name)
    if "mxfp" in described:
        raise tensors.unsupported(f"MXFP{settings.word('bits')}")
    if settings.method not in (*METHODS, *_ALSO_READ):
        raise tensors.unsupported(settings.method)
    if settings.method == "awq" and settings.word("version") not in ("", "gemm"):
        raise tensors.unsupported(f"AWQ {settings.word('version')}")


def open_stored(
    tensors: Tensors, settings: QuantConfig, module: str, rows: int, columns: int
) -> tuple[str, Stored]:
    """Detect how a module is stored, and return the format's name and readers for its weight."""
    arguments = (tensors, settings, module, rows, columns)
    name = f"{module}.weight"
    if f"{module}.qweight" in tensors:
        if tensors.matrix_shape(f"{module}.qweight")[0] == columns:
            return "awq", open_awq(*arguments)
        return "gptq", open_gptq(*arguments)
    if name in tensors and tensors.info(name).blocks:
        return "gguf", open_ggml(tensors, name, rows, columns)
    if f"{module}.weight_scale_2" in tensors or f"{module}.weight_global_scale" in tensors:
        return "nvfp4", open_nvfp4(tensors, module, rows, columns)
    if f"{module}.weight_blocks" in tensors:
        return "mxfp4", open_mxfp4(tensors, module, rows, columns)
    if f"{module}.weight_packed" in tensors or tensors.info(name).dtype == torch.int8:
        return "compressed_tensors", open_compressed(*arguments)
    if tensors.info(name).dtype in FP8_DTYPES:
        return "fp8", open_fp8(*arguments)
    dtype = tensors.claim(name, (rows, columns)).dtype
    return "none", Stored(kind=FLOAT_NAMES.get(dtype, "float32"), codes=tensors.grid(name))
