"""What a row measured, as JSON and as a Markdown table."""

from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any

from benchmarks.rows import Row


@dataclass
class Side:
    """One engine's part in a row."""

    description: str
    bytes_per_step: int
    turns: dict[str, list[float]] = field(default_factory=dict)  # tokens a second, by setting
    perplexity: float | None = None

    def record(self, rates: dict[str, float]) -> None:
        for setting, rate in rates.items():
            self.turns.setdefault(setting, []).append(rate)

    @property
    def best_setting(self) -> str:
        return max(self.turns, key=lambda setting: median(self.turns[setting]))

    @property
    def tokens_per_s(self) -> float:
        return median(self.turns[self.best_setting])


@dataclass
class Result:
    row: Row
    xrun: Side
    llama_cpp: Side
    read_gb_per_s: list[float] = field(default_factory=list)  # measured between the turns

    @property
    def ratio(self) -> float:
        return self.xrun.tokens_per_s / self.llama_cpp.tokens_per_s

    def weight_gb_per_s(self, side: Side) -> float | None:
        if self.row.phase == "prefill":
            return None
        return side.tokens_per_s / self.row.sequences * side.bytes_per_step / 1e9

    def bandwidth_share(self, side: Side) -> float | None:
        rate = self.weight_gb_per_s(side)
        return None if rate is None else rate / median(self.read_gb_per_s)

    def to_json(self) -> dict[str, Any]:
        data = asdict(self) | {"ratio": self.ratio}
        for name, side in (("xrun", self.xrun), ("llama_cpp", self.llama_cpp)):
            data[name] |= {
                "best_setting": side.best_setting,
                "tokens_per_s": side.tokens_per_s,
                "weight_gb_per_s": self.weight_gb_per_s(side),
                "bandwidth_share": self.bandwidth_share(side),
            }
        return data


def markdown_table(results: list[Result]) -> str:
    rows = [_cells(result) for result in results]
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cells(result: Result) -> dict[str, str]:
    xrun, llama = result.xrun, result.llama_cpp
    cells = {
        "Work": result.row.describe(),
        "xrun tok/s": f"{xrun.tokens_per_s:.1f}",
        "llama.cpp tok/s": f"{llama.tokens_per_s:.1f}",
        "Ratio": f"{result.ratio:.2f}×",
        "Target": f"{result.row.target:.2f}×",
        "xrun GB/s (share)": _bandwidth(result, xrun),
        "llama.cpp GB/s (share)": _bandwidth(result, llama),
        "llama.cpp setting": llama.best_setting,
    }
    if xrun.perplexity is not None:
        cells["xrun perplexity"] = f"{xrun.perplexity:.3f}"
        cells["llama.cpp perplexity"] = f"{llama.perplexity:.3f}"
    return cells


def _bandwidth(result: Result, side: Side) -> str:
    rate = result.weight_gb_per_s(side)
    return "" if rate is None else f"{rate:.1f} ({result.bandwidth_share(side):.0%})"
