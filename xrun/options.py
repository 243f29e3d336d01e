"""What the user asks of the engine. The plan turns these requests into decisions."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from xrun.fields import Flag, OptionalFlag, check_types

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_IMAGE_PIXELS = 2048 * 2048  # An A4 page at 200 dpi fits.
XDROPE_LAYOUTS = ("transformers", "tencent")


def _path(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _name(value: object) -> object:
    """That of torch.float16, a torch.device or a numpy dtype."""
    return str(value) if type(value).__module__ in ("torch", "numpy.dtypes") else value


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """Engine settings under vLLM's names. None leaves the choice to the plan."""

    model: Annotated[str, _path] = DEFAULT_MODEL
    revision: str | None = None
    device: Annotated[str, _name] = "auto"
    backend: str = "sycl"
    dtype: Annotated[str, _name] = "auto"
    quantization: Annotated[str, lambda value: "auto" if value is None else value] = "auto"
    group_size: int | None = None
    kv_cache_dtype: Annotated[str, _name] = "auto"
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    block_size: int = 64
    gpu_memory_utilization: float = 0.9
    enable_prefix_caching: OptionalFlag = None
    mtp: int | None = None
    speculative_config: Mapping[str, Any] | None = None
    tensor_parallel_size: int | None = None
    enable_expert_parallel: Flag = False
    step_timeout: float = 60
    enforce_eager: Flag = False
    vision: Flag = False  # whether to load the vision tower
    max_image_pixels: int | None = None
    xdrope_layout: str = "tencent"

    def __post_init__(self) -> None:
        check_types(self)
