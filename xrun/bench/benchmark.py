"""A benchmark from its options to its result: choose the requests, size the plan, run, report."""

import math
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import Any

from xrun.api import LLM
from xrun.bench import metrics, workload
from xrun.bench.run import BenchRun
from xrun.bench.saving import FORMAT_VERSION
from xrun.bench.source import load_conversations
from xrun.bench.workload import BenchOptions, BenchRequest
from xrun.errors import UsageError
from xrun.options import EngineOptions
from xrun.progress import Progress


class Benchmark:
    """Making one reads no weights, so that bad input is refused early."""

    def __init__(
        self,
        settings: BenchOptions,
        options: EngineOptions,
        progress: Progress,
        note: Callable[[str], None],
        warn: Callable[[str], None],
    ) -> None:
        self._settings, self._progress = settings, progress
        # A data set repeats prompts, and reusing them would measure the cache.
        options = replace(options, enable_prefix_caching=bool(options.enable_prefix_caching))
        # The requests depend on the device and the tokenizer, and the final plan on the requests.
        self.llm = LLM(options, progress)
        if settings.net_gain and self.llm.plan.speculation is None:
            raise UsageError(
                "--net-gain compares a run with drafts against one without, and this has none.\n"
                """Use a model with an MTP head, or --speculative-config '{"method": "ngram"}'."""
            )
        if settings.profile and self.llm.plan.backend != "sycl":
            raise UsageError("--profile times the SYCL kernels. Leave out --backend torch.")
        self._profile: dict[str, Any] | None = None
        self._tokenizer = self.llm.tokenizer.transformers
        self._dataset, self._samples = self._choose_samples(note, warn)
        self.llm = self._fitted_llm(options, self._samples)
        # Planned now, while the device's memory is still free.
        self._plain_llm = self._without_drafts(options) if settings.net_gain else None
        self._plain_summary: dict[str, float | None] | None = None
        self.run = self._new_run()

    def measure(self) -> None:
        self.run = self._new_run()
        self._drive(self.llm, self.run, "Benchmarking")
        if self._settings.profile:
            self._profile = _profile(self.llm, self._samples)
        if self._plain_llm is not None and self.run.completed:
            self.llm.unload_weights()
            run = self._new_run()
            self._drive(self._plain_llm, run, "Benchmarking without drafts")
            self._plain_summary = metrics.summarize(run, self._plain_llm.plan.bytes_per_token)

    def result(self, status: str, detailed: bool) -> dict[str, Any]:
        plan, settings = self.llm.plan, self._settings
        figures: dict[str, Any] = metrics.summarize(self.run, plan.bytes_per_token)
        if plan.speculation:
            figures |= metrics.drafting(self.run, plan.speculation.method, plan.drafts)
        if self._plain_summary:
            figures |= metrics.gains(figures, self._plain_summary)
        if self._profile:
            figures["profile"] = self._profile
        return {
            "format_version": FORMAT_VERSION,
            "status": status,
            "date": f"{datetime.now():%Y%m%d-%H%M%S}",
            "model_id": plan.model,
            "dataset": self._dataset,
            "num_prompts": len(self.run.traces),
            "request_rate": "inf" if math.isinf(settings.request_rate) else settings.request_rate,
            "max_concurrency": plan.max_num_seqs,
            "seed": settings.seed,
            "ignore_eos": not settings.stops_at_eos,
            "plan": plan.brief(),
            "quantization": plan.quantization,
            "max_model_len": plan.max_model_len,
            "prefix_caching": plan.cached_prefixes > 0,
            **figures,
            **(metrics.details(self.run, self._tokenizer.decode) if detailed else {}),
        }

    def _new_run(self) -> BenchRun:
        settings, samples = self._settings, self._samples
        return BenchRun(
            samples,
            workload.arrival_times(len(samples), settings.request_rate, settings.seed),
            self.llm.stop_ids if settings.stops_at_eos else frozenset(),
        )

    def _drive(self, llm: LLM, run: BenchRun, label: str) -> None:
        """The warm-up gets kernel loading and step recording out of the way."""
        loop, plan = llm.loop, llm.plan
        samples = workload.warm_up_samples(
            self._plain_ids(), plan.max_num_seqs, plan.max_model_len, plan.drafts
        )
        with self._progress("Warming up", len(samples), "requests") as advance:
            loop.engine.record_steps()
            BenchRun(samples, [0.0] * len(samples)).drive(loop, advance)
        with self._progress(label, len(run.traces), "requests") as advance:
            run.drive(loop, advance)

    def _without_drafts(self, options: EngineOptions) -> LLM:
        plain = replace(
            options,
            mtp=0,
            speculative_config=None,
            max_model_len=self.llm.plan.max_model_len,
            max_num_seqs=self.llm.plan.max_num_seqs,
        )
        return LLM(plain, self._progress)

    def _choose_samples(
        self, note: Callable[[str], None], warn: Callable[[str], None]
    ) -> tuple[str, list[BenchRequest]]:
        settings = self._settings
        default = workload.CPU_PROMPTS if self.llm.plan.device == "cpu" else workload.GPU_PROMPTS
        count = settings.num_prompts or default
        if settings.dataset == "random":
            input_len = settings.input_len or workload.RANDOM_INPUT_LEN
            output_len = settings.output_len or workload.RANDOM_OUTPUT_LEN
            ids = self._plain_ids()
            return "random", workload.random_samples(
                ids, count, input_len, output_len, settings.seed
            )
        source = load_conversations(settings.dataset_path, note, warn)
        samples = workload.sample_pairs(
            source.pairs,
            lambda text: self._tokenizer.encode(text, verbose=False),
            count,
            settings.output_len,
            settings.seed,
        )
        if len(samples) < count:
            note(f"Usable conversations: {len(samples)}. They are repeated to make {count}.")
        return source.label, workload.repeat_to(samples, count, settings.seed)

    def _fitted_llm(self, options: EngineOptions, samples: list[BenchRequest]) -> LLM:
        longest = max(samples, key=lambda sample: sample.total_len)
        needs = (
            f"The longest request needs {longest.total_len:,} tokens of context "
            f"({len(longest.prompt):,} in, {longest.output_len:,} out)"
        )
        if options.max_model_len is not None and longest.total_len > options.max_model_len:
            raise UsageError(
                f"{needs}, but --max-model-len is {options.max_model_len:,}. "
                "Raise it, or leave it out."
            )
        fitted = replace(
            options,
            max_model_len=options.max_model_len or longest.total_len,
            max_num_seqs=options.max_num_seqs or min(self.llm.plan.max_num_seqs, len(samples)),
        )
        try:
            return LLM(fitted, self._progress)
        except UsageError as error:  # the first plan passed, so only the length can be at fault
            raise UsageError(
                f"{needs}, more than this model takes. Lower --input-len or --output-len."
            ) from error

    def _plain_ids(self) -> list[int]:
        """Ids that both the model and the tokenizer know, apart from control tokens."""
        known = range(min(self.llm.plan.vocab_size, len(self._tokenizer)))
        return sorted(set(known) - set(self._tokenizer.added_tokens_decoder))


def _profile(llm: LLM, samples: list[BenchRequest]) -> dict[str, Any]:
    """A prefill chunk of the first prompt, and a decode step with a prompt in each slot."""
    plan = llm.plan
    longest = max(plan.max_model_len - plan.drafts - 2, 1)
    prompts = [sample.prompt[:longest] for sample in samples[: plan.max_num_seqs]]
    return {
        phase: [
            {
                "kernel": each.name,
                "launches": each.launches,
                "ms": 1e3 * each.seconds,
                "gb_per_s": each.bytes / each.seconds / 1e9 if each.bytes else None,
            }
            for each in sorted(kernels, key=lambda each: -each.seconds)
        ]
        for phase, kernels in llm.engine.profile(prompts).items()
    }
