"""The kernels' name for each type of KV cache."""

CACHE_KINDS = {"fp8_e4m3": "e4m3", "fp8_e5m2": "e5m2"} | {
    name: name for name in ("bfloat16", "float16", "float32")
}
