"""What a row measured, as JSON and as a Markdown table."""

from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any

from benchmarks.common import markdown_table
from benchmarks.rows import Row
from benchmarks.turns import ratio_with_range, turn_ratios

# The label of each side that xrun is compared with, and the prefix of its ratios' JSON keys.
RIVALS = {
    "llama_cpp": ("llama.cpp", ""),
    "openvino": ("OpenVINO", "openvino_"),
    "baseline": ("baseline", "baseline_"),
}


@dataclass
class Side:
    """One engine's measurements in a row."""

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
    sides: dict[str, Side]  # "xrun", and those of RIVALS that took part
    read_gb_per_s: list[float] = field(default_factory=list)  # every reading, in order
    peak_tokens_per_s: float | None = None  # for prefill: the rate at the arithmetic's peak

    def weight_gb_per_s(self, side: Side) -> list[float]:
        """GB/s of weights in each turn. Empty for prefill, or if the weights' size is unknown."""
        if self.row.phase == "prefill" or side.bytes_per_step is None:
            return []
        return [rate / self.row.sequences * side.bytes_per_step / 1e9 for rate in side.rates]

    def bandwidth_shares(self, side: Side) -> list[float]:
        """Bandwidth drifts, so each turn is divided by the readings taken around it."""
        rates = self.weight_gb_per_s(side)
        return [rate / side.read_gb_per_s[turn] for turn, rate in enumerate(rates)]

    def to_json(self) -> dict[str, Any]:
        xrun = self.sides["xrun"]
        data = {"row": asdict(self.row), "read_gb_per_s": self.read_gb_per_s}
        data["peak_tokens_per_s"] = self.peak_tokens_per_s
        data["xrun"] = self._side_json(xrun)
        for name, (_, prefix) in RIVALS.items():
            rival = self.sides.get(name)
            data[name] = rival and self._side_json(rival)
            data[f"{prefix}ratio"] = rival and xrun.tokens_per_s / rival.tokens_per_s
            data[f"{prefix}turn_ratios"] = rival and turn_ratios(xrun.rates, rival.rates)
        return data

    def _side_json(self, side: Side) -> dict[str, Any]:
        rates, shares = self.weight_gb_per_s(side), self.bandwidth_shares(side)
        return asdict(side) | {
            "best_setting": side.best_setting,
            "tokens_per_s": side.tokens_per_s,
            "weight_gb_per_s": median(rates) if rates else None,
            "bandwidth_share": median(shares) if shares else None,
            "turn_bandwidth_shares": shares,
        }


def results_table(results: list[Result]) -> str:
    """A column that is empty in every row is left out."""
    rows = [_cells(result) for result in results]
    header = [head for head in max(rows, key=len) if any(row.get(head) for row in rows)]
    return markdown_table(header, ([row.get(head, "") for head in header] for row in rows))


def _cells(result: Result) -> dict[str, str]:
    cells = {"Work": result.row.describe()}
    for name, side in result.sides.items():
        label = RIVALS[name][0] if name in RIVALS else name
        cells[f"{label} tok/s"] = f"{side.tokens_per_s:.1f}"
        if name in RIVALS:
            ratio = ratio_with_range(result.sides["xrun"].rates, side.rates)
            cells[f"Ratio to {label} (range)"] = ratio
        if name == "llama_cpp":
            cells["Target"] = f"{result.row.target:.2f}×"
        cells[f"{label} GB/s (share, range)"] = _bandwidth(result, side)
        cells[f"{label} share of the peak (range)"] = _share_of_peak(result, side)
        if len(side.turns) > 1:
            cells[f"{label} setting"] = side.best_setting
        if side.perplexity is not None:
            cells[f"{label} perplexity"] = f"{side.perplexity:.3f}"
    return cells


def _share_of_peak(result: Result, side: Side) -> str:
    if result.peak_tokens_per_s is None:
        return ""
    shares = [rate / result.peak_tokens_per_s for rate in side.rates]
    return f"{median(shares):.0%} ({min(shares):.0%}–{max(shares):.0%})"


def _bandwidth(result: Result, side: Side) -> str:
    rates, shares = result.weight_gb_per_s(side), result.bandwidth_shares(side)
    if not rates:
        return ""
    return f"{median(rates):.1f} ({median(shares):.0%}, {min(shares):.0%}–{max(shares):.0%})"
