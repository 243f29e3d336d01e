"""What the GEMM's rounding of activations costs a real model, simulated on the CPU device.

The emulated matrix units are too slow for real weights. So the CPU's matmul gets the input that the
GEMM would multiply: in the model's dtype, and then in int8 with a scale for each 64 columns.
"""

import argparse
import json
import random
import string
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import xrun
from xrun.cli.main import main as run_command
from xrun.kernels.config import XE2
from xrun.kernels.layouts.operand import BLOCK
from xrun.kernels.layouts.packed import FLOATS
from xrun.kernels.op import HostCall, Op
from xrun.kernels.ops import Matmul
from xrun.kernels.ops.gemm import rounding_blocks
from xrun.models.layers import basic

TOOL = {
    "name": "save",
    "description": "Saves a text exactly as it is given.",
    "parameters": {
        "type": "object",
        "properties": {"text": {"type": "string"}},
        "required": ["text"],
    },
}
WORDS = ("cache", "index", "src", "build", "user", "report", "main", "config", "tmp", "parser")


class RoundAgain(Op):
    """Replaces a matmul's int8 input with the one that the GEMM would make."""

    matmul: Matmul

    def reference(self) -> None:
        x, blocks = self.matmul.x, rounding_blocks(self.matmul, XE2)
        values = x.values.to(FLOATS[self.matmul.dtype]).float().unflatten(1, (-1, blocks * BLOCK))
        scales = values.abs().amax(2, keepdim=True).clamp(min=1e-30) / 127
        codes = (values / scales).round()
        x.codes.copy_(codes.flatten(1))
        x.scales[..., 0] = scales.expand(-1, -1, blocks).flatten(1)
        x.scales[..., 1] = codes.view(x.rows, -1, BLOCK).sum(2) * x.scales[..., 0]

    def lower(self, config, workspace):
        yield HostCall("round", self.reference)


def rounding_as_the_gemm():
    multiply = basic._multiply

    def after_rounding(step, *arguments, **options):
        def run(op):
            is_rounded = isinstance(op, Matmul) and op.rounded and op.suits_gemm
            if is_rounded and rounding_blocks(op, XE2):
                step.run(RoundAgain(matmul=op))
            step.run(op)

        multiply(replace(step, run=run), *arguments, **options)

    return mock.patch.object(basic, "_multiply", after_rounding)


def texts_to_copy(count: int) -> list[str]:
    """Paths, hashes, addresses and commands, which an agent must copy with no letter changed."""
    chance = random.Random(0)

    def noise(letters: str, length: int) -> str:
        return "".join(chance.choices(letters, k=length))

    def word() -> str:
        return chance.choice(WORDS)

    kinds = (
        lambda: f"/{word()}/{word()}_{noise(string.digits, 4)}/{word()}.{noise('chpy', 2)}",
        lambda: noise("0123456789abcdef", 20),
        lambda: f"https://{word()}.example/{noise(string.ascii_letters, 10)}?{word()}=17",
        lambda: f"grep -rn {word()}_{word()} {word()}/ --max-count={noise(string.digits, 3)}",
    )
    return [kinds[index % len(kinds)]() for index in range(count)]


def exact_copies(model: str, texts: list[str]) -> list[bool]:
    options = {"quantization": "int4", "group_size": 128, "max_model_len": 1024}
    llm = xrun.load(model, **options, max_num_seqs=32)
    prompts = [f"Save this text: {text}" for text in texts]
    settings = {"temperature": 0, "max_tokens": 80, "think": False}
    answers = llm.generate_many(prompts, tools=[{"type": "function", "function": TOOL}], **settings)
    llm.unload_weights()
    saved = ([json.loads(x["function"]["arguments"]) for x in each.tool_calls] for each in answers)
    return [calls == [{"text": text}] for calls, text in zip(saved, texts, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--copies", type=int, help="count exact copies in so many tool calls")
    given, eval_options = parser.parse_known_args()
    if not given.copies:
        with rounding_as_the_gemm():
            # float32 never rounds activations, and has the same weights.
            against = "dtype=float32,kv-cache-dtype=bfloat16"
            run_command(["eval", "-m", given.model, "--against", against, *eval_options])
        return
    texts, found = texts_to_copy(given.copies), []
    for name, rounding in (("Blocks of 32", nullcontext()), ("The GEMM's", rounding_as_the_gemm())):
        with rounding:
            found.append(exact_copies(given.model, texts))
        print(f"{name}: {sum(found[-1])} exact copies of {len(texts)}", flush=True)
    pairs = list(zip(*found, strict=True))
    print(f"{pairs.count((True, False))} lost, and {pairs.count((False, True))} gained")


if __name__ == "__main__":
    main()
