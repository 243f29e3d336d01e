"""llama.cpp's side of a row."""

import time
import zlib
from pathlib import Path

import llama_cpp
from gguf import GGUFReader

from benchmarks.llama_context import LlamaContext, LlamaModel, start_llama_cpp
from benchmarks.perplexity import WINDOW, perplexity
from benchmarks.rows import Row

# Flash attention helps some rows and slows others, so every turn times both settings.
SETTINGS = {"flash attention": True, "no flash attention": False}


class LlamaRunner:
    def __init__(self, row: Row, turns: int, threads: int, path: Path) -> None:
        self._build = start_llama_cpp()
        self._row, self._threads, self._path = row, threads, path
        self._model = LlamaModel(path)
        self._prompts = row.prompts(self._model.vocab_size)
        self._contexts = {
            name: LlamaContext(
                self._model,
                length=row.context(turns),
                sequences=row.sequences,
                threads=threads,
                flash=flash,
            )
            for name, flash in SETTINGS.items()
        }
        if row.phase == "decode":
            prompt = self._prompts[0]
            for name, context in self._contexts.items():
                # A saved prompt loads only into a context with as many sequences.
                facts = (llama_cpp.__version__, name, prompt, row.sequences)
                key = zlib.crc32(repr(facts).encode())
                context.fill(prompt, path.with_suffix(f".{key:08x}.kv"))

    def describe(self) -> str:
        return self._build

    def bytes_per_step(self) -> int:
        reader = GGUFReader(self._path)
        sizes = {tensor.name: int(tensor.n_bytes) for tensor in reader.tensors}
        counts = {key.partition(".")[2]: field for key, field in reader.fields.items()}
        for name in [name for name in sizes if "_exps." in name]:
            used, held = (counts[key].contents() for key in ("expert_used_count", "expert_count"))
            sizes[name] = sizes[name] * min(used * self._row.sequences, held) // held
        if "output.weight" in sizes:  # otherwise the embedding is the output head, read whole
            del sizes["token_embd.weight"]
        return sum(sizes.values())

    def turn(self, steps: int) -> dict[str, float]:
        """Tokens a second, for each setting."""
        return {
            name: self._decode(context, steps)
            if self._row.phase == "decode"
            else self._prefill(context)
            for name, context in self._contexts.items()
        }

    def perplexity(self, windows: list[list[int]]) -> float:
        context = LlamaContext(
            self._model, length=WINDOW, sequences=1, threads=self._threads, flash=True
        )
        return perplexity(context.logits, windows)

    def _prefill(self, context: LlamaContext) -> float:
        start = time.perf_counter()
        context.prefill(self._prompts[0])
        return self._row.prompt_len / (time.perf_counter() - start)

    def _decode(self, context: LlamaContext, steps: int) -> float:
        if not self._row.resumes:
            context.rewind(self._row.prompt_len)
        tokens = [prompt[-1] for prompt in self._prompts]
        start = time.perf_counter()
        for _ in range(steps):
            tokens = context.step(tokens)
        return steps * len(tokens) / (time.perf_counter() - start)
