"""What the user asks of the engine. The plan turns these wishes into decisions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_IMAGE_PIXELS = 2048 * 2048  # An A4 page at 200 dpi fits.
XDROPE_LAYOUTS = ("transformers", "tencent")


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """Engine settings under vLLM's names. None leaves the choice to the plan."""

    model: str = DEFAULT_MODEL
    revision: str | None = None
    device: str = "auto"
    backend: str = "sycl"
    dtype: str = "auto"
    quantization: str = "auto"
    group_size: int | None = None
    kv_cache_dtype: str = "auto"
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    block_size: int = 64
    gpu_memory_utilization: float = 0.9
    enable_prefix_caching: bool | None = None
    mtp: int | None = None
    speculative_config: Mapping[str, Any] | None = None
    tensor_parallel_size: int | None = None
    enable_expert_parallel: bool = False
    step_timeout: float = 60
    enforce_eager: bool = False
    vision: bool = False  # whether to load the vision tower
    max_image_pixels: int | None = None
    xdrope_layout: str = "transformers"
