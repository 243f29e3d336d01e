"""What a run will do. Nothing later decides a dtype, a format or a size."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from xrun.errors import UsageError
from xrun.kernels.config import KernelConfig
from xrun.models.cache import CacheConfig
from xrun.models.vision.image_layout import Grid, ImageLayout
from xrun.plan.speculation import Speculation
from xrun.quant.policy import Policy
from xrun.sizes import counted, format_size
from xrun.step.shapes import StepSizes

_WIDE = ("bfloat16", "float16", "float32")
# The kernels' name for each type of KV cache.
CACHE_KINDS = {"fp8_e4m3": "e4m3", "fp8_e5m2": "e5m2"} | {name: name for name in _WIDE}
_BRIEF = ("device", "backend", "dtype", "kv_cache_dtype", "tensor_parallel_size", "quantization")


@dataclass(frozen=True, kw_only=True)
class Memory:
    """Bytes on each device."""

    weights: int
    kv_cache: int = 0
    state: int = 0  # recurrent, with its snapshots
    workspace: int = 0
    graphs: int = 0  # the recorded steps, which the driver holds
    total: int = 0
    available: int


@dataclass(frozen=True, kw_only=True)
class Offloading:
    """What host memory holds of the prefixes that the devices give up."""

    pages: int = 0
    window_pages: int = 0
    snapshots: int = 0
    bytes: int = 0  # over all ranks
    pages_a_copy: int = 0  # that are gathered on the device


@dataclass(frozen=True, kw_only=True)
class HostWeights:
    """The experts that live in host memory."""

    layers: int
    bytes: int  # over all ranks
    available: int | None  # unknown for a card that is only imagined
    cached_experts: int = 1  # of each layer, on each device
    bytes_per_token: int = 0  # that a rank's CPU reads, if all experts are as likely


@dataclass(frozen=True, kw_only=True)
class FileType:
    """A file's tensors of one type. Only quantized ones have a cost of their own in memory."""

    tensors: int
    file_bytes: int
    memory_bytes: int | None  # over all ranks
    exact: bool  # whether they keep their values


