"""OpenVINO GenAI's side of a row, on the GGUF file that llama.cpp reads."""

import os
import time
from pathlib import Path

import numpy as np
from gguf import GGUFReader

from benchmarks.rows import Row
from xrun.errors import RunError

# Importing OpenVINO sends a usage report to its makers, except in CI.
os.environ["CI"] = "true"

import openvino
import openvino_genai

# Every turn times both. The second asks for INT8 matmuls, which a CPU with bfloat16 would not use,
# and keeps the KV cache in 16 bits, as the other engines do, where the default is 8.
SETTINGS: dict[str, dict[str, object]] = {
    "defaults": {},
    "INT8 activations, 16-bit KV": {
        "INFERENCE_PRECISION_HINT": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 32,
        "KV_CACHE_PRECISION": "f16",
    },
}


class OpenVinoRunner:
    def __init__(self, row: Row, turns: int, threads: int, path: Path) -> None:
        assert row.sequences == 1
        self._row = row
        (self._prompt,) = row.prompts(GGUFReader(path).fields["llama.vocab_size"].contents())
        # The file holds no tokenizer, and a folder without one gives a blank that suits token ids.
        blank = openvino_genai.Tokenizer(path.parent)
        # Unlike the paged backend, SDPA has no prefix cache: each call prefills in full.
        common = {"ATTENTION_BACKEND": "SDPA", "INFERENCE_NUM_THREADS": threads}
        try:
            self._pipelines = {
                name: openvino_genai.LLMPipeline(path, blank, "CPU", **common, **properties)
                for name, properties in SETTINGS.items()
            }
        except (RuntimeError, IndexError) as error:
            raise RunError(f"OpenVINO cannot load {path}: {error}. Add --no-openvino.") from error

    def describe(self) -> str:
        return f"OpenVINO GenAI {openvino_genai.__version__}"

    def bytes_per_step(self) -> None:
        """Unknown, since OpenVINO repacks the file's blocks."""

    def turn(self, steps: int) -> dict[str, float]:
        """Tokens a second, for each setting."""
        return {
            name: self._decode(name, steps) if self._row.phase == "decode" else self._prefill(name)
            for name in SETTINGS
        }

    def generate(
        self, setting: str, prompt: list[int], count: int
    ) -> openvino_genai.EncodedResults:
        greedy = openvino_genai.GenerationConfig(
            max_new_tokens=count,
            ignore_eos=True,
            eos_token_id=0,  # ignored, but the blank tokenizer's -1 is refused
        )
        return self._pipelines[setting].generate(openvino.Tensor(np.array([prompt])), greedy)

    def _prefill(self, setting: str) -> float:
        start = time.perf_counter()
        self.generate(setting, self._prompt, 1)
        return len(self._prompt) / (time.perf_counter() - start)

    def _decode(self, setting: str, steps: int) -> float:
        """By OpenVINO's own mean time for the tokens after the first, in milliseconds."""
        results = self.generate(setting, self._prompt, 1 + steps)
        return 1000 / results.perf_metrics.get_tpot().mean
