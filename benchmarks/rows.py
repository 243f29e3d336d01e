"""The work that the engines are given."""

import random
from dataclasses import dataclass
from typing import Literal

LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
EXPERTS_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
WARM_UP_STEPS = 4


@dataclass(frozen=True)
class Weights:
    """A format of xrun's, and the GGUF type that it is compared with."""

    label: str
    quantization: str | None  # None runs the GGUF file itself
    gguf_type: str
    group_size: int | None = None

    @property
    def operands(self) -> str:
        """The type of a matmul's products, which decides the CPU's peak."""
        return "bfloat16" if self.gguf_type == "F16" else "int8"


INT4 = Weights("INT4 group 128", "int4", "Q4_0", group_size=128)
INT4_GROUP_32 = Weights("INT4 group 32", "int4", "Q4_0", group_size=32)
Q4_K_M = Weights("the same file", None, "Q4_K_M")
Q4_0 = Weights("the same file", None, "Q4_0")
INT8 = Weights("INT8", "int8", "Q8_0")
UNQUANTIZED = Weights("16-bit", "auto", "F16")


@dataclass(frozen=True, kw_only=True)
class Row:
    name: str
    weights: Weights
    target: float  # the ratio of xrun's speed to llama.cpp's that the project aims for
    model: str = LARGE_MODEL
    phase: Literal["prefill", "decode"] = "decode"
    sequences: int = 1
    prompt_len: int = 256
    steps: int = 64  # decode steps that a turn times
    # If prefill takes minutes, it runs once, and each turn decodes on from the last.
    resumes: bool = False
    openvino: bool = False  # whether OpenVINO takes part

    def needs_gguf(self, with_llama_cpp: bool) -> bool:
        return with_llama_cpp or self.openvino or self.weights.quantization is None

    def context(self, turns: int) -> int:
        """Tokens that a sequence can reach, with one to spare so that no turn ends it."""
        steps = WARM_UP_STEPS + self.steps * (turns if self.resumes else 1)
        # The first sequence already decodes while the others are prefilled.
        return self.prompt_len + self.sequences + steps + 1

    def prompts(self, vocab_size: int) -> list[list[int]]:
        """Random token ids, since the text does not change a step's cost."""
        generator = random.Random(0)
        ids = range(vocab_size)
        return [generator.choices(ids, k=self.prompt_len) for _ in range(self.sequences)]

    def describe(self) -> str:
        model = (
            self.model.rstrip("/")
            .rsplit("/", 1)[-1]
            .removesuffix("-Instruct")
            .removesuffix("-instruct")
        )
        batch = f"{self.sequences} × " if self.sequences > 1 else ""
        work = "prefill of" if self.phase == "prefill" else "decode after"
        formats = f"{self.weights.label} against {self.weights.gguf_type}"
        return f"{model}, {formats}, {work} {batch}{self.prompt_len:,} tokens"


ROWS = {
    row.name: row
    for row in (
        Row(name="int4", weights=INT4, target=1.15),
        Row(name="int4-g32", weights=INT4_GROUP_32, target=1.0, openvino=True),
        Row(name="prefill", weights=INT4, target=1.1, phase="prefill"),
        Row(name="prefill-g32", weights=INT4_GROUP_32, target=1.1, phase="prefill", openvino=True),
        Row(name="batch", weights=INT4, target=1.2, sequences=16, steps=16, resumes=True),
        Row(name="long", weights=INT4, target=1.0, prompt_len=4096, steps=32, resumes=True),
        Row(name="int8", weights=INT8, target=1.05),
        Row(name="16-bit", weights=UNQUANTIZED, target=1.05),
        Row(name="small", weights=INT4, target=1.0, model=SMALL_MODEL),
        Row(name="gguf", weights=Q4_K_M, target=1.9),
        Row(name="gguf-prefill", weights=Q4_K_M, target=2.9, phase="prefill"),
        Row(name="q4_0-prefill", weights=Q4_0, target=1.5, phase="prefill", openvino=True),
        *(
            Row(
                name=kind.lower() + suffix,
                weights=Weights("the same file", None, kind),
                target=target,
                phase=phase,
            )
            for kind in ("IQ3_XXS", "IQ2_M", "Q2_K")
            for suffix, phase, target in (("", "decode", 1.2), ("-prefill", "prefill", 1.5))
        ),
        Row(name="default", weights=UNQUANTIZED, target=1.05, model=DEFAULT_MODEL),
        Row(
            name="default-prefill",
            weights=UNQUANTIZED,
            target=1.5,
            model=DEFAULT_MODEL,
            phase="prefill",
            prompt_len=512,
        ),
        Row(name="moe-int4", weights=INT4, target=1.2, model=EXPERTS_MODEL),
        Row(name="moe-int8", weights=INT8, target=1.2, model=EXPERTS_MODEL),
        Row(
            name="moe-prefill-int4", weights=INT4, target=1.5, model=EXPERTS_MODEL, phase="prefill"
        ),
        Row(
            name="moe-prefill-int8", weights=INT8, target=1.5, model=EXPERTS_MODEL, phase="prefill"
        ),
    )
}
