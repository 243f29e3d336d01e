"""Settles whether the vision tower is loaded, and how it computes."""

from dataclasses import replace

import torch

from xrun.devices.device import Device
from xrun.errors import UsageError
from xrun.models.decoder import Decoder
from xrun.options import EngineOptions
from xrun.quant.policy import Policy


def with_vision(policy: Policy, options: EngineOptions, device: Device) -> Policy:
    if not options.vision:
        return policy
    dtype = _on_a_cpu(policy.dtype) if device.is_cpu else policy.dtype
    return replace(policy, vision=True, tower_dtype=dtype, xdrope_layout=options.xdrope_layout)


def check_vision(options: EngineOptions, model: Decoder, name: str, notes: list[str]) -> None:
    if options.xdrope_layout != EngineOptions.xdrope_layout and model.config.family != "hunyuan_vl":
        notes.append("--xdrope-layout has an effect only on HunyuanOCR.")
    if not options.vision:
        return
    if model.images is None:
        raise UsageError(
            f"{name} reads only text: it has no vision tower that xrun supports.\n"
            "Leave the images out, or choose a model such as HunyuanOCR or Qwen3.5."
        )
    least = (model.images.patch * model.images.merge) ** 2
    if (options.max_image_pixels or least) < least:
        raise UsageError(f"--max-image-pixels must be {least:,} or more, which is one token.")


def _on_a_cpu(dtype: str) -> str:
    """Without instructions for a 16-bit type, widening it is many times faster."""
    native = dtype == "bfloat16" and torch.cpu._is_avx512_bf16_supported()
    return dtype if native else "float32"
