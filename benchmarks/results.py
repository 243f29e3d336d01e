"""What a row measured, as JSON and as a Markdown table."""

from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any

from benchmarks.rows import Row


@dataclass
class Side:
    """One engine's part in a row."""

    description: str
    bytes_per_step: int | None
    turns: dict[str, list[float]] = field(default_factory=dict)  # tokens a second, by setting
    read_gb_per_s: list[float] = field(default_factory=list)  # the machine's, around each turn
    perplexity: float | None = None

    def record(self, rates: dict[str, float], read_gb_per_s: float) -> None:
        for setting, rate in rates.items():
            self.turns.setdefault(setting, []).append(rate)
        self.read_gb_per_s.append(read_gb_per_s)

    @property
    def best_setting(self) -> str:
        return max(self.turns, key=lambda setting: median(self.turns[setting]))

    @property
    def rates(self) -> list[float]:
        return self.turns[self.best_setting]

    @property
    def tokens_per_s(self) -> float:
        return median(self.rates)


@dataclass
class Result:
    row: Row
    xrun: Side
    llama_cpp: Side
    openvino: Side | None = None
    read_gb_per_s: list[float] = field(default_factory=list)  # every reading, in order

    def ratio(self, rival: Side) -> float:
        return self.xrun.tokens_per_s / rival.tokens_per_s

    def turn_ratios(self, rival: Side) -> list[float]:
        return [ours / theirs for ours, theirs in zip(self.xrun.rates, rival.rates, strict=True)]

    def weight_gb_per_s(self, side: Side) -> list[float]:
        """For each turn; empty where the figure has no meaning."""
        if self.row.phase == "prefill" or side.bytes_per_step is None:
            return []
        return [rate / self.row.sequences * side.bytes_per_step / 1e9 for rate in side.rates]

    def bandwidth_shares(self, side: Side) -> list[float]:
        """Bandwidth drifts, so each turn is held against the readings beside it."""
        rates = self.weight_gb_per_s(side)
        return [rate / side.read_gb_per_s[turn] for turn, rate in enumerate(rates)]

    def to_json(self) -> dict[str, Any]:
        data = asdict(self)
        for prefix, rival in (("", self.llama_cpp), ("openvino_", self.openvino)):
            data[f"{prefix}ratio"] = rival and self.ratio(rival)
            data[f"{prefix}turn_ratios"] = rival and self.turn_ratios(rival)
        for name in ("xrun", "llama_cpp", "openvino"):
            if side := getattr(self, name):
                rates, shares = self.weight_gb_per_s(side), self.bandwidth_shares(side)
                data[name] |= {
                    "best_setting": side.best_setting,
                    "tokens_per_s": side.tokens_per_s,
                    "weight_gb_per_s": median(rates) if rates else None,
                    "bandwidth_share": median(shares) if shares else None,
                    "turn_bandwidth_shares": shares,
                }
        return data


def markdown_table(results: list[Result]) -> str:
    rows = [_cells(result) for result in results]
    heads = list(max(rows, key=len))
    lines = [heads, ["---"] * len(heads), *([row.get(head, "") for head in heads] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cells(result: Result) -> dict[str, str]:
    xrun, llama, openvino = result.xrun, result.llama_cpp, result.openvino
    cells = {
        "Work": result.row.describe(),
        "xrun tok/s": f"{xrun.tokens_per_s:.1f}",
        "llama.cpp tok/s": f"{llama.tokens_per_s:.1f}",
        "Ratio (range)": _ratio(result, llama),
        "Target": f"{result.row.target:.2f}×",
        "xrun GB/s (share, range)": _bandwidth(result, xrun),
        "llama.cpp GB/s (share, range)": _bandwidth(result, llama),
        "llama.cpp setting": llama.best_setting,
    }
    if openvino:
        cells["OpenVINO tok/s"] = f"{openvino.tokens_per_s:.1f}"
        cells["Ratio to OpenVINO (range)"] = _ratio(result, openvino)
        cells["OpenVINO setting"] = openvino.best_setting
    if xrun.perplexity is not None:
        cells["xrun perplexity"] = f"{xrun.perplexity:.3f}"
        cells["llama.cpp perplexity"] = f"{llama.perplexity:.3f}"
    return cells


def _ratio(result: Result, rival: Side) -> str:
    turns = result.turn_ratios(rival)
    return f"{result.ratio(rival):.2f}× ({min(turns):.2f}–{max(turns):.2f})"


def _bandwidth(result: Result, side: Side) -> str:
    rates, shares = result.weight_gb_per_s(side), result.bandwidth_shares(side)
    if not rates:
        return ""
    return f"{median(rates):.1f} ({median(shares):.0%}, {min(shares):.0%}–{max(shares):.0%})"
