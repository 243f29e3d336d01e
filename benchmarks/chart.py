"""Draws the ratios of a `make bench` result: `python -m benchmarks.chart RESULT.json > x.svg`."""

import json
import sys
from html import escape
from pathlib import Path

LABELS = {
    "int4-g32": "INT4 group 32, decode",
    "int4": "INT4 group 128, decode",
    "prefill": "INT4 group 128, prefill",
    "prefill-g32": "INT4 group 32, prefill",
    "batch": "INT4, 16 sequences",
    "long": "INT4 at 4,096 tokens",
    "int8": "INT8 decode",
    "16-bit": "16-bit decode",
    "small": "135M INT4 decode",
    "gguf": "Q4_K_M file, decode",
    "gguf-prefill": "Q4_K_M file, prefill",
    "iq3_xxs": "IQ3_XXS file, decode",
    "iq3_xxs-prefill": "IQ3_XXS file, prefill",
    "iq2_m": "IQ2_M file, decode",
    "iq2_m-prefill": "IQ2_M file, prefill",
    "q2_k": "Q2_K file, decode",
    "q2_k-prefill": "Q2_K file, prefill",
    "q4_0-prefill": "Q4_0 file, prefill",
    "default": "360M 16-bit decode",
    "default-prefill": "360M 16-bit prefill",
    "moe-int4": "Experts, INT4 decode",
    "moe-int8": "Experts, INT8 decode",
    "moe-prefill-int4": "Experts, INT4 prefill",
    "moe-prefill-int8": "Experts, INT8 prefill",
}
RIVALS = {"ratio": ("llama.cpp", "#4a90c4"), "openvino_ratio": ("OpenVINO", "#e0913d")}
LEFT, TOP, BARS, ROW = 180, 44, 400, 28


def draw(result: dict) -> str:
    bars = [
        (LABELS[row["row"]["name"]], row[key], *rival)
        for row in result["rows"]
        for key, rival in RIVALS.items()
        if row.get(key)
    ]
    unit, bottom = BARS / max(1, *(bar[1] for bar in bars)), TOP + ROW * len(bars)
    title = f"xrun's speed over others', on {result['threads']} cores of {result['processor']}"
    shapes = [
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="12" y="22" font-weight="bold">{escape(title)}</text>',
    ]
    for index, (label, ratio, rival, colour) in enumerate(bars):
        y, width = TOP + ROW * index, ratio * unit
        end = LEFT + max(width, unit) + 6
        shapes += [
            f'<text x="{LEFT - 8}" y="{y + 15}" text-anchor="end">{label}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{width:.0f}" height="20" fill="{colour}"/>',
            f'<text x="{end:.0f}" y="{y + 15}">{ratio:.2f}× {rival}</text>',
        ]
    even = f"{LEFT + unit:.0f}"
    shapes += [
        f'<path d="M{even} {TOP - 6}V{bottom}" stroke="black" stroke-dasharray="4 3"/>',
        f'<text x="{even}" y="{bottom + 16}" text-anchor="middle">equal speed</text>',
    ]
    size = f'width="{LEFT + BARS + 130}" height="{bottom + 28}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, *shapes, "</svg>"])


if __name__ == "__main__":
    print(draw(json.loads(Path(sys.argv[1]).read_text())))
