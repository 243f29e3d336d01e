"""llama.cpp through its C interface, with nothing between the steps but an argmax."""

import ctypes
import logging
import os
from collections.abc import Sequence
from pathlib import Path

import llama_cpp
import numpy as np

from benchmarks.perplexity import Logits
from xrun.errors import RunError

BATCH = 512  # llama.cpp's own default for tokens computed at once


def start_llama_cpp() -> str:
    """Returns the build's description, and refuses a build that would flatter xrun."""
    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    llama_cpp.llama_backend_init()
    features = llama_cpp.llama_print_system_info().decode().strip(" |")
    if "AVX2 = 1" not in features:
        raise RunError(
            f"This llama.cpp lacks AVX2, so the comparison would be unfair ({features}). Rebuild "
            "it: pip install --force-reinstall --no-deps --no-cache-dir --no-binary "
            "llama-cpp-python llama-cpp-python"
        )
    return f"llama-cpp-python {llama_cpp.__version__}, {features}"


class LlamaModel:
    def __init__(self, path: Path) -> None:
        settings = llama_cpp.llama_model_default_params()
        settings.n_gpu_layers = 0
        handle = llama_cpp.llama_model_load_from_file(os.fsencode(path), settings)
        if not handle:
            raise RunError(f"llama.cpp cannot load {path}. Delete it to have it written again.")
        self.handle = handle
        vocabulary = llama_cpp.llama_model_get_vocab(handle)
        assert vocabulary is not None
        self.vocab_size: int = llama_cpp.llama_vocab_n_tokens(vocabulary)


class LlamaContext:
    """A llama.cpp context with a KV cache for each sequence, freed when its process ends."""

    def __init__(
        self, model: LlamaModel, *, length: int, sequences: int, threads: int, flash: bool
    ) -> None:
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = length * sequences
        settings.n_seq_max = sequences
        settings.n_batch = settings.n_ubatch = BATCH
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = (
            llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
            if flash
            else llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        handle = llama_cpp.llama_init_from_model(model.handle, settings)
        if not handle:
            raise RunError(f"llama.cpp cannot hold {sequences} × {length} tokens. Free memory.")
        self._handle = handle
        memory = llama_cpp.llama_get_memory(handle)
        assert memory is not None
        self._memory = memory
        self._batch = llama_cpp.llama_batch_init(BATCH, 0, 1)
        self._vocab_size = model.vocab_size
        self._sequences = sequences
        self._length = 0  # the same for every sequence

    def prefill(self, prompt: Sequence[int]) -> int:
        """Prefills a prompt into an empty sequence 0, and returns the likeliest next token."""
        self.rewind(0)
        for start in range(0, len(prompt), BATCH):
            positions = range(start, min(start + BATCH, len(prompt)))
            self._run([(prompt[i], i, 0, i == len(prompt) - 1) for i in positions])
        self._length = len(prompt)
        return int(self._logits(1).argmax())

    def step(self, tokens: Sequence[int]) -> list[int]:
        """Appends one token to each sequence, and returns the likeliest next ones."""
        self._run([(token, self._length, i, True) for i, token in enumerate(tokens)])
        self._length += 1
        return [int(token) for token in self._logits(len(tokens)).argmax(axis=1)]

    def logits(self, tokens: Sequence[int]) -> Logits:
        self.rewind(0)
        self._run([(token, i, 0, True) for i, token in enumerate(tokens)])
        self._length = len(tokens)
        return self._logits(len(tokens)).copy()

    def rewind(self, length: int) -> None:
        for sequence in range(self._sequences):
            llama_cpp.llama_memory_seq_rm(self._memory, sequence, length, -1)
        self._length = length

    def fill(self, prompt: Sequence[int], saved: Path) -> None:
        """Gives every sequence its own copy of a prompt's KV, which is kept on disk in `saved`."""
        ids = (llama_cpp.llama_token * len(prompt))(*prompt)
        count = ctypes.pointer(ctypes.c_size_t())
        if not saved.exists():
            self.prefill(prompt)
            partial = saved.with_suffix(f".{os.getpid()}.partial")
            if not llama_cpp.llama_state_seq_save_file(
                self._handle, os.fsencode(partial), 0, ids, len(prompt)
            ):
                raise RunError(f"Cannot write {partial}. Free disk space, or change --cache.")
            partial.replace(saved)
        for sequence in range(self._sequences):
            if not llama_cpp.llama_state_seq_load_file(
                self._handle, os.fsencode(saved), sequence, ids, len(prompt), count
            ):
                raise RunError(f"llama.cpp cannot load {saved}. Delete it.")
        self._length = len(prompt)

    def _run(self, rows: list[tuple[int, int, int, bool]]) -> None:
        batch = self._batch
        assert len(rows) <= BATCH
        batch.n_tokens = len(rows)
        for i, (token, position, sequence, wants_logits) in enumerate(rows):
            batch.token[i] = token
            batch.pos[i] = position
            batch.n_seq_id[i] = 1
            batch.seq_id[i][0] = sequence
            batch.logits[i] = wants_logits
        if status := llama_cpp.llama_decode(self._handle, batch):
            raise RunError(f"llama_decode failed with status {status}.")

    def _logits(self, rows: int) -> Logits:
        """A view of llama.cpp's own buffer, valid until the next step."""
        pointer = llama_cpp.llama_get_logits(self._handle)
        return np.ctypeslib.as_array(pointer, shape=(rows, self._vocab_size))
