"""A few layers of the large models at their real width, with random weights.

`python -m benchmarks.real_width MODEL` compares them with transformers in float32, and then
times them. The vocabulary shrinks with the depth, so the head keeps its share of a step.
"""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from benchmarks.turns import seconds_of, take_turns
from tests.support import drive, oracle, tiny
from tests.support.real_sizes import CODER, GEMMA_26B, GPT_OSS_20B, QWEN_27B
from tests.support.tiny_configs import WINDOW


def first_layers(sizes: dict[str, Any], layers: int) -> dict[str, Any]:
    vocabulary = sizes["vocab_size"] * layers // sizes["num_hidden_layers"]
    return sizes | {"num_hidden_layers": layers, "vocab_size": vocabulary}


HYBRID, EXPERTS = first_layers(QWEN_27B, 4), first_layers(CODER, 2)
GPT_OSS = {"hidden_size": 2880, "intermediate_size": 2880, "vocab_size": 201088}
GPT_OSS |= {"num_attention_heads": 64, "num_key_value_heads": 8, "num_experts_per_tok": 4}
GEMMA = {"head_dim": 256, "global_head_dim": 512, "vocab_size": 262144}
# Sliding windows are cut to 24 tokens, so that the prompt is longer than they are.
MODELS = {
    "hybrid": ("qwen3_5", HYBRID),
    "experts": ("qwen3_moe", EXPERTS),
    "gpt-oss": ("gpt_oss", first_layers(GPT_OSS_20B | GPT_OSS, 2)),
    "gemma": ("gemma4_moe", first_layers(GEMMA_26B | GEMMA, 2) | {"sliding_window": WINDOW}),
}
PROMPT = drive.prompt(70)


def compare(folder: Path) -> None:
    expected, tokens = (
        oracle.reference_logits(folder, PROMPT),
        oracle.reference_tokens(folder, PROMPT, 8),
    )
    oracle.reference_model.cache_clear()
    engine = drive.start(folder)
    found = drive.logits(engine, PROMPT)
    drive.assert_same_logits(found, expected)
    assert drive.answer(engine, PROMPT, 8) == tokens
    error = (found - expected).abs().max() / expected.abs().max()
    print(f"float32: transformers' tokens, and its logits to {error:.1e} of the largest")


def add_head(folder: Path) -> None:
    """Add an MTP head that copies the attention layer. Acceptance does not change a step's cost."""
    tensors, layer = load_file(folder / "model.safetensors"), "model.layers.3."
    head = {x.replace(layer, "mtp.layers.0."): y.clone() for x, y in tensors.items() if layer in x}
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        head[f"mtp.{name}.weight"] = tensors["model.norm.weight"].clone()
    width = HYBRID["hidden_size"]
    head["mtp.fc.weight"] = (torch.randn(width, 2 * width) / width**0.5).bfloat16()
    save_file(head, folder / "model_extra_tensors.safetensors")


def time_drafts(folder: Path) -> None:
    options = {"dtype": "bfloat16", "quantization": "int4", "group_size": 128, "max_num_seqs": 1}
    engines = {count: drive.start(folder, mtp=count, **options) for count in (0, 2)}
    for engine in engines.values():
        engine.add(drive.request(PROMPT, 400))
    steps = {count: partial(seconds_of, engine.step) for count, engine in engines.items()}
    times = take_turns(steps, 40)
    plain, drafting = (statistics.median(each) for each in times.values())
    print(
        f"INT4 step: {plain * 1e3:.1f} ms plain, "
        f"{drafting * 1e3:.1f} ms with 2 drafts ({drafting / plain:.2f}×)"
    )
    # n-gram drafts cost nothing to make, which leaves the cost of verifying them.
    verifying = drive.start(
        folder, speculative_config={"method": "ngram", "num_speculative_tokens": 2}, **options
    )
    for name, engine in (("plain", engines[0]), ("verifying 2", verifying), ("MTP 2", engines[2])):
        drive.finish(engine)
        kernels = engine.profile([PROMPT])["decode"]
        seconds, reads = sum(x.seconds for x in kernels), engine.plan.bytes_per_token
        print(f"  {name:<11} reads {reads / 1e6:5.0f} MB; its kernels take {seconds * 1e3:.1f} ms")


def time_experts(folder: Path) -> None:
    for quantization in ("fp8", "int4"):
        engine = drive.start(folder, dtype="bfloat16", quantization=quantization, group_size=128)
        rates: dict[bool, list[float]] = {True: [], False: []}
        for seed in range(9):
            kernels = [x for x in engine.profile([drive.prompt(8, seed)])["decode"] if x.bytes]
            for experts, found in rates.items():
                own = [x for x in kernels if ("experts" in x.name) == experts and x.bytes > 1 << 21]
                found.append(sum(x.bytes for x in own) / sum(x.seconds for x in own) / 1e9)
        experts, dense = map(statistics.median, rates.values())
        print(
            f"{quantization}: experts {experts:.1f} GB/s, "
            f"dense {dense:.1f} GB/s ({experts / dense:.0%})"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--folder", type=Path, help="Keep the checkpoint here, or reuse it.")
    parser.add_argument("--only", choices=["compare", "time"])
    arguments = parser.parse_args()
    hybrid = arguments.model == "hybrid"
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or Path(scratch)
        if not (folder / "config.json").exists():
            family, sizes = MODELS[arguments.model]
            tiny.write_tiny(folder, family, dtype=torch.bfloat16, max_shard_size="9GB", **sizes)
            if hybrid:
                add_head(folder)
        if arguments.only != "time":
            compare(folder)
        if arguments.only != "compare":
            (time_drafts if hybrid else time_experts)(folder)


if __name__ == "__main__":
    main()
