"""vLLM's options that xrun lacks: which are ignored, and which are refused and why."""

from typing import NamedTuple


class Refusal(NamedTuple):
    reason: str
    harmless: tuple[str, ...] = ()  # values that leave the feature off, and so are accepted


# vLLM flags that are accepted and ignored, since they cannot change the output. xrun always parses
# tool calls and reasoning.
IGNORED_FLAGS = """
--trust-remote-code --disable-sliding-window --disable-log-requests --enable-auto-tool-choice
--language-model-only --async-scheduling --no-async-scheduling --enable-chunked-prefill
--no-enable-chunked-prefill --disable-async-output-proc --disable-custom-all-reduce
--disable-log-stats --enable-log-requests --no-enable-log-requests --disable-uvicorn-access-log
--enable-prompt-tokens-details --skip-mm-profiling --enable-sleep-mode --calculate-kv-scales
--disable-hybrid-kv-cache-manager --no-disable-hybrid-kv-cache-manager --disable-cascade-attn
--no-trust-remote-code -o0 -o1 -o2 -o3
"""
IGNORED_VALUES = """
--mm-processor-cache-gb --host --port --api-key --served-model-name --reasoning-parser
--tool-call-parser --generation-config --override-generation-config --default-chat-template-kwargs
--allowed-local-media-path --allowed-origins --distributed-executor-backend --attention-backend
--mamba-ssm-cache-dtype --mamba-cache-dtype --mamba-cache-mode --mamba-block-size --moe-backend
--compilation-config -cc --cudagraph-capture-sizes --max-cudagraph-capture-size --swap-space
--max-seq-len-to-capture --kv-cache-memory-bytes --limit-mm-per-prompt --mm-encoder-tp-mode
--mm-processor-cache-type --long-prefill-token-threshold --performance-mode --stream-interval
--safetensors-load-strategy --uvicorn-log-level --chat-template-content-format --max-log-len
"""

_LORA = Refusal("xrun merges one LoRA adapter at load, with --lora. xrun quantize takes none.")
_POOLING = "xrun tells an embedder or a reranker from its files. Leave the option out."
_CONFIG = Refusal("Make that change in a copy of the model's config.json.")
REFUSED = {
    **dict.fromkeys(("--enable-lora", "--lora-modules", "--max-loras", "--max-lora-rank"), _LORA),
    **dict.fromkeys(
        ("--task", "--runner"), Refusal(_POOLING, ("auto", "generate", "embed", "score", "pooling"))
    ),
    "--convert": Refusal(_POOLING, ("auto", "none")),
    **dict.fromkeys(("--pooler-config", "--embedding", "--embeddings"), Refusal(_POOLING)),
    **dict.fromkeys(("--hf-overrides", "--rope-scaling", "--rope-theta"), _CONFIG),
    "--tokenizer-mode": Refusal("xrun reads the model's own tokenizer.", ("auto", "hf", "slow")),
    "--load-format": Refusal("xrun tells it from the files.", ("auto", "safetensors", "gguf")),
    "--load-in-low-bit": Refusal("Use --quantization."),
    "--mm-processor-kwargs": Refusal("--max-image-pixels bounds an image's size."),
    "--cpu-offload-gb": Refusal("--n-cpu-moe keeps experts in host memory.", ("0",)),
    **dict.fromkeys(
        ("--pipeline-parallel-size", "-pp", "--data-parallel-size", "-dp"),
        Refusal("xrun splits a model only with --tensor-parallel-size.", ("1",)),
    ),
}
