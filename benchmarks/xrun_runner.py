"""xrun's side of a row.

The runner steps an engine that has no `Loop`, since a loop runs ahead into the next side's turn.
"""

import time

import torch

from benchmarks.perplexity import WINDOW, Logits, perplexity
from benchmarks.rows import Row
from xrun.engine.engine import Engine
from xrun.engine.request import Request, Update
from xrun.errors import RunError
from xrun.models.families import open_model
from xrun.options import EngineOptions
from xrun.plan import make_plan
from xrun.sampling import Sampling


class XrunRunner:
    def __init__(self, row: Row, turns: int, threads: int) -> None:
        torch.set_num_threads(threads)
        options = EngineOptions(
            model=row.model,
            device="cpu",
            quantization=row.weights.quantization or "auto",
            group_size=row.weights.group_size,
            enable_prefix_caching=False,
            max_num_seqs=row.sequences,
            max_model_len=max(row.context(turns), WINDOW + 1),
        )
        checkpoint = open_model(row.model)
        self._row = row
        self._engine = Engine(make_plan(options, checkpoint), checkpoint)
        self._prompts = row.prompts(self._engine.plan.vocab_size)
        self._running: list[int] = []

    def describe(self) -> str:
        return self._engine.plan.describe()

    def bytes_per_step(self) -> int:
        return self._engine.plan.bytes_per_token

    def turn(self, steps: int) -> dict[str, float]:
        """Tokens a second, for xrun's one setting."""
        if self._row.phase == "prefill":
            return {"default": self._prefill()}
        if not (self._row.resumes and self._running):
            self._prefill()
        return {"default": self._decode(steps)}

    def perplexity(self, windows: list[list[int]]) -> float:
        self._clear()
        return perplexity(self._logits, windows)

    def _prefill(self) -> float:
        self._clear()
        greedy = Sampling(temperature=0)
        requests = [Request(prompt=tuple(prompt), sampling=greedy) for prompt in self._prompts]
        start = time.perf_counter()
        self._running = [self._engine.add(request) for request in requests]
        prefilling = set(self._running)
        prefilled = 0
        while prefilling:
            updates = self._step()
            prefilled += sum(update.prefilled for update in updates)
            prefilling -= {update.request_id for update in updates if update.tokens}
        return prefilled / (time.perf_counter() - start)

    def _decode(self, steps: int) -> float:
        start = time.perf_counter()
        emitted = sum(len(update.tokens) for _ in range(steps) for update in self._step())
        return emitted / (time.perf_counter() - start)

    def _step(self) -> list[Update]:
        updates = self._engine.step()
        for update in updates:
            if update.finish is not None:
                raise RunError(f"A sequence ended during a turn: {update.error or update.finish}")
        return updates

    def _logits(self, tokens: list[int]) -> Logits:
        # Each chunk is copied before the next is computed, since the engine reuses its buffers.
        return torch.cat([chunk.clone() for chunk in self._engine.logits(tokens)]).numpy()

    def _clear(self) -> None:
        while self._running:
            self._engine.abort(self._running.pop())
