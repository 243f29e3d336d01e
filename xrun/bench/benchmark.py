"""The benchmark in this process: choose the requests, size the plan, run, report."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from xrun.api import LLM
from xrun.bench import metrics, workload
from xrun.bench.base import BaseBenchmark, plain_ids
from xrun.bench.run import BenchRun
from xrun.bench.workload import BenchOptions, BenchRequest
from xrun.errors import UsageError
from xrun.models.offload.host_experts import Traffic
from xrun.options import EngineOptions
from xrun.progress import Progress


class Benchmark(BaseBenchmark):
    """Making one reads no weights, so that bad input is refused early."""

    run: BenchRun

    def __init__(
        self,
        settings: BenchOptions,
        options: EngineOptions,
        progress: Progress,
        note: Callable[[str], None],
        warn: Callable[[str], None],
    ) -> None:
        super().__init__(settings, progress)
        # A data set repeats prompts, and reusing them would measure the cache.
        options = replace(options, enable_prefix_caching=bool(options.enable_prefix_caching))
        # The requests depend on the device and the tokenizer, and the final plan on the requests.
        self.llm = LLM(options, progress)
        if settings.net_gain and self.llm.plan.speculation is None:
            raise UsageError(
                "--net-gain compares a run with drafts against one without, and this has none.\n"
                "Use a model with an MTP head, or --draft."
            )
        if settings.profile and self.llm.plan.backend != "sycl":
            raise UsageError("--profile times the SYCL kernels. Leave out --backend torch.")
        self._profile: dict[str, Any] | None = None
        self._traffic: Traffic | None = None
        self._tokenizer = self.llm.tokenizer.transformers
        on_cpu = self.llm.plan.device == "cpu"
        self._choose_samples(workload.CPU_PROMPTS if on_cpu else workload.GPU_PROMPTS, note, warn)
        self.llm = self._fitted_llm(options)
        # Planned now, while the device's memory is still free.
        self._plain_llm = self._without_drafts(options) if settings.net_gain else None
        self._plain_summary: dict[str, float | None] | None = None
        self.run = self._new_run()

    def measure(self) -> None:
        self.run = self._new_run()
        self._traffic = self._drive(self.llm, self.run, "Benchmarking")
        if self._settings.profile:
            self._profile = _profile(self.llm, self._samples)
        if self._plain_llm is not None and self.run.completed:
            self.llm.unload_weights()
            run = self._new_run()
            self._drive(self._plain_llm, run, "Benchmarking without drafts")
            self._plain_summary = metrics.summarize(run, self._plain_llm.plan.bytes_per_token)

    def result(self, status: str, detailed: bool) -> dict[str, Any]:
        plan = self.llm.plan
        figures: dict[str, Any] = metrics.summarize(self.run, plan.bytes_per_token)
        if plan.speculation:
            figures |= metrics.drafting(self.run, plan.speculation.method, plan.drafts)
        if self._traffic:
            figures |= metrics.expert_traffic(self._traffic, figures["total_output_tokens"])
        if self._plain_summary:
            figures |= metrics.gains(figures, self._plain_summary)
        if self._profile:
            figures["profile"] = self._profile
        return {
            **self._heading(status, plan.model, plan.max_num_seqs),
            "plan": plan.brief(),
            "quantization": plan.quantization,
            "max_model_len": plan.max_model_len,
            "prefix_caching": plan.cached_prefixes > 0,
            **figures,
            **(metrics.details(self.run, self._tokenizer.decode) if detailed else {}),
        }

    def _new_run(self) -> BenchRun:
        stop_ids = self.llm.stop_ids if self._settings.stops_at_eos else frozenset()
        return BenchRun(self._samples, self._arrivals(), stop_ids)

    def _drive(self, llm: LLM, run: BenchRun, label: str) -> Traffic | None:
        """The warm-up gets kernel loading and step recording out of the way."""
        loop, plan = llm.loop, llm.plan
        samples = workload.warm_up_samples(
            self._plain_ids, plan.max_num_seqs, plan.max_model_len, plan.drafts
        )
        with self._progress("Warming up", len(samples), "requests") as advance:
            loop.engine.record_steps()
            BenchRun(samples, [0.0] * len(samples)).drive(loop, advance)
        if host := loop.engine.runner.program.host:
            host.traffic = Traffic()
        with self._progress(label, len(run.traces), "requests") as advance:
            run.drive(loop, advance)
        return host.traffic if host else None

    def _without_drafts(self, options: EngineOptions) -> LLM:
        plain = replace(
            options,
            mtp=0,
            draft=None,
            speculative_config=None,
            max_model_len=self.llm.plan.max_model_len,
            max_num_seqs=self.llm.plan.max_num_seqs,
        )
        return LLM(plain, self._progress)

    def _fitted_llm(self, options: EngineOptions) -> LLM:
        samples, longest, needs = self._samples, self._longest, self._needs()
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

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, verbose=False))

    @cached_property
    def _plain_ids(self) -> list[int]:
        return plain_ids(self._tokenizer, self.llm.plan.vocab_size)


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