@dataclass(frozen=True, kw_only=True)
class Plan:
    model: str
    model_type: str
    device: str
    devices: tuple[str, ...]  # by rank
    device_name: str
    backend: str
    kernel_config: KernelConfig
    enforce_eager: bool
    dtype: str
    kv_cache_dtype: str
    quantization: str
    quantizes_at_load: bool
    group_size: int
    mixed_bits: bool  # whether int4 stands for the mix of 4 to 6 bits
    int8_head: bool  # whether the output head is quantized at load though the layers are not
    rounds_activations: bool
    speculation: Speculation | None
    drafter_bytes: int  # of the weights, those of a draft model or of DFlash
    draft_head_copy: bool
    tensor_parallel_size: int
    expert_parallel: bool
    step_timeout: float
    takes_images: bool  # whether the checkpoint has a vision tower that xrun supports
    vision: bool  # whether it is loaded
    image_layout: ImageLayout | None
    max_image_pixels: int
    tower_dtype: str  # of its matmuls and attention
    xdrope_layout: str
    vocab_size: int
    # What has a default here, or in Memory, is worked out by fitting.
    max_model_len: int = 0
    max_num_seqs: int = 0
    max_num_batched_tokens: int = 0
    block_size: int
    num_pages: int = 1
    window: int = 0  # of the layers that free the pages behind it, if any do
    window_pages: int = 1
    cached_prefixes: int = 0  # the most that are kept for reuse
    offloading: Offloading | None = None
    bytes_per_token: int = 0  # weights that a decode step of one sequence reads on each device
    launches_per_step: int = 0
    ceiling_steps_per_s: float | None = None  # if those reads ran at the card's rated bandwidth
    memory: Memory
    host_weights: HostWeights | None = None
    disk_embedding: bool = False  # if it can stay there
    disk_table_bytes: int = 0  # of tables that stay in their files, and are read by row
    weight_formats: Mapping[str, str]
    file_types: Mapping[str, FileType] = field(default_factory=dict)  # of a GGUF file
    notes: tuple[str, ...]
    warnings: tuple[str, ...]

    @property
    def drafts(self) -> int:
        return self.speculation.num_speculative_tokens if self.speculation else 0

    @property
    def uses_mtp(self) -> bool:
        return self.speculation is not None and self.speculation.method == "mtp"

    @property
    def builds_graphs(self) -> bool:
        return self.kernel_config.as_graph and not self.enforce_eager

    @property
    def step_sizes(self) -> StepSizes:
        adaptive = self.speculation is not None and self.speculation.adaptive
        return StepSizes(self.max_num_seqs, self.drafts, adaptive)

    @property
    def image_token_id(self) -> int | None:
        return self.image_layout.token_id if self.image_layout else None

    def image_tokens(self, grid: Grid) -> int:
        assert self.image_layout, "This model takes no images."
        return self.image_layout.tokens(grid)

    @property
    def policy(self) -> Policy:
        at_load = self.quantization if self.quantizes_at_load else None
        return Policy(
            dtype=self.dtype,
            at_load=at_load,
            group_size=self.group_size,
            mixed=self.mixed_bits,
            int8_head=self.int8_head,
            expert_parallel=self.expert_parallel,
            host_layers=self.host_weights.layers if self.host_weights else 0,
            disk_embedding=self.disk_embedding,
            mtp=self.uses_mtp,
            draft_copy=self.draft_head_copy,
            vision=self.vision,
            tower_dtype=self.tower_dtype,
            xdrope_layout=self.xdrope_layout,
        )

    @property
    def cache_config(self) -> CacheConfig:
        return CacheConfig(
            slots=self.max_num_seqs,
            context=self.max_model_len,
            chunk=self.max_num_batched_tokens,
            drafts=self.drafts,
            snapshots=self.cached_prefixes,
            page_size=self.block_size,
            pages=self.num_pages,
            cache_kind=CACHE_KINDS[self.kv_cache_dtype],
            window=self.window,
            window_pages=self.window_pages,
        )

    def to_json(self) -> dict[str, Any]:
        return {key: list(x) if isinstance(x, tuple) else x for key, x in asdict(self).items()}

    def brief(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _BRIEF}

    def describe(self) -> str:
        """One line."""
        ranks = self.tensor_parallel_size
        facts = [f"{f'{ranks} ranks on ' * (ranks > 1)}{self.device} ({self.backend})", self.dtype]
        if self.quantization != "none":
            facts.append(f"{self.quantization} weights")
        if self.int8_head:
            facts.append("int8 head")
        if self.kv_cache_dtype != self.dtype:
            facts.append(f"{self.kv_cache_dtype} cache")
        if self.speculation:
            kind = f"{self.speculation.method.removeprefix('draft_')} draft"
            facts.append("up to " * self.speculation.adaptive + counted(self.drafts, kind))
        if self.vision:
            facts.append("vision tower")
        facts.append(f"context {self.max_model_len:,}")
        if self.max_num_seqs > 1:
            facts.append(f"{self.max_num_seqs} slots")
        facts.append(f"{format_size(self.memory.total)}{' each' * (ranks > 1)}")
        if self.host_weights:
            facts.append(f"{format_size(self.host_weights.bytes)} of experts in host memory")
        if self.offloading:
            facts.append(f"{format_size(self.offloading.bytes)} of host memory for prefixes")
        return f"{self.model}: {', '.join(facts)}"

    def too_long(self, tokens: int) -> UsageError:
        return UsageError(
            f"The prompt has {tokens} tokens, and the context holds {self.max_model_len}, "
            "answer included.\n"
            "Shorten the prompt, or raise --max-model-len if the model allows it.",
            code="context_length_exceeded",
        )

    def not_finite(self) -> str:
        """The likeliest cause of logits that are not finite, and its fix."""
        problem = "The model's output is not finite"
        if self.dtype == "float16":
            return f"{problem}: float16 probably overflowed.\nUse --dtype bfloat16."
        if self.kv_cache_dtype == "float16":
            return f"{problem}: float16 probably overflowed.\nUse --kv-cache-dtype bfloat16."
        advice = "Its weights may be damaged: download them again."
        if self.device != "cpu":
            advice += " On a GPU, torch 2.13's attention can also give NaN, rarely: try once more."
        return f"{problem}.\n{advice}"
